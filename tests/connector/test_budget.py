"""How long a step's device copies take, on a clock that only the device moves."""

import contextlib
import math
from types import SimpleNamespace

import pytest

from baton_connector.layout.pages import Pages, Selection
from baton_connector.memory import staged
from baton_connector.memory.staged import StagedMemory
from baton_connector.wire.messages import LayerInfo, Piece

CHUNK = 1 << 16
STALL_SECS = 0.02
PAGES = Pages(LayerInfo("layer", 0, 0, 1, CHUNK), 401, 0, CHUNK, CHUNK)


class Rank:
    batch_bytes = 8 * CHUNK
    moves_whole_blocks = False

    def __init__(self, chunk_secs, forward_secs=0.0):
        self.chunk_secs, self._forward_secs = chunk_secs, forward_secs
        self.memory = StagedMemory([PAGES], self, 400 * CHUNK)
        self.now = self._device_free_at = self._chunks = 0

    def store(self, moves):
        self._chunks += len(moves)
        self.now = max(self.now, self._device_free_at) + len(moves) * self.chunk_secs

    fetch = store

    def receive(self, chunks):
        """So many have passed their checksums. Return the load, which has not ended."""
        load = self.memory.write(Selection([Piece("layer", 0, 1)], [range(1, chunks + 2)]), CHUNK)
        for _ in range(chunks + 1):
            next(load)
        return load

    def step(self, stall_secs=STALL_SECS):
        """Return how many chunks it copied."""
        before = self._chunks
        self.memory.limit_stall(stall_secs)
        self.memory.pump(ends_step=False)
        self._device_free_at = self.now + self._forward_secs
        self.memory.pump(ends_step=True)
        return self._chunks - before

    def steps(self, count, stall_secs=STALL_SECS):
        counts = []
        for _ in range(count):
            with contextlib.closing(self.receive(300)):
                counts.append(self.step(stall_secs))
        return counts


@pytest.fixture
def rank(monkeypatch):
    def make(*arguments):
        made = Rank(*arguments)
        clock = SimpleNamespace(perf_counter=lambda: made.now, monotonic=lambda: made.now)
        monkeypatch.setattr(staged, "time", clock)
        return made

    return make


@pytest.mark.parametrize("forward_secs", [0, 0.05])
@pytest.mark.parametrize("fits", [4, 20, 200])
def test_a_step_copies_what_fits_the_stall_at_the_devices_own_speed(rank, fits, forward_secs):
    first, *later = rank(STALL_SECS / fits, forward_secs).steps(5)
    assert first <= fits + 1  # before anything is known
    assert fits - 1 <= min(later) <= max(later) <= fits


def test_an_engine_with_no_stream_copies_all_that_has_come(rank):
    assert rank(0.01).steps(2, math.inf) == [300, 300]


def test_a_device_that_needs_longer_for_one_chunk_still_gets_on(rank):
    counts = rank(3 * STALL_SECS).steps(40)
    assert set(counts[1:]) <= {1, 2, 3}
    assert counts.count(1) > 30


def test_the_budget_follows_a_device_whose_speed_changes(rank):
    one = rank(STALL_SECS / 100)
    one.steps(2)
    one.chunk_secs = STALL_SECS / 10
    assert one.steps(6)[-1] in (9, 10)
    one.chunk_secs = 10 * STALL_SECS  # as if the process had been stopped for a while
    assert one.steps(3)[-1] == 1
    one.chunk_secs = STALL_SECS / 100
    assert one.steps(80)[-1] in (99, 100)


def test_other_loads_do_not_hold_up_the_steps_after_one_has_ended(rank):
    one = rank(0.001)
    one.steps(1)
    for _ in one.memory.write(Selection([], [[]]), CHUNK):
        pass
    assert one.steps(1, math.inf) == [300], "that was only one of its stripes"
    one.memory.note_load_ended()
    assert [count < 10 for count in one.steps(3, math.inf)] == [True, True, False]

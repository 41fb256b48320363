"""The staged path's rules: bounded memory, and nobody held up."""

import contextlib
import mmap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from baton_connector.layout.pages import Selection
from baton_connector.memory import staged
from baton_connector.memory.pool import PAGE_BYTES, Pool, Run
from baton_connector.memory.staged import StagedMemory
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import Piece
from tests.support.caches import LAYERS, Cache
from tests.support.waiting import until

CHUNK = 1 << 16
POOL = 16 * CHUNK
BLOCKS = range(1, 8)  # 3.4 MB, which is over three pools


class Device:
    """Bytes that only the test's own thread may touch."""

    batch_bytes = 4 * CHUNK
    moves_whole_blocks = False

    def __init__(self, data):
        self._data = data
        self.copied_bytes, self.threads, self.addresses = 0, set(), set()
        self.error = None

    def fetch(self, moves):
        for place, host in self._note(moves):
            host[:] = self._data[place]

    def store(self, moves):
        for place, host in self._note(moves):
            self._data[place] = host

    def _note(self, moves):
        if self.error:
            raise self.error
        self.threads.add(threading.current_thread())
        for run, host in moves:
            self.copied_bytes += len(host)
            self.addresses.add(np.frombuffer(host, np.uint8).ctypes.data)
            yield slice(run.span.start, run.span.stop), host


class Rank:
    def __init__(self, seed):
        self.cache = Cache(seed)
        self.device = Device(self.cache.data)
        self.memory = StagedMemory(self.cache.memory.pages.values(), self.device, POOL)
        self.steps = []  # the bytes that each one copied

    def step(self):
        before = self.device.copied_bytes
        self.memory.pump(ends_step=False)
        self.memory.pump(ends_step=True)
        self.steps.append(self.device.copied_bytes - before)

    def step_until(self, future):
        until(lambda: self.step() or future.done())
        return future.result()

    def holds(self, blocks=BLOCKS):
        return read(self.cache.memory, blocks)


def select(blocks=BLOCKS):
    return Selection([Piece(layer, 0, 4) for layer in LAYERS], [blocks])


def read(memory, blocks=BLOCKS):
    return b"".join(b"".join(chunk) for chunk in memory.read(select(blocks), CHUNK))


def write(memory, data):
    with contextlib.closing(memory.write(select(), CHUNK)) as chunks:
        for view in (view for chunk in chunks for view in chunk):
            view[:], data = data[: len(view)], data[len(view) :]


@pytest.fixture
def rank():
    with contextlib.closing((rank := Rank(1)).memory):
        yield rank


@pytest.fixture
def network():
    pool = ThreadPoolExecutor(8)
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.mark.parametrize("direction", ["out", "in"])
def test_a_prompt_larger_than_the_pool_streams_through_it(rank, network, direction):
    if direction == "out":
        assert rank.step_until(network(read, rank.memory)) == rank.holds()
    else:
        rank.step_until(network(write, rank.memory, data := Rank(2).holds()))
        assert rank.holds() == data
    assert sum(rank.steps) >= len(rank.holds()) > 3 * POOL
    assert rank.device.threads == {threading.current_thread()}
    assert {address % mmap.PAGESIZE for address in rank.device.addresses} == {0}
    assert max(rank.device.addresses) - min(rank.device.addresses) < POOL
    assert rank.memory.pool.taken_bytes == 0


def test_one_step_of_a_busy_engine_reads_ahead_as_far_as_the_pool_allows(rank, network):
    reading = network(read, rank.memory)
    until(lambda: rank.memory._reads)
    rank.step()
    assert rank.steps[0] > POOL * 3 // 4
    rank.step_until(reading)


def test_reads_and_writes_at_once_share_the_pool(rank, network):
    data, expected = Rank(2).holds(range(1, 4)), rank.holds(range(4, 8))

    def write_first_blocks(left=data):
        for chunk in rank.memory.write(select(range(1, 4)), CHUNK):
            for view in chunk:
                view[:], left = left[: len(view)], left[len(view) :]

    reads = [network(read, rank.memory, range(4, 8)) for _ in range(6)]
    rank.step_until(network(write_first_blocks))
    assert [rank.step_until(one) for one in reads] == [expected] * 6
    assert rank.holds(range(1, 4)) == data


def test_a_stalled_reader_soon_holds_two_chunks_and_loses_no_byte(rank, network, monkeypatch):
    monkeypatch.setattr(staged, "SLOW_SECS", 600)
    stalled = rank.memory.read(select(), CHUNK)
    first = b"".join(rank.step_until(network(next, stalled)))
    for _ in range(3):
        rank.step()
    assert rank.memory.pool.taken_bytes > POOL * 3 // 4
    monkeypatch.setattr(staged, "SLOW_SECS", 0.001)
    time.sleep(0.01)
    rank.step()
    assert rank.memory.pool.taken_bytes < 3 * CHUNK
    monkeypatch.setattr(staged, "SLOW_SECS", 600)
    assert rank.step_until(network(read, rank.memory)) == rank.holds()
    rest = rank.step_until(network(lambda: b"".join(b"".join(chunk) for chunk in stalled)))
    assert first + rest == rank.holds()


def test_a_chunk_whose_checksum_has_not_passed_never_reaches_the_device(rank):
    before = bytes(rank.cache.data)
    with contextlib.closing(rank.memory.write(select(), CHUNK)) as chunks:
        for view in next(chunks):
            view[:] = bytes(len(view))
        rank.step()
    rank.step()
    assert (rank.cache.data, rank.memory.pool.taken_bytes) == (before, 0)


def test_a_device_that_moves_whole_blocks_is_given_no_dribble(rank, network):
    rank.device.moves_whole_blocks = True
    with contextlib.closing(rank.memory.write(select(), CHUNK)) as chunks:
        for _ in range(5):
            next(chunks)
            rank.step()
    assert sum(rank.steps) == 0
    rank.step_until(network(write, rank.memory, data := Rank(2).holds()))
    assert rank.holds() == data


def test_nothing_is_written_once_a_load_has_been_given_up(rank):
    with contextlib.closing(rank.memory.write(select(), CHUNK)) as chunks:
        for _ in range(3):
            next(chunks)
    rank.step()
    assert (rank.steps, rank.memory.pool.taken_bytes) == ([0], 0)


@pytest.mark.parametrize("work", [read, lambda memory: write(memory, Rank(2).holds())])
def test_a_device_error_fails_the_transfer_and_not_the_step(rank, network, work):
    rank.device.error = RuntimeError("DMA timed out")
    with pytest.raises(TransferError, match=r"internal: .*DMA timed out"):
        rank.step_until(network(work, rank.memory))
    rank.device.error = None
    assert rank.memory.pool.taken_bytes == 0
    assert rank.step_until(network(read, rank.memory)) == rank.holds()


def test_shutdown_wakes_a_transfer_that_waits_for_a_step(rank, network):
    reading = network(read, rank.memory)
    rank.memory.close()
    assert reading.exception(30).reason is Reason.CUT


@pytest.mark.parametrize(
    ("pages", "num_buffers"), [((2, 1, 2), 1), ((2, 1, 0.5), 1), ((0.5, 1), 2)]
)
def test_runs_with_no_gap_between_them_reach_the_network_as_one_buffer(pages, num_buffers):
    pool, runs = Pool(POOL), [Run("a", range(int(count * PAGE_BYTES))) for count in pages]
    pool.take(runs)
    slot = pool.take(runs)
    for number, (run, host) in enumerate(slot.moves, 1):
        host[:] = bytes([number]) * len(run)
    assert len(slot.chunk) == num_buffers
    assert b"".join(slot.chunk) == b"".join(host for _, host in slot.moves)


def test_a_reader_cannot_ask_for_chunks_larger_than_the_pool(rank):
    with pytest.raises(TransferError, match="staging_mb"):
        next(rank.memory.read(select(), 2 * POOL))

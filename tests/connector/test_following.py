"""A read that follows a prefill, part by part, over real sockets."""

import dataclasses
import itertools
import random
import threading
import time

import msgspec
import pytest

from baton_connector.layout.groups import Group, Kind
from baton_connector.layout.pages import Selection
from baton_connector.layout.parts import grain_tokens, part_of
from baton_connector.ledger.leases import Open
from baton_connector.ledger.loads import Start
from baton_connector.memory.host import HostMemory
from baton_connector.transfer import parts, pull
from baton_connector.wire.failure import Reason
from baton_connector.wire.messages import Piece
from baton_connector.wire.signing import Signer
from baton_connector.wire.ticket import Ticket, new_lease_id
from tests.support.caches import GROUPS, LAYERS, Cache, Prefill, receiving
from tests.support.waiting import until

SIGNER = Signer("secret")
THEIRS, OURS, TOKENS = (5, 2, 7), (1, 2, 3), 300
BLOCK_BYTES = 3 * 4 * 40_000


class Following:
    def __init__(self, closing, ranks=1, transport="auto", stall_secs=(10, 10), **options):
        """`stall_secs` are the sender's and the receiver's."""
        self.sources = [Cache(seed=rank, rank=rank, ranks=ranks) for rank in range(ranks)]
        self.prefill = closing(Prefill(self.sources, SIGNER, stall_secs=stall_secs[0], **options))
        self.cache = Cache(seed=9)
        self.receiver = closing(
            receiving(self.cache.memory, 0, SIGNER, stall_secs[1], transport, **options)
        )
        self.lease = Open(new_lease_id(), "request", "digest", (THEIRS,), TOKENS)
        self.control = control = self.prefill.control
        assert control.begin(dataclasses.replace(self.lease, block_ids=((),)), {})
        self.ticket = Ticket(
            control.engine_id, "127.0.0.1", control.port, self.lease.lease_id, 600_000, "digest", {}
        )

    def load(self, is_early=True):
        ticket = msgspec.structs.replace(self.ticket, is_early=is_early)
        self.receiver.apply([Start("request", ticket, (0,), (OURS,), TOKENS)])

    def schedule(self, tokens):
        self.control.grow(self.lease, tokens)
        return self.prefill.step()

    def with_blocks(self, count):
        return self.cache.after_load(self.sources, list(zip(THEIRS, OURS, strict=True))[:count])

    def outcome(self):
        return until(self.receiver.take_finished)["request"]


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_block_crosses_from_every_rank_once_its_step_has_run(closing, ranks, transport):
    both = Following(closing, ranks, transport)
    states = [both.with_blocks(count) for count in range(4)]
    both.load()
    both.schedule(150)
    until(lambda: all(each._reads and each._changed._waiters for each in both.prefill.senders))
    assert both.cache.data == states[0]
    both.schedule(250)
    until(lambda: both.cache.data == states[1])
    both.schedule(TOKENS)
    until(lambda: both.cache.data == states[2])
    assert not both.receiver.take_finished()
    assert both.control.open(both.lease)
    both.prefill.step()
    outcome = both.outcome()
    assert (outcome.error, both.cache.data == states[3]) == (None, True)
    assert (outcome.num_bytes, outcome.early_bytes) == (3 * BLOCK_BYTES, 2 * BLOCK_BYTES)
    assert outcome.shared_bytes == outcome.num_bytes * (transport == "shm")


def test_a_step_may_outlast_the_readers_time_limit_and_is_not_in_its_time(closing):
    both = Following(closing, stall_secs=(1, 2))
    both.load()
    time.sleep(2.2)  # the rank has yet to hear of the lease
    both.schedule(TOKENS)
    time.sleep(2.2)
    began = time.monotonic()
    both.prefill.step()
    outcome = both.outcome()
    assert outcome.error is None and outcome.secs < time.monotonic() - began + 2


def test_a_read_that_does_not_follow_gets_nothing_of_an_early_lease(closing):
    both = Following(closing, stall_secs=(0.4, 10))
    before = bytes(both.cache.data)
    both.schedule(TOKENS)
    both.prefill.step()
    both.load(is_early=False)
    assert (both.outcome().error.reason, both.cache.data) == (Reason.LEASE_GONE, before)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_a_step_that_withdraws_a_lease_begins_only_when_its_reader_has_left(
    closing, monkeypatch, transport
):
    both, is_reading, has_left = Following(closing, transport=transport), threading.Event(), []

    def read_slowly(memory, selection, chunk_bytes, read=HostMemory.read):
        try:
            for chunk in read(memory, selection, chunk_bytes):
                is_reading.set()
                time.sleep(0.3)
                yield chunk
        finally:
            has_left.append(True)

    monkeypatch.setattr(HostMemory, "read", read_slowly)
    monkeypatch.setattr(pull, "GRACE_SECS", {})
    both.load()
    both.schedule(200)
    both.prefill.step()
    assert is_reading.wait(30)
    assert both.control.withdraw(both.lease.lease_id)
    assert both.prefill.step() == [set()]  # vLLM has freed the blocks, and expects no report
    assert has_left
    assert both.outcome().error.reason is Reason.CUT


@pytest.mark.parametrize("ends_at", [0, 150, TOKENS + 100])
def test_a_part_that_ends_where_none_can_is_refused(closing, monkeypatch, ends_at):
    def misplace(self, lease, final_tokens, find=parts.Parts._next):
        if (part := find(self, lease, final_tokens)) is None:
            return None
        return part._replace(selection=dataclasses.replace(part.selection, num_tokens=ends_at))

    monkeypatch.setattr(parts.Parts, "_next", misplace)
    both = Following(closing)
    before = bytes(both.cache.data)
    both.load()
    both.schedule(100)
    both.prefill.step()
    assert (both.outcome().error.reason, both.cache.data) == (Reason.MALFORMED, before)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("token_bytes", [0, 4])
def test_any_parts_cover_each_byte_of_the_whole_once(seed, token_bytes):
    chance, groups = (
        random.Random(seed),
        [*GROUPS, Group(Kind.STATE, 0), Group(Kind.WINDOW, 50, 90)],
    )
    layers = []
    for number, pages in enumerate(Cache(0, head_bytes=400, blocks=32).memory.pages.values()):
        info = msgspec.structs.replace(pages.info, group=number)
        planes, own_bytes = (2, token_bytes) if number == 2 else (1, token_bytes * (number == 0))
        layers.append(
            dataclasses.replace(
                pages, info=info, token_bytes=own_bytes, planes=planes, plane_stride=200
            )
        )
    memory = HostMemory([(pages, memoryview(b"")) for pages in layers])
    pieces, total = [Piece(name, 1, 2) for name in LAYERS], chance.randint(1, 900)
    stops = [group.num_blocks(total) for group in groups]
    positions = [(chance.randrange(stop), stop) for stop in stops]

    def places(within, *more):
        selection = Selection(pieces, [range(first + 1, stop + 1) for first, stop in within], *more)
        found = [at for _, start, stop in memory._ranges(selection) for at in range(start, stop)]
        assert len(found) == memory.measure(selection)
        return found

    grain = grain_tokens(groups, layers)
    assert grain == (1 if token_bytes else 100)
    ends = sorted({0, total, *(chance.randrange(total) // grain * grain for _ in range(6))})
    covered = []
    for start, stop in itertools.pairwise(ends):
        within, skipped = part_of(positions, groups, range(start, stop), total)
        covered += places(within, stop, skipped)
    assert sorted(covered) == sorted(places(positions, total))


def test_stripes_follow_a_prefill_side_by_side(closing, monkeypatch):
    monkeypatch.setattr(pull, "MIN_STRIPE_BYTES", 1)
    both = Following(closing, ranks=2, transport="tcp", connections=6)
    states = [both.with_blocks(count) for count in range(4)]
    both.load()
    both.schedule(150)
    until(lambda: [len(each._reads) for each in both.prefill.senders] == [3, 3])
    both.schedule(TOKENS)
    until(lambda: both.cache.data == states[1])
    assert both.control.open(both.lease)
    both.prefill.step()
    outcome = both.outcome()
    assert (outcome.num_bytes, outcome.early_bytes) == (3 * BLOCK_BYTES, BLOCK_BYTES)
    assert both.cache.data == states[3]

"""One load over several connections and addresses."""

import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_connector.layout.stripes import cut_into_stripes
from baton_connector.memory.staged import StagedMemory
from baton_connector.transfer import links, pull
from baton_connector.transfer.links import Links
from baton_connector.transport import tcp
from baton_connector.wire.address import Address
from baton_connector.wire.failure import Reason
from baton_connector.wire.messages import Piece
from baton_connector.wire.signing import Signer
from tests.connector.test_staging import Device
from tests.support.caches import Cache, Prefill, load, receiving, start
from tests.support.waiting import until
from tests.support.wires import Wire

SIGNER = Signer("secret")
MORE = ("127.0.0.2", "127.0.0.3", "127.0.0.4")
BLOCKS = (1, 2, 3)
HEAD_BYTES = 3 * 40_000  # a load has 12 heads


@pytest.fixture(autouse=True)
def small_stripes(monkeypatch):
    monkeypatch.setattr(pull, "MIN_STRIPE_BYTES", HEAD_BYTES)


@pytest.fixture
def stripes(monkeypatch):
    """How many each load had. A quick stripe leaves its connection to the next."""
    counts = []

    def counting(*arguments):
        counts.append(len(cut := cut_into_stripes(*arguments)))
        return cut

    monkeypatch.setattr(pull, "cut_into_stripes", counting)
    return counts


class Engines:
    def __init__(self, closing, more=MORE, connections=(1, 1), **options):
        self.source, self.cache = Cache(1), Cache(2)
        prefill = Prefill([self.source], SIGNER, more=more, connections=connections[0])
        self.prefill = closing(prefill)
        self.wires = [closing(Wire(prefill, link=link)) for link in range(1 + len(more))]
        receiver = receiving(self.cache.memory, 0, SIGNER, connections=connections[1], **options)
        self.receiver = closing(receiver)

    def cross(self):
        """Load, check every byte, and return how many heads each link has carried."""
        self.cache.data[:] = bytes(len(self.cache.data))
        expected = self.cache.after_load([self.source], [(block, block) for block in BLOCKS])
        before = [len(wire.seen) for wire in self.wires]
        outcome = load(self.receiver, self.prefill.lease(BLOCKS))
        assert (outcome.error, outcome.num_bytes) == (None, 12 * HEAD_BYTES)
        assert self.cache.data == expected
        return [(len(w.seen) - n) // HEAD_BYTES for w, n in zip(self.wires, before, strict=True)]


@settings(deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 8), st.integers(0, 99)), min_size=1),
    st.lists(st.floats(0.001, 10), min_size=1, max_size=9).map(sorted),
)
def test_stripes_have_every_head_once_and_about_their_shares(layers, shares):
    sizes = {Piece(str(n), at, count): count * size for n, (at, count, size) in enumerate(layers)}
    stripes = cut_into_stripes(sizes, shares)

    def heads(pieces):
        return [(p.layer, p.first_head + n) for p in pieces for n in range(p.num_heads)]

    assert [head for stripe in stripes for head in heads(stripe)] == heads(sizes)
    assert all(stripes) and len(stripes) <= len(shares)
    for stripe, share in zip(stripes, shares, strict=False):
        num_bytes = sum(layers[int(layer)][2] for layer, _ in heads(stripe))
        assert num_bytes <= sum(sizes.values()) * share / sum(shares) + 99 + 1e-6


def test_a_load_uses_every_address_alike(closing):
    assert Engines(closing).cross() == [3, 3, 3, 3]


@pytest.mark.parametrize(("connections", "used"), [((4, 4), 4), ((2, 8), 2), ((8, 3), 3)])
def test_the_engine_that_allows_fewer_connections_decides(closing, stripes, connections, used):
    engines = Engines(closing, more=(), connections=connections)
    assert engines.cross() == engines.cross() == [12]
    assert stripes == [used, used] and len(engines.wires[0].calls) <= used


def test_stripes_go_through_shared_memory_too(closing, stripes):
    engines = Engines(closing, more=(), connections=(4, 4), transport="shm")
    assert (engines.cross(), stripes) == ([0], [4])


def test_small_loads_are_not_cut_and_take_turns_on_the_links(closing, monkeypatch):
    monkeypatch.setattr(pull, "MIN_STRIPE_BYTES", 7 * HEAD_BYTES)
    engines = Engines(closing, connections=(8, 8))
    carried = {tuple(engines.cross()) for _ in range(12)}
    assert len(carried) > 1 and {tuple(sorted(each)) for each in carried} == {(0, 0, 0, 12)}


def test_a_slow_link_soon_carries_least_and_never_nothing(closing):
    engines = Engines(closing)
    engines.wires[2].fault = "slow"
    assert [engines.cross()[2] for _ in range(4)][::3] == [3, 1]


def test_shares_follow_the_speeds_whatever_else_slows_the_links():
    fast, slow = addresses = Address("a", 1), Address("b", 1)
    table = Links(addresses)
    for others in (1, 5, 2, 9, 1, 3):
        table.note_speeds({fast: 4e9 / others, slow: 1e9 / others})
    (first, least), (_, most) = table.share_out(2)
    assert (first, most / least) == (slow, pytest.approx(4, rel=0.01))


@pytest.mark.parametrize("when", ["from the start", "under idle connections"])
def test_a_dead_link_costs_no_load_and_is_used_again_once_it_answers(closing, monkeypatch, when):
    monkeypatch.setattr(links, "RETRY_SECS", 0)
    engines = Engines(closing, stall_secs=1)
    if when != "from the start":
        engines.cross()
    engines.wires[1].fault = "dead"
    assert engines.cross()[1] == 0
    assert engines.cross()[1] == 0
    engines.wires[1].fault = None
    until(lambda: engines.cross()[1])


def test_an_address_that_is_closed_or_is_another_engines_is_passed_over(closing):
    engines, other = Engines(closing), closing(Prefill([Cache(3)], SIGNER))
    engines.wires[0].close()
    engines.wires[3]._target = other.ranks[0].addresses[0]
    carried = engines.cross()
    assert (carried[0], carried[3]) == (0, 0)
    assert sum(engines.cross()[1:3]) == 12 and len(engines.wires[3].calls) <= 2


def test_a_load_fails_when_no_address_answers_and_the_next_tries_them_all(closing):
    engines = Engines(closing, stall_secs=0.4)
    for wire in engines.wires:
        wire.fault = "dead"
    assert load(engines.receiver, engines.prefill.lease(BLOCKS)).error.reason is Reason.STALLED
    for wire in engines.wires:
        wire.fault = None
    assert sum(engines.cross()) == 12


def test_a_fault_in_one_stripe_stops_the_others_and_leaves_no_unchecked_byte(closing):
    engines = Engines(closing, stall_secs=600)
    cache, source, before = engines.cache, engines.source, bytes(engines.cache.data)
    engines.wires[0].fault, engines.wires[1].fault = "flip", "stall"
    assert load(engines.receiver, engines.prefill.lease(BLOCKS)).error.reason is Reason.CHECKSUM
    for at in (cache.at(n // 4, block, n % 4) for n in range(12) for block in range(8)):
        assert cache.data[at] in (before[at], bytes(40_000), source.data[at])
    until(lambda: not any(thread.name.startswith("baton-load") for thread in threading.enumerate()))


@pytest.mark.parametrize(("pool_mb", "used"), [(1, 1), (64, 4)])
def test_a_device_takes_no_more_stripes_than_its_staging_has_room_for(
    closing, stripes, pool_mb, used
):
    source, cache = Cache(1), Cache(2)
    expected = cache.after_load([source], [(block, block) for block in BLOCKS])
    for each in (source, cache):
        each.memory = StagedMemory(each.memory.pages.values(), Device(each.data), pool_mb << 20)
    prefill = closing(Prefill([source], SIGNER, connections=8))
    receiver = closing(receiving(cache.memory, 0, SIGNER, connections=8))
    start(receiver, prefill.lease(BLOCKS))
    while not (outcomes := receiver.take_finished()):
        for each in (source, cache):
            each.memory.pump(ends_step=True)
        time.sleep(0.001)
    assert (outcomes["request"].error, stripes) == (None, [used])
    assert cache.data == expected


def test_idle_connections_make_way_before_a_port_is_full(closing, monkeypatch):
    monkeypatch.setattr(tcp, "_MAX_CONNECTIONS", 8)
    prefill = closing(Prefill([Cache(1)], SIGNER, connections=2))
    for _ in range(10):
        receiver = closing(receiving(Cache(2).memory, 0, SIGNER, connections=2))
        assert load(receiver, prefill.lease(BLOCKS)).error is None
        until(lambda: not prefill.senders[0]._listeners[0].is_crowded)


def test_the_cache_hears_of_a_loads_end_once_and_not_of_each_stripes(closing):
    engines, ends = Engines(closing), []
    engines.cache.memory.note_load_ended = lambda: ends.append(bytes(engines.cache.data))
    engines.cross()
    assert ends == [engines.cache.data]

"""Sender, receiver and control socket together, over real sockets."""

import contextlib
import socket
import threading
import time
from pathlib import Path

import msgspec
import pytest
import zmq

from baton_connector.ledger.loads import Cancel
from baton_connector.wire.client import LeaseClient
from baton_connector.wire.failure import Reason
from baton_connector.wire.signing import NO_SECRET, Signer
from tests.support.caches import Cache, Prefill, lease_client, load, receiving, start
from tests.support.waiting import until
from tests.support.wires import Wire

SIGNER = Signer("secret")
BLOCK_BYTES = 3 * 4 * 40_000


@pytest.fixture
def prefill(closing):
    return closing(Prefill([Cache(seed=1)], SIGNER))


@pytest.fixture
def cache():
    return Cache(seed=2)


@pytest.fixture
def receiver(closing, cache):
    return closing(receiving(cache.memory, 0, SIGNER))


@pytest.fixture(params=["an engine", "anyone"])
def leases(closing, request):
    return closing(lease_client(SIGNER) if request.param == "an engine" else LeaseClient())


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.parametrize("padding", [0, 24])
@pytest.mark.parametrize(
    ("prefill_ranks", "decode_ranks"), [(1, 1), (2, 2), (2, 1), (1, 2), (8, 2), (4, 8)]
)
def test_each_rank_gets_its_heads_and_nothing_else_changes(
    closing, prefill_ranks, decode_ranks, padding, transport
):
    sources = [Cache(1, rank, prefill_ranks, padding=padding) for rank in range(prefill_ranks)]
    for rank, source in enumerate(sources):  # ranks that share a head hold the same bytes
        source.data[:] = Cache(source.first, rank, prefill_ranks, padding=padding).data
    ticket = closing(Prefill(sources, SIGNER)).lease([7, 2, 5, 3])
    for rank in range(decode_ranks):
        cache = Cache(99, rank, decode_ranks, blocks=12)
        expected = cache.after_load(sources, [(2, 11), (5, 1), (3, 6)])
        receiver = closing(receiving(cache.memory, rank, SIGNER, transport=transport))
        outcome = load(receiver, ticket, [11, 1, 6], first=1)
        assert outcome.error is None
        assert outcome.num_bytes == 3 * 3 * len(cache.heads) * 40_000
        assert cache.data == expected


def test_more_pieces_than_one_system_call_takes(closing):
    shape = {"head_bytes": 16, "blocks": 400, "padding": 8}
    source, cache, blocks = Cache(1, **shape), Cache(2, **shape), range(1, 400)
    expected = cache.after_load([source], list(zip(blocks, blocks, strict=True)))
    ticket = closing(Prefill([source], SIGNER)).lease(blocks)
    assert load(closing(receiving(cache.memory, 0, SIGNER)), ticket, blocks).error is None
    assert cache.data == expected


@pytest.mark.parametrize(("host", "signer"), [("::1", SIGNER), ("localhost", NO_SECRET)])
def test_other_ways_to_name_loopback(closing, cache, host, signer):
    leases = closing(lease_client(signer))
    prefill = closing(Prefill([Cache(1)], signer, host=host))
    ticket = prefill.lease([1, 2, 3])
    assert load(closing(receiving(cache.memory, 0, signer)), ticket).error is None
    leases.release(ticket.address, ticket.lease_id)
    assert until(lambda: prefill.step()[0]) == {"request"}


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_many_loads_at_once_are_each_reported_once(closing, transport):
    source, cache = Cache(1, blocks=41, head_bytes=9000), Cache(2, blocks=41, head_bytes=9000)
    prefill, receiver = (
        closing(Prefill([source], SIGNER)),
        closing(receiving(cache.memory, 0, SIGNER, transport=transport)),
    )
    expected = cache.after_load([source], [(block, 41 - block) for block in range(1, 41)])
    for block in range(1, 41):
        start(receiver, prefill.lease([block]), [41 - block], request_id=str(block))
    reported = []
    until(lambda: reported.extend(receiver.take_finished().items()) or len(reported) >= 40)
    assert sorted(int(request_id) for request_id, _ in reported) == list(range(1, 41))
    assert [outcome.error for _, outcome in reported] == [None] * 40
    assert cache.data == expected


def test_a_read_that_comes_before_its_lease_waits_for_it(prefill, receiver):
    start(receiver, prefill.lease([1, 2, 3], step=False))
    until(lambda: prefill.senders[0]._changed._waiters)  # the read has come, and waits
    assert receiver.take_finished() == {}
    prefill.step()
    assert until(receiver.take_finished)["request"].num_bytes == 3 * BLOCK_BYTES


def test_a_step_can_wait_for_a_load_but_never_for_nothing(prefill, receiver):
    (sender,) = prefill.senders
    assert not receiver.linger(600)
    assert not sender.linger(600, most_times=1)
    start(receiver, prefill.lease([1, 2, 3], step=False))
    assert receiver.linger(0.05)
    assert receiver.take_finished() == {}
    prefill.step()
    assert receiver.linger(600)
    assert receiver.take_finished()["request"].error is None


@pytest.mark.parametrize(("moved", "waits"), [([5, 5, 1, 5], 3), ([5] * 20, 10)])
def test_a_step_waits_on_only_while_kv_moves_flat_out(prefill, monkeypatch, moved, waits):
    (sender,), left = prefill.senders, list(moved)

    def wait_for(condition, secs):
        sender._moved_bytes += left.pop(0) << 20

    monkeypatch.setattr(sender._changed, "wait_for", wait_for)
    sender.linger(0.005, most_times=10)
    assert len(moved) - len(left) == waits


def test_a_read_for_a_lease_that_never_comes_is_refused(closing, receiver):
    prefill = closing(Prefill([Cache(1)], SIGNER, stall_secs=0.4))
    assert load(receiver, prefill.lease([1, 2, 3], step=False)).error.reason is Reason.LEASE_GONE


def test_a_released_lease_serves_no_byte(prefill, receiver, cache, leases):
    ticket, before = prefill.lease([1, 2, 3]), bytes(cache.data)
    leases.release(ticket.address, ticket.lease_id)
    assert until(lambda: prefill.step()[0]) == {"request"}
    assert load(receiver, ticket).error.reason is Reason.LEASE_GONE
    assert cache.data == before


def test_a_lease_lives_while_it_is_kept_and_expires_when_it_is_not(closing, receiver, leases):
    prefill = closing(Prefill([Cache(1)], SIGNER, lease_secs=1.5))
    kept = prefill.lease([1, 2, 3], "kept")
    leases.keep(kept.address, kept.lease_id, 1.5)
    for _ in range(2):  # two whole lease times
        forgotten = prefill.lease([4, 5, 6], "forgotten")
        assert until(lambda: prefill.step()[0]) == {"forgotten"}
    assert load(receiver, forgotten).error.reason is Reason.LEASE_GONE
    assert load(receiver, kept).error is None


def test_closing_the_lease_client_releases_what_it_kept(prefill, leases):
    ticket = prefill.lease([1])
    leases.keep(ticket.address, ticket.lease_id, 600)
    leases.close()
    assert until(lambda: prefill.step()[0]) == {"request"}


def test_a_lease_serves_only_its_own_prompt_and_blocks(prefill, receiver, cache):
    ticket, before = prefill.lease([1, 2, 3]), bytes(cache.data)
    other = msgspec.structs.replace(ticket, digest="other")
    assert load(receiver, other).error.reason is Reason.OTHER_PROMPT
    assert load(receiver, ticket, first=1).error.reason is Reason.MALFORMED
    assert cache.data == before


@pytest.mark.parametrize(
    ("fault", "reason"), [("flip", Reason.CHECKSUM), ("cut", Reason.CUT), ("stall", Reason.STALLED)]
)
def test_a_fault_on_the_wire_fails_the_load_and_leaves_no_unchecked_byte(
    closing, prefill, cache, fault, reason
):
    closing(Wire(prefill, fault))
    receiver = closing(receiving(cache.memory, 0, SIGNER, stall_secs=1))
    blank = Cache(0)
    blank.data[:] = bytes(len(blank.data))
    erased = cache.after_load([blank], [(1, 1), (2, 2), (3, 3)])
    assert load(receiver, prefill.lease([1, 2, 3])).error.reason is reason
    assert cache.data == erased


def test_loads_queued_behind_a_silent_engine_fail_together(closing, prefill, cache):
    wire = closing(Wire(prefill, "stall"))
    receiver = closing(receiving(cache.memory, 0, SIGNER, stall_secs=3))
    for number in range(20):
        start(receiver, prefill.lease([1, 2, 3]), request_id=str(number))
    outcomes = {}
    until(lambda: outcomes.update(receiver.take_finished()) or len(outcomes) == 20)
    assert {outcome.error.reason for outcome in outcomes.values()} == {Reason.STALLED}
    assert len(wire.sockets) == 2 * 4


def test_a_slow_link_is_no_stall_however_long_a_chunk_takes(closing, cache):
    source = Cache(1)
    prefill = closing(Prefill([source], SIGNER, stall_secs=1))
    closing(Wire(prefill, "slow"))
    expected = cache.after_load([source], [(1, 1), (2, 2), (3, 3)])
    receiver = closing(receiving(cache.memory, 0, SIGNER, stall_secs=1))
    assert load(receiver, prefill.lease([1, 2, 3])).error is None
    assert cache.data == expected


def test_few_loads_run_at_once_and_silent_ones_hold_up_no_other(closing, cache, monkeypatch):
    monkeypatch.setattr("baton_connector.transfer.load_limiter.MAX_LOADS", 2)
    silent, well = (closing(Prefill([Cache(1)], SIGNER)) for _ in range(2))
    wire = closing(Wire(silent, "stall"))
    patient, brisk = (closing(receiving(cache.memory, 0, SIGNER, secs)) for secs in (600, 4))
    for number in range(4):
        start(patient, silent.lease([1, 2, 3]), request_id=str(number))
    until(lambda: len(wire.sockets) == 2 * 2)
    for number in range(2):
        start(brisk, silent.lease([1, 2, 3]), request_id=str(number))
    until(lambda: len(wire.sockets) == 2 * 4)
    start(brisk, well.lease([1, 2, 3]))
    assert {name: each.error for name, each in until(brisk.take_finished).items()} == {
        "request": None
    }
    assert len(wire.sockets) == 2 * 4


def test_a_cancelled_load_stops_and_is_reported_once(closing, prefill, cache):
    wire = closing(Wire(prefill, "stall"))
    receiver = closing(receiving(cache.memory, 0, SIGNER, stall_secs=600))
    start(receiver, prefill.lease([1, 2, 3]))
    assert wire.reached.wait(30)
    receiver.apply([Cancel("request")])
    assert until(receiver.take_finished)["request"].error.reason is Reason.CUT
    receiver.apply([Cancel("request")])
    assert receiver.take_finished() == {}


def test_a_release_cuts_a_stalled_reader(closing, leases):
    shape = {"head_bytes": 1 << 20, "blocks": 4}  # more than the sockets can buffer
    prefill = closing(Prefill([Cache(1, **shape)], SIGNER, stall_secs=600))
    wire = closing(Wire(prefill, "stall"))
    ticket = prefill.lease([1, 2, 3])
    start(closing(receiving(Cache(2, **shape).memory, 0, SIGNER, stall_secs=600)), ticket)
    assert wire.reached.wait(30)
    leases.release(ticket.address, ticket.lease_id)
    assert until(lambda: prefill.step()[0]) == {"request"}


def test_a_connection_is_reused_and_replaced_unseen_when_it_closes(closing, prefill, receiver):
    wire = closing(Wire(prefill, fault=None))
    for _ in range(2):
        assert load(receiver, prefill.lease([1, 2, 3])).error is None
    assert len(wire.sockets) == 2
    wire.cut()
    assert load(receiver, prefill.lease([1, 2, 3])).error is None


def test_a_restart_at_the_same_address_refuses_old_tickets_and_serves_new_ones(closing, receiver):
    with contextlib.closing(Prefill([Cache(1)], SIGNER)) as first:
        old = first.lease([1, 2, 3])
    second = closing(Prefill([Cache(3)], SIGNER, port=old.port))
    assert load(receiver, old).error.reason is Reason.RESTARTED
    assert load(receiver, second.lease([1, 2, 3])).error is None


def test_a_dead_engine_fails_the_load(closing, cache):
    receiver = closing(receiving(cache.memory, 0, SIGNER, stall_secs=1))
    with contextlib.closing(Prefill([Cache(1)], SIGNER)) as known:
        ticket = known.lease([1, 2, 3])
        assert load(receiver, ticket).error is None
    assert load(receiver, ticket).error.reason is Reason.UNREACHABLE
    stranger = msgspec.structs.replace(ticket, engine_id="never met")
    assert load(receiver, stranger).error.reason is Reason.UNREACHABLE


def test_neither_port_serves_a_peer_with_another_secret(closing, prefill, cache):
    wrong, before = Signer("wrong"), bytes(cache.data)
    receiver = closing(receiving(cache.memory, 0, wrong, stall_secs=1))
    ticket = prefill.lease([1, 2, 3])
    assert load(receiver, ticket).error.reason is Reason.BAD_SIGNATURE
    # Even told where the rank listens, by a control socket that shares its secret, it gets nothing.
    guide = closing(Prefill([], wrong))
    guide.describe_instead(prefill.ranks)
    guided = msgspec.structs.replace(guide.lease([]), lease_id=ticket.lease_id)
    assert load(receiver, guided).error.reason is Reason.BAD_SIGNATURE
    assert cache.data == before


def test_garbage_on_either_port_changes_nothing(prefill, receiver):
    ticket = prefill.lease([1, 2, 3])
    for garbage in (b"GET / HTTP/1.1\r\n\r\n", b"BATON\3", b"BATON\2" + bytes(52)):
        with socket.create_connection(prefill.ranks[0].addresses[0], timeout=30) as sock:
            sock.sendall(garbage)
            with contextlib.suppress(ConnectionResetError):
                while sock.recv(4096):  # its greeting, and then it hangs up
                    pass
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 500
        dealer.connect(f"tcp://{ticket.address}")
        for frames in ([b""], [b"a", b"b"], [b"\x01" + bytes(40)], [bytes(1 << 20)]):
            dealer.send_multipart(frames)
    assert load(receiver, ticket).error is None


@pytest.mark.parametrize(
    ("port", "frame"),
    [
        ("control", b"\1\xff" + bytes(255)),
        ("control", b"\2" + (1 << 40).to_bytes(8, "big")),
        ("data", b"BATON\2" + b"\xff" * 64),
    ],
    ids=["a message with no last part", "a huge request", "a huge read"],
)
def test_a_peer_that_sends_without_end_is_dropped(prefill, receiver, port, frame):
    ticket = prefill.lease([1, 2, 3])
    number = ticket.port if port == "control" else prefill.ranks[0].addresses[0].port
    with socket.create_connection(("127.0.0.1", number), timeout=30) as sock:
        if port == "control":
            sock.sendall(sock.recv(64, socket.MSG_WAITALL))  # its greeting serves as ours
        with pytest.raises(ConnectionError):
            sock.sendall(frame * ((32 << 20) // len(frame)))
    assert load(receiver, ticket).error is None


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_idle_threads_never_wake_and_all_end_at_shutdown(cache, transport):
    earlier = set(threading.enumerate())

    def baton_threads():
        return [thread for thread in threading.enumerate() if thread not in earlier]

    def wake_ups():
        paths = [Path(f"/proc/self/task/{t.native_id}/status") for t in baton_threads()]
        return [line for path in paths for line in path.read_text().split("\n") if "ctxt" in line]

    prefill, leases = Prefill([Cache(1)], SIGNER), lease_client(SIGNER)
    receiver = receiving(cache.memory, 0, SIGNER, transport=transport)
    ticket = prefill.lease([1, 2, 3])
    leases.keep(ticket.address, ticket.lease_id, 0.3)
    assert load(receiver, ticket).error is None
    leases.release(ticket.address, ticket.lease_id)
    until(lambda: prefill.step()[0])
    time.sleep(0.5)
    before = wake_ups()
    time.sleep(1.5)
    assert len(before) >= 8
    assert wake_ups() == before
    for part in (receiver, leases, prefill):
        part.close()
    until(lambda: not baton_threads())

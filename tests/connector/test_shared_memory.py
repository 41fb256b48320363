"""KV through a ring: when it is chosen, what it proves first, and what it leaves behind."""

import errno
import logging
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from baton_connector.ledger.loads import Cancel
from baton_connector.transfer import channel
from baton_connector.transport import shm
from baton_connector.transport.shm import Ring
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import READ, Share, new_nonce
from baton_connector.wire.signing import Signer
from tests.support.caches import Cache, Prefill, lease_client, load, receiving, start
from tests.support.waiting import until

SIGNER = Signer("secret")
SHAPE = {"head_bytes": 80_000, "blocks": 12}  # a block is most of a chunk
MIB = 1 << 20


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(shm, "FOLDER", tmp_path)
    yield tmp_path
    assert not list(tmp_path.glob("baton-*")), "a ring kept its name"


@pytest.fixture
def pair(closing):
    def make(prefill="auto", decode="auto", stall_secs=10):
        source, cache = Cache(1, **SHAPE), Cache(2, **SHAPE)
        sender = closing(Prefill([source], SIGNER, stall_secs=stall_secs, transport=prefill))
        receiver = closing(receiving(cache.memory, 0, SIGNER, stall_secs, decode))

        def cross(count=3):
            blocks = range(1, 1 + count)
            expected = cache.after_load([source], list(zip(blocks, blocks[::-1], strict=True)))
            outcome = load(receiver, sender.lease(blocks), blocks[::-1])
            assert outcome.error or cache.data == expected
            return outcome

        return SimpleNamespace(prefill=sender, receiver=receiver, cache=cache, cross=cross)

    return make


@pytest.fixture
def log(caplog, monkeypatch):
    logger = logging.getLogger("vllm.baton")  # vLLM's loggers do not reach the root
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, logger.name)
    return caplog


def rings(folder):
    """The inode of each mapping. Both ends run in this process."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line.split()[4] for line in lines if f"{folder}/baton-" in line]


def test_one_ring_carries_reads_of_every_length_in_turn(pair, folder):
    cross = pair().cross
    for count in (1, 1, 2, 3, 11, 4, 5, 1, 8, 2):
        outcome = cross(count)
        assert outcome.shared_bytes == outcome.num_bytes == count * 12 * SHAPE["head_bytes"]
    ours, theirs = rings(folder)
    assert ours == theirs
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    ("prefill", "decode", "way"),
    [
        ("auto", "auto", "shm"),
        ("shm", "auto", "shm"),
        ("auto", "shm", "shm"),
        ("tcp", "auto", "tcp"),
        ("auto", "tcp", "tcp"),
        ("tcp", "shm", None),
        ("shm", "tcp", None),
    ],
)
def test_both_engines_settings_decide_the_way(pair, prefill, decode, way):
    outcome = pair(prefill, decode).cross()
    if way is None:
        assert outcome.error.reason is Reason.NO_SHARED_MEMORY
        assert "`transport`" in outcome.error.detail
    else:
        assert outcome.error is None
        assert outcome.shared_bytes == (outcome.num_bytes if way == "shm" else 0)


def nearly_full(monkeypatch):
    status = SimpleNamespace(f_frsize=MIB, f_blocks=64, f_bavail=35)
    monkeypatch.setattr(os, "statvfs", lambda path: status)


def filled_meanwhile(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", refuse)


def no_folder(monkeypatch):
    monkeypatch.setattr(shm, "FOLDER", shm.FOLDER / "missing")


def prefill_finds(change):
    """`change` is done to the ring's file, as the prefill rank sees it."""

    def arrange(monkeypatch):
        def attach(connection, share):
            change(shm.FOLDER / f"baton-{share.name}")
            return shm.attach_ring(connection, share)

        monkeypatch.setattr(channel, "attach_ring", attach)

    return arrange


def replaced(edit):
    def replace(path):
        data = path.read_bytes()
        path.unlink()
        path.touch(0o600)
        path.write_bytes(edit(data))

    return prefill_finds(replace)


@pytest.mark.parametrize("decode", ["auto", "shm"])
@pytest.mark.parametrize(
    ("arrange", "cause"),
    [
        (nearly_full, "only 35 of its 64 MiB are free"),
        (filled_meanwhile, "No space left"),
        (no_folder, "No such file"),
        (prefill_finds(Path.unlink), "No such file"),
        (prefill_finds(lambda path: path.chmod(0o644)), "another user"),
        (replaced(lambda data: bytes(len(data))), "not the peer's ring"),
        (replaced(lambda data: data[:4096]), "not the peer's ring"),
        (replaced(lambda data: data), "writes do not show"),
    ],
    ids=["low", "full", "none", "other host", "open", "other nonce", "short", "a copy"],
)
def test_memory_that_is_not_proved_shared_is_not_used(
    pair, monkeypatch, log, arrange, cause, decode
):
    arrange(monkeypatch)
    cross = pair(decode=decode).cross
    for outcome in (cross(), cross()):
        if decode == "shm":
            assert outcome.error.reason is Reason.NO_SHARED_MEMORY
            assert cause in outcome.error.detail
        else:
            assert (outcome.error, outcome.shared_bytes) == (None, 0)
    assert log.text.count(cause) == (decode == "auto")


@pytest.mark.parametrize("name", ["../" + "a" * 29, "a" * 32 + "\n", ""])
def test_an_offer_names_nothing_but_a_ring(name):
    frame = msgspec.msgpack.encode(Share(new_nonce(), name, 4, 4096))
    with pytest.raises(TransferError, match="name"):
        READ.read(frame)


@pytest.fixture
def at_third_chunk(monkeypatch):
    """Have `fault` send a ring's third chunk. Returns an event that is set when it begins."""

    def arrange(fault):
        send, reached = Ring.send, threading.Event()

        def send_or_fault(ring, buffers):
            if ring._used != 2 or reached.is_set():
                return send(ring, buffers)
            reached.set()
            return fault(ring, bytearray(b"".join(buffers)), send)

        monkeypatch.setattr(Ring, "send", send_or_fault)
        return reached

    return arrange


def flip(ring, data, send):
    data[1000] ^= 1
    send(ring, [memoryview(data)])


def signal_an_old_slot(ring, data, send):
    send(ring, [])


def cut(ring, data, send):
    ring._connection.cut()


def stall(ring, data, send):
    ring._connection.set_limit(600)
    while True:
        ring._connection.receive(1)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (flip, Reason.CHECKSUM),
        (signal_an_old_slot, Reason.CHECKSUM),
        (cut, Reason.CUT),
        (stall, Reason.STALLED),
    ],
)
def test_a_fault_fails_one_load_and_leaves_no_unchecked_byte(pair, at_third_chunk, fault, reason):
    engines, blank = pair(stall_secs=1), Cache(0, **SHAPE)
    blank.data[:] = bytes(len(blank.data))
    erased = engines.cache.after_load([blank], [(block, block) for block in range(1, 9)])
    at_third_chunk(fault)
    assert engines.cross(8).error.reason is reason
    assert engines.cache.data == erased
    assert engines.cross(8).shared_bytes


def test_a_cancelled_load_frees_its_ring_and_its_blocks(pair, at_third_chunk, closing, folder):
    engines, reached = pair(stall_secs=600), at_third_chunk(stall)
    ticket = engines.prefill.lease(range(1, 9))
    start(engines.receiver, ticket, range(1, 9))
    assert reached.wait(30)
    engines.receiver.apply([Cancel("request")])
    assert until(engines.receiver.take_finished)["request"].error.reason is Reason.CUT
    closing(lease_client(SIGNER)).release(ticket.address, ticket.lease_id)
    assert until(lambda: engines.prefill.step()[0]) == {"request"}
    until(lambda: not rings(folder))


def test_rings_of_engines_that_have_gone_do_not_pile_up(pair, folder):
    engines = pair()
    for _ in range(5):
        prefill = Prefill([Cache(1, **SHAPE)], SIGNER)
        assert load(engines.receiver, prefill.lease([1, 2, 3])).shared_bytes
        prefill.close()
    assert len(rings(folder)) == 1
    engines.receiver.close()
    assert not rings(folder)

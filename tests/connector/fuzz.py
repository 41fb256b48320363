"""Fuzzes the ticket and frame readers, which may raise nothing but `TransferError`. Not for CI.

    .venv/bin/pip install atheris
    .venv/bin/python -m tests.connector.fuzz -max_total_time=600

Keep each input that it finds as a case in `test_ticket.py` or `test_encryption.py`.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import atheris
import msgspec

with atheris.instrument_imports(include=["baton_connector"]):
    from baton_connector.layout.plan import plan_reads
    from baton_connector.ledger.leases import Open
    from baton_connector.transfer.parts import Part, Parts
    from baton_connector.transport.session import MAX_FRAME_BYTES, Session
    from baton_connector.wire import messages as wire
    from baton_connector.wire import ticket as tickets
    from baton_connector.wire.address import Address
    from baton_connector.wire.failure import TransferError
    from baton_connector.wire.signing import NO_SECRET, Signer
    from tests.support.caches import GROUPS, Cache
    from tests.support.wires import Pipe

LEASE = Open("ab" * 16, "request", "digest", ((0, 2, 3),), 40)
MEMORY = Cache(0, head_bytes=16).memory
SIGNER, GREETING = Signer("secret"), b"BATON\2" + bytes(32)
SENT, KV = (wire.Accept(8), wire.Pending(), wire.Refuse("cut", "detail")), b"some KV."


def read_ticket(data):
    try:
        params = json.loads(data)  # as vLLM's server does
    except (ValueError, RecursionError):
        return
    tickets.carries_ticket(params)
    tickets.requested_lease_id(params)
    tickets.control_address(params)
    tickets.read_ticket(params, NO_SECRET)


def serve_read(frame):
    if not isinstance(read := wire.READ.read(frame), wire.Read):
        return
    with MEMORY.read_parts(read.chunk_bytes) as reading:
        parts = Parts(read, GROUPS, MEMORY, reading)
        parts.advance(LEASE, LEASE.num_tokens)
        if isinstance(part := parts.take(), Part):
            chunks = reading.chunks(part.selection)
            assert part.num_bytes == sum(len(view) for chunk in chunks for view in chunk)


def plan(frame):
    ranks = getattr(wire.DESCRIPTION.read(frame), "ranks", ())
    plan_reads(MEMORY.layers, ranks, 0)


def greeted(greeting, dials):
    """A session whose random bytes are zeros, so that an input does the same at every run."""
    pipe = Pipe()
    pipe.other, pipe.waits, pipe.unread = Pipe(), False, bytearray(greeting)
    with mock.patch("secrets.token_bytes", bytes):
        return Session(pipe, SIGNER, "kv", dials)


def genuine_stream():
    session = greeted(GREETING, dials=False)
    for message in SENT:
        session.send(message)
        session.send_chunks([[memoryview(KV)]], bytes(16))
    return bytes(session.connection.other.unread)


def read_stream(data):
    """Whatever passes must be what the genuine stream has in that place."""
    session = greeted(data, dials=True)
    for message in (*SENT, None):
        assert session.receive(wire.PROGRESS) == message
        session.receive_chunks([[memoryview(kv := bytearray(len(KV)))]], bytes(16))
        assert kv == KV


def read_sealed(data):
    """As from an engine that has the secret: any length, then any message."""
    sender = greeted(GREETING, dials=False)
    for kind, plain in ((b"length", data[:4].rjust(4, b"\0")), (b"message", data[4:])):
        record = memoryview(bytearray(len(plain) + 16))
        sender._outgoing.seal(b"secret", [memoryview(plain)], record, kind)
        sender.connection.send([record])
    if not 1 << 16 < int.from_bytes(data[:4], "big") <= MAX_FRAME_BYTES:  # those only take time
        greeted(sender.connection.other.unread, dials=True).receive(wire.FROM_ENGINE)


def read_anyhow(data):
    readers = (wire.FROM_ENGINE, wire.LENT, wire.HELLO, wire.PROGRESS)
    for read in (
        *(read_ticket, read_stream, read_sealed, serve_read, plan, wire.CONTROL.unsigned),
        *(reader.read for reader in readers),
    ):
        with contextlib.suppress(TransferError):
            read(data)


def seeds():
    nonce, pieces = bytes(16), (wire.Piece("layer.0", 1, 2),)
    for message in (
        wire.Read(nonce, LEASE.lease_id, LEASE.digest, pieces, ((1, 3),), 4096, 40),
        wire.Description("engine", (wire.RankInfo("rank", (Address("::1", 1),), MEMORY.layers),)),
        wire.Hello("rank", nonce),
        wire.Share(nonce, "ab" * 16, 4, 4096),
        wire.Refuse("cut", "detail"),
        wire.Wanted(LEASE.lease_id, bytes(16), "salt", None, (("hash", 0, 1),), 1, 100),
        wire.Renew(LEASE.lease_id),
    ):
        body = msgspec.msgpack.encode(message)
        yield from (body, len(body).to_bytes(4, "big") + body, wire.seal(message))
    yield genuine_stream()
    ticket = tickets.Ticket("engine", "::1", 1, LEASE.lease_id, 100, "digest", {"dtype": "half"})
    for params in (tickets.write_ticket(ticket, NO_SECRET), tickets.ask_for_ticket(LEASE.lease_id)):
        yield json.dumps(params).encode()


if __name__ == "__main__":
    corpus = tempfile.mkdtemp(prefix="baton-fuzz-")
    for number, seed in enumerate(seeds()):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup([*sys.argv, f"-artifact_prefix={corpus}/", corpus], read_anyhow)
    atheris.Fuzz()

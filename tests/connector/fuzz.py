"""Fuzzes the ticket and frame readers, which may raise nothing but `TransferError`. Not for CI.

    .venv/bin/pip install atheris
    .venv/bin/python -m tests.connector.fuzz -max_total_time=600

Keep each input that it finds as a case in `test_ticket.py`.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["baton_connector"]):
    from baton_connector.layout.plan import plan_reads
    from baton_connector.ledger.leases import Open
    from baton_connector.transfer.parts import Part, Parts
    from baton_connector.wire import messages as wire
    from baton_connector.wire import ticket as tickets
    from baton_connector.wire.failure import TransferError
    from baton_connector.wire.signing import NO_SECRET
    from tests.support.caches import GROUPS, Cache

LEASE = Open("ab" * 16, "request", "digest", ((0, 2, 3),), 40)
MEMORY = Cache(0, head_bytes=16).memory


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
    if not isinstance(read := wire.READ.signed(frame, NO_SECRET, b""), wire.Read):
        return
    with MEMORY.read_parts(read.chunk_bytes) as reading:
        parts = Parts(read, GROUPS, MEMORY, reading)
        parts.advance(LEASE, LEASE.num_tokens)
        if isinstance(part := parts.take(), Part):
            chunks = reading.chunks(part.selection)
            assert part.num_bytes == sum(len(view) for chunk in chunks for view in chunk)


def plan(frame):
    plan_reads(MEMORY.layers, wire.DESCRIPTION.unsigned(frame).ranks, 0)


def read_anyhow(data):
    frame = bytes([wire.WIRE_VERSION]) + bytes(32) + data
    readers = (serve_read, plan, wire.CONTROL.unsigned, wire.HELLO.unsigned, wire.VERDICT.unsigned)
    for read, given in [(read_ticket, data), *((reader, frame) for reader in readers)]:
        with contextlib.suppress(TransferError):
            read(given)


def seeds():
    nonce, pieces = bytes(16), (wire.Piece("layer.0", 1, 2),)
    for message in (
        wire.Read(nonce, LEASE.lease_id, LEASE.digest, pieces, ((1, 3),), 4096, 40),
        wire.Description("engine", (wire.RankInfo("rank", "::1", 1, MEMORY.layers),)),
        wire.Hello("rank", nonce),
        wire.Share(nonce, "ab" * 16, 4, 4096),
        wire.Refuse("cut", "detail"),
        wire.Renew(LEASE.lease_id),
    ):
        yield wire.seal(message)[33:]
    ticket = tickets.Ticket("engine", "::1", 1, LEASE.lease_id, 100, "digest", {"dtype": "half"})
    for params in (tickets.write_ticket(ticket, NO_SECRET), tickets.ask_for_ticket(LEASE.lease_id)):
        yield json.dumps(params).encode()


if __name__ == "__main__":
    corpus = tempfile.mkdtemp(prefix="baton-fuzz-")
    for number, seed in enumerate(seeds()):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup([*sys.argv, f"-artifact_prefix={corpus}/", corpus], read_anyhow)
    atheris.Fuzz()

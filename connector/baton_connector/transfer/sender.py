"""One prefill rank's data port: serves KV, and only under a live lease."""

import contextlib
import logging
import secrets
import threading
from collections.abc import Iterable

from baton_connector.layout.pages import Selection
from baton_connector.ledger.holds import Holds
from baton_connector.ledger.leases import Close, Open
from baton_connector.memory.base import KVMemory
from baton_connector.settings import Transport
from baton_connector.transfer.sharing import HOW_TO_SHARE, join_ring
from baton_connector.transport.chunks import send_chunks
from baton_connector.transport.shm import Ring
from baton_connector.transport.tcp import Connection, Listener
from baton_connector.wire.address import Address
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import (
    READ,
    Accept,
    Hello,
    RankInfo,
    Read,
    Refuse,
    new_nonce,
    seal,
)
from baton_connector.wire.signing import Signer

logger = logging.getLogger("vllm.baton")

STALL_SECS = 10.0
_IDLE_SECS = 60.0


class Sender:
    def __init__(
        self,
        memory: KVMemory,
        address: Address,
        advertised_host: str,
        signer: Signer,
        stall_secs: float = STALL_SECS,
        transport: Transport = "tcp",
    ) -> None:
        self._transport = transport
        self._memory = memory
        self._signer = signer
        self._stall_secs = stall_secs
        self._changed = threading.Condition()
        self._holds = Holds[Connection]()
        self._sent_bytes = 0
        self._closed = False
        self._rank_id = secrets.token_hex(8)
        self._listener = Listener(address, self._serve, stall_secs)
        self.info = RankInfo(self._rank_id, advertised_host, self._listener.port, memory.layers)

    def apply(self, orders: Iterable[Open | Close]) -> None:
        with self._changed:
            for order in orders:
                if isinstance(order, Open):
                    self._holds.open(order)
                    self._changed.notify_all()
                else:
                    for reader in self._holds.close(order.lease_id):
                        reader.cut()

    def linger(self, secs: float) -> bool:
        """Wait so long for the reads in progress to end. False if there are none."""
        with self._changed:
            was_reading = self._holds.has_readers
            self._changed.wait_for(lambda: not self._holds.has_readers, secs)
            return was_reading

    def take_finished(self) -> tuple[set[str], int]:
        """The requests whose blocks may be freed, and the bytes sent, since the last call."""
        with self._changed:
            sent_bytes, self._sent_bytes = self._sent_bytes, 0
            return self._holds.take_finished(), sent_bytes

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._listener.close()

    def _serve(self, connection: Connection) -> None:
        hello, ring = Hello(self._rank_id, new_nonce(), self._transport != "tcp"), None
        try:
            connection.send_frame(seal(hello))
            while True:
                request = READ.signed(connection.receive_frame(), self._signer, hello.nonce)
                connection.set_limit(self._stall_secs)
                if isinstance(request, Read):
                    self._answer(connection, request, ring if request.by_ring else None)
                elif hello.shares_memory and ring is None:
                    ring = join_ring(connection, hello, self._signer, request)
                else:
                    raise TransferError(Reason.MALFORMED, "a ring was not asked for")
                # Only a peer that has proved itself may keep a connection idle for long.
                connection.set_limit(_IDLE_SECS)
                if ring:
                    ring.settle()
        except TransferError as error:
            logger.debug("a KV connection ended: %s", error)
        finally:
            if ring:
                ring.close()

    def _answer(self, connection: Connection, read: Read, ring: Ring | None) -> None:
        if ring is None and (read.by_ring or self._transport == "shm"):
            detail = f"the prefill engine needs a ring for this read; {HOW_TO_SHARE}"
            self._refuse(connection, read, TransferError(Reason.NO_SHARED_MEMORY, detail))
            return
        with self._changed:
            # A ticket leaves with a step's output and its lease comes with the next step's input,
            # so a quick reader can be early. It must hear a verdict before it gives up.
            self._changed.wait_for(
                lambda: self._closed or self._holds.knows(read.lease_id), self._stall_secs / 2
            )
            lease = self._holds.begin_read(read.lease_id, connection)
        if lease is None:
            error = TransferError(Reason.LEASE_GONE, "the lease has expired or was already used")
            self._refuse(connection, read, error)
            return
        sent_bytes = 0
        try:
            sent_bytes = self._send(connection, read, lease, ring)
        finally:
            with self._changed:
                self._holds.end_read(connection)
                self._sent_bytes += sent_bytes
                self._changed.notify_all()

    def _send(self, connection: Connection, read: Read, lease: Open, ring: Ring | None) -> int:
        try:
            selection = _select(read, lease)
            num_bytes = self._memory.measure(selection)
        except TransferError as error:
            self._refuse(connection, read, error)
            return 0
        connection.send_frame(seal(Accept(num_bytes), self._signer, read.nonce))
        with contextlib.closing(self._memory.read(selection, read.chunk_bytes)) as chunks:
            send_chunks(ring or connection, chunks, read.nonce)
        return num_bytes

    def _refuse(self, connection: Connection, read: Read, error: TransferError) -> None:
        connection.send_frame(seal(Refuse.of(error), self._signer, read.nonce))


def _select(read: Read, lease: Open) -> Selection:
    """Readers name places in the prompt, never block ids, so they cannot reach past their lease."""
    if read.digest != lease.digest:
        raise TransferError(Reason.OTHER_PROMPT, "the lease holds the KV of another prompt")
    if read.num_tokens not in (0, lease.num_tokens):
        raise TransferError(
            Reason.OTHER_PROMPT,
            f"the lease holds the cache after {lease.num_tokens} tokens, not {read.num_tokens}; "
            "ask the prefill engine for one token, and end the prompt with text",
        )
    if len(read.positions) != len(lease.block_ids):
        raise TransferError(Reason.MALFORMED, "the read and the lease differ in cache groups")
    block_ids = []
    for (start, stop), held in zip(read.positions, lease.block_ids, strict=True):
        if not start <= stop <= len(held):
            raise TransferError(
                Reason.MALFORMED, f"blocks {start} to {stop} lie outside a lease of {len(held)}"
            )
        block_ids.append(held[start:stop])
    return Selection(read.pieces, block_ids, read.num_tokens)

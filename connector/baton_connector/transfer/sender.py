"""One prefill rank's KV ports: serve KV, and only under a live lease."""

import contextlib
import logging
import secrets
import threading
from collections.abc import Iterable, Sequence

from baton_connector.layout.groups import Group
from baton_connector.ledger.holds import Holds
from baton_connector.ledger.leases import Grow, Open, Order
from baton_connector.memory.base import Chunks, KVMemory
from baton_connector.transfer.channel import HOW_TO_SHARE, Channel, join_ring
from baton_connector.transfer.options import Options
from baton_connector.transfer.parts import Parts
from baton_connector.transport.session import Session
from baton_connector.transport.shm import Ring
from baton_connector.transport.tcp import Connection, Listener
from baton_connector.wire.address import Address, Endpoint
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import (
    READ,
    Accept,
    Hello,
    Pending,
    RankInfo,
    Read,
    Refuse,
    new_nonce,
)

logger = logging.getLogger("vllm.baton")

_IDLE_SECS = 60.0
_CPU_BOUND_BYTES_PER_SEC = 400e6
_HEARTBEATS = 4  # sent in each stall limit, to a peer that waits for the prefill
# An early ticket leaves when its step is scheduled, and the steps before that one can be long.
_HEARTBEATS_FOR_LEASE = 24


class Sender:
    def __init__(
        self,
        memory: KVMemory,
        endpoints: Sequence[Endpoint],
        options: Options,
        groups: Sequence[Group],
    ) -> None:
        self._groups = groups
        self._memory = memory
        self._options = options
        self._stall_secs = options.stall_secs
        self._changed = threading.Condition()
        self._holds = Holds[Connection]()
        self._reads: dict[Connection, Parts] = {}
        self._sent_bytes = 0  # by complete reads
        self._moved_bytes = 0  # roughly, by all
        self._closed = False
        self._rank_id = secrets.token_hex(8)
        self._listeners: list[Listener] = []
        addresses = []
        try:
            for endpoint in endpoints:
                self._listeners.append(Listener(endpoint.listen, self._serve, self._stall_secs))
                addresses.append(Address(endpoint.told_host, self._listeners[-1].port))
        except OSError:
            self.close()
            raise
        self.info = RankInfo(self._rank_id, tuple(addresses), memory.layers, options.connections)

    @property
    def is_computing(self) -> bool:
        """Whether the last step's forward pass has written KV for an early lease."""
        return self._holds.is_computing

    def apply(self, orders: Iterable[Order]) -> None:
        """Begin a step, after the last one has run and before this one writes to the cache."""
        with self._changed:
            self._holds.end_step()
            for order in orders:
                if isinstance(order, Open):
                    self._holds.open(order)
                elif isinstance(order, Grow):
                    self._holds.grow(order)
                else:
                    for connection in self._holds.close(order.lease_id):
                        connection.cut()
                        if (parts := self._reads.pop(connection, None)) is not None:
                            parts.reading.stop()
            for connection, parts in self._reads.items():
                parts.advance(*self._holds.progress(connection))
            self._changed.notify_all()
            # Those reads have been cut, so they end at once.
            self._changed.wait_for(lambda: not self._holds.has_cut_early_reads)

    def linger(self, secs: float, most_times: int) -> bool:
        """Wait up to `secs` for the reads in progress to end. False if there are none.

        It waits again while they move so fast that the processor limits them, and not the link.
        """
        with self._changed:
            was_reading = self._holds.has_reads
            for _ in range(most_times):
                earlier = self._moved_bytes
                has_ended = self._changed.wait_for(lambda: not self._holds.has_reads, secs)
                if has_ended or self._moved_bytes - earlier < _CPU_BOUND_BYTES_PER_SEC * secs:
                    break
            return was_reading

    def take_finished(self) -> tuple[set[str], int]:
        """Return the requests whose blocks may be freed, and the bytes sent, since last asked."""
        with self._changed:
            sent_bytes, self._sent_bytes = self._sent_bytes, 0
            return self._holds.take_finished(), sent_bytes

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for listener in self._listeners:
            listener.close()

    def _serve(self, connection: Connection) -> None:
        try:
            session = Session(connection, self._options.signer, "kv", dials=False)
            with session.explaining():
                self._serve_reads(session)
        except TransferError as error:
            logger.debug("a KV connection ended: %s", error)

    def _serve_reads(self, session: Session) -> None:
        options, connection, ring = self._options, session.connection, None
        hello = Hello(self._rank_id, new_nonce(), options.transport != "tcp", options.allows_clear)
        try:
            session.send(hello)
            while True:
                request = session.receive(READ)
                connection.set_limit(self._stall_secs)
                if isinstance(request, Read):
                    self._answer(session, request, ring if request.by_ring else None)
                elif hello.shares_memory and ring is None:
                    ring = join_ring(session, hello, request)
                else:
                    raise TransferError(Reason.MALFORMED, "a ring was not asked for")
                # Only a peer that has proved itself may keep a connection idle for long.
                connection.set_limit(_IDLE_SECS)
                if ring:
                    ring.settle()
                if isinstance(request, Read) and any(each.is_crowded for each in self._listeners):
                    return
        finally:
            if ring:
                ring.close()

    def _answer(self, session: Session, read: Read, ring: Ring | None) -> None:
        connection = session.connection
        if ring is None and (read.by_ring or self._options.transport == "shm"):
            detail = f"the prefill engine needs a ring for this read; {HOW_TO_SHARE}"
            session.send(Refuse(Reason.NO_SHARED_MEMORY.value, detail))
            return
        if read.in_clear and not self._options.allows_clear:
            session.send(Refuse(Reason.MALFORMED.value, "this engine sends KV only encrypted"))
            return
        self._await_lease(session, read)
        with self._memory.read_parts(read.chunk_bytes) as reading:
            with self._changed:
                if lease := self._holds.begin_read(read.lease_id, connection, read.follows):
                    parts = Parts(read, self._groups, self._memory, reading)
                    parts.advance(*self._holds.progress(connection))  # from now on, `apply` does
                    self._reads[connection] = parts
            if lease is None:
                detail = "the lease has expired or was already used"
                session.send(Refuse(Reason.LEASE_GONE.value, detail))
                return
            try:
                with contextlib.closing(self._chunks(session, read, parts)) as chunks:
                    Channel(session, ring, read.in_clear).carrier.send_chunks(chunks, read.nonce)
            finally:
                with self._changed:
                    reading.stop()
                    self._reads.pop(connection, None)
                    self._holds.end_read(connection)
                    self._changed.notify_all()

    def _await_lease(self, session: Session, read: Read) -> None:
        """Wait for a read's lease, which comes with the next step and can trail its ticket."""

        def is_known(limit_secs: float) -> bool:
            with self._changed:
                return self._changed.wait_for(
                    lambda: self._closed or self._holds.knows(read.lease_id, read.follows),
                    limit_secs,
                )

        if not read.follows:
            is_known(self._stall_secs / 2)  # the peer must get a verdict before it gives up
            return
        for _ in range(_HEARTBEATS_FOR_LEASE):
            if is_known(self._stall_secs / _HEARTBEATS):
                return
            session.send(Pending())

    def _chunks(self, session: Session, read: Read, parts: Parts) -> Chunks:
        """Yield each part's chunks, after sending the verdict for that part."""

        def is_cut() -> bool:
            return self._closed or session.connection not in self._reads

        num_bytes, is_over = 0, False
        while not is_over:
            with self._changed:
                self._changed.wait_for(
                    lambda: parts.has_next or is_cut(), self._stall_secs / _HEARTBEATS
                )
                if is_cut():
                    raise TransferError(Reason.CUT, "the lease has ended")
                part = parts.take()
            if isinstance(part, TransferError):
                session.send(Refuse.of(part))
                return
            if part is None:
                session.send(Pending())
                continue
            session.send(Accept(part.num_bytes, part.selection.num_tokens))
            with contextlib.closing(parts.reading.chunks(part.selection)) as chunks:
                for chunk in chunks:
                    yield chunk
                    self._moved_bytes += read.chunk_bytes
            num_bytes, is_over = num_bytes + part.num_bytes, part.is_last
        with self._changed:
            self._sent_bytes += num_bytes

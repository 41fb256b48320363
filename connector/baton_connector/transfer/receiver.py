"""One decode rank's loads: each runs on its own thread, so the engine's steps never wait."""

import contextlib
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable

from baton_connector.layout.pages import Selection
from baton_connector.ledger.loads import Cancel, Outcome, Start
from baton_connector.memory.base import KVMemory
from baton_connector.settings import Transport
from baton_connector.transfer.peer import Channel, Peer
from baton_connector.transfer.sender import STALL_SECS
from baton_connector.transfer.traffic import Traffic
from baton_connector.transport.chunks import CHUNK_BYTES, receive_chunks
from baton_connector.transport.tcp import Connection
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import VERDICT, Piece, RankInfo, Read, Refuse, new_nonce, seal
from baton_connector.wire.signing import Signer
from baton_connector.wire.ticket import Ticket

logger = logging.getLogger("vllm.baton")

_MAX_PEERS = 256


class Receiver:
    def __init__(
        self,
        memory: KVMemory,
        rank: int,
        signer: Signer,
        stall_secs: float = STALL_SECS,
        transport: Transport = "tcp",
    ) -> None:
        self._transport = transport
        self._memory = memory
        self._rank = rank
        self._signer = signer
        self._stall_secs = stall_secs
        self._peers: OrderedDict[str, Peer] = OrderedDict()
        self._traffic = Traffic(quiet_secs=stall_secs / 4)
        self._changed = threading.Condition()
        self._pulls: dict[str, _Pull] = {}
        self._finished: dict[str, Outcome] = {}

    def apply(self, orders: Iterable[Start | Cancel]) -> None:
        for order in orders:
            if isinstance(order, Start):
                self._start(order)
            elif (pull := self._pulls.get(order.request_id)) is not None:
                pull.cancel()

    def linger(self, secs: float) -> bool:
        """Wait so long for a load to end. False if none is in progress or yet to be reported."""
        with self._changed:
            self._changed.wait_for(lambda: self._finished or not self._pulls, secs)
            return bool(self._pulls or self._finished)

    def take_finished(self) -> dict[str, Outcome]:
        """Each started load appears exactly once, after its last write to the cache."""
        with self._changed:
            finished, self._finished = self._finished, {}
            return finished

    def close(self) -> None:
        with self._changed:
            for pull in self._pulls.values():
                pull.cancel()
            # A pull that is still dialling cannot be cut, but it will not write either.
            self._changed.wait_for(lambda: not self._pulls, timeout=1.0)
        for peer in self._peers.values():
            peer.close()

    def _start(self, order: Start) -> None:
        pull = _Pull(order, self._peer(order.ticket), self._memory, self._rank, self._signer)
        with self._changed:
            self._pulls[order.request_id] = pull
        try:
            threading.Thread(
                target=lambda: self._finish(order, pull.run(self._traffic)),
                name="baton-load",
                daemon=True,
            ).start()
        except RuntimeError as error:
            self._finish(order, Outcome(error=TransferError(Reason.INTERNAL, str(error))))

    def _finish(self, order: Start, outcome: Outcome) -> None:
        with self._changed:
            del self._pulls[order.request_id]
            self._finished[order.request_id] = outcome
            self._changed.notify_all()

    def _peer(self, ticket: Ticket) -> Peer:
        key = f"{ticket.engine_id}@{ticket.address}"
        if key not in self._peers:
            for peer in self._peers.values():  # the new one may replace any of them
                peer.drop_ended()
            self._peers[key] = Peer(
                ticket.engine_id, ticket.address, self._signer, self._stall_secs, self._transport
            )
            if len(self._peers) > _MAX_PEERS:
                self._peers.popitem(last=False)[1].close()
        self._peers.move_to_end(key)
        return self._peers[key]


class _Pull:
    """One load on one rank: a read from each prefill rank that holds some of its heads."""

    def __init__(
        self, order: Start, peer: Peer, memory: KVMemory, rank: int, signer: Signer
    ) -> None:
        self._order = order
        self._peer = peer
        self._memory = memory
        self._rank = rank
        self._signer = signer
        self._lock = threading.Lock()
        self.is_cancelled = False
        self._connection: Connection | None = None
        self._accepted = False
        self._shared_bytes = 0

    @property
    def moved_at(self) -> float:
        return connection.moved_at if (connection := self._connection) else 0.0

    def cancel(self) -> None:
        with self._lock:
            self.is_cancelled = True
            if self._connection is not None:
                self._connection.cut()

    def run(self, traffic: Traffic) -> Outcome:
        started = time.monotonic()
        try:
            with self._peer.turn(), traffic.turn(self):
                self._use(None)
                plan = self._peer.plan(self._memory.layers, self._rank)
                num_bytes = sum(self._read_rank(rank, pieces) for rank, pieces in plan)
        except TransferError as error:
            return Outcome(error=error)
        except Exception as error:  # unreported, the request would wait for ever
            logger.exception("a KV load failed unexpectedly")
            return Outcome(error=TransferError(Reason.INTERNAL, repr(error)))
        return Outcome(num_bytes, time.monotonic() - started, shared_bytes=self._shared_bytes)

    def _read_rank(self, rank: RankInfo, pieces: tuple[Piece, ...]) -> int:
        while (idle := self._peer.take_idle(rank)) is not None:
            try:
                return self._read_over(idle, rank, pieces)
            except TransferError as error:
                # The other end closes connections that idle for long; that is no failure.
                if error.reason is not Reason.CUT or self._accepted or self.is_cancelled:
                    raise
        return self._read_over(self._peer.connect(rank), rank, pieces)

    def _read_over(self, channel: Channel, rank: RankInfo, pieces: tuple[Piece, ...]) -> int:
        try:
            self._use(channel.connection)
            num_bytes = self._read(channel, pieces)
            self._use(None)
        except BaseException:
            channel.close()
            raise
        self._shared_bytes += num_bytes if channel.ring else 0
        self._peer.put_idle(rank, channel)
        return num_bytes

    def _read(self, channel: Channel, pieces: tuple[Piece, ...]) -> int:
        self._accepted = False
        order, (connection, their_nonce, ring) = self._order, channel
        selection = Selection(pieces, order.block_ids, order.num_tokens)
        num_bytes = self._memory.measure(selection)
        positions = tuple(
            (first, first + len(block_ids))
            for first, block_ids in zip(order.first_positions, order.block_ids, strict=True)
        )
        ticket, nonce = order.ticket, new_nonce()
        read = Read(
            nonce,
            ticket.lease_id,
            ticket.digest,
            pieces,
            positions,
            CHUNK_BYTES,
            order.num_tokens,
            by_ring=ring is not None,
        )
        connection.send_frame(seal(read, self._signer, their_nonce))
        verdict = VERDICT.signed(connection.receive_frame(), self._signer, nonce)
        if isinstance(verdict, Refuse):
            raise verdict.as_error()
        if verdict.num_bytes != num_bytes:
            raise TransferError(
                Reason.MALFORMED, f"the peer offers {verdict.num_bytes} bytes, not {num_bytes}"
            )
        self._accepted = True
        try:
            with contextlib.closing(self._memory.write(selection, CHUNK_BYTES)) as chunks:
                receive_chunks(ring or connection, chunks, nonce)
        except BaseException:
            self._memory.erase_unchecked(selection)
            raise
        return num_bytes

    def _use(self, connection: Connection | None) -> None:
        """Name the connection that `cancel` is to cut, unless it has been called already."""
        with self._lock:
            if self.is_cancelled:
                raise TransferError(Reason.CUT, "the load was cancelled")
            self._connection = connection

"""One load on one decode rank, from each prefill rank that holds some of its heads.

A large load is cut into stripes, each with a connection and a thread at both ends. One thread can
encrypt and send only about 12 Gbit/s, and one connection uses only one link.
"""

import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass

from baton_connector.layout.groups import Group
from baton_connector.layout.pages import Selection
from baton_connector.layout.stripes import cut_into_stripes
from baton_connector.ledger.loads import Outcome, Start
from baton_connector.memory.base import KVMemory
from baton_connector.transfer.channel import Channel
from baton_connector.transfer.load_limiter import MAX_LOADS, LoadLimiter
from baton_connector.transfer.options import Options
from baton_connector.transfer.peer import Peer
from baton_connector.transfer.rank_read import RankRead
from baton_connector.transport.chunks import CHUNK_BYTES
from baton_connector.transport.tcp import Connection
from baton_connector.wire.address import Address
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import Piece, RankInfo

logger = logging.getLogger("vllm.baton")

# If a prefill ends halfway, the proxy cancels the load and runs the prefill elsewhere. A failure
# that was reported first would start a recompute, and stall this engine's streams. So it is kept
# back for so long. The proxy takes about 15 s to notice a frozen engine.
GRACE_SECS = {
    **dict.fromkeys((Reason.CUT, Reason.UNREACHABLE, Reason.RESTARTED, Reason.LEASE_GONE), 2.0),
    Reason.STALLED: 10.0,
}
MIN_STRIPE_BYTES = 4 << 20  # a few milliseconds of a thread's work, which repay starting it


@dataclass
class _Stripe:
    rank: RankInfo
    address: Address
    read: RankRead


class Pull:
    def __init__(
        self,
        order: Start,
        peer: Peer,
        memory: KVMemory,
        groups: Sequence[Group],
        rank: int,
        options: Options,
    ) -> None:
        self._order = order
        self._peer = peer
        self._memory = memory
        self._groups = groups
        self._rank = rank
        self._options = options
        self._lock = threading.Lock()
        self._cancelled = threading.Event()
        self._is_stopped = False  # by `cancel`, or as one of its reads has failed
        self._connections: set[Connection] = set()
        self._reads: list[RankRead] = []

    @property
    def is_cancelled(self) -> bool:
        return self._cancelled.is_set()

    @property
    def moved_at(self) -> float:
        return max((connection.moved_at for connection in [*self._connections]), default=0.0)

    @property
    def awaits_prefill(self) -> bool:
        return bool(self._reads) and all(read.awaits_prefill for read in self._reads)

    @property
    def _prefill_has_ended(self) -> bool:
        return bool(self._reads) and all(read.has_last for read in self._reads)

    def cancel(self) -> None:
        self._cancelled.set()
        self._stop_reads()

    def run(self, limiter: LoadLimiter) -> Outcome:
        started = time.monotonic()
        try:
            with self._peer.turn(), limiter.turn(self) as num_others:
                self._check_wanted()
                self._read_all(self._stripes(num_others))
        except TransferError as error:
            if self._order.ticket.is_early and not self._prefill_has_ended:
                self._cancelled.wait(GRACE_SECS.get(error.reason, 0))
            return Outcome(error=error)
        except Exception as error:  # unreported, the request would wait for ever
            logger.exception("a KV load failed unexpectedly")
            return Outcome(error=TransferError(Reason.INTERNAL, repr(error)))
        self._memory.note_load_ended()
        reads = self._reads
        return Outcome(
            sum(read.num_bytes for read in reads),
            time.monotonic() - started - min((read.waited_secs for read in reads), default=0),
            shared_bytes=sum(read.num_bytes for read in reads if read.by_ring),
            early_bytes=sum(read.early_bytes for read in reads),
            link_secs=max((read.link_secs for read in reads), default=0.0),
        )

    def _stripes(self, num_others: int) -> list[_Stripe]:
        """Share this rank's connections among the loads that are moving, and the prefill ranks."""
        plan = self._peer.plan(self._memory.layers, self._rank)
        wanted = self._options.connections // ((1 + num_others) * len(plan) or 1)
        # Each stripe needs room for a chunk, or both ends could wait for different stripes.
        most = self._memory.room_bytes // (CHUNK_BYTES * MAX_LOADS * len(plan) or 1)
        return [each for rank, pieces in plan for each in self._cut(rank, pieces, wanted, most)]

    def _cut(
        self, rank: RankInfo, pieces: Sequence[Piece], wanted: int, most: int
    ) -> Iterator[_Stripe]:
        order, memory, links = self._order, self._memory, self._peer.links(rank)
        self._peer.retry_links(rank)
        sizes = {
            p: memory.measure(Selection([p], order.block_ids, order.num_tokens)) for p in pieces
        }
        count = max(min(wanted, rank.connections), len(links.usable()))
        count = min(count, most, sum(sizes.values()) // MIN_STRIPE_BYTES)
        addresses, shares = zip(*links.share_out(max(1, count)), strict=True)
        for address, some in zip(addresses, cut_into_stripes(sizes, shares), strict=False):
            yield _Stripe(rank, address, RankRead(order, some, memory, self._groups))

    def _read_all(self, stripes: Sequence[_Stripe]) -> None:
        self._reads = [stripe.read for stripe in stripes]
        if len(stripes) <= 1:
            for stripe in stripes:
                self._read(stripe)
            return
        with ThreadPoolExecutor(len(stripes), "baton-load") as pool:
            try:
                for ended in as_completed([pool.submit(self._read, each) for each in stripes]):
                    ended.result()
            except BaseException:
                self._stop_reads()
                raise
        self._note_speeds(stripes)

    def _note_speeds(self, stripes: Sequence[_Stripe]) -> None:
        reads = defaultdict[Address, list[RankRead]](list)
        for stripe in stripes:
            if stripe.read.num_bytes:
                reads[stripe.address].append(stripe.read)
        speeds = {
            address: sum(read.num_bytes for read in some) / max(read.link_secs for read in some)
            for address, some in reads.items()
        }
        for rank in {stripe.rank.rank_id: stripe.rank for stripe in stripes}.values():
            if own := {each: speeds[each] for each in rank.addresses if each in speeds}:
                self._peer.links(rank).note_speeds(own)

    def _read(self, stripe: _Stripe) -> None:
        """Read a stripe. If its address does not answer, go on to the rank's others."""
        tried, deadline = set(), time.monotonic() + 1.5 * self._options.stall_secs
        while True:
            try:
                return self._read_at_address(stripe)
            except TransferError as error:
                was_answered = stripe.read.was_answered
                if self._is_stopped or error.reason is Reason.NO_SHARED_MEMORY:
                    raise
                if not was_answered or error.reason is Reason.STALLED:
                    self._peer.set_aside(stripe.rank, stripe.address, error)
                tried.add(stripe.address)
                others = [a for a in self._peer.links(stripe.rank).usable() if a not in tried]
                if was_answered or not others or time.monotonic() > deadline:
                    raise
                stripe.address = others[0]

    def _read_at_address(self, stripe: _Stripe) -> None:
        while (idle := self._peer.take_idle(stripe.address)) is not None:
            try:
                return self._read_over(idle, stripe)
            except TransferError as error:
                # The other end closes connections that idle for long; that is no failure.
                if error.reason is not Reason.CUT or stripe.read.was_answered or self._is_stopped:
                    raise
        return self._read_over(self._peer.connect(stripe.rank, stripe.address), stripe)

    def _read_over(self, channel: Channel, stripe: _Stripe) -> None:
        try:
            with self._using(channel.connection):
                stripe.read.run(channel)
        except BaseException:
            channel.close()
            raise
        self._peer.put_idle(stripe.address, channel)

    @contextlib.contextmanager
    def _using(self, connection: Connection) -> Iterator[None]:
        """Register a connection while it is in use, so that `_stop_reads` can cut it."""
        with self._lock:
            self._check_wanted()
            self._connections.add(connection)
        try:
            yield
        finally:
            with self._lock:
                self._connections.remove(connection)
        self._check_wanted()

    def _stop_reads(self) -> None:
        with self._lock:
            self._is_stopped = True
            for connection in self._connections:
                connection.cut()

    def _check_wanted(self) -> None:
        if self._is_stopped:
            raise TransferError(Reason.CUT, "the load was cancelled")

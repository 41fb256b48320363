"""One load on one decode rank: a read from each prefill rank that holds some of its heads."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from baton_connector.layout.groups import Group
from baton_connector.layout.plan import Plan
from baton_connector.ledger.loads import Outcome, Start
from baton_connector.memory.base import KVMemory
from baton_connector.transfer.load_limiter import LoadLimiter
from baton_connector.transfer.peer import Channel, Peer
from baton_connector.transfer.rank_read import RankRead
from baton_connector.transport.tcp import Connection
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import RankInfo
from baton_connector.wire.signing import Signer

logger = logging.getLogger("vllm.baton")

# If a prefill ends halfway, the proxy cancels the load and runs the prefill elsewhere. A failure
# that was reported first would start a recompute, and stall this engine's streams. So it is kept
# back for so long. The proxy takes about 15 s to notice a frozen engine.
GRACE_SECS = {
    **dict.fromkeys((Reason.CUT, Reason.UNREACHABLE, Reason.RESTARTED, Reason.LEASE_GONE), 2.0),
    Reason.STALLED: 10.0,
}


class Pull:
    def __init__(
        self,
        order: Start,
        peer: Peer,
        memory: KVMemory,
        groups: Sequence[Group],
        rank: int,
        signer: Signer,
    ) -> None:
        self._order = order
        self._peer = peer
        self._memory = memory
        self._groups = groups
        self._rank = rank
        self._signer = signer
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
            with self._peer.turn(), limiter.turn(self):
                self._check_wanted()
                self._read_ranks(self._peer.plan(self._memory.layers, self._rank))
        except TransferError as error:
            if self._order.ticket.is_early and not self._prefill_has_ended:
                self._cancelled.wait(GRACE_SECS.get(error.reason, 0))
            return Outcome(error=error)
        except Exception as error:  # unreported, the request would wait for ever
            logger.exception("a KV load failed unexpectedly")
            return Outcome(error=TransferError(Reason.INTERNAL, repr(error)))
        reads = self._reads
        link_secs = [0.0, *(read.link_secs for read in reads)]
        return Outcome(
            sum(read.num_bytes for read in reads),
            time.monotonic() - started - min((read.waited_secs for read in reads), default=0),
            shared_bytes=sum(read.num_bytes for read in reads if read.by_ring),
            early_bytes=sum(read.early_bytes for read in reads),
            link_secs=max(link_secs) if self._order.ticket.is_early else sum(link_secs),
        )

    def _read_ranks(self, plan: Plan) -> None:
        self._reads = [
            RankRead(self._order, pieces, self._memory, self._groups, self._signer)
            for _, pieces in plan
        ]
        jobs = [(rank, read) for (rank, _), read in zip(plan, self._reads, strict=True)]
        if len(jobs) <= 1 or not self._order.ticket.is_early:
            for rank, read in jobs:
                self._read_rank(rank, read)
            return
        # In parallel, or all ranks but the first would be read only after the prefill.
        with ThreadPoolExecutor(len(jobs), "baton-load") as pool:
            try:
                for ended in as_completed([pool.submit(self._read_rank, *job) for job in jobs]):
                    ended.result()
            except BaseException:
                self._stop_reads()
                raise

    def _read_rank(self, rank: RankInfo, read: RankRead) -> None:
        while (idle := self._peer.take_idle(rank)) is not None:
            try:
                return self._read_over(idle, rank, read)
            except TransferError as error:
                # The other end closes connections that idle for long; that is no failure.
                if error.reason is not Reason.CUT or read.was_answered or self._is_stopped:
                    raise
        return self._read_over(self._peer.connect(rank), rank, read)

    def _read_over(self, channel: Channel, rank: RankInfo, read: RankRead) -> None:
        try:
            with self._using(channel.connection):
                read.run(channel)
        except BaseException:
            channel.close()
            raise
        self._peer.put_idle(rank, channel)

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

"""What a decode rank keeps about one run of one prefill engine."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from baton_connector.layout.plan import Plan, plan_reads
from baton_connector.settings import Transport
from baton_connector.transfer.sharing import HOW_TO_SHARE, offer_ring
from baton_connector.transport.chunks import CHUNK_BYTES
from baton_connector.transport.shm import Ring
from baton_connector.transport.tcp import Connection, dial
from baton_connector.wire.address import Address
from baton_connector.wire.client import describe
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import HELLO, Hello, LayerInfo, RankInfo
from baton_connector.wire.signing import Signer

logger = logging.getLogger("vllm.baton")

MAX_PULLS = 4
_SLOT_BYTES = CHUNK_BYTES + 4096  # with its checksum, in whole pages


class Channel(NamedTuple):
    connection: Connection
    nonce: bytes  # the prefill rank's, which reads are signed under
    ring: Ring | None = None

    def close(self) -> None:
        self.connection.close()
        if self.ring:
            self.ring.close()


class Peer:
    def __init__(
        self,
        engine_id: str,
        address: Address,
        signer: Signer,
        stall_secs: float,
        transport: Transport,
    ) -> None:
        self._engine_id = engine_id
        self._address = address
        self._signer = signer
        self._stall_secs = stall_secs
        self._transport = transport
        self._logged_transport = ""
        self._turns = threading.Semaphore(MAX_PULLS)
        self._unresponsive: TransferError | None = None
        self._plan: Plan | None = None
        self._lock = threading.Lock()
        self._idle: dict[str, list[Channel]] = {}
        self._closed = False

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Bound the pulls from this engine, so that a slow one delays nobody else's.

        When one pull finds the engine silent, those queued behind it fail with it, instead of
        each waiting out the same time limit.
        """
        earlier = self._unresponsive
        with self._turns:
            if (unresponsive := self._unresponsive) is not None and unresponsive is not earlier:
                raise TransferError(unresponsive.reason, unresponsive.detail)
            try:
                yield
            except TransferError as error:
                if error.reason in (Reason.UNREACHABLE, Reason.STALLED):
                    self._unresponsive = error
                raise

    def plan(self, wanted: Sequence[LayerInfo], rank: int) -> Plan:
        """Shake hands on first use. Pulls that race here each ask, and get equal answers."""
        if self._plan is None:
            description = describe(self._address, self._signer, self._stall_secs / 2)
            if description.engine_id != self._engine_id:
                raise self._restarted()
            self._plan = plan_reads(wanted, description.ranks, rank)
        return self._plan

    def take_idle(self, rank: RankInfo) -> Channel | None:
        with self._lock:
            idle = self._idle.get(rank.rank_id)
            return idle.pop() if idle else None

    def connect(self, rank: RankInfo) -> Channel:
        self._signer.check_may_dial(rank.host, "a rank is at")
        connection = dial(Address(rank.host, rank.port), self._stall_secs)
        try:
            hello = HELLO.unsigned(connection.receive_frame())
            if hello.rank_id != rank.rank_id:
                raise self._restarted()
            return Channel(connection, hello.nonce, self._share(connection, hello))
        except BaseException:
            connection.close()
            raise

    def put_idle(self, rank: RankInfo, channel: Channel) -> None:
        with self._lock:
            if self._closed:
                channel.close()
            else:
                self._idle.setdefault(rank.rank_id, []).append(channel)

    def drop_ended(self) -> None:
        """Free the rings of idle connections that the other end has closed."""
        with self._lock:
            for channels in self._idle.values():
                for channel in [each for each in channels if each.connection.has_ended()]:
                    channels.remove(channel)
                    channel.close()

    def close(self) -> None:
        """Close the idle connections. Pulls in progress finish, and then close their own."""
        with self._lock:
            self._closed = True
            for channels in self._idle.values():
                for channel in channels:
                    channel.close()
            self._idle.clear()

    def _share(self, connection: Connection, hello: Hello) -> Ring | None:
        if self._transport == "tcp":
            return None
        try:
            ring, used = offer_ring(connection, hello, self._signer, _SLOT_BYTES), "shared memory"
        except TransferError as error:
            if error.reason is not Reason.NO_SHARED_MEMORY:
                raise
            if self._transport == "shm":
                raise TransferError(error.reason, f"{error.detail}; {HOW_TO_SHARE}") from None
            ring, used = None, f"TCP ({error.detail})"
        if used != self._logged_transport:
            self._logged_transport = used
            logger.info("KV from %s comes by %s", self._address, used)
        return ring

    def _restarted(self) -> TransferError:
        return TransferError(
            Reason.RESTARTED, f"the engine at {self._address} restarted after it wrote the ticket"
        )

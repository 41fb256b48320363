"""What a decode rank keeps about one run of one prefill engine."""

import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from baton_connector.layout.plan import Plan, plan_reads
from baton_connector.transfer.calls import describe
from baton_connector.transfer.channel import Channel, open_channel
from baton_connector.transfer.links import Links
from baton_connector.transfer.options import Options
from baton_connector.wire.address import Address
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import LayerInfo, RankInfo

logger = logging.getLogger("vllm.baton")

MAX_PULLS = 4


class Peer:
    def __init__(self, engine_id: str, address: Address, options: Options) -> None:
        self._engine_id = engine_id
        self._address = address
        self._options = options
        self._logged_way = ""
        self._turns = threading.Semaphore(MAX_PULLS)
        self._unresponsive: TransferError | None = None
        self._plan: Plan | None = None
        self._lock = threading.Lock()
        self._links: dict[str, Links] = {}  # by rank
        self._idle = defaultdict[Address, list[Channel]](list)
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
            options = self._options
            description = describe(self._address, options.signer, options.stall_secs / 2)
            if description.engine_id != self._engine_id:
                detail = f"the engine at {self._address} restarted after it wrote the ticket"
                raise TransferError(Reason.RESTARTED, detail)
            self._plan = plan_reads(wanted, description.ranks, rank)
        return self._plan

    def links(self, rank: RankInfo) -> Links:
        return self._links.setdefault(rank.rank_id, Links(rank.addresses))

    def take_idle(self, address: Address) -> Channel | None:
        with self._lock:
            return idle.pop() if (idle := self._idle[address]) else None

    def connect(self, rank: RankInfo, address: Address) -> Channel:
        channel = open_channel(rank, address, self._options)
        if self.links(rank).note_up(address):
            logger.info("KV comes from %s again", address)
        with self._lock:
            if channel.way != self._logged_way:
                self._logged_way = channel.way
                logger.info("KV from %s comes by %s", self._address, channel.way)
        return channel

    def put_idle(self, address: Address, channel: Channel) -> None:
        with self._lock:
            if self._closed:
                channel.close()
            else:
                self._idle[address].append(channel)

    def set_aside(self, rank: RankInfo, address: Address, error: TransferError) -> None:
        """Keep loads off one of a rank's addresses until it answers again."""
        if self.links(rank).note_down(address, time.monotonic()):
            logger.warning("%s is set aside until it answers again: %s", address, error)
            while channel := self.take_idle(address):
                channel.close()

    def retry_links(self, rank: RankInfo) -> None:
        """Dial the addresses that have been set aside, while no load has to wait for that."""

        def retry(address: Address) -> None:
            with contextlib.suppress(TransferError):
                self.put_idle(address, self.connect(rank, address))

        for address in self.links(rank).take_due(time.monotonic()):
            threading.Thread(target=retry, args=(address,), name="baton-dial", daemon=True).start()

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

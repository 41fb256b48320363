"""One decode rank's loads: each runs on its own thread, so the engine's steps never wait."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from baton_connector.layout.groups import Group
from baton_connector.ledger.loads import Cancel, Outcome, Start
from baton_connector.memory.base import KVMemory
from baton_connector.transfer.load_limiter import LoadLimiter
from baton_connector.transfer.options import Options
from baton_connector.transfer.peer import Peer
from baton_connector.transfer.pull import Pull
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.ticket import Ticket

_MAX_PEERS = 256


class Receiver:
    def __init__(
        self, memory: KVMemory, rank: int, options: Options, groups: Sequence[Group]
    ) -> None:
        self._groups = groups
        self._memory = memory
        self._rank = rank
        self._options = options
        self._peers: OrderedDict[str, Peer] = OrderedDict()
        self._limiter = LoadLimiter(quiet_secs=options.stall_secs / 4)
        self._changed = threading.Condition()
        self._pulls: dict[str, Pull] = {}
        self._finished: dict[str, Outcome] = {}

    def apply(self, orders: Iterable[Start | Cancel]) -> None:
        for order in orders:
            if isinstance(order, Start):
                self._start(order)
            elif (pull := self._pulls.get(order.request_id)) is not None:
                pull.cancel()

    def linger(self, secs: float) -> bool:
        """Wait up to `secs` for a load to end. False if none is running or yet to be reported."""
        with self._changed:
            self._changed.wait_for(lambda: self._finished or not self._pulls, secs)
            return bool(self._pulls or self._finished)

    def take_finished(self) -> dict[str, Outcome]:
        """Return the loads that ended. Each appears once, after its last write to the cache."""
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
        peer = self._peer(order.ticket)
        pull = Pull(order, peer, self._memory, self._groups, self._rank, self._options)
        with self._changed:
            self._pulls[order.request_id] = pull
        try:
            threading.Thread(
                target=lambda: self._finish(order, pull.run(self._limiter)),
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
            self._peers[key] = Peer(ticket.engine_id, ticket.address, self._options)
            if len(self._peers) > _MAX_PEERS:
                self._peers.popitem(last=False)[1].close()
        self._peers.move_to_end(key)
        return self._peers[key]

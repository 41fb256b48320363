"""Brings a replica up to date: drains, adapters, and what the engines have cached."""

import asyncio
import time
from collections.abc import Callable

from baton_proxy.fleet.adapters import Adapters
from baton_proxy.fleet.engine import NOT_PROBED
from baton_proxy.fleet.membership import Membership, Order
from baton_proxy.fleet.registry import Fleet
from baton_proxy.loop.jobs import until
from baton_proxy.replicas.messages import Orders, Recall
from baton_proxy.replicas.peers import Peer, Peers
from baton_proxy.scheduler.prefixes.caches import Caches, Memory

# A new replica waits so long at most: for its peers to answer, for what they know, and for the
# first probes of the engines that they have added.
_DIAL_SECS, _RECALL_SECS, _PROBE_SECS = 1.0, 5.0, 1.0
_LOOK_SECS = 0.01


class Joining:
    def __init__(
        self, peers: Peers, fleet: Fleet, membership: Membership, adapters: Adapters, caches: Caches
    ) -> None:
        self.is_done = asyncio.Event()  # once, when the replica may first take requests
        self._peers, self._fleet, self._caches = peers, fleet, caches
        self._recalled: dict[Peer, set[str | None]] = {}  # the URLs of engines
        self._has_work, self._is_working = asyncio.Event(), False
        self._membership, self._adapters = membership, adapters
        membership.on_orders = self._pass_on
        adapters.on_order = lambda order: peers.tell(Orders([], [order]), is_urgent=True)
        fleet.on_added.append(lambda engine: self._has_work.set())
        peers.on_linked.append(
            lambda peer: peer.send(Orders(membership.orders(), adapters.orders()))
        )
        peers.on_linked.append(lambda peer: self._has_work.set())
        peers.handle(Orders, self._take_orders)
        peers.handle(Recall, self._take_recall)

    async def wait_for(self, has_tried_peers: Callable[[], bool]) -> None:
        await until(has_tried_peers, _DIAL_SECS, _LOOK_SECS)
        await until(self._has_recalled_all, _RECALL_SECS, _LOOK_SECS)
        if self._peers.linked:
            await until(self._has_probed_all, _PROBE_SECS, _LOOK_SECS)
        self.is_done.set()

    async def run(self) -> None:
        """Ask each peer about each engine once, and one at a time, so that no stream is held up."""
        while True:
            self._is_working = False
            await self._has_work.wait()
            self._has_work.clear()
            urls, earlier = {None, *(engine.url for engine in self._fleet)}, self._recalled
            self._recalled = dict.fromkeys(self._peers.linked.values(), urls)
            self._is_working = True
            for peer in self._recalled:
                for url in urls.difference(earlier.get(peer, ())):
                    if memory := await self._peers.ask(peer, Recall(url), Memory):
                        self._caches.recall(self._fleet.get(url or ""), memory, time.monotonic())

    def _has_recalled_all(self) -> bool:
        return not (self._is_working or self._has_work.is_set())

    def _has_probed_all(self) -> bool:
        return all(engine.problem != NOT_PROBED for engine in self._fleet)

    def _take_orders(self, peer: Peer, told: Orders) -> None:
        self._membership.obey(told.orders)
        self._adapters.obey(told.adapters)

    def _take_recall(self, peer: Peer, recall: Recall) -> Memory:
        engine = self._fleet.get(recall.url or "")
        return (
            self._caches.memory(engine, time.monotonic()) if engine or not recall.url else Memory()
        )

    def _pass_on(self, orders: list[Order]) -> None:
        self._peers.tell(Orders(orders), is_urgent=True)

"""Keeps the fleet equal to what its sources see. An engine that none sees drains, then goes."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from itertools import product
from typing import NamedTuple

from baton_proxy.fleet.engine import Engine, Pool, read_pool
from baton_proxy.fleet.registry import Fleet
from baton_proxy.upstream.endpoint import plain_url, rank_url, split_rank

logger = logging.getLogger(__name__)

_BY_HAND = "POST /workers"
_SWEEP_SECS = 0.1
_MAX_REMEMBERED = 1024


class Sighting(NamedTuple):
    role: Pool
    url: str
    name: str = ""  # the host name that `url` is one address of, for the Host header and for TLS
    was: str = ""  # a URL that this source has reported the same server under until now


class Order(NamedTuple):
    """What was last asked by hand for an engine in one pool. Among replicas, the latest holds."""

    pool: str
    url: str
    stamp: int  # microseconds of the wall clock, or more, to follow every order that was known
    is_added: bool  # though no source saw it
    is_dismissed: bool


_Key = tuple[Pool, str]


class Membership:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._seen: dict[str, dict[_Key, Sighting]] = {}  # by source
        self._dismissed: set[_Key] = set()  # by hand, though a source may see them
        self._draining: list[tuple[Pool, Engine]] = []
        self._listed: set[_Key] = set()  # by any source, when the fleet was last made equal
        self._stamps: dict[_Key, int] = {}  # of the latest orders, oldest first
        self._ranks: dict[str, int] = {}  # behind a server's port, if it has several
        self.on_orders: Callable[[list[Order]], None] = lambda orders: None  # that were given here
        self.problems: dict[str, str] = {}  # by source, while it cannot list its engines

    def report(self, source: str, sightings: Iterable[Sighting], problem: str = "") -> None:
        """Replace all that `source` has reported. Raises `ValueError` for a bad URL."""
        seen = {(each.role, plain_url(each.url)): each for each in sightings}
        if problem:
            self.complain(source, problem)
        elif self.problems.pop(source, None):
            logger.info("%s: works again", source)
        before = self._seen.get(source, {})
        if seen != before:
            self._seen[source] = seen
            for (role, url), each in seen.items():
                if each.was and (old := (role, plain_url(each.was))) in before:
                    self._rename(old, url, each.name)
            self._reconcile()

    def forget(self, source: str) -> None:
        self._seen.pop(source, None)
        self.problems.pop(source, None)
        self._reconcile()

    def complain(self, source: str, problem: str) -> None:
        """Record that a source is failing. Its last engines stay, since they may well be fine."""
        if self.problems.get(source) != problem:
            logger.warning("%s: %s", source, problem)
        self.problems[source] = problem

    def note_ranks(self, server_url: str, count: int) -> None:
        """Record how many data-parallel ranks a server has behind its port. Each is an engine."""
        if count != self._ranks.get(server_url, 1):
            logger.info("%s has %d data-parallel rank%s", server_url, count, "s" * (count > 1))
            first = self._fleet.get(self._urls(server_url)[0])
            self._ranks[server_url] = count
            if first is not None:
                self._fleet.move(first, self._urls(server_url)[0], first.server_name)
            self._reconcile()

    def add(self, role: Pool, url: str) -> Engine:
        """Add a server to a pool by hand, or take back one that was dismissed, or one rank.

        Raises `ValueError` for a rank that is not known.
        """
        server_url, rank = split_rank(url)
        key, urls = (role, server_url), self._urls(server_url) if rank is None else [url]
        if urls[0] not in self._urls(server_url):
            raise ValueError(
                f"{url} is no rank that is known; add the server, and its ranks are found"
            )
        is_added = key in self._seen.get(_BY_HAND, ()) or not self._is_seen(key)
        self._give([key], is_added, is_dismissed=False)
        if ranks := [(role, each) for each in urls if (role, each) in self._dismissed]:
            self._give(ranks, is_added=False, is_dismissed=False)
        engine = self._fleet.find(role, urls[0])
        assert engine is not None
        return engine

    def dismiss(self, url: str, pools: Iterable[Pool]) -> None:
        """Drain a server or a rank from some pools, until it is added, or lost and found again."""
        self._give([(pool, url) for pool in pools], is_added=False, is_dismissed=True)

    def last_pools(self, url: str) -> set[Pool]:
        """Return the pools that an engine was lately added to or dismissed from by hand."""
        return {pool for pool, each in self._stamps if each == url}

    def orders(self) -> list[Order]:
        """List the orders as they stand now, for a replica that may have missed them."""
        added, dismissed = self._seen.get(_BY_HAND, ()), self._dismissed
        return [
            Order(key[0].value, key[1], stamp, key in added, key in dismissed)
            for key, stamp in self._stamps.items()
            if key in self._listed or key not in dismissed  # or its engine may be long gone
        ]

    def obey(self, orders: Iterable[Order]) -> None:
        """Carry out the orders that are later than those known."""
        added = self._seen.setdefault(_BY_HAND, {})
        for order in orders:
            if order.stamp > self._stamps.get(key := (read_pool(order.pool), order.url), 0):
                self._stamps.pop(key, None)
                self._stamps[key] = order.stamp
                added.pop(key, None)
                added.update({key: Sighting(*key)} if order.is_added else {})
                (self._dismissed.add if order.is_dismissed else self._dismissed.discard)(key)
        self._reconcile()
        spent = [key for key in self._stamps if key not in self._listed]
        for key in spent[:-_MAX_REMEMBERED]:
            del self._stamps[key]
            self._dismissed.discard(key)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECS)
            self._sweep()

    def _give(self, keys: list[_Key], is_added: bool, is_dismissed: bool) -> None:
        stamp = max(time.time_ns() // 1000, max(self._stamps.values(), default=0) + 1)
        orders = [Order(pool.value, url, stamp, is_added, is_dismissed) for pool, url in keys]
        self.obey(orders)
        self.on_orders(orders)

    def _urls(self, server_url: str) -> list[str]:
        count = self._ranks.get(server_url, 1)
        return [rank_url(server_url, rank if count > 1 else None) for rank in range(count)]

    def _dismiss_as(self, old: _Key, url: str) -> None:
        for role, each in [key for key in self._dismissed if key[0] is old[0]]:
            if (parts := split_rank(each))[0] == old[1]:
                self._dismissed.add(new := (role, rank_url(url, parts[1])))
                self._stamps[new] = self._stamps[role, each]

    def _is_seen(self, key: _Key) -> bool:
        return any(key in seen for seen in self._seen.values())

    def _rename(self, old: _Key, url: str, name: str) -> None:
        self._dismiss_as(old, url)
        engines = self._fleet.behind(was := old[1])
        roles = {role for engine in engines for role in engine.roles}
        if old[0] not in roles or self._is_seen(old) or self._fleet.behind(url):
            return
        logger.info("%s is now %s", was, url)
        # Its other pool's source will find the same, and must not lose it meanwhile.
        for role, seen in product(roles, self._seen.values()):
            if seen.pop((role, was), None):
                seen[role, url] = Sighting(role, url, name)
                self._dismiss_as((role, was), url)
        self._ranks[url] = self._ranks.get(was, 1)
        for engine in engines:
            self._fleet.move(engine, rank_url(url, engine.dp_rank), name)

    def _reconcile(self) -> None:
        fleet = self._fleet
        servers = {key: each for seen in self._seen.values() for key, each in seen.items()}
        known = {url for _, url in servers}.union(engine.server_url for engine in fleet)
        self._ranks = {url: count for url, count in self._ranks.items() if url in known}
        engines = {(key[0], url): key for key in servers for url in self._urls(key[1])}
        # An order can come before the engine is first seen, so only its loss ends a dismissal.
        listed, self._listed = self._listed, {*servers, *engines}
        self._dismissed -= listed - self._listed
        wanted = {key: of for key, of in engines.items() if self._dismissed.isdisjoint((key, of))}
        for (role, url), server in wanted.items():
            if fleet.find(role, url) is None:
                fleet.add(Engine(url, role, servers[server].name))
        self._draining = []
        for role, engine in fleet.members():
            is_draining = (role, engine.url) not in wanted
            if is_draining != (role in engine.draining):
                news = "is draining" if is_draining else "drains no longer"
                logger.info("%s engine %s %s", role.value, engine.url, news)
                engine.draining ^= {role}
            if is_draining:
                self._draining.append((role, engine))
        self._sweep()

    def _sweep(self) -> None:
        for role, engine in self._draining.copy():
            if engine.is_done_with(role):
                logger.info("%s engine %s has left", role.value, engine.url)
                self._draining.remove((role, engine))
                self._fleet.leave(engine, role)

"""Keeps the fleet equal to what its sources see. An engine that none sees drains, then goes."""

import asyncio
import logging
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from baton_proxy.fleet.engine import Engine, Pool
from baton_proxy.fleet.registry import Fleet
from baton_proxy.upstream.endpoint import plain_url

logger = logging.getLogger(__name__)

_BY_HAND = "POST /workers"
_SWEEP_SECS = 0.1
_MAX_REMEMBERED = 1024


class Sighting(NamedTuple):
    role: Pool
    url: str
    name: str = ""  # the host name that `url` is one address of, for the Host header and for TLS
    was: str = ""  # a URL that this source has reported the same server under until now


_Key = tuple[Pool, str]


class Membership:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._seen: dict[str, dict[_Key, Sighting]] = {}  # by source
        self._dismissed: set[_Key] = set()  # by hand, though a source still sees them
        self._draining: list[tuple[Pool, Engine]] = []
        self.last_pools: dict[str, set[Pool]] = {}  # of recently dismissed engines, by URL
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

    def add(self, role: Pool, url: str) -> Engine:
        """Add an engine to a pool by hand, or take back one that was dismissed."""
        key = (role, plain_url(url))
        if not self._is_seen(key):
            self._seen.setdefault(_BY_HAND, {})[key] = Sighting(*key)
        self._dismissed.discard(key)
        self._reconcile()
        engine = self._fleet.find(*key)
        assert engine is not None
        return engine

    def dismiss(self, engine: Engine, role: Pool | None = None) -> None:
        """Drain an engine from one pool or all, until it is added, or lost and found again."""
        self.last_pools[engine.url] = self.last_pools.pop(engine.url, set()) | engine.roles
        if len(self.last_pools) > _MAX_REMEMBERED:
            del self.last_pools[next(iter(self.last_pools))]
        for each in [role] if role else engine.roles:
            self._seen.get(_BY_HAND, {}).pop((each, engine.url), None)
            self._dismissed.add((each, engine.url))
        self._reconcile()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECS)
            self._sweep()

    def _is_seen(self, key: _Key) -> bool:
        return any(key in seen for seen in self._seen.values())

    def _rename(self, old: _Key, url: str, name: str) -> None:
        if old in self._dismissed:
            self._dismissed.add((old[0], url))
        engine = self._fleet.find(*old)
        if engine is None or self._is_seen(old) or self._fleet.get(url):
            return
        logger.info("%s is now %s", engine, url)
        # Its other pool's source will find the same, and must not lose it meanwhile.
        for role, seen in product(engine.roles, self._seen.values()):
            if seen.pop((role, engine.url), None):
                seen[role, url] = Sighting(role, url, name)
                if (role, engine.url) in self._dismissed:
                    self._dismissed.add((role, url))
        self._fleet.move(engine, url, name)

    def _reconcile(self) -> None:
        fleet = self._fleet
        wanted = {key: each for seen in self._seen.values() for key, each in seen.items()}
        self._dismissed &= wanted.keys()
        for key in self._dismissed:
            del wanted[key]
        for (role, url), each in wanted.items():
            if fleet.find(role, url) is None:
                fleet.add(Engine(url, role, each.name))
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

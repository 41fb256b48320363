"""Keeps the fleet equal to what its sources see. An engine that none sees drains, then goes."""

import asyncio
import logging
from collections.abc import Iterable
from typing import NamedTuple

from baton_proxy.fleet.engine import Engine, Role, plain_url
from baton_proxy.fleet.registry import Fleet

logger = logging.getLogger(__name__)

_BY_HAND = "POST /workers"
_SWEEP_SECS = 0.1


class Sighting(NamedTuple):
    role: Role
    url: str
    name: str = ""  # the host name that `url` is one address of, for the Host header and for TLS
    was: str = ""  # a URL that this source has reported the same server under until now


_Key = tuple[Role, str]


class Membership:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._seen: dict[str, dict[_Key, Sighting]] = {}  # by source
        self._dismissed: set[_Key] = set()  # by hand, though a source still sees them
        self._draining: set[Engine] = set()
        self.problems: dict[str, str] = {}  # by source, while it cannot tell what there is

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

    def complain(self, source: str, problem: str) -> None:
        """A source cannot see. What it saw last stands, since the engines may well be fine."""
        if self.problems.get(source) != problem:
            logger.warning("%s: %s", source, problem)
        self.problems[source] = problem

    def add(self, role: Role, url: str) -> Engine:
        """Also takes back an engine that was dismissed."""
        key = (role, plain_url(url))
        if not self._is_seen(key):
            self._seen.setdefault(_BY_HAND, {})[key] = Sighting(*key)
        self._dismissed.discard(key)
        self._reconcile()
        engine = self._fleet.find(*key)
        assert engine is not None
        return engine

    def dismiss(self, engine: Engine) -> None:
        """It stays away until it is added again, or its source loses it and finds it anew."""
        self._seen.get(_BY_HAND, {}).pop((engine.role, engine.url), None)
        self._dismissed.add((engine.role, engine.url))
        self._reconcile()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECS)
            self._sweep()

    def _is_seen(self, key: _Key) -> bool:
        return any(key in seen for seen in self._seen.values())

    def _rename(self, old: _Key, url: str, name: str) -> None:
        role, _ = old
        if old in self._dismissed:
            self._dismissed.add((role, url))
        engine = self._fleet.find(*old)
        if engine and not self._is_seen(old) and not self._fleet.find(role, url):
            logger.info("%s engine %s is now %s", role.value, engine.url, url)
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
        for engine in fleet:
            is_draining = (engine.role, engine.url) not in wanted
            if is_draining != engine.is_draining:
                news = "is draining" if is_draining else "drains no longer"
                logger.info("%s engine %s %s", engine.role.value, engine.url, news)
            engine.is_draining = is_draining
        self._draining = {engine for engine in fleet if engine.is_draining}
        self._sweep()

    def _sweep(self) -> None:
        for engine in [engine for engine in self._draining if engine.is_idle]:
            logger.info("%s engine %s has left", engine.role.value, engine.url)
            self._draining.remove(engine)
            self._fleet.remove(engine)

"""Finds the request that crashes engines among the others that were running on them.

A request is convicted when it alone is common to two deaths or more. So the victims of one death
are kept apart: on different engines, and one after another where they have to share one. Those
of other replicas count too, or each replica would blame the one request that it had there.
"""

import asyncio
import contextlib
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from weakref import WeakKeyDictionary, WeakValueDictionary

from baton_proxy.fleet.engine import Engine
from baton_proxy.replicas.jobs import SharedDriver
from baton_proxy.replicas.messages import LegLost
from baton_proxy.replicas.peers import Peer, Peers

_ONE_DEATH_SECS = 2.0  # an engine's legs all fail within this
_TURN_SECS, _LAST_TURN_SECS = 2.0, 10.0  # the longest wait for one, after one death and after two
_MAX_DEATHS = 3  # a request is given up after this many deaths that have no culprit


class Death:
    """One death of an engine and its siblings, or a failure that may prove to be one.

    Its tables go by deployment, since victims on two ranks of one are not apart.
    """

    def __init__(self) -> None:
        self.at = time.monotonic()
        self.urls: set[str] = set()  # of the ranks on which legs have failed
        self.victims: set[Victim] = set()
        self.silent: set[Victim] = set()  # those that had no output: a prompt is the likelier cause
        self.culprit: Victim | None = None
        self.placed: Counter[str] = Counter()
        self.turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._standings: dict[str, tuple[int, int]] = {}

    def include(self, there: Iterable[tuple["Victim", bool]]) -> None:
        """Add requests to its victims, each with whether it had output."""
        for each, had_output in there:
            if each not in self.victims:
                self.victims.add(each)
                self.silent.update(() if had_output else (each,))

    def standing(self, engine: Engine) -> tuple[int, int]:
        """Rank an engine by its load. The first value is kept, so that all victims agree."""
        load = sum(each.all_load for each in engine.siblings)
        return self._standings.setdefault(engine.deployment, (load, engine.order))


class Victim:
    """Tracks the engine deaths that one request was present at."""

    def __init__(self) -> None:
        self.deaths: list[Death] = []

    @property
    def is_convicted(self) -> bool:
        return any(death.culprit is self for death in self.deaths)

    @property
    def is_hopeless(self) -> bool:
        return len(self._unexplained) >= _MAX_DEATHS

    def lose(self, death: Death) -> None:
        """Record a death, and name the culprit if only one request is common to two or more."""
        if death in self.deaths:
            return
        self.deaths.append(death)
        if len(deaths := self._unexplained) < 2:
            return
        common = set.intersection(*(each.victims for each in deaths))
        if len(deaths) >= _MAX_DEATHS and len(common) > 1:
            common &= death.silent  # the others had their turn on that engine, and it lived
        if len(common) == 1:
            for each in deaths:
                (each.culprit,) = common

    def apart(self, engines: Sequence[Engine], only_prefills: bool = False) -> Sequence[Engine]:
        """Pick the engines with the fewest other victims. Suspects get their own, if few enough."""
        if not (deaths := self._unexplained) or len(deaths[-1].victims) == 1 or not engines:
            return engines
        death, is_silent = deaths[-1], self in deaths[-1].silent
        places = [*dict.fromkeys(each.deployment for each in sorted(engines, key=death.standing))]
        reserved = min(len(death.silent), len(places) // 2)
        if not is_silent:
            places = places[reserved:]
        elif reserved == len(death.silent):
            places = places[:reserved]
        if is_silent or not only_prefills:  # or its prefill has run before, and did no harm
            fewest = min(death.placed[each] for each in places)
            places = [each for each in places if death.placed[each] == fewest]
        chosen = set(places)
        return [engine for engine in engines if engine.deployment in chosen]

    def note_placed(self, decode: Engine, prefill: Engine | None) -> None:
        for death in self._unexplained[-1:]:
            death.placed[decode.deployment] += 1
            if prefill is not None and self in death.silent:
                death.placed[prefill.deployment] += 1

    async def take_turn(self, engine: Engine) -> Callable[[], None] | None:
        """Wait until no other victim is in prefill there. Return a call that ends its turn."""
        deaths = self._unexplained
        if not deaths or (len(deaths) == 1 and self not in deaths[0].silent):
            return None
        turn, held = deaths[-1].turns[engine.deployment], contextlib.ExitStack()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(turn.acquire(), _LAST_TURN_SECS if deaths[1:] else _TURN_SECS)
            held.callback(turn.release)
        return held.close

    @property
    def _unexplained(self) -> list[Death]:
        return [death for death in self.deaths if death.culprit is None]


_Present = Callable[[Engine], Iterable[tuple[Victim, bool]]]


class Crashes:
    def __init__(self, peers: Peers, driver: SharedDriver) -> None:
        self._peers, self._driver = peers, driver
        self._latest: WeakKeyDictionary[Engine, Death] = WeakKeyDictionary()
        self._foreigners: WeakValueDictionary[tuple[str, float], Victim] = WeakValueDictionary()
        peers.handle(LegLost, self._take_lost_leg)

    def note(self, engine: Engine, victim: Victim, on: _Present, leg: LegLost) -> Death:
        """Record a failed leg. `on` gives (request, had output) for an engine, newest first."""
        self._peers.tell(leg)
        death = self._death_of(engine, victim)
        there = [pair for each in engine.siblings for pair in _unknown(on(each), death)]
        death.include([*there, (victim, False)])
        return death

    def _take_lost_leg(self, peer: Peer, leg: LegLost) -> None:
        """Record a peer's failed leg, whose job may end before any leg here is seen to fail."""
        if (engine := self._driver.scheduler.fleet.get(leg.url)) is not None:
            victim = self._foreigners.setdefault((peer.hello.id, leg.request), Victim())
            self._death_of(engine, victim).include([(victim, leg.had_output)])

    def _death_of(self, engine: Engine, victim: Victim) -> Death:
        death = self._latest.get(engine)
        if death and death in victim.deaths:  # it was tried again, perhaps on a dying sibling
            is_same = engine.url not in death.urls
        else:
            is_same = bool(death and time.monotonic() - death.at <= _ONE_DEATH_SECS)
        if not (death and is_same):
            self._latest.update(dict.fromkeys(engine.siblings, death := Death()))
            for key, had_output in self._driver.foreigners_on(engine.siblings):
                death.include([(self._foreigners.setdefault(key, Victim()), had_output)])
        death.urls.add(engine.url)
        return death


def _unknown(there: Iterable[tuple[Victim, bool]], death: Death) -> Iterable[tuple[Victim, bool]]:
    """Yield the requests not yet recorded, and stop early: thousands of legs can fail at once."""
    return itertools.takewhile(lambda pair: pair[0] not in death.victims, there)

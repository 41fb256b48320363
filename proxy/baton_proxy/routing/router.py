"""Gives a request its places on engines."""

import random
import time
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.registry import Fleet
from baton_proxy.routing.cache.caches import Caches
from baton_proxy.routing.cache.prompt import Prompt
from baton_proxy.routing.pairs import Pairs
from baton_proxy.routing.policy import Demand, Policy
from baton_proxy.routing.seats import ANSWER_TOKENS, AnswerSeat, PrefillSeat, Seat

__all__ = ["Places", "Router", "Seat", "Whole"]

# Enough to fill a prefill engine's steps. More would only wait where clients do not take turns.
_MIN_PREFILL_LEGS = 2
_MAX_BACKLOG_SECS = 0.5
_SAMPLE = 24


class Whole(Enum):
    """Why a request that could be split has no place on a prefill engine."""

    NO_PREFILL_ENGINE = auto()
    NO_MATCHING_ENGINE = auto()
    CACHED_ON_DECODE = auto()


class Places(NamedTuple):
    answer: AnswerSeat
    prefill: PrefillSeat | None = None
    whole: Whole | None = None


class Router:
    def __init__(
        self,
        fleet: Fleet,
        policies: Mapping[Role, Policy],
        min_prefill_tokens: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.fleet = fleet
        self.caches = Caches()
        self.pairs = Pairs(fleet)
        self.on_room: Callable[[], None] = lambda: None
        self.lacks_room = Role.DECODE  # the pool that last made a request wait
        self._policies = policies
        self._min_prefill_tokens = min_prefill_tokens
        self._clock = clock
        fleet.on_lost += [self.caches.forget, self.pairs.forget]

    def candidates(self, role: Role, demand: Demand, tried: Container[Engine] = ()) -> list[Engine]:
        return self.fleet.candidates(role, demand.model, tried)

    def place(
        self, answerers: Sequence[Engine], demand: Demand, tried: Container[Engine], may_wait: bool
    ) -> Places | None:
        """Take a place on one of `answerers` and, if `demand.is_split`, one for its prefill.

        Both at once, so that no ticket waits for a decode engine. With `may_wait`, None means that
        there is no room yet. `demand.role` is their pool, and `tried` get no prefill.
        """
        role = demand.role or Role.DECODE
        demand, answerers = self._sized(demand, answerers, role)
        if may_wait:
            tokens = demand.tokens + ANSWER_TOKENS
            answerers = [e for e in answerers if e.work.has_room(e.load, tokens)]
            if not answerers:
                self.lacks_room = role
                return None
        if not demand.is_split:
            return Places(self._answer_seat(*self._choose(role, answerers, demand)))
        prefills = _fitting(self.candidates(Role.PREFILL, demand, tried), demand.tokens + 1)
        free = [e for e in prefills if not may_wait or _takes_prefill(e, demand.now)]
        decodes = self.pairs.partnered(answerers, free) or self.pairs.partnered(answerers, prefills)
        decode, on_decode = self._choose(role, decodes or answerers, demand)
        if decode in on_decode.missing and on_decode.missing[decode] < self._min_prefill_tokens:
            return Places(self._answer_seat(decode, on_decode), whole=Whole.CACHED_ON_DECODE)
        if not (partners := self._partners(decode, prefills, demand)):
            whole = Whole.NO_MATCHING_ENGINE if prefills else Whole.NO_PREFILL_ENGINE
            return Places(self._answer_seat(decode, on_decode), whole=whole)
        if len(free) < len(prefills) and not self._partners(decode, free, demand):
            self.lacks_room = Role.PREFILL
            return None
        # Among all of them: a busy engine that has the prompt may still be the soonest.
        prefill, on_prefill = self._choose(Role.PREFILL, self._willing(partners), demand)
        has_choice = len(self.fleet.pool(Role.PREFILL)) > 1
        seat = PrefillSeat(prefill, on_prefill, self.caches, self.on_room, self._clock, has_choice)
        return Places(self._answer_seat(decode, on_decode), seat)

    def seat(
        self, role: Role, demand: Demand, tried: Container[Engine], ticket_of: Engine | None = None
    ) -> AnswerSeat | None:
        """A place for an answer at once, with room if there is any."""
        engines: Sequence[Engine] = self.candidates(role, demand, tried)
        if ticket_of is not None:
            engines = self.pairs.partnered(engines, [ticket_of])
        if not engines:
            return None
        demand, engines = self._sized(demand, engines, role)
        roomy = [e for e in engines if e.work.has_room(e.load, demand.tokens + ANSWER_TOKENS)]
        return self._answer_seat(*self._choose(role, roomy or engines, demand))

    def running(self, model: Hashable) -> int:
        """This replica's requests on the engines that answer for a model."""
        engines = self.fleet.candidates(Role.DECODE, model if isinstance(model, str) else None, ())
        if not engines:
            return sum(engine.load for engine in self.fleet)
        return sum(engine.loads[Role.DECODE] for engine in engines)

    def note_report(self, engine: Engine) -> None:
        self.pairs.note_report(engine)
        self.on_room()

    def _sized(
        self, demand: Demand, engines: Sequence[Engine], role: Role
    ) -> tuple[Demand, Sequence[Engine]]:
        """With its size, and those of `engines` that suit it."""
        model, session_id, prompt, is_split, _, tokens, _, _, answer_tokens = demand
        if prompt is not None:
            self.caches.estimate(prompt, model)
            engines = _fitting(engines, prompt.tokens + answer_tokens)
            # Beyond the context it is refused, and should not wait for more room than there is.
            tokens = min(prompt.tokens, engines[0].context_tokens or prompt.tokens)
        now = self._clock()
        demand = Demand(model, session_id, prompt, is_split, now, tokens, {}, role, answer_tokens)
        return demand, self._willing(engines)

    def _willing(self, engines: Sequence[Engine]) -> Sequence[Engine]:
        now = self._clock()
        return [engine for engine in engines if engine.shunned_until <= now] or engines

    def _partners(
        self, decode: Engine, prefills: Sequence[Engine], demand: Demand
    ) -> Sequence[Engine]:
        if not demand.model:  # each engine would take that for its own first model
            model = next(iter(decode.models), None)
            prefills = [e for e in prefills if next(iter(e.models), None) == model]
        return self.pairs.partners(decode, prefills)

    def _choose(
        self, role: Role, engines: Sequence[Engine], demand: Demand
    ) -> tuple[Engine, Demand]:
        policy = self._policies[role]
        if len(engines) > 2 * _SAMPLE and getattr(policy, "takes_samples", False):
            engines = self._sample(role, engines, demand.prompt)
        prompt = demand.prompt
        missing = self.caches.missing(engines, prompt, demand.model, role) if prompt else {}
        if missing or demand.role is not role:
            demand = Demand(*demand[:6], missing, role, demand.answer_tokens)
        return policy.choose(engines, demand), demand

    def _sample(
        self, role: Role, engines: Sequence[Engine], prompt: Prompt | None
    ) -> Sequence[Engine]:
        """Those that have most of the prompt, and enough others that one is likely to be idle."""
        if prompt is not None and prompt.token_ids is not None:
            return engines  # KV events are kept by engine, so each must be asked
        index = self.caches.prefixes[role]
        chosen = index.holders(prompt, _SAMPLE // 2) if prompt else set()
        return list(chosen.intersection(engines).union(random.sample(engines, _SAMPLE)))

    def _answer_seat(self, engine: Engine, demand: Demand) -> AnswerSeat:
        return AnswerSeat(engine, demand, self.caches, self.on_room)


def _fitting(engines: Sequence[Engine], tokens: int) -> Sequence[Engine]:
    """Those whose context holds so many tokens, or else the largest, as it is only an estimate."""
    if len(engines) < 2:
        return engines
    if fitting := [e for e in engines if (e.context_tokens or tokens) >= tokens]:
        return fitting
    largest = max(engine.context_tokens or 0 for engine in engines)
    return [engine for engine in engines if engine.context_tokens == largest]


def _takes_prefill(engine: Engine, now: float) -> bool:
    if engine.work.report is None or engine.loads[Role.PREFILL] < _MIN_PREFILL_LEGS:
        return True
    tokens, secs = engine.backlog.pace(now)
    return engine.backlog.tokens * secs <= _MAX_BACKLOG_SECS * tokens

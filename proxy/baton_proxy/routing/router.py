"""Chooses the engines for a request's prefill and decode, and takes its seats on them."""

import random
import time
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from baton_connector.wire.traits import is_rbln
from baton_proxy.fleet.engine import BOTH, Engine, Role
from baton_proxy.fleet.latency import LatencyModel, Targets
from baton_proxy.fleet.registry import Fleet
from baton_proxy.routing.cache.caches import Caches
from baton_proxy.routing.cache.fetches import Fetches
from baton_proxy.routing.cache.prompt import Prompt
from baton_proxy.routing.fair_queue import Hold
from baton_proxy.routing.pairs import Pairs
from baton_proxy.routing.policies import cache_aware
from baton_proxy.routing.policy import Demand, Fetch, Policy
from baton_proxy.routing.reservation import PriorityReservation
from baton_proxy.routing.seats import ANSWER_TOKENS, AnswerSeat, PrefillSeat, Seat
from baton_proxy.routing.targets.estimate import survey
from baton_proxy.routing.targets.planner import Choices, Plan, Planning, Why
from baton_proxy.routing.targets.traffic import Traffic
from baton_proxy.routing.transfers import TransferOutcomes

# Enough to fill a prefill engine's steps. More would only wait where clients do not take turns.
_MIN_PREFILL_LEGS = 2
_MAX_BACKLOG_SECS = 0.5
_OVERSTAY = 3.0  # times its expected length, after which an answer is no longer taken for brief
_SAMPLE = 24


class NoPrefill(Enum):
    """Why a request that could be split has no place on a prefill engine."""

    NO_PREFILL_ENGINE = auto()
    NO_MATCHING_ENGINE = auto()
    CACHED_ON_DECODE = auto()
    PLANNED = auto()


class Places(NamedTuple):
    """A request's decode seat, and its prefill seat or the reason why it has none."""

    answer: AnswerSeat
    prefill: PrefillSeat | None = None
    unsplit: NoPrefill | None = None


class Router:
    def __init__(
        self,
        fleet: Fleet,
        policies: Mapping[Role, Policy],
        min_prefill_tokens: int = 0,
        clock: Callable[[], float] = time.monotonic,
        targets: Targets | None = None,
    ) -> None:
        """Route over `fleet`. If `targets` are given, the planner decides for fixed pools too."""
        self.fleet = fleet
        self.caches = Caches()
        self.pairs = Pairs(fleet)
        self.fetches = Fetches(self.caches, self.pairs)
        self.transfers = TransferOutcomes(self.pairs, self.fetches.links)
        self.on_room: Callable[[], None] = lambda: None
        self.lacks_room = Role.DECODE  # the pool that last made a request wait
        self._clock = clock
        self._latency_models: dict[tuple[str | None, str], LatencyModel] = {}  # by model and kernel
        self.set_rules(policies, min_prefill_tokens, targets)
        self._reservations: dict[str | None, PriorityReservation] = {}  # by any name of the model
        self.traffics: dict[str | None, Traffic] = {}  # by the engines' first model
        self._traffic_of: dict[str | None, Traffic] = {}  # by any name that requests give
        fleet.on_lost += [self.caches.forget, self.pairs.forget, self.transfers.forget]
        fleet.on_lost.append(self.fetches.links.forget)
        fleet.on_ready.append(self._adopt_latency_model)
        for engine in fleet:
            self._adopt_latency_model(engine)

    def set_rules(
        self, policies: Mapping[Role, Policy], min_prefill_tokens: int, targets: Targets | None
    ) -> None:
        self._policies, self._min_prefill_tokens = policies, min_prefill_tokens
        self._plans_always, self.targets = targets is not None, targets or Targets()
        for latency in self._latency_models.values():
            latency.targets = self.targets

    def reservation(self, model: str | None) -> PriorityReservation:
        """Return a model's reservation for higher priorities. An adapter shares its base's."""
        if (found := self._reservations.get(model)) is not None:
            return found
        engines = (e for e in self.fleet if e.models and (model is None or model in e.models))
        if (engine := next(engines, None)) is None:
            return PriorityReservation()
        found = self._reservations.setdefault(next(iter(engine.models)), PriorityReservation())
        return self._reservations.setdefault(model, found)

    def min_prefill_tokens(self, model: str | None) -> int:
        """Return the fewest uncached tokens worth a split, or 0 where the planner decides."""
        is_planned = any(model is None or model in e.models for e in self.fleet.pool(BOTH))
        return 0 if is_planned or self._plans_always else self._min_prefill_tokens

    def note_arrival(self, model: str | None) -> None:
        if (traffic := self._traffic_of.get(model)) is not None:
            traffic.arrivals.fresh += 1

    def candidates(self, role: Role, demand: Demand, tried: Container[Engine] = ()) -> list[Engine]:
        engines = self.fleet.candidates(role, demand.model, tried)
        if (model := demand.pinned_model) is None:
            return engines
        return [each for each in engines if model.is_same(each.identity.model(demand.model))]

    def place(
        self, answerers: Sequence[Engine], demand: Demand, tried: Container[Engine], may_wait: bool
    ) -> Places | Hold | None:
        """Take a place on one of `answerers` and, if `demand.is_split`, perhaps one to prefill.

        Both at once, so that no ticket waits for a decode engine. With `may_wait`, None means that
        there is no room yet. `demand.role` is their pool, and `tried` get no prefill.
        """
        role = demand.role or Role.DECODE
        demand, answerers = self._sized(demand, answerers, role)
        roomy = answerers
        if may_wait:
            tokens = demand.tokens + ANSWER_TOKENS
            if not (roomy := [e for e in answerers if e.work.has_room(e.load, tokens)]):
                self.lacks_room = role
                return None
            above = self.reservation(demand.model).above(demand.priority, demand.now)
            # A retry is first in the queue, and would hold up those that the room is for.
            if above is not None and not demand.is_retry:
                demand, self.lacks_room = replace(demand, above=above), role
                if not above.is_met_with(tokens, answerers):
                    return None
                if not (roomy := _roomiest(_below_backlog_limit(roomy, demand))):
                    return Hold()
        is_two_way = bool(self.fleet.pool(BOTH)) and any(BOTH in e.roles for e in answerers)
        if (is_two_way or self._plans_always) and demand.prompt and role is Role.DECODE:
            return self._plan(answerers, roomy, replace(demand, may_wait=may_wait), tried)
        if not demand.is_split:
            return self._unsplit(*self._choose(role, roomy, demand))
        return self._split(roomy, demand, tried, may_wait)

    def _plan(
        self,
        answerers: Sequence[Engine],
        roomy: Sequence[Engine],
        demand: Demand,
        tried: Container[Engine],
    ) -> Places | Hold | None:
        prompt, now = demand.prompt, demand.now
        assert prompt is not None
        prefills: Sequence[Engine] = ()
        if demand.is_split:
            able = [e for e in self.candidates(Role.PREFILL, demand, tried) if e.lends_from <= now]
            fitting = _fitting(_below_backlog_limit(able, demand), demand.tokens + 1)
            prefills = self._not_backed_off(fitting)
        is_chosen = not any(BOTH in e.roles for e in answerers)
        if is_chosen or not isinstance(self._policies[Role.DECODE], cache_aware.Policy):
            partnered = self.pairs.partnered(roomy, prefills)
            is_chosen, roomy = True, [self._choose(Role.DECODE, partnered or roomy, demand)[0]]
        everyone = list(dict.fromkeys((*answerers, *prefills)))
        likely, at_worst = self.caches.guess(everyone, prompt, demand.model, Role.PREFILL)
        if decodes := [e for e in roomy if e.roles == {Role.DECODE}]:
            sure = self.caches.missing(decodes, prompt, demand.model, Role.DECODE)
            likely, at_worst = likely | sure, at_worst | sure
        demand = self.fetches.weigh(everyone, replace(demand, missing=likely))
        traffic, tokens = self._traffic(answerers[0], demand), demand.tokens
        estimates = survey(everyone, demand, at_worst, traffic)
        # If every engine would stall its streams, count on unsure cache hits instead of waiting.
        all_stall = all(e.harm for e in estimates.values())
        if all_stall and (hopes := self.fetches.hopes(everyone, demand)):
            estimates = survey(everyone, demand, at_worst | hopes, traffic)
        to_prefill = [
            estimates[e]
            for e in prefills
            if not demand.may_wait or BOTH not in e.roles or e.work.has_room(e.load, tokens)
        ]
        to_decode, partners = [estimates[e] for e in roomy], partial(self._partners, demand=demand)
        choices = Choices(list(estimates.values()), to_prefill, to_decode, partners, is_chosen)
        planning = Planning(demand, traffic, choices)
        if not isinstance(plan := planning.decide(), Plan):
            self.lacks_room = Role.DECODE if plan is None else Role.PREFILL
            return plan
        return self._follow(plan, planning, demand)

    def _follow(self, plan: Plan, planning: Planning, demand: Demand) -> Places:
        prefill, decode = plan.prefill.engine, plan.decode.engine
        is_long = planning.is_long or not prefill.takes(Role.DECODE)
        traffic = self._traffic(decode, demand)
        traffic.note_placed(demand.tokens, plan.prefill.prefill_secs, planning.steps, is_long)
        traffic.yielding.fresh += demand.above is not None
        if plan.why in (Why.LEAST_HARM, Why.STRAGGLERS):
            prefill.activity.give_up_streams()
        answer = self._answer_seat(decode, demand)
        answer.why = plan.why.value
        if planning.is_unprotected(plan):
            decode.activity.guarded.discard(answer)
        elif plan.why is Why.BRIEF_ANSWER and demand.is_stream:
            decode.activity.brief[answer] = _OVERSTAY * planning.steps
        if prefill is decode:
            answer.take_prompt()
            return Places(answer, None, NoPrefill.PLANNED if demand.is_split else None)
        seat = PrefillSeat(prefill, demand, self.caches, self.on_room, self._clock)
        return Places(answer, seat)

    def _split(
        self, answerers: Sequence[Engine], demand: Demand, tried: Container[Engine], may_wait: bool
    ) -> Places | None:
        role = demand.role or Role.DECODE
        prefills = _fitting(self.candidates(Role.PREFILL, demand, tried), demand.tokens + 1)
        free = [e for e in prefills if not may_wait or _takes_prefill(e, demand.now)]
        free = list(_below_backlog_limit(free, demand))
        decodes = self.pairs.partnered(answerers, free) or self.pairs.partnered(answerers, prefills)
        decode, on_decode = self._choose(role, decodes or answerers, demand)
        if decode in on_decode.missing and on_decode.missing[decode] < self._min_prefill_tokens:
            return self._unsplit(decode, on_decode, NoPrefill.CACHED_ON_DECODE)
        if not (partners := self._partners(decode, prefills, demand)):
            unsplit = NoPrefill.NO_MATCHING_ENGINE if prefills else NoPrefill.NO_PREFILL_ENGINE
            return self._unsplit(decode, self.fetches.weigh([decode], on_decode), unsplit)
        if len(free) < len(prefills) and not self._partners(decode, free, demand):
            self.lacks_room = Role.PREFILL
            return None
        if demand.above is not None:
            partners = self._partners(decode, free, demand)
        # Choose among all partners: a busy engine that has the prompt may still be the soonest.
        prefill, on_prefill = self._choose(Role.PREFILL, self._not_backed_off(partners), demand)
        has_choice = prefill.fetches or len(self.fleet.pool(Role.PREFILL)) > 1
        seat = PrefillSeat(prefill, on_prefill, self.caches, self.on_room, self._clock, has_choice)
        self._note_placed(seat, demand)
        return Places(self._answer_seat(decode, on_decode), seat)

    def _unsplit(self, engine: Engine, demand: Demand, unsplit: NoPrefill | None = None) -> Places:
        seat = self._answer_seat(engine, demand)
        if demand.prompt is not None:
            seat.take_prompt()
            self._note_placed(seat, demand)
        return Places(seat, unsplit=unsplit)

    def _note_placed(self, prefill: Seat, demand: Demand) -> None:
        traffic = self._traffic(prefill.engine, demand)
        steps = traffic.answer_steps(demand.tokens, demand.answer_tokens)
        secs = prefill.engine.activity.prefills[prefill].secs
        traffic.note_placed(demand.tokens, secs, steps, isinstance(prefill, PrefillSeat))

    def _traffic(self, engine: Engine, demand: Demand) -> Traffic:
        if (traffic := self._traffic_of.get(demand.model)) is None:
            first = next(iter(engine.models), None)
            traffic = self.traffics.setdefault(first, Traffic(demand.now))
            if demand.model is None or demand.model in engine.models:
                self._traffic_of[demand.model] = traffic
                traffic.arrivals.fresh += 1
        traffic.fold(demand.now)
        return traffic

    def _adopt_latency_model(self, engine: Engine) -> None:
        fingerprint = engine.traits.fingerprint if engine.traits else {}
        kind = (next(iter(engine.models), None), fingerprint.get("kernel", ""))
        if kind not in self._latency_models:
            stops_streams = is_rbln(fingerprint)
            self._latency_models[kind] = LatencyModel(self.targets, stops_streams)
        engine.activity.adopt(self._latency_models[kind])

    def seat(
        self, role: Role, demand: Demand, tried: Container[Engine], ticket_of: Engine | None = None
    ) -> AnswerSeat | None:
        """Take a decode seat without waiting, on an engine with room if there is one."""
        engines: Sequence[Engine] = self.candidates(role, demand, tried)
        if ticket_of is not None:
            engines = self.pairs.partnered(engines, [ticket_of])
        if not engines:
            return None
        demand, engines = self._sized(demand, engines, role)
        roomy = [e for e in engines if e.work.has_room(e.load, demand.tokens + ANSWER_TOKENS)]
        return self._answer_seat(*self._choose(role, roomy or engines, demand))

    def move(self, takers: Sequence[Engine], demand: Demand, fetch: Fetch) -> AnswerSeat:
        """Take a seat for a stream that moves with its KV. Engines without streams come last."""
        busy = [e for e in takers if BOTH not in e.roles or e.activity.batch] or takers
        demand = replace(demand, now=self._clock(), tokens=fetch.tokens)
        role = demand.role or Role.DECODE
        engine, demand = self._choose(role, self._not_backed_off(busy), demand)
        demand = replace(demand, missing={engine: 1}, fetches={engine: fetch})
        return self._answer_seat(engine, demand)

    def running(self, model: Hashable) -> int:
        """Count this replica's requests on the engines that decode for a model."""
        engines = self.fleet.candidates(Role.DECODE, model if isinstance(model, str) else None, ())
        if not engines:
            return sum(engine.load for engine in self.fleet)
        return sum(engine.loads[Role.DECODE] for engine in engines)

    def note_report(self, engine: Engine) -> None:
        if (report := engine.work.report) is not None:
            self.pairs.note_report(engine, report)
            self.transfers.note_report(engine, report, self._clock())
            engine.activity.note_report(report, engine.work.others, self._clock())
        self.on_room()

    def _sized(
        self, demand: Demand, engines: Sequence[Engine], role: Role
    ) -> tuple[Demand, Sequence[Engine]]:
        """Return `demand` with its token count, and those of `engines` that can take it."""
        prompt, tokens = demand.prompt, demand.tokens
        if prompt is not None:
            self.caches.estimate(prompt, demand.model)
            tokens = prompt.tokens + prompt.output_tokens
            engines = _fitting(engines, tokens + demand.answer_tokens)
            # Beyond the context it is refused, and should not wait for more room than there is.
            tokens = min(tokens, engines[0].context_tokens or tokens)
        demand = replace(demand, now=self._clock(), tokens=tokens, role=role)
        return demand, self._not_backed_off(engines)

    def _not_backed_off(self, engines: Sequence[Engine]) -> Sequence[Engine]:
        if len(engines) == 1:
            return engines
        now = self._clock()
        return [engine for engine in engines if engine.backed_off_until <= now] or engines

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
            demand = replace(demand, missing=missing, role=role)
        if role is Role.PREFILL:
            demand = self.fetches.weigh(engines, demand)
        return policy.choose(engines, demand), demand

    def _sample(
        self, role: Role, engines: Sequence[Engine], prompt: Prompt | None
    ) -> Sequence[Engine]:
        """Sample a large pool: the prompt's holders, and enough others that one is likely idle."""
        if prompt is not None and prompt.token_ids is not None:
            return engines  # KV events are kept by engine, so each must be asked
        index = self.caches.prefixes[role]
        chosen = index.holders(prompt, _SAMPLE // 2) if prompt else set()
        return list(chosen.intersection(engines).union(random.sample(engines, _SAMPLE)))

    def _answer_seat(self, engine: Engine, demand: Demand) -> AnswerSeat:
        traffic = self._traffic(engine, demand) if demand.prompt else None
        return AnswerSeat(engine, demand, self.caches, self.on_room, self._clock, traffic)


def _fitting(engines: Sequence[Engine], tokens: int) -> Sequence[Engine]:
    """Return the engines whose context holds `tokens`, or the largest, as that is an estimate."""
    if len(engines) < 2:
        return engines
    if fitting := [e for e in engines if (e.context_tokens or tokens) >= tokens]:
        return fitting
    largest = max(engine.context_tokens or 0 for engine in engines)
    return [engine for engine in engines if engine.context_tokens == largest]


def _below_backlog_limit(engines: Sequence[Engine], demand: Demand) -> Sequence[Engine]:
    """Return the engines that can prefill now without delaying higher priorities."""
    above = demand.above
    return engines if above is None else [e for e in engines if above.allows_prefill(e, demand.now)]


def _roomiest(engines: Sequence[Engine]) -> Sequence[Engine]:
    """Prefer engines with two free slots or more, so that the reserved slots stay spread out."""
    free = [(engine.work.slots or 0) - engine.all_load for engine in engines]
    least = min(max(free, default=0), 2)
    return [engine for engine, slots in zip(engines, free, strict=True) if slots >= least]


def _takes_prefill(engine: Engine, now: float) -> bool:
    if engine.work.report is None or engine.loads[Role.PREFILL] < _MIN_PREFILL_LEGS:
        return True
    tokens, secs = engine.backlog.throughput(now)
    return engine.backlog.tokens * secs <= _MAX_BACKLOG_SECS * tokens

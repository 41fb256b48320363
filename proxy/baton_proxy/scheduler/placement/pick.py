"""Picks a job's cheapest option: one engine, a pair of engines, or a wait."""

import math
from collections.abc import Sequence
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from baton_proxy.fleet.engine import BOTH, Engine, Role
from baton_proxy.routing.policy import Fetch, Policy
from baton_proxy.routing.unsplit import Unsplit
from baton_proxy.scheduler.estimates.traffic import Traffic
from baton_proxy.scheduler.job import Forecast, Placement, WaitedFor, Why
from baton_proxy.scheduler.placement.cost import Costing, DecodeCost, PrefillCost
from baton_proxy.scheduler.placement.fetches import Lenders
from baton_proxy.scheduler.placement.filters import Context
from baton_proxy.scheduler.placement.prices import Prices
from baton_proxy.scheduler.placement.shortlist import Shortlist
from baton_proxy.scheduler.rank import Rank
from baton_proxy.scheduler.tuning import ANSWER_TOKENS, LOST_WEIGHT, SPLIT_COST, SURE_DOUBT

_PAIRED = 3  # of the cheapest decodes and prefills are tried as pairs, which bounds the CPU time
_Leg = tuple[float, PrefillCost]  # a prefill leg, with all the misses that it causes others


class Plan(Struct, gc=False):
    """One way to serve a job."""

    prefill: PrefillCost | None  # None if it has no prompt to compute
    decode: DecodeCost
    unsplit: Unsplit | None
    first_secs: float  # until its first token


class Wait(Struct, frozen=True):
    secs: float  # until it should have a place; infinite if that takes another job's end
    lacks: Role
    cause: WaitedFor | None  # None if it has just become late, and gives way
    is_full: bool = False  # no engine that it could use has a slot
    rank: Rank | None = None  # whose backlog or streams it waits for
    prefill_secs: float = 0.0  # that it would take there

    @property
    def is_late(self) -> bool:
        return self.cause is None


class Picking:
    """The choice for one job, against the ranks as they are at this moment."""

    def __init__(self, context: Context) -> None:
        self._context, self._world, self._entry = context, context.world, context.entry
        self._list = Shortlist(context)
        self._prefill_costs: dict[Engine, PrefillCost] = {}
        self._usual_legs: list[_Leg] = []  # for a decode that any prefill engine may serve
        self._lenders: Lenders | None = None

    def pick(self, traffic: Traffic, queued: int) -> Plan | Wait:
        """Return the job's cheapest plan, or why it must wait. `queued` other jobs wait."""
        context, world, entry, shortlist = self._context, self._world, self._entry, self._list
        demand, ranks, above = entry.demand, world.ranks, context.above
        is_reserved = above and not above.is_met_with(entry.tokens + ANSWER_TOKENS, context.decodes)
        decodes = shortlist.decodes() if shortlist.roomy and not is_reserved else []
        self._prefills = shortlist.best_prefills(context.prefills) if decodes else []
        if decodes or not entry.is_counted:
            engines = dict.fromkeys((*decodes, *self._prefills, *shortlist.holders))
            context.hits = world.caches.find(engines, demand)
        entry.is_displaced = bool(shortlist.evictions.given_up and shortlist.evictions.home)
        if not entry.is_counted:
            count_in(traffic, context)
        if not decodes:
            is_full = not any(each.work.has_room(each.load, 0) for each in context.decodes)
            cause = WaitedFor.PRIORITY if shortlist.roomy else WaitedFor.MEMORY
            return Wait(math.inf, context.role, WaitedFor.SLOT if is_full else cause, is_full)

        ttft_secs = world.targets(entry.model).first_token_secs
        prices = Prices(traffic, ranks[decodes[0]], queued / len(context.decodes), ttft_secs)
        if context.has_two_way:
            able = context.prefills or [each for each in context.decodes if BOTH in each.roles]
            prices.survey([*map(ranks.__getitem__, able)], ttft_secs)
            prices.gather([*map(ranks.__getitem__, context.decodes)])
        self._costing = Costing(context, prices, shortlist.evictions)
        if context.hits and world.rules.fetches and demand.is_split and not demand.is_retry:
            self._lenders = Lenders(context)
        if shortlist.policy is not None:
            decodes = [self._choice_of(shortlist.policy, context.role, decodes)]
        roomy = set(shortlist.roomy)
        costs = [self._costing.decode(ranks[each], each in roomy) for each in decodes]
        plan = self._cheapest(costs)
        if (wait := self._wait_for(plan)) is not None:
            return wait
        if plan.prefill is not None and plan.unsplit is None:
            plan.prefill = self._by_policy(plan.decode.rank.engine, plan.prefill)
        return plan

    def placement(self, plan: Plan) -> Placement:
        context, prefill = self._context, plan.prefill
        of_prefill = (prefill.secs, prefill.ends_in, prefill.harm > 0) if prefill else ()
        return Placement(
            plan.decode.rank.engine,
            context.role,
            Forecast(plan.decode.secs, plan.decode.weight, *of_prefill),
            prefill.rank.engine if prefill and not plan.unsplit else None,
            plan.unsplit if self._entry.demand.is_split else None,
            self._why(prefill, plan.decode) if context.has_targets and prefill else None,
            prefill.fetch if prefill else self._entry.job.fetch,
        )

    def _cheapest(self, decodes: list[DecodeCost]) -> Plan:
        costing, entry = self._costing, self._entry
        decodes.sort(key=lambda each: (each.misses, each.rank.used_at))
        if entry.demand.prompt is None or entry.job.ticket_of or entry.job.fetch:
            best = min(decodes, key=lambda each: each.misses + costing.own(each, each.wait_secs))
            return Plan(None, best, Unsplit.PLANNED, 0.0)
        least, choice = math.inf, None
        for number, decode in enumerate(decodes):
            if decode.misses >= least:
                break
            engine = decode.rank.engine
            partners = self._list.prefills(engine)
            unsplit = self._must_stay(engine, partners)
            if unsplit or self._context.has_targets or not partners:
                here = self._prefill(engine)
                first_secs = max(here.ends_in, decode.wait_secs + here.secs)
                if (cost := decode.misses + here.misses + costing.own(decode, first_secs)) < least:
                    why = unsplit or Unsplit.PLANNED
                    least, choice = cost, Plan(here, decode, why, first_secs)
            if unsplit or not partners or number >= _PAIRED:
                continue
            handover_secs = decode.rank.latency.handover_secs(round(costing.missing(engine)))
            ready_secs = decode.rank.backlog_secs(self._context.now)
            for misses, leg in self._legs(engine, partners):
                first_secs = max(leg.ends_in, decode.wait_secs + leg.secs, ready_secs)
                first_secs, misses = first_secs + handover_secs, misses + SPLIT_COST
                if (cost := decode.misses + misses + costing.own(decode, first_secs)) < least:
                    least, choice = cost, Plan(leg, decode, None, first_secs)
        assert choice is not None
        return choice

    def _must_stay(self, decode: Engine, partners: Sequence[Engine]) -> Unsplit | None:
        """Return why a job that decodes on an engine cannot be split, if that is so."""
        context = self._context
        if not context.prefills:
            return context.unsplit
        hit = None if context.has_targets else context.hits.get(decode)
        if hit and hit.missing < self._world.rules.min_prefill_tokens and hit.doubt < SURE_DOUBT:
            return Unsplit.CACHED_ON_DECODE
        return None if partners or context.has_two_way else Unsplit.NO_MATCHING_ENGINE

    def _legs(self, decode: Engine, partners: Sequence[Engine]) -> list[_Leg]:
        """Return the cheapest prefill legs on `partners`."""
        if partners is self._context.prefills:
            legs = self._usual_legs = self._usual_legs or self._by_cost(self._prefills)
        else:
            legs = self._by_cost(self._list.best_prefills(partners))
        others = [each for each in legs if each[1].rank.engine is not decode]
        # An engine that is in both fixed pools is its own partner, if it has no other.
        return (others if others or self._context.has_targets else legs)[:_PAIRED]

    def _by_cost(self, engines: Sequence[Engine]) -> list[_Leg]:
        def total(leg: _Leg) -> tuple[float, float]:
            misses, cost = leg
            return misses + self._costing.waiting(cost.rank, cost.ends_in), cost.rank.used_at

        costs = map(self._prefill, engines)
        legs = [(cost.misses + self._costing.storing(cost.rank.engine), cost) for cost in costs]
        return sorted(legs, key=total) if len(legs) > 1 else legs

    def _prefill(self, engine: Engine) -> PrefillCost:
        if (cost := self._prefill_costs.get(engine)) is None:
            rank = self._world.ranks[engine]
            fetch = self._lenders.best_for(rank) if self._lenders else None
            has_room = BOTH not in engine.roles or self._list.has_room(engine)
            cost = self._prefill_costs[engine] = self._costing.prefill(rank, fetch, has_room)
        return cost

    def _wait_for(self, plan: Plan) -> Wait | None:
        prefill, decode, role = plan.prefill, plan.decode, self._context.role
        is_timely = self._entry.demand.may_wait and not self._entry.is_late
        if is_timely and self._costing.lateness(decode.rank, plan.first_secs) > 1 - LOST_WEIGHT:
            return Wait(0.0, Role.PREFILL, None)
        if prefill is not None and prefill.wait_secs > decode.wait_secs:
            lacks = Role.PREFILL if self._context.prefills else role
            rank, secs = prefill.rank, prefill.wait_secs
            cause = WaitedFor.PREFILLS
            if secs > rank.backlog_secs(self._context.now):
                cause = WaitedFor.STREAMS if prefill.harm else WaitedFor.SLOT
            return Wait(secs, lacks, cause, rank=rank, prefill_secs=prefill.secs)
        return Wait(math.inf, role, WaitedFor.SLOT) if decode.wait_secs else None

    def _by_policy(self, decode: Engine, cheapest: PrefillCost) -> PrefillCost:
        """Let a policy choose the prefill engine instead, within a fixed pool."""
        policy = self._world.rules.policies.get(Role.PREFILL)
        if policy is None or BOTH in cheapest.rank.engine.roles:
            return cheapest
        pool = [each for each in self._list.prefills(decode) if BOTH not in each.roles]
        self._context.hits |= self._world.caches.find(pool, self._entry.demand)
        return self._prefill(self._choice_of(policy, Role.PREFILL, pool))

    def _choice_of(self, policy: Policy, role: Role, engines: Sequence[Engine]) -> Engine:
        entry, now, fetches = self._entry, self._context.now, dict[Engine, Fetch]()
        missing = {each: round(self._costing.missing(each)) for each in self._context.hits}
        for engine in engines if role is Role.PREFILL and self._lenders else ():
            if (fetch := self._prefill(engine).fetch) is not None:
                fetches[engine] = fetch
                missing[engine] = max(1, missing.get(engine, entry.tokens) - fetch.tokens)
        demand = replace(entry.demand, now=now, tokens=entry.tokens, is_late=entry.is_late)
        return policy.choose(engines, replace(demand, role=role, missing=missing, fetches=fetches))

    def _why(self, prefill: PrefillCost, decode: DecodeCost) -> Why:
        if prefill.harm > 0.5 * min(1.0, prefill.rank.weight or 1.0):
            return Why.STRAGGLERS if prefill.frees_engine else Why.LEAST_HARM
        if prefill.rank is not decode.rank:
            return Why.WOULD_STALL if self._prefill(decode.rank.engine).harm > 0.5 else Why.SOONER
        if decode.rank.streams:
            return Why.WITHIN_GAP
        return Why.BRIEF_ANSWER if decode.secs < prefill.secs else Why.FREE_ENGINE


def count_in(traffic: Traffic, context: Context) -> None:
    """Add a job to the traffic, as it would run on the engine that has most of its prompt."""
    entry, rank = context.entry, context.world.ranks[context.decodes[0]]
    entry.is_counted = True
    if entry.demand.prompt is None or entry.demand.is_retry:
        return
    missing = min((hit.missing for hit in context.hits.values()), default=entry.tokens)
    cached = max(0, entry.tokens - missing)
    secs = rank.latency.prefill_secs(entry.tokens - cached, cached)
    is_long = bool(context.prefills)
    if context.has_targets:
        itl_secs = context.world.targets(entry.model).token_gap_secs
        can_be_met = rank.step_secs(1) < itl_secs
        # A slight chance to stall each of many streams keeps a prefill away from them too.
        ranks = map(context.world.ranks.__getitem__, context.decodes)
        busiest = max(ranks, key=attrgetter("weight"))
        misses = busiest.stall_chance(secs, itl_secs) * max(1.0, busiest.weight)
        is_long = can_be_met and misses > 0.5
    entry.is_long = is_long
    if entry.demand.is_stream:
        traffic.prompts.append((entry.tokens - cached, cached))
    traffic.note_request(entry.tokens, cached, secs, entry.steps * entry.job.choices, is_long)

"""Picks a job's cheapest option: one engine, a pair of engines, or a wait."""

import math
import random
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from baton_proxy.fleet.engine import BOTH, Engine, Role
from baton_proxy.fleet.pairs import Pairs
from baton_proxy.routing.policy import Fetch, Policy
from baton_proxy.scheduler.entry import Entry
from baton_proxy.scheduler.estimates.links import Links
from baton_proxy.scheduler.estimates.traffic import Traffic
from baton_proxy.scheduler.job import NoPrefill, Placement, Why
from baton_proxy.scheduler.placement.cost import Costing, DecodeCost, PrefillCost
from baton_proxy.scheduler.placement.fetches import Lenders
from baton_proxy.scheduler.placement.filters import SAMPLE, Candidates, extremes, preferred, sample
from baton_proxy.scheduler.placement.prices import Prices
from baton_proxy.scheduler.prefixes.caches import Caches
from baton_proxy.scheduler.prefixes.index import Hit
from baton_proxy.scheduler.queue.reservation import Need
from baton_proxy.scheduler.rank import Rank
from baton_proxy.scheduler.tuning import ANSWER_TOKENS, SURE_DOUBT
from baton_proxy.settings import Targets

_HOLDERS = 3  # of a prompt's prefixes are always costed
_PAIRED = 3  # of the cheapest decodes and prefills are tried as pairs


class Rules(NamedTuple):
    policies: Mapping[Role, Policy | None] = {}
    min_prefill_tokens: int = 0
    targets: Targets | None = None  # if any are given, they decide for fixed pools too
    fetches: bool = True


class World(Struct):
    """What the scheduler knows of the engines."""

    rules: Rules
    ranks: dict[Engine, Rank]
    caches: Caches
    pairs: Pairs
    links: Links
    chance: random.Random


class Plan(Struct):
    placement: Placement
    prefill: PrefillCost | None  # None if it has no prompt to compute
    decode: DecodeCost
    hits: Mapping[Engine, Hit]
    weight: float | None  # of its stream; None unless that is to be guarded


class Wait(Struct, frozen=True):
    secs: float  # until it should have a place; infinite if that takes another job's end
    lacks: Role
    is_late: bool = False  # it has just become so
    is_full: bool = False  # no engine that it could use has a slot
    lacks_memory: bool = False
    rank: Rank | None = None  # whose backlog or streams it waits for


class Picking:
    """The choice for one job, against the ranks as they are at this moment."""

    def __init__(self, world: World, entry: Entry, found: Candidates, now: float) -> None:
        self._world, self._entry, self._found, self._now = world, entry, found, now
        self._has_targets = found.has_two_way or world.rules.targets is not None
        self._hits: dict[Engine, Hit] = {}
        self._prefill_costs: dict[Engine, PrefillCost] = {}
        self._lenders: Lenders | None = None

    def pick(self, traffic: Traffic, above: Need | None, queued: int) -> Plan | Wait:
        """`above` is the room that higher priorities need, and `queued` how many jobs wait."""
        world, entry, found, now = self._world, self._entry, self._found, self._now
        demand, ranks = entry.demand, world.ranks
        holders = world.caches.holders(demand, _HOLDERS)
        roomy = [each for each in self._sampled(found.decodes, holders) if self._has_room(each)]
        if not roomy and len(found.decodes) > SAMPLE:
            roomy = [*sample([e for e in found.decodes if self._has_room(e)], world.chance)]
        if above is not None and not above.is_met_with(entry.tokens + ANSWER_TOKENS, found.decodes):
            roomy = []
        self._roomy = set(roomy)
        decodes, prefills = self._shortlists(roomy, holders) if roomy else ([], [])
        if roomy or not entry.is_counted:
            self._hits = world.caches.find({*decodes, *prefills, *holders}, demand)
        if not entry.is_counted:
            self._count(traffic, ranks[found.decodes[0]])
        if not roomy:
            is_full = not any(each.work.has_room(each.load, 0) for each in found.decodes)
            return Wait(math.inf, found.role, is_full=is_full, lacks_memory=not is_full)

        prices = Prices(traffic, ranks[roomy[0]], queued / len(found.decodes))
        if found.has_two_way:
            able = found.prefills or [each for each in found.decodes if BOTH in each.roles]
            targets = world.rules.targets or Targets()
            prices.survey([ranks[e] for e in able], [ranks[e] for e in found.decodes], *targets)
        self._costing = Costing(
            *(entry, self._hits, world.caches, prices, self._has_targets, above),
            *(queued / len(found.decodes), now),
        )
        if self._hits and world.rules.fetches and demand.is_split and not demand.is_retry:
            self._lenders = Lenders(self._hits, ranks, world.pairs, world.links, now)
        if (policy := world.rules.policies.get(found.role)) is not None:
            decodes = [self._choice_of(policy, found.role, decodes)]
        costs = [self._costing.decode(ranks[each], each in self._roomy) for each in decodes]
        return self._cheapest(costs, prefills)

    def _count(self, traffic: Traffic, rank: Rank) -> None:
        """Add the job to the traffic, as it would run on the engine that has most of its prompt."""
        entry, found = self._entry, self._found
        entry.is_counted = True
        if entry.demand.prompt is None or entry.demand.is_retry:
            return
        missing = min((hit.missing for hit in self._hits.values()), default=entry.tokens)
        cached = max(0, entry.tokens - missing)
        secs = rank.latency.prefill_secs(entry.tokens - cached, cached)
        is_long = bool(found.prefills)
        if self._has_targets:
            itl_secs = (self._world.rules.targets or Targets()).token_gap_secs
            can_be_met = rank.step_secs(1) < itl_secs
            is_long = can_be_met and rank.stall_chance(secs, itl_secs) > 0.5
        traffic.note_request(entry.tokens, cached, secs, entry.steps * entry.job.choices, is_long)

    def _has_room(self, engine: Engine) -> bool:
        entry, work = self._entry, engine.work
        if not entry.demand.may_wait:
            return True
        load = engine.load and engine.load + entry.job.choices - 1
        # Beyond the context it is refused, and should not wait for more room than there is.
        tokens = min(entry.tokens, engine.context_tokens or entry.tokens) + ANSWER_TOKENS
        if self._world.ranks[engine].kept_for not in (None, entry):
            return False
        if work.has_room(load, tokens):
            return True
        if (prompt := entry.demand.prompt) is None or not work.has_room(load, 0):
            return False
        return work.has_room(load, tokens - self._world.caches.prefixes.held_tokens(engine, prompt))

    def _sampled(self, engines: Sequence[Engine], holders: Sequence[Engine]) -> Sequence[Engine]:
        if (some := sample(engines, self._world.chance)) is engines:
            return engines
        return [*dict.fromkeys((*some, *(each for each in holders if each in engines)))]

    def _shortlists(
        self, roomy: Sequence[Engine], holders: Sequence[Engine]
    ) -> tuple[list[Engine], list[Engine]]:
        """Return the engines that are worth costing for the decode, and for a prefill leg."""
        world, entry, found, now = self._world, self._entry, self._found, self._now
        job, ranks, pairs = entry.job, world.ranks, world.pairs
        if not entry.demand.may_wait:
            roomy = [each for each in roomy if each.work.has_room(each.load, 0)] or roomy
        wanted = preferred(roomy, job.shunned.get(found.role))
        if job.ticket_of is not None or not found.has_two_way:
            wanted = (
                pairs.partnered(wanted, [job.ticket_of] if job.ticket_of else found.prefills)
                or wanted
            )
        decodes = [*wanted]
        if world.rules.policies.get(found.role) is None:
            live = partial(world.caches.prefixes.live_tokens, now=now)
            decodes = extremes(
                [ranks[each] for each in wanted],
                lambda rank: (rank.batch + len(rank.prefills), rank.used_at),
                lambda rank: (-rank.busy_secs, rank.engine.rank),
                lambda rank: (not rank.guards, rank.engine.work.is_prefilling, rank.batch),
                lambda rank: live(rank.engine) / rank.engine.work.cache_tokens,
            )
            decodes += [each for each in holders if each in wanted]
            if len(wanted) == len(roomy) and not entry.demand.is_retry:
                # A full engine is worth waiting for if it has the prompt, or saves a free one.
                full = [each for each in holders if each in found.decodes]
                if found.has_two_way and len(roomy) < len(found.decodes) <= SAMPLE:
                    full.append(max(found.decodes, key=lambda each: ranks[each].busy_secs))
                decodes += [each for each in full if each not in self._roomy]
        able = pairs.partnered_with(self._sampled(found.prefills, holders), decodes)
        prefills = extremes(
            [ranks[each] for each in able],
            lambda rank: (rank.weight, rank.backlog_secs(now), rank.used_at),
            lambda rank: (rank.backlog_secs(now) + rank.busy_secs, rank.batch),
        )
        prefills += [each for each in holders if each in able]
        return [*dict.fromkeys(decodes)], [*dict.fromkeys(prefills)]

    def _cheapest(self, decodes: list[DecodeCost], prefills: Sequence[Engine]) -> Plan | Wait:
        costing, entry = self._costing, self._entry
        decodes.sort(key=lambda each: (each.misses, each.rank.used_at))
        if entry.demand.prompt is None or entry.job.ticket_of or entry.job.fetch:
            best = min(decodes, key=lambda each: each.misses + costing.own(each, each.wait_secs))
            return self._verdict(None, best, None, 0.0)
        least, choice = math.inf, None
        legs: list[PrefillCost] | None = None
        for number, decode in enumerate(decodes):
            if decode.misses >= least:
                break
            engine = decode.rank.engine
            unsplit = self._must_stay(engine, prefills)
            if unsplit or self._has_targets or not prefills:
                here = self._prefill(engine)
                first_secs = max(here.ends_in, decode.wait_secs + here.secs)
                if (cost := decode.misses + here.misses + costing.own(decode, first_secs)) < least:
                    least, choice = cost, (here, decode, unsplit, first_secs)
            if unsplit or not prefills or (number >= _PAIRED and choice):
                continue
            legs = legs or self._legs(prefills)
            handover_secs = decode.rank.latency.handover_secs(round(costing.missing(engine)))
            ready_secs = decode.rank.backlog_secs(self._now)
            for leg in self._partners(engine, legs):
                first_secs = max(leg.ends_in, decode.wait_secs + leg.secs, ready_secs)
                first_secs += handover_secs
                cost = decode.misses + leg.misses + costing.storing(leg.rank.engine)
                if (cost := cost + costing.own(decode, first_secs)) < least:
                    least, choice = cost, (leg, decode, None, first_secs)
        assert choice is not None
        return self._verdict(*choice)

    def _must_stay(self, decode: Engine, prefills: Sequence[Engine]) -> NoPrefill | None:
        """Return why a job that decodes on an engine cannot be split, if that is so."""
        if not self._found.prefills:
            return self._found.unsplit
        hit = None if self._has_targets else self._hits.get(decode)
        if hit and hit.missing < self._world.rules.min_prefill_tokens and hit.doubt < SURE_DOUBT:
            return NoPrefill.CACHED_ON_DECODE
        if self._found.has_two_way or self._paired(decode, prefills):
            return None
        return NoPrefill.NO_MATCHING_ENGINE

    def _paired(self, decode: Engine, prefills: Sequence[Engine]) -> Sequence[Engine]:
        if not self._entry.demand.model:  # each engine would take that for its own first model
            model = next(iter(decode.models), None)
            prefills = [each for each in prefills if next(iter(each.models), None) == model]
        return self._world.pairs.partners(decode, prefills)

    def _legs(self, prefills: Sequence[Engine]) -> list[PrefillCost]:
        """Cost the prefill leg on each engine, and put the cheapest first."""
        costing = self._costing

        def merit(leg: PrefillCost) -> tuple[float, float]:
            misses = leg.misses + costing.storing(leg.rank.engine)
            return misses + costing.waiting(leg.rank, leg.ends_in), leg.rank.used_at

        legs = [self._prefill(engine) for engine in prefills]
        return sorted(legs, key=merit) if len(legs) > 1 else legs

    def _partners(self, decode: Engine, legs: list[PrefillCost]) -> list[PrefillCost]:
        """Return the cheapest of the prefill legs whose KV a decode engine can load."""
        others = [leg.rank.engine for leg in legs if leg.rank.engine is not decode]
        engines = self._paired(decode, others or [decode] * (not self._has_targets))
        return [self._prefill_costs[engine] for engine in engines[:_PAIRED]]

    def _prefill(self, engine: Engine) -> PrefillCost:
        if (cost := self._prefill_costs.get(engine)) is None:
            rank = self._world.ranks[engine]
            fetch = self._lenders.best_for(rank, self._entry.tokens) if self._lenders else None
            has_room = BOTH not in engine.roles or engine in self._roomy or self._has_room(engine)
            cost = self._prefill_costs[engine] = self._costing.prefill(rank, fetch, has_room)
        return cost

    def _verdict(
        self,
        prefill: PrefillCost | None,
        decode: DecodeCost,
        unsplit: NoPrefill | None,
        first_secs: float,
    ) -> Plan | Wait:
        entry, costing, role = self._entry, self._costing, self._found.role
        demand, engine = entry.demand, decode.rank.engine
        if demand.may_wait and not entry.is_late and costing.is_hopeless(decode.rank, first_secs):
            return Wait(0.0, Role.PREFILL, is_late=True)
        if prefill is not None and prefill.wait_secs > decode.wait_secs:
            return Wait(
                prefill.wait_secs, Role.PREFILL if self._found.prefills else role, rank=prefill.rank
            )
        if decode.wait_secs:
            return Wait(math.inf, role)
        is_unsplit = prefill is None or (prefill.rank is decode.rank and self._has_targets)
        is_unsplit = is_unsplit or bool(unsplit) or not self._found.prefills
        if prefill is not None and not is_unsplit:
            prefill = self._by_policy(engine, prefill)
        elif demand.is_split:
            unsplit = unsplit or NoPrefill.PLANNED
        placement = Placement(
            engine,
            role,
            None if is_unsplit or prefill is None else prefill.rank.engine,
            unsplit,
            self._why(prefill, decode) if self._has_targets and prefill else None,
            prefill.fetch if prefill else entry.job.fetch,
        )
        weight = costing.weight(decode) if self._has_targets and demand.is_stream else None
        return Plan(placement, prefill, decode, self._hits, weight)

    def _by_policy(self, decode: Engine, cheapest: PrefillCost) -> PrefillCost:
        """Let a policy choose the prefill engine instead, within a fixed pool."""
        policy = self._world.rules.policies.get(Role.PREFILL)
        if policy is None or BOTH in cheapest.rank.engine.roles:
            return cheapest
        pool = [each for each in self._found.prefills if BOTH not in each.roles]
        return self._prefill(self._choice_of(policy, Role.PREFILL, self._paired(decode, pool)))

    def _choice_of(self, policy: Policy, role: Role, engines: Sequence[Engine]) -> Engine:
        entry, fetches = self._entry, dict[Engine, Fetch]()
        missing = {each: round(self._costing.missing(each)) for each in self._hits}
        for engine in engines if role is Role.PREFILL and self._lenders else ():
            if (fetch := self._prefill(engine).fetch) is not None:
                fetches[engine] = fetch
                missing[engine] = max(1, missing.get(engine, entry.tokens) - fetch.tokens)
        demand = replace(entry.demand, now=self._now, tokens=entry.tokens, is_late=entry.is_late)
        return policy.choose(engines, replace(demand, role=role, missing=missing, fetches=fetches))

    def _why(self, prefill: PrefillCost, decode: DecodeCost) -> Why:
        if prefill.harm > 0.5 * min(1.0, prefill.rank.weight or 1.0):
            return Why.STRAGGLERS if prefill.frees_engine else Why.LEAST_HARM
        if prefill.rank is not decode.rank:
            return Why.WOULD_STALL if self._prefill(decode.rank.engine).harm > 0.5 else Why.SOONER
        if decode.rank.streams:
            return Why.WITHIN_GAP
        return Why.BRIEF_ANSWER if decode.secs < prefill.secs else Why.FREE_ENGINE

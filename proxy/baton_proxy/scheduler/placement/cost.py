"""Costs a job's prefill, and its decode, on each rank. A cost is a number of expected misses.

It counts the job's own misses, those of the streams that it would stall or slow, those of later
prompts that would lack a free engine, and those of the conversations whose KV it would evict.
Delay and work have a small price too, so where no target is at stake the quickest option wins.
"""

import math

from msgspec import Struct

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.routing.policy import Fetch
from baton_proxy.scheduler.placement.evictions import Evictions
from baton_proxy.scheduler.placement.filters import Context
from baton_proxy.scheduler.placement.prices import Prices, depth
from baton_proxy.scheduler.rank import Rank
from baton_proxy.scheduler.tuning import LOST_WEIGHT, RESERVED_DEPTH, SURE_DOUBT, WORK_WEIGHT


class PrefillCost(Struct, gc=False):
    rank: Rank
    fetch: Fetch | None
    secs: float  # that it computes for
    worst_secs: float  # likewise, if its cached prefix is gone
    doubt: float  # the chance of that
    wait_secs: float = 0.0  # in the proxy, before it is sent
    ends_in: float = 0.0  # seconds from now
    misses: float = 0.0  # of other requests
    harm: float = 0.0  # the streams that it would stall, if it were sent now
    frees_engine: bool = False  # stalling those streams should save more misses than it causes


class DecodeCost(Struct, gc=False):
    rank: Rank
    misses: float  # of other requests
    wait_secs: float  # for room
    secs: float  # that it runs for
    survives: float = 1.0  # the chance that its steps meet its ITL target
    weight: float | None = None  # the misses that stalling it would cause, if it is to be guarded


class Costing:
    """Costs one job, against the ranks as they are at this moment."""

    def __init__(self, context: Context, prices: Prices, evictions: Evictions) -> None:
        entry, demand, now = context.entry, context.entry.demand, context.now
        self._context, self._entry, self._prices, self._now = context, entry, prices, now
        self._caches, self._evictions = context.world.caches, evictions
        self._is_judged = context.has_targets and demand.is_stream
        self._is_patient = demand.may_wait and now < entry.due_at
        self._left_secs = demand.since + entry.ttft_secs - now

    def missing(self, engine: Engine) -> float:
        """Estimate the prompt's tokens that an engine lacks."""
        if (hit := self._context.hits.get(engine)) is None:
            return self._entry.tokens
        missing = hit.missing - self._caches.answer_share.value * hit.answer_tokens
        return min(max(1.0, missing), self._entry.tokens)

    def lateness(self, rank: Rank, secs: float) -> float:
        """Return the chance that a first token which takes `secs` more misses its target."""
        return rank.latency.prefill.chance_over(secs, self._left_secs) if self._is_judged else 0.0

    def waiting(self, rank: Rank, secs: float) -> float:
        """Cost a first token that takes `secs` more."""
        return self._prices.second * secs + self.lateness(rank, secs)

    def own(self, decode: DecodeCost, first_secs: float) -> float:
        """Cost the job's own wait for its first token, and its chance to miss either target."""
        timely = 1 - self.lateness(decode.rank, first_secs)
        return self._prices.second * first_secs + 1 - timely * decode.survives

    def storing(self, engine: Engine) -> float:
        """Cost the KV that an engine must store to have the prompt, by what that evicts."""
        return self._evictions.cost(engine, self.missing(engine), self._prices.traffic)

    def prefill(self, rank: Rank, fetch: Fetch | None, has_room: bool) -> PrefillCost:
        """Cost a prefill at its best time: once the rank takes it, or later if that harms less."""
        cost = self._computing(rank, fetch)
        mean_secs = cost.secs + cost.doubt * (cost.worst_secs - cost.secs)
        behind = WORK_WEIGHT
        if not rank.engine.load and any(hit.pending for hit in self._context.hits.values()):
            # Those who wait for that prefix gain by a second copy, on a rank that they leave idle.
            behind = max(0.0, behind - self._prices.queued)
        for mate in rank.mates:
            behind += mate.batch
        cost.misses = self._prices.second * mean_secs * behind
        if not self._entry.is_long:  # or it is one of those that free engines are for
            cost.misses += self._prices.free_second(rank) * mean_secs

        own_secs = mean_secs + fetch.secs if fetch else mean_secs
        if not (backlog_secs := rank.backlog_secs(self._now)):
            own_secs += rank.lead_secs()
        cost.wait_secs = max(self._depth_wait(rank), 0 if has_room else self._slot_wait(rank))
        cost.ends_in = max(backlog_secs, cost.wait_secs) + own_secs
        if cost.wait_secs:  # then those ahead of it in the queue go first
            cost.ends_in += rank.booked_secs(self._entry.place)

        if self._context.has_targets and (rank.guards or not rank.engine.takes(Role.PREFILL)):
            cost.harm = self._harm(cost, rank.silent_secs(self._now))
            if cost.harm >= SURE_DOUBT:
                self._stall_or_wait(cost, backlog_secs, own_secs)
        return cost

    def decode(self, rank: Rank, has_room: bool) -> DecodeCost:
        """Cost a decode, now or once one of the rank's answers has ended."""
        entry, prices, work = self._entry, self._prices, rank.engine.work
        before, after = rank.step_secs(rank.batch), rank.step_secs(rank.batch + entry.job.choices)
        secs = entry.steps * after
        memory = (work.tokens + work.surplus_tokens + entry.tokens) / work.cache_tokens
        delay_secs = secs + entry.steps * (after - before) * rank.batch + secs * memory**2
        wait_secs = 0.0 if has_room else self._slot_wait(rank)
        cost = DecodeCost(rank, prices.second * delay_secs, wait_secs, secs)
        cost.misses += self.storing(rank.engine)
        if not self._context.has_targets:
            return cost
        over = rank.latency.step.chance_over
        if has_room:
            crowding = sum(
                weight * (over(after, itl_secs) - over(before, itl_secs))
                for (itl_secs, _), weight in rank.guards.items()
            )
            if crowding > SURE_DOUBT and self._is_patient:
                wait_secs = self._slot_wait(rank)
                waiting = prices.second * wait_secs
                if waiting + self.lateness(rank, wait_secs) - self.lateness(rank, 0) < crowding:
                    cost.wait_secs, crowding = wait_secs, 0.0
            cost.misses += crowding
        if self._is_judged:
            cost.survives = 1 - over(before if cost.wait_secs else after, entry.itl_secs)
            weight = cost.weight = cost.survives * (LOST_WEIGHT if entry.is_late else 1.0)
            # Prompts of a higher priority may stall a stream that has no target of its own.
            yields = self._context.above is not None and entry.demand.token_gap_secs is None
            if weight and rank.engine.takes(Role.PREFILL) and not yields:
                lost = prices.occupying(rank, secs, rank.busy_secs)
                cost.misses += weight * math.log1p(lost / weight)  # as it can be given up
        return cost

    def _computing(self, rank: Rank, fetch: Fetch | None) -> PrefillCost:
        """Begin a prefill's cost with the time that the rank would compute for."""
        all_tokens, tokens = self._entry.tokens, self.missing(rank.engine)
        if fetch is not None:
            tokens = max(tokens - fetch.tokens, min(tokens, self.missing(fetch.holder)))
        secs = worst_secs = rank.prefill_secs(tokens, all_tokens - tokens)
        hit = self._context.hits.get(fetch.holder if fetch else rank.engine)
        if (doubt := hit.doubt if hit else 0.0) > SURE_DOUBT:
            worst_secs = rank.prefill_secs(all_tokens, 0)
        return PrefillCost(rank, fetch, secs, worst_secs, doubt)

    def _stall_or_wait(self, cost: PrefillCost, backlog_secs: float, own_secs: float) -> None:
        """Add the cheapest to a prefill's cost: to stall streams now, or to wait and harm fewer."""
        rank, work, share = cost.rank, cost.misses, 1.0
        can_be_free = bool(rank.guards) and rank.engine.takes(Role.PREFILL)
        if can_be_free and 2 * cost.harm > rank.weight:
            # Streams that are stalled once need no more guarding, so their rank is free at once.
            share = max(LOST_WEIGHT, 1 - self._prices.freeing(rank) / rank.weight)
        cost.misses, cost.frees_engine = work + share * cost.harm, share == LOST_WEIGHT
        if not self._is_patient:
            return
        # It can wait for the backlog to end, or the streams too, if new ones can go elsewhere.
        waits = [(backlog_secs, self._harm(cost, 0.0))] if backlog_secs else []
        if can_be_free and len(self._context.decodes) > 1:
            waits.append((backlog_secs + rank.emptying_secs(), 0.0))
        least = cost.misses + self.waiting(rank, cost.ends_in)
        step_secs, booked_secs = rank.step_secs(rank.batch), rank.booked_secs(self._entry.place)
        for secs, harm in waits:
            wait_secs = max(secs, cost.wait_secs)
            misses = work + share * harm + self._prices.idle_second * wait_secs
            ends_in = wait_secs + step_secs + own_secs + booked_secs
            if (total := misses + self.waiting(rank, ends_in)) < least:
                least, cost.misses, cost.ends_in, cost.wait_secs = total, misses, ends_in, wait_secs

    def _harm(self, cost: PrefillCost, silent_secs: float) -> float:
        """Count the streams that a prefill should stall, if they are silent so long before it."""
        silent_secs -= cost.rank.shared_secs()
        likely = self._stalled(cost.rank, silent_secs + cost.secs)
        if cost.worst_secs == cost.secs:
            return likely
        worst = self._stalled(cost.rank, silent_secs + cost.worst_secs)
        return likely + cost.doubt * (worst - likely)

    def _stalled(self, rank: Rank, secs: float) -> float:
        harm = rank.harm(secs, self._entry.demand.priority)
        if rank.engine.takes(Role.PREFILL) or not self._entry.demand.is_split:
            return harm
        return max(harm, rank.stall_chance(secs, self._entry.itl_secs))  # streams will come

    def _depth_wait(self, rank: Rank) -> float:
        """Return how long a prefill must wait in the proxy, for a rank's backlog to be short."""
        engine, above, has_targets = rank.engine, self._context.above, self._context.has_targets
        if not (rank.prefills and self._entry.demand.may_wait and engine.work.report):
            return 0.0
        depth_secs = depth(self._entry.ttft_secs if has_targets else math.inf)
        if above is not None:
            their_secs = rank.latency.prefill_secs(above.tokens, 0)
            depth_secs = min(depth_secs, RESERVED_DEPTH * their_secs)
        elif not has_targets and (len(rank.prefills) < 2 or not engine.takes(Role.PREFILL)):
            return 0.0
        elif (chunk_secs := rank.latency.chunk_secs()) < math.inf:  # so that its steps are full
            depth_secs = max(depth_secs, chunk_secs)
        return max(0.0, rank.least_backlog_secs(self._now) - depth_secs)

    def _slot_wait(self, rank: Rank) -> float:
        """Estimate the wait until one of a rank's requests ends."""
        return max(1e-3, self._prices.answer_secs / max(1, rank.batch))

"""Costs a job's prefill, and its decode, on each rank. A cost is a number of expected misses.

It counts the job's own misses, those of the streams that it would stall or slow, those of later
prompts that would lack a free engine, and those of the conversations whose KV it would evict.
Delay and work have a small price too, so where no target is at stake the quickest option wins.
"""

import math
from collections.abc import Mapping

from msgspec import Struct

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.routing.policy import Fetch
from baton_proxy.scheduler.entry import Entry
from baton_proxy.scheduler.placement.prices import Prices
from baton_proxy.scheduler.prefixes.caches import Caches
from baton_proxy.scheduler.prefixes.index import Hit
from baton_proxy.scheduler.queue.reservation import Need
from baton_proxy.scheduler.rank import Rank
from baton_proxy.scheduler.tuning import (
    DEPTH_SHARE,
    LOST_WEIGHT,
    MAX_DEPTH_SECS,
    RESERVED_DEPTH,
    SURE_DOUBT,
    WORK_WEIGHT,
)


class PrefillCost(Struct, gc=False):
    rank: Rank
    misses: float  # of other requests
    ends_in: float  # seconds from now
    secs: float  # that it computes for
    wait_secs: float = 0.0  # in the proxy, before it is sent
    harm: float = 0.0  # the streams that it would stall
    fetch: Fetch | None = None
    frees_engine: bool = False  # stalling those streams should save more misses than it causes


class DecodeCost(Struct, gc=False):
    rank: Rank
    misses: float  # of other requests
    wait_secs: float  # for room
    secs: float  # that it runs for
    survives: float  # the chance that its steps meet its ITL target


class Costing:
    """Costs one job, against the ranks as they are at this moment."""

    def __init__(
        self,
        entry: Entry,
        hits: Mapping[Engine, Hit],
        caches: Caches,
        prices: Prices,
        has_targets: bool,
        above: Need | None,
        has_others: bool,
        now: float,
    ) -> None:
        """`above` is what higher priorities need, and `has_others` whether engines are several."""
        self._entry, self._hits, self._caches, self._prices = entry, hits, caches, prices
        self._has_targets, self._above, self._now = has_targets, above, now
        demand = entry.demand
        self._is_judged = has_targets and demand.is_stream
        self._left_secs = demand.since + entry.ttft_secs - now
        self._is_patient = demand.may_wait and now < entry.due_at
        self._has_others = has_others
        self._home = caches.home(demand)
        depth_secs = DEPTH_SHARE * entry.ttft_secs if has_targets else math.inf
        self._depth_secs = min(depth_secs, MAX_DEPTH_SECS)

    def missing(self, engine: Engine) -> float:
        """Estimate the prompt's tokens that an engine lacks."""
        if (hit := self._hits.get(engine)) is None:
            return self._entry.tokens
        missing = hit.missing - self._caches.answer_share.value * hit.answer_tokens
        return min(max(1.0, missing), self._entry.tokens)

    def lateness(self, rank: Rank, secs: float) -> float:
        """Return the chance that a first token which takes `secs` more misses its target."""
        return rank.latency.prefill.chance_over(secs, self._left_secs) if self._is_judged else 0.0

    def is_hopeless(self, rank: Rank, secs: float) -> bool:
        """Whether a first token that takes `secs` more has hardly a chance to be in time."""
        return self.lateness(rank, secs) > 1 - LOST_WEIGHT

    def waiting(self, rank: Rank, secs: float) -> float:
        """Cost a first token that takes `secs` more."""
        return self._prices.second * secs + self.lateness(rank, secs)

    def own(self, decode: DecodeCost, first_secs: float) -> float:
        """Cost the job's own wait for its first token, and its chance to miss either target."""
        timely = 1 - self.lateness(decode.rank, first_secs)
        return self._prices.second * first_secs + 1 - timely * decode.survives

    def storing(self, engine: Engine) -> float:
        """Cost the KV that an engine must store to have the prompt, by what that evicts."""
        if engine is self._home:
            return 0.0
        tokens = self.missing(engine)
        live_tokens = self._caches.prefixes.live_tokens(engine, self._now) + tokens / 2
        return tokens * self._prices.token(live_tokens, engine.work.cache_tokens)

    def prefill(self, rank: Rank, fetch: Fetch | None, has_room: bool) -> PrefillCost:
        """Cost a prefill at its best time: once the rank takes it, has no backlog, or no stream."""
        entry, engine, latency = self._entry, rank.engine, rank.latency
        tokens = self.missing(engine)
        if fetch is not None:
            tokens = max(tokens - fetch.tokens, min(tokens, self.missing(fetch.holder)))
        secs = worst_secs = rank.pace * latency.prefill_secs(tokens, entry.tokens - tokens)
        hit = self._hits.get(fetch.holder if fetch else engine)
        if (doubt := hit.doubt if hit else 0.0) > SURE_DOUBT:
            worst_secs = rank.pace * latency.prefill_secs(entry.tokens, 0)
        mean_secs, backlog_secs = secs + doubt * (worst_secs - secs), rank.backlog_secs(self._now)
        work = self._prices.second * mean_secs * (WORK_WEIGHT + rank.batch)
        if not entry.is_long:  # or it is one of those that free engines are for
            work += self._prices.free_second(rank) * mean_secs
        own_secs = (
            mean_secs + (fetch.secs if fetch else 0.0) + rank.lead_secs() * (not backlog_secs)
        )
        wait_secs = max(self._depth_wait(rank), 0 if has_room else self._slot(rank))
        booked_secs = 0.0
        if rank.bookings:  # if it waits, those ahead of it in the queue go first
            place = entry.demand.priority, entry.demand.since
            booked_secs = sum(its_secs for its, its_secs in rank.bookings.values() if its < place)
        ends_in = max(backlog_secs, wait_secs) + own_secs + booked_secs * bool(wait_secs)
        best = PrefillCost(rank, work, ends_in, secs, wait_secs)
        best.fetch = fetch
        if not self._has_targets or not (rank.guards or not engine.takes(Role.PREFILL)):
            return best

        def harm(silent_secs: float) -> float:
            silent_secs -= rank.shared_secs()
            likely = self._harm(rank, silent_secs + secs)
            if worst_secs == secs:
                return likely
            return likely + doubt * (self._harm(rank, silent_secs + worst_secs) - likely)

        best.harm = harm(rank.silent_secs(self._now))
        if best.harm < SURE_DOUBT:
            return best
        # Streams that are stalled once need no more guarding, so their rank is free at once.
        freed = self._prices.occupying(rank, _emptying_secs(rank), 0) if rank.guards else 0.0
        share = max(LOST_WEIGHT, 1 - freed / rank.weight) if freed else 1.0
        share = share if engine.takes(Role.PREFILL) and 2 * best.harm > rank.weight else 1.0
        best.misses, best.frees_engine = best.misses + share * best.harm, share == LOST_WEIGHT
        if not self._is_patient:
            return best
        alone = harm(0.0) if backlog_secs else best.harm
        times = [(backlog_secs, alone)] if backlog_secs else []
        if rank.guards and self._has_others and engine.takes(Role.PREFILL):  # for its new streams
            times.append((backlog_secs + _emptying_secs(rank), 0.0))
        least = best.misses + self.waiting(rank, best.ends_in)
        for later_secs, later_harm in times:
            wait_secs = max(later_secs, best.wait_secs)
            misses = work + share * later_harm + self._prices.idle_second * wait_secs
            ends_in = (
                max(backlog_secs, wait_secs) + rank.step_secs(rank.batch) + own_secs + booked_secs
            )
            if (cost := misses + self.waiting(rank, ends_in)) < least:
                least, best.misses, best.ends_in, best.wait_secs = cost, misses, ends_in, wait_secs
        return best

    def decode(self, rank: Rank, has_room: bool) -> DecodeCost:
        """Cost a decode, now or once one of the rank's answers has ended."""
        entry, prices, work = self._entry, self._prices, rank.engine.work
        before, after = rank.step_secs(rank.batch), rank.step_secs(rank.batch + entry.job.choices)
        secs = entry.steps * after
        memory = (work.tokens + work.surplus_tokens + entry.tokens) / work.cache_tokens
        delay_secs = secs + entry.steps * (after - before) * rank.batch + secs * memory**2
        wait_secs = 0.0 if has_room else self._slot(rank)
        cost = DecodeCost(rank, prices.second * delay_secs, wait_secs, secs, 1.0)
        cost.misses += self.storing(rank.engine)
        if not self._has_targets:
            return cost
        over = rank.latency.step.chance_over
        if has_room:
            crowding = sum(
                weight * (over(after, itl_secs) - over(before, itl_secs))
                for (itl_secs, _), weight in rank.guards.items()
            )
            if crowding > SURE_DOUBT and self._is_patient:
                wait_secs = self._slot(rank)
                waiting = prices.second * wait_secs
                if waiting + self.lateness(rank, wait_secs) - self.lateness(rank, 0) < crowding:
                    cost.wait_secs, crowding = wait_secs, 0.0
            cost.misses += crowding
        if self._is_judged:
            cost.survives = 1 - over(before if cost.wait_secs else after, entry.itl_secs)
            weight = self.weight(cost)
            if weight and rank.engine.takes(Role.PREFILL) and not self.yields():
                lost = prices.occupying(rank, secs, rank.busy_secs)
                cost.misses += weight * math.log1p(lost / weight)  # as it can be given up
        return cost

    def weight(self, decode: DecodeCost) -> float:
        """Return the misses that stalling the job's stream would cause."""
        return decode.survives * (LOST_WEIGHT if self._entry.is_late else 1.0)

    def yields(self) -> bool:
        """Whether prompts of a higher priority are coming, which may stall the job's stream."""
        return self._above is not None and self._entry.demand.token_gap_secs is None

    def _harm(self, rank: Rank, secs: float) -> float:
        harm = rank.harm(secs, self._entry.demand.priority)
        if rank.engine.takes(Role.PREFILL) or not self._entry.demand.is_split:
            return harm
        return max(harm, rank.stall_chance(secs, self._entry.itl_secs))  # streams will come

    def _depth_wait(self, rank: Rank) -> float:
        """Return how long a prefill must wait in the proxy, for a rank's backlog to be short."""
        engine, depth_secs = rank.engine, self._depth_secs
        if not (rank.prefills and self._entry.demand.may_wait and engine.work.report):
            return 0.0
        if self._above is not None:
            tokens = self._above.tokens
            depth_secs = min(depth_secs, RESERVED_DEPTH * rank.latency.prefill_secs(tokens, 0))
        elif not self._has_targets and (len(rank.prefills) < 2 or not engine.takes(Role.PREFILL)):
            return 0.0
        elif (chunk_secs := rank.latency.chunk_secs()) < math.inf:  # so that its steps are full
            depth_secs = max(depth_secs, chunk_secs)
        return max(0.0, rank.least_backlog_secs(self._now) - depth_secs)

    def _slot(self, rank: Rank) -> float:
        """Estimate the wait until one of a rank's requests ends."""
        return max(1e-3, self._prices.answer_secs / max(1, rank.batch))


def _emptying_secs(rank: Rank) -> float:
    """Estimate when the last of a rank's guarded streams ends, if each may end at any time."""
    return rank.busy_secs / rank.weight * (1 + math.log(max(1.0, rank.weight)) / 2)

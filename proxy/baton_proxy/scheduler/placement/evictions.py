"""Prices the KV that a job would store, by the conversations that it would evict.

A cache is *overfull* if its live conversations do not fit. Each one that is evicted then comes back
and evicts the next, until nearly all of them miss. It is better to give up on a few caches, and to
send them the conversations that fit nowhere, so that the other caches keep theirs.
"""

from collections.abc import Sequence

from baton_proxy.fleet.engine import Engine
from baton_proxy.scheduler.estimates.traffic import Traffic
from baton_proxy.scheduler.placement.filters import Context
from baton_proxy.scheduler.tuning import DOUBT_POWER, EVICTION_WEIGHT, FULL_SHARE, GIVEN_UP_SHARE


class Evictions:
    """What storing one job's prompt costs, on the engines as they are at this moment."""

    def __init__(self, context: Context, engines: Sequence[Engine]) -> None:
        entry, caches, self._now = context.entry, context.world.caches, context.now
        self.home, self._prefixes = caches.home(entry.demand), caches.prefixes
        # A cache is taken for overfull only as far as conversations have been seen to come back.
        self._returning = caches.prefixes.returning_share(self._now)
        at_risk = engines if self._returning else ()
        overfull = [each for each in at_risk if self._returning * self.fill(each) > 1]
        # The longer a job has waited for these, the more of them there are. So none starves.
        waited = (self._now - entry.demand.since) / (entry.due_at - entry.demand.since)
        count = 1 + int(GIVEN_UP_SHARE * len(engines) * waited)
        self.given_up = sorted(overfull, key=self.fill, reverse=True)[:count]

    def fill(self, engine: Engine, more_tokens: float = 0.0) -> float:
        """Return an engine's live tokens, as a share of those that its cache can keep."""
        tokens = self._prefixes.live_tokens(engine, self._now) + more_tokens
        return tokens / (FULL_SHARE * engine.work.cache_tokens)

    def cost(self, engine: Engine, tokens: float, traffic: Traffic) -> float:
        usual_tokens = max(1.0, traffic.per_request(traffic.tokens))
        reuse = traffic.per_request(traffic.cached_tokens) / usual_tokens
        # What it evicts must be both recent and a live conversation's, to be missed.
        recent = self._prefixes.recent_tokens(engine, self._now) / engine.work.cache_tokens
        price = min(1.0, recent / FULL_SHARE) * min(1.0, reuse * self.fill(engine))
        pressure = self._returning * self.fill(engine, tokens / 2)
        if pressure <= 1 and engine is self.home:
            return 0.0  # it is among the live conversations there
        if pressure > 1 and engine not in self.given_up:
            chain = 1 / max(1 - self._returning, 1 - FULL_SHARE)  # of evictions that one sets off
            price += chain * (pressure**DOUBT_POWER - 1)
        return EVICTION_WEIGHT * reuse * price * tokens / usual_tokens

"""Decides whether an engine should fetch KV from another, for a prompt or a moving stream."""

from collections.abc import Sequence

from msgspec.structs import replace

from baton_proxy.fleet.engine import Engine
from baton_proxy.routing.cache.caches import NOTHING, Caches
from baton_proxy.routing.cache.links import Links
from baton_proxy.routing.pairs import Pairs
from baton_proxy.routing.policy import Demand, Fetch
from baton_proxy.routing.seats import ANSWER_TOKENS

_HOLDERS = 3  # how many are considered for each fetching engine
# A fetch may take this many times as long as the prefill would, as the engine serves others
# meanwhile. The link alone must be quicker than the prefill, or it would become the bottleneck.
_SLOWNESS = 2.0
_ROUND_TRIP_SECS = 0.002  # for a connection, a question and its answer
_LEAST_PATIENCE_SECS = 2.0


class Fetches:
    def __init__(self, caches: Caches, pairs: Pairs) -> None:
        self.is_on = True
        self.links = Links()
        self._caches, self._pairs = caches, pairs

    def weigh(self, engines: Sequence[Engine], demand: Demand) -> Demand:
        """Add to `demand` each engine's best fetch, and the tokens that it leaves to compute."""
        prompt = demand.prompt
        if not (self.is_on and prompt and demand.is_split) or demand.is_retry:
            return demand
        if not (held := self._caches.lenders(prompt, demand.model)):
            return demand
        if not (able := [engine for engine in engines if engine.fetches]):
            return demand
        waits = {holder: _step_left_secs(holder, demand.now) for holder in held}
        holders = sorted(held, key=lambda each: (-held[each].cached, waits[each]))[:_HOLDERS]
        own = self._caches.holdings(able, prompt, demand.model)
        fetches, missing = {}, dict(demand.missing)
        for engine in able:
            best_gain = 0.0
            for holder in self._pairs.partners(engine, holders):
                theirs = held[holder]
                if holder is engine or not (tokens := theirs.beyond(own.get(engine, NOTHING))):
                    continue
                left = max(1, theirs.missing)
                saved_secs = _saved_secs(engine, tokens, left)
                link_secs = self._link_secs(holder, engine, tokens, demand.now)
                secs = link_secs + waits[holder] + _ROUND_TRIP_SECS
                if link_secs < saved_secs and (gain := _SLOWNESS * saved_secs - secs) > best_gain:
                    patience_secs = max(_LEAST_PATIENCE_SECS, saved_secs)
                    fetches[engine] = Fetch(holder, tokens, secs, patience_secs)
                    best_gain, missing[engine] = gain, min(left, demand.uncached(engine))
        return replace(demand, fetches=fetches, missing=missing) if fetches else demand

    def hopes(self, engines: Sequence[Engine], demand: Demand) -> dict[Engine, int]:
        """Count the tokens left to prefill if fetches work and cached answers are unchanged."""
        held = self._caches.holdings(engines, demand.prompt, demand.model) if demand.prompt else {}
        hopeful = (e for e in engines if e in demand.fetches or held.get(e, NOTHING).has_answer)
        return {engine: demand.uncached(engine) for engine in hopeful}

    def takers(
        self, engines: Sequence[Engine], holder: Engine, tokens: int, most_secs: float, now: float
    ) -> list[Engine]:
        """Return the engines that have room for `holder`'s stream and can fetch its KV in time."""
        if not (self.is_on and holder.signed_addresses and (theirs := holder.last_traits)):
            return []
        return [
            engine
            for engine in engines
            if engine is not holder and self._pairs.partners(engine, [holder])
            # `Pairs` has forgotten a holder that is shutting down.
            if engine.fetches and engine.traits and engine.traits.mismatch(theirs) is None
            if (engine.context_tokens or 0) >= (holder.context_tokens or 0)
            if engine.work.has_room(engine.load, tokens + ANSWER_TOKENS)
            if self._link_secs(holder, engine, tokens, now) <= most_secs
        ]

    def _link_secs(self, holder: Engine, engine: Engine, tokens: int, now: float) -> float:
        token_bytes = engine.traits.token_bytes if engine.traits else 0
        return tokens * token_bytes / self.links.bytes_per_sec(holder, engine, now)


def _saved_secs(engine: Engine, tokens: int, left: int) -> float:
    """Estimate the prefill time a fetch saves: at least half pro rata, as timings are noisy."""
    all_secs = engine.activity.prefill_times.at(tokens + left)
    rest_secs = engine.activity.prefill_times.at(left)
    return max(all_secs - rest_secs, all_secs * tokens / (tokens + left) / 2)


def _step_left_secs(holder: Engine, now: float) -> float:
    """Estimate the wait for a holder, which answers between steps, as half of its step."""
    activity, traits = holder.activity, holder.traits
    step_secs = activity.step_times.at(activity.batch) if activity.batch else 0.0
    if activity.prefills or activity.other_prefills:
        chunk_secs = activity.prefill_times.at((traits and traits.chunk_tokens) or 1)
        own_secs = activity.backlog_secs(now)
        step_secs += chunk_secs if activity.other_prefills else min(chunk_secs, own_secs)
    return step_secs / 2

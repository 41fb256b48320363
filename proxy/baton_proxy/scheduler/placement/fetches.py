"""Decides whether an engine should fetch a prompt's KV from another, instead of computing it."""

from baton_proxy.routing.policy import Fetch
from baton_proxy.scheduler.placement.filters import Context
from baton_proxy.scheduler.prefixes.index import Hit
from baton_proxy.scheduler.rank import Rank

_HOLDERS = 3  # are considered for each fetching engine, which bounds the CPU time
_LEAST_PATIENCE_SECS = 2.0  # the connector's own limit


class Lenders:
    """The engines that have computed the most of one prompt, and let others fetch it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        hits, ranks, now = context.hits, context.world.ranks, context.now
        able = (each for each in hits if each.signed_addresses and each.is_healthy)
        self._waits = {engine: _step_left_secs(ranks[engine], now) for engine in able}
        order = sorted(self._waits, key=lambda each: (_left(hits[each]), self._waits[each]))
        self._holders = order[:_HOLDERS]

    def best_for(self, rank: Rank) -> Fetch | None:
        """Return the fetch that saves a rank the most time, if any does."""
        world, hits, tokens = self._context.world, self._context.hits, self._context.entry.tokens
        engine, best, most_secs = rank.engine, None, 0.0
        if not (self._holders and engine.fetches):
            return None
        own = hits.get(engine)
        missing = own.missing - own.answer_tokens if own else tokens
        is_sure = self._context.entry.demand.heeds_rank or engine.dp_rank is None
        if own and own.cached and engine.signed_addresses and not is_sure:
            # Any rank behind its port may have the prompt, and any other may get the leg.
            lent = own.cached + own.answer_tokens
            link_secs = world.links.secs(engine, engine, lent, self._context.now)
            best = Fetch(engine, lent, link_secs, _LEAST_PATIENCE_SECS)
        for holder in world.pairs.partners(engine, self._holders):
            theirs = hits[holder]
            # Two estimates of one prefix can differ, so the text decides who has more.
            if own and theirs.cut and _extent(theirs) <= _extent(own):
                continue
            lent = theirs.cached + theirs.answer_tokens - theirs.pending
            if holder is engine or (more := min(lent, missing - _left(theirs))) <= 0:
                continue
            saved_secs = rank.latency.prefill_secs(missing, tokens - missing)
            saved_secs -= rank.latency.prefill_secs(missing - more, tokens - missing + more)
            link_secs = world.links.secs(holder, engine, more, self._context.now)
            # The engine serves others while it waits for the holder, so that counts half.
            if (gain_secs := saved_secs - link_secs - self._waits[holder] / 2) > most_secs:
                patience_secs = max(_LEAST_PATIENCE_SECS, saved_secs)
                best = Fetch(holder, more, link_secs + self._waits[holder], patience_secs)
                most_secs = gain_secs
        return best


def _extent(hit: Hit) -> tuple[int, int]:
    return hit.cut, hit.answer_tokens


def _left(hit: Hit) -> int:
    """Count the tokens that remain to be computed after a fetch of all that is ready."""
    return max(1, hit.missing + hit.pending - hit.answer_tokens)


def _step_left_secs(holder: Rank, now: float) -> float:
    """Estimate the wait for a holder, which answers between steps, as half of its step."""
    secs, traits = holder.step_secs(holder.batch) if holder.batch else 0.0, holder.engine.traits
    if backlog_secs := holder.backlog_secs(now):
        chunk_tokens = traits.chunk_tokens if traits else 0
        secs += min(backlog_secs, holder.latency.prefill_secs(chunk_tokens, 0))
    return secs / 2

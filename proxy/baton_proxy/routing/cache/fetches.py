"""Whether an engine that is to read a prompt should first fetch a prefix that another one holds."""

from collections.abc import Sequence

from baton_proxy.fleet.engine import Engine
from baton_proxy.routing.cache.caches import NOTHING, Caches
from baton_proxy.routing.cache.links import Links
from baton_proxy.routing.pairs import Pairs
from baton_proxy.routing.policy import Demand, Fetch

_HOLDERS = 3  # that are weighed for each reader
# A fetch may take this many times as long as computing would, as it leaves the reader to others
# meanwhile. The link alone must be quicker than computing, or it would be what all queue for.
_SLOWNESS = 2.0
_TALK_SECS = 0.002  # for a connection, a question and its answer
_LEAST_PATIENCE_SECS = 2.0


class Fetches:
    def __init__(self, caches: Caches, pairs: Pairs) -> None:
        self.is_on = True
        self.links = Links()
        self._caches, self._pairs = caches, pairs

    def weigh(self, readers: Sequence[Engine], demand: Demand) -> Demand:
        """With the fetch that is best for each of `readers`, and what that leaves it to compute."""
        prompt = demand.prompt
        if not (self.is_on and prompt and demand.is_split) or demand.is_retry:
            return demand
        if not (able := [engine for engine in readers if engine.fetches]):
            return demand
        held = self._caches.lenders(prompt, demand.model)
        waits = {holder: _step_left_secs(holder, demand.now) for holder in held}
        holders = sorted(held, key=lambda each: (-held[each].cached, waits[each]))[:_HOLDERS]
        if not holders:
            return demand
        own = self._caches.holdings(able, prompt, demand.model)
        fetches, missing = {}, dict(demand.missing)
        for reader in able:
            best_gain = 0.0
            for holder in self._pairs.partners(reader, holders):
                theirs = held[holder]
                if holder is reader or not (tokens := theirs.beyond(own.get(reader, NOTHING))):
                    continue
                left, reading = max(1, theirs.missing), reader.activity.reading
                saved_secs = reading.at(left + tokens) - reading.at(left)
                link_secs = self.link_secs(holder, reader, tokens, demand.now)
                secs = link_secs + waits[holder] + _TALK_SECS
                if link_secs < saved_secs and (gain := _SLOWNESS * saved_secs - secs) > best_gain:
                    patience_secs = max(_LEAST_PATIENCE_SECS, saved_secs)
                    fetches[reader] = Fetch(holder, tokens, secs, patience_secs)
                    best_gain, missing[reader] = gain, min(left, demand.uncached(reader))
        return demand._replace(fetches=fetches, missing=missing) if fetches else demand

    def link_secs(self, holder: Engine, reader: Engine, tokens: int, now: float) -> float:
        token_bytes = reader.traits.token_bytes if reader.traits else 0
        return tokens * token_bytes / self.links.bytes_per_sec(holder, reader, now)


def _step_left_secs(holder: Engine, now: float) -> float:
    """It answers between two steps, and is likely to be halfway through one."""
    activity, traits = holder.activity, holder.traits
    step_secs = activity.stepping.at(activity.batch) if activity.batch else 0.0
    if activity.reads or activity.other_reads:
        chunk_secs = activity.reading.at((traits and traits.chunk_tokens) or 1)
        own_secs = activity.backlog_secs(now)
        step_secs += chunk_secs if activity.other_reads else min(chunk_secs, own_secs)
    return step_secs / 2

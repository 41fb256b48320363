"""Estimates which prefixes each engine has cached, from what it was sent.

An engine's cache is least recently used, so a prefix lasts until some number of other tokens has
been used after it. That number is the engine's *reach*. It starts as the size of its cache, if the
engine tells, and follows the cached-token counts of its answers. Entries outlive the reach, so that
a hit which was not expected can lengthen it again.
"""

import math
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Collection, Iterable
from itertools import islice, pairwise, repeat
from operator import add

from msgspec import Struct

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.routing.prompt import TAIL_BYTES, Prompt
from baton_proxy.scheduler.estimates.curve import Fading
from baton_proxy.scheduler.tuning import (
    DOUBT_POWER,
    FADE_SECS,
    MEMORY_SAMPLES,
    MISCOUNT,
    SLOW_SECS,
)

_POOL_ENTRIES = 200_000  # of about 200 bytes each, which the engines share equally
_ENGINE_ENTRIES = (4096, 16_384)  # the least is about a million tokens of chats
_EPOCHS = 16  # to a cache: the precision of a prefix's age
_HOMES = 8  # that a conversation is looked for on, which bounds the CPU time
_TEMPLATE_TOKENS = 8  # follow a prompt's text, and are not there when the text goes on


class Hit(Struct, gc=False):
    """The part of a prompt that one engine is expected to have cached."""

    cached: int  # tokens
    missing: int
    doubt: float = 0.0  # the chance that it is gone
    age: float = 0.0  # tokens that the engine has used since
    cut: int = 0  # where the prefix ends, in bytes; 0 if it is known from KV events
    pending: int = 0  # of those cached, the tokens that are still to be computed
    # So many more are cached if the prompt goes on with the answer that the engine generated.
    answer_tokens: int = 0
    is_recalled: bool = False  # as its visit is


class Visit(Struct, gc=False):
    """One prompt's use of an engine's cache. It stamps each of the prompt's prefixes."""

    cache: "_Cache"  # which is replaced if its engine is lost
    at: float
    reported: float  # the engine's count of stored tokens, which takes in other callers' requests
    tokens_per_byte: float
    size: int  # of the prompt, in bytes
    is_home: bool  # its conversation's next turn is expected on this engine
    known: Hit | None = None  # what the engine had before, in reach or not
    computed_bytes: int = 0
    tokens: float = 0.0  # that no later visit has used
    number: int = 0  # in the order of their ends, which is when vLLM frees their blocks
    is_running: bool = True
    answer_tokens: int = 0
    is_recalled: bool = False  # its conversation began before this replica could see it


class PastVisit(Struct, array_like=True, gc=False):
    """A visit that has ended, as one replica tells another of it."""

    keys: list[int]  # that no later visit has used
    age_secs: float
    reported: float | None
    tokens_per_byte: float
    size: int
    is_home: bool
    tokens: float
    answer_tokens: int


class _Cache:
    def __init__(self, engine: Engine, all_live: Fading) -> None:
        self.engine = engine
        self.recent = Fading(FADE_SECS)
        self.live, self._all_live = Fading(FADE_SECS), all_live  # tokens, here and in all caches
        self.alone = (self,)
        self.entries: OrderedDict[int, Visit] = OrderedDict()  # least recently used first
        self.learnt_reach: float | None = None
        self.visits = 0
        # Visits are grouped in epochs: each one's first visit, and the tokens last used in it.
        self._firsts, self._tokens = [0], [0.0]
        self._running_tokens = 0.0

    @property
    def hit_tokens(self) -> int:
        """The granularity of cache hits, in tokens. RBLN's scheduler matches parts of blocks."""
        if (report := self.engine.work.report) is None:
            return 1
        return (report.traits and report.traits.hit_tokens) or report.block_tokens or 1

    @property
    def reach(self) -> float:
        if (report := self.engine.work.report) is not None and not report.caches_prefixes:
            return -1
        return self.learnt_reach or (report and report.cache_tokens) or math.inf

    def age(self, visit: Visit) -> float:
        if visit.is_running:
            return 0.0
        age = self._running_tokens + sum(
            self._tokens[bisect_right(self._firsts, visit.number) - 1 :]
        )
        report = self.engine.work.report
        return max(age, report.stored_tokens - visit.reported) if report else age

    def hit(self, key: int, prompt: Prompt, cut: int) -> Hit:
        visit, step, work = self.entries[key], self.hit_tokens, self.engine.work
        shared = cut * visit.tokens_per_byte
        cached = max(0, int(shared - _TEMPLATE_TOKENS)) // step * step
        missing = shared - cached + (prompt.size - cut) * prompt.tokens / prompt.size
        age, pending = self.age(visit), max(0, cut - visit.computed_bytes) * visit.tokens_per_byte
        hit = Hit(cached, round(missing), 0.0, age, cut, min(cached, math.ceil(pending)))
        hit.is_recalled = visit.is_recalled
        if not visit.is_running:  # which would hold its blocks
            size = self.learnt_reach or work.cache_tokens
            used = (work.report and work.report.kv_usage) or 0.0  # by any client's running requests
            hit.doubt = min(1.0, max(age / size, used)) ** DOUBT_POWER
        # A token is a byte or more.
        if cut == visit.size and (answer := min(visit.answer_tokens, prompt.size - cut)):
            more = max(0, int(shared + answer - _TEMPLATE_TOKENS)) // step * step
            hit.answer_tokens = more - cached
        return hit

    def count(self, visit: Visit, tokens: float, now: float) -> None:
        """Add tokens to those that `visit` was the last to use, or take them away."""
        tokens = max(tokens, -visit.tokens)
        visit.tokens += tokens
        if visit.is_running:
            self._running_tokens += tokens
        else:
            self._tokens[bisect_right(self._firsts, visit.number) - 1] += tokens
        self.recent.add(faded := tokens * math.exp((visit.at - now) / FADE_SECS), now)
        if visit.is_home:
            self.count_live(faded, now)

    def count_live(self, tokens: float, now: float) -> None:
        self.live.add(tokens, now)
        self._all_live.add(tokens, now)

    def end_visit(self, visit: Visit) -> None:
        self.visits += 1
        firsts, tokens = self._firsts, self._tokens
        size = self.learnt_reach or self.engine.work.cache_tokens
        if tokens[-1] > size / _EPOCHS:
            firsts.append(self.visits)
            tokens.append(0.0)
            if len(tokens) > 4 * _EPOCHS:  # merge two that have emptied, or else the oldest
                pairs = enumerate(pairwise(tokens[:-1]))
                at = next((at for at, pair in pairs if sum(pair) < size / _EPOCHS), 0)
                tokens[at : at + 2] = [tokens[at] + tokens[at + 1]]
                del firsts[at + 1]
        visit.number, visit.is_running = self.visits, False
        self._running_tokens -= visit.tokens
        tokens[-1] += visit.tokens


class PrefixIndex:
    def __init__(self) -> None:
        self._caches: dict[Engine, _Cache] = {}
        self._holders: dict[int, tuple[_Cache, ...]] = {}
        # The live tokens, and the token-seconds for which conversations that came back were live.
        self._live, self._returned = Fading(FADE_SECS), Fading(SLOW_SECS)

    def __len__(self) -> int:
        return sum(len(cache.entries) for cache in self._caches.values())

    def __contains__(self, key: int) -> bool:
        return key in self._holders

    def find(self, prompt: Prompt, among: Collection[Engine]) -> dict[Engine, Hit]:
        """Find the longest prefix of a prompt that each of some engines should still have."""
        hits: dict[Engine, Hit] = {}
        if self._holders.keys().isdisjoint(prompt.keys):
            return hits
        left = {self._caches[engine]: None for engine in among if engine in self._caches}
        refuted: set[int] = set()  # the ids of visits that are out of reach
        for key, cut in zip(reversed(prompt.keys), reversed(prompt.cuts), strict=True):
            holders = self._holders.get(key, ())
            for cache in holders if len(holders) <= len(left) else tuple(left):
                if cache in left and (visit := cache.entries.get(key)) and id(visit) not in refuted:
                    if (hit := cache.hit(key, prompt, cut)).age > cache.reach:
                        refuted.add(id(visit))
                    else:
                        hits[cache.engine] = hit
                        del left[cache]
        return hits

    def holders(self, prompt: Prompt, limit: int) -> list[Engine]:
        """Return up to `limit` engines that were sent the longest prefixes of a prompt."""
        found: dict[_Cache, None] = {}
        for holders in filter(None, map(self._holders.get, reversed(prompt.keys))):
            found.update(dict.fromkeys(holders[-limit:]))
            if len(found) >= limit:
                break
        return [cache.engine for cache in islice(found, limit)]

    def last_turn(self, prompt: Prompt, role: Role) -> Visit | None:
        """Return the visit, in a pool, of the prompt that this one goes on from."""
        groups = set(filter(None, map(self._holders.get, prompt.keys)))  # few, however many keys
        if not any(each.engine.role is role for group in groups for each in group[-_HOMES:]):
            return None
        for key, cut in zip(reversed(prompt.keys), reversed(prompt.cuts), strict=True):
            visits = [each.entries[key] for each in self._holders.get(key, ())[-_HOMES:]]
            if homes := [
                each for each in visits if each.is_home and each.cache.engine.role is role
            ]:
                whole = (each for each in homes if each.size - cut <= TAIL_BYTES)
                return max(whole, key=lambda visit: visit.at, default=None)
        return None

    def live_tokens(self, engine: Engine, now: float) -> float:
        """Count the tokens of the conversations whose home an engine is, less as they pause."""
        return self._caches[engine].live.total(now) if engine in self._caches else 0.0

    def recent_tokens(self, engine: Engine, now: float) -> float:
        """Count those, and the copies that splits and moved conversations have left."""
        return self._caches[engine].recent.total(now) if engine in self._caches else 0.0

    def returning_share(self, now: float) -> float:
        """Estimate the share of live tokens that will be used again, by Little's law."""
        return min(1.0, self._returned.total(now) / SLOW_SECS / (self._live.total(now) + 1))

    def held_tokens(self, engine: Engine, prompt: Prompt) -> int:
        """Count a prompt's tokens that running requests hold, which take no further memory."""
        if (cache := self._caches.get(engine)) and prompt.keys[0] in cache.entries:
            for key, cut in zip(reversed(prompt.keys), reversed(prompt.cuts), strict=True):
                if (visit := cache.entries.get(key)) and visit.is_running:
                    return prompt.tokens * cut // prompt.size if cache.reach > 0 else 0
        return 0

    def add(self, engine: Engine, prompt: Prompt, is_home: bool, now: float) -> Visit:
        """Note that an engine is to have a prompt."""
        cache = self._cache_of(engine)
        if is_home and (last := self.last_turn(prompt, engine.role)) is not None:
            kept, last.is_home = math.exp((last.at - now) / FADE_SECS), False
            last.cache.count_live(-kept * last.tokens, now)
            self._returned.add((1 - kept) * FADE_SECS * last.tokens, now)
        entries, holders, report = cache.entries, self._holders, engine.work.report
        reported = report.stored_tokens if report else math.inf
        density = prompt.tokens / prompt.size
        visit = Visit(cache, now, reported, density, prompt.size, is_home)
        keys = prompt.keys[::-1]  # the end first, since that is what vLLM evicts first
        if entries.keys().isdisjoint(keys):  # as is usual, and all of this runs in C
            others = map(holders.get, keys, repeat(()))
            holders.update(zip(keys, map(add, others, repeat(cache.alone)), strict=True))
        else:
            self._take_over(cache, prompt, visit)
        entries.update(dict.fromkeys(keys, visit))
        is_refused = prompt.tokens > (engine.context_tokens or math.inf) * MISCOUNT
        if not is_refused:
            cache.count(visit, prompt.tokens + -prompt.tokens % cache.hit_tokens, now)
        self._trim(cache)
        return visit

    def end(self, engine: Engine, prompt: Prompt, visit: Visit, output: int, now: float) -> None:
        """Note that a request has left. If its prompt was not computed, that is taken back."""
        if (cache := self._caches.get(engine)) is None or visit.cache is not cache:
            return
        cache.end_visit(visit)
        if (report := engine.work.report) is not None:
            visit.reported = report.stored_tokens
        if visit.computed_bytes < prompt.size:
            cuts = zip(prompt.keys, prompt.cuts, strict=True)
            new = (key for key, cut in cuts if cut > (visit.known.cut if visit.known else 0))
            self._drop(cache, {key for key in new if cache.entries.get(key) is visit})
        elif output:
            visit.answer_tokens = output
            cache.count(visit, output, now)

    def correct(self, engine: Engine, known: Hit, cached_tokens: float) -> None:
        """Adjust an engine's reach by its true `cached_tokens`, where `known` was expected."""
        cache = self._caches.get(engine)
        # A short prefix proves nothing: blocks of an unknown size may hide it.
        if cache is None or known.cached < (2 * cache.hit_tokens if engine.work.report else 1024):
            return
        if cached_tokens < known.cached / 2:
            if known.age <= cache.reach:
                size = cache.reach if cache.reach < math.inf else known.age
                cache.learnt_reach = max(known.age, size / MISCOUNT)
        elif cached_tokens * MISCOUNT >= known.cached and known.age > cache.reach > 0:
            cache.learnt_reach = min(known.age, cache.reach * MISCOUNT)
        elif (
            0
            < cache.reach
            < (told := (engine.work.report and engine.work.report.cache_tokens) or 0)
        ):
            # Or else it would get no request that could show that it has more.
            cache.learnt_reach = cache.reach + (told - cache.reach) / MEMORY_SAMPLES

    def past_visits(self, engine: Engine, now: float) -> list[PastVisit]:
        """List the ended visits that an engine's entries are from, the oldest first."""
        found: dict[int, PastVisit] = {}
        for key, each in self._caches[engine].entries.items() if engine in self._caches else ():
            if (past := found.get(id(each))) is not None:
                past.keys.append(key)
            elif not each.is_running:
                reported = each.reported if each.reported < math.inf else None
                facts = each.tokens_per_byte, each.size, each.is_home, each.tokens
                found[id(each)] = PastVisit(
                    [key], now - each.at, reported, *facts, each.answer_tokens
                )
        return [*found.values()]

    def recall(self, engine: Engine, visits: Iterable[PastVisit], now: float) -> None:
        """Add the prefixes of another replica's `past_visits` that this one does not know."""
        for past in visits:
            cache = self._cache_of(engine)
            if not (keys := [key for key in past.keys if key not in cache.entries]):
                continue
            reported = math.inf if past.reported is None else past.reported
            facts = past.tokens_per_byte, past.size, past.is_home
            visit = Visit(cache, now - past.age_secs, reported, *facts, None, past.size)
            visit.answer_tokens, visit.is_recalled = past.answer_tokens, True
            for key in keys:
                cache.entries[key] = visit
                self._holders[key] = self._holders.get(key, ()) + cache.alone
            cache.count(visit, past.tokens * len(keys) / len(past.keys), now)
            cache.end_visit(visit)
            self._trim(cache)

    def forget(self, engine: Engine) -> None:
        if (cache := self._caches.pop(engine, None)) is not None:
            self._drop(cache, list(cache.entries))

    def _cache_of(self, engine: Engine) -> _Cache:
        if (cache := self._caches.get(engine)) is None:
            cache = self._caches[engine] = _Cache(engine, self._live)
        return cache

    def _trim(self, cache: _Cache) -> None:
        (least, most), entries = _ENGINE_ENTRIES, cache.entries
        if (excess := len(entries) - min(max(least, _POOL_ENTRIES // len(self._caches)), most)) > 0:
            self._drop(cache, list(islice(entries, excess)))

    def _take_over(self, cache: _Cache, prompt: Prompt, visit: Visit) -> None:
        """Take a prompt's prefixes, and their tokens, from the visits that last used them."""
        entries, holders, step = cache.entries, self._holders, cache.hit_tokens
        last: Visit | None = None
        end = 0  # of the part that `last` had used
        for key, cut in zip(reversed(prompt.keys), reversed(prompt.cuts), strict=True):
            if (earlier := entries.get(key)) is None:
                holders[key] = holders.get(key, ()) + cache.alone
                continue
            if last is None:
                visit.known = known = cache.hit(key, prompt, cut)
                visit.computed_bytes = min(cut, earlier.computed_bytes)
                visit.is_recalled = earlier.is_recalled and earlier.size - cut <= TAIL_BYTES
                cache.count(earlier, -known.answer_tokens - step / 2, visit.at)
                last, end = earlier, cut
            elif earlier is not last:
                cache.count(last, (cut - end) * last.tokens_per_byte, visit.at)
                last, end = earlier, cut
            del entries[key]
        if last is not None:
            cache.count(last, -end * last.tokens_per_byte, visit.at)

    def _drop(self, cache: _Cache, keys: Iterable[int]) -> None:
        entries, by_key = cache.entries, self._holders
        for key in keys:
            del entries[key]
            if len(holders := by_key.pop(key)) > 1:
                at = holders.index(cache)
                by_key[key] = holders[:at] + holders[at + 1 :]

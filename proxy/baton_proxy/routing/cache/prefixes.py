"""Estimates which prefixes each engine of a pool has cached, from what it was sent.

An engine's cache is least recently used, so a prefix lasts until some number of tokens has been
stored after it. That number is the engine's *reach*. It starts as the size of its cache, if the
engine tells, and follows the cached-token counts of its answers. Entries outlive the reach, so that
a hit which was not expected can lengthen it again.
"""

import math
import random
from collections import OrderedDict
from collections.abc import Collection, Container, Iterable, Mapping
from itertools import islice
from typing import NamedTuple

import msgspec

from baton_proxy.fleet.engine import Engine
from baton_proxy.routing.cache.prompt import Prompt

_POOL_ENTRIES = 200_000  # of about 200 bytes each, which its engines share equally
_ENGINE_ENTRIES = (4096, 16_384)  # the least is about a million tokens of chats
_TEMPLATE_TOKENS = 8  # follow a prompt's text, and are not there when the text goes on
_SHRINK = 0.8  # at most, for one miss: it may have had another cause
_GROW = 1.1


class Hit(NamedTuple):
    """The part of a prompt that one engine is expected to have cached."""

    cached: int  # tokens
    missing: int
    age: float  # tokens that the engine has stored since
    cut: int  # where the prefix ends, in bytes
    # So many more are cached if the prompt goes on with the answer that the engine generated.
    answer_tokens: int = 0


class _Stamp(msgspec.Struct, frozen=True, gc=False):
    own: float  # `_EngineEntries.own` when the prefix was last used
    reported: float  # the engine's count at that time, which takes in other replicas' requests
    tokens_per_byte: float  # of the prompt that used it
    answer_tokens: int = 0  # that followed, if it was a whole prompt


class _EngineEntries:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.alone = (self,)
        self.entries: OrderedDict[int, _Stamp] = OrderedDict()  # least recently used first
        self.own = 0.0  # tokens that this replica has had it store
        self.learnt_reach: float | None = None

    @property
    def reported(self) -> float:
        report = self.engine.work.report
        return math.inf if report is None else report.stored_tokens

    @property
    def block_tokens(self) -> int:
        report = self.engine.work.report
        return (report and report.block_tokens) or 1

    @property
    def hit_tokens(self) -> int:
        """The granularity of cache hits, in tokens. RBLN's scheduler matches parts of blocks."""
        traits = self.engine.traits
        return (traits and traits.hit_tokens) or self.block_tokens

    @property
    def reach(self) -> float:
        if (report := self.engine.work.report) is not None and not report.caches_prefixes:
            return -1
        if self.learnt_reach is not None:
            return self.learnt_reach
        return (report and report.cache_tokens) or math.inf

    def hit(self, key: int, prompt: Prompt, cut: int) -> Hit:
        stamp, step = self.entries[key], self.hit_tokens
        shared = cut * stamp.tokens_per_byte
        cached = max(0, int(shared - _TEMPLATE_TOKENS)) // step * step
        missing = shared - cached + (prompt.size - cut) * prompt.tokens / prompt.size
        report = self.engine.work.report
        others = report.stored_tokens - stamp.reported if report else 0
        more = 0
        if answer := min(stamp.answer_tokens, prompt.size - cut):  # a token is a byte or more
            more = max(0, int(shared + answer - _TEMPLATE_TOKENS)) // step * step - cached
        return Hit(cached, round(missing), max(self.own - stamp.own, others), cut, more)


class PrefixIndex:
    def __init__(self, last_cuts: int = 0) -> None:
        """Start an empty index. With `last_cuts`, it keeps only so many prefixes of a prompt."""
        self._kept = slice(None, -last_cuts - 1 if last_cuts else None, -1)
        self._by_engine: dict[Engine, _EngineEntries] = {}
        self._holders: dict[int, tuple[_EngineEntries, ...]] = {}

    def __len__(self) -> int:
        return sum(len(held.entries) for held in self._by_engine.values())

    def __contains__(self, key: int) -> bool:
        return key in self._holders

    def find(
        self,
        prompt: Prompt,
        among: Collection[Engine] | None = None,
        pending: Mapping[Engine, Container[int]] | None = None,
    ) -> dict[Engine, Hit]:
        """Find the longest prefix of a prompt that each engine should still have.

        It may skip engines that are not `among` those given. An engine's `pending` keys do not
        count.
        """
        hits: dict[Engine, Hit] = {}
        if self._holders.keys().isdisjoint(prompt.keys):
            return hits
        asked = [self._by_engine[e] for e in among or self._by_engine if e in self._by_engine]
        for key, cut in zip(reversed(prompt.keys), reversed(prompt.cuts), strict=True):
            holders = self._holders.get(key, ())
            for held in holders if len(holders) <= len(asked) else asked:
                if held.engine not in hits and key in held.entries:
                    hit = held.hit(key, prompt, cut)
                    is_kept = hit.age <= held.reach
                    if is_kept and not (pending and key in pending.get(held.engine, ())):
                        hits[held.engine] = hit
        return hits

    def holders(self, prompt: Prompt, limit: int) -> set[Engine]:
        """Return up to `limit` engines that were sent the longest prefixes of a prompt."""
        found: set[Engine] = set()
        for holders in filter(None, map(self._holders.get, reversed(prompt.keys))):
            if len(holders) > (room := limit - len(found)):
                return found | {held.engine for held in random.sample(holders, room)}
            found.update(held.engine for held in holders)
        return found

    def add(
        self, engine: Engine, prompt: Prompt, new_tokens: int, answer_tokens: int = 0
    ) -> Hit | None:
        """Note that an engine has a prompt. Return its longest entry before, in reach or not."""
        if (held := self._by_engine.get(engine)) is None:
            held = self._by_engine[engine] = _EngineEntries(engine)
        entries, holders, known = held.entries, self._holders, None
        stamp = _Stamp(held.own, held.reported, prompt.tokens / prompt.size)
        keys = prompt.keys[self._kept]  # the end first, since that is what vLLM evicts first
        if holders.keys().isdisjoint(keys):
            holders.update(dict.fromkeys(keys, held.alone))
        else:
            for key, cut in zip(keys, prompt.cuts[self._kept], strict=True):
                if key in entries:
                    known = known or held.hit(key, prompt, cut)
                    del entries[key]
                else:
                    holders[key] = holders.get(key, ()) + held.alone
        entries.update(dict.fromkeys(keys, stamp))
        if answer_tokens:
            entries[prompt.keys[-1]] = msgspec.structs.replace(stamp, answer_tokens=answer_tokens)
        held.own += new_tokens + -new_tokens % held.block_tokens
        self._trim(held)
        return known

    def correct(self, engine: Engine, known: Hit, cached_tokens: int) -> None:
        """Adjust an engine's reach by its true `cached_tokens`, where `add` predicted `known`."""
        held = self._by_engine.get(engine)
        # A short prefix proves nothing: blocks of an unknown size may hide it.
        if held is None or known.cached < (2 * held.hit_tokens if engine.work.report else 1024):
            return
        if cached_tokens < known.cached / 2:
            if known.age <= held.reach:
                held.learnt_reach = max(known.age, _SHRINK * min(held.reach, held.own))
        elif cached_tokens >= known.cached * _SHRINK and known.age * _GROW > held.reach:
            held.learnt_reach = known.age * _GROW

    def withdraw(self, engine: Engine, prompt: Prompt, known: Hit | None) -> None:
        """Undo `add` for a prompt that the engine did not prefill after all."""
        if (held := self._by_engine.get(engine)) is not None:
            cuts = zip(prompt.keys, prompt.cuts, strict=True)
            new = {key for key, cut in cuts if known is None or cut > known.cut}
            self._drop(held, new & held.entries.keys())

    def expire(self, engine: Engine, age: float) -> None:
        """Drop an engine's entries that more than `age` of this replica's tokens have followed."""
        held = self._by_engine[engine]
        oldest, expired = held.own - age, []
        for key, stamp in held.entries.items():
            if stamp.own >= oldest:
                break
            expired.append(key)
        self._drop(held, expired)

    def forget(self, engine: Engine) -> None:
        if (held := self._by_engine.pop(engine, None)) is not None:
            self._drop(held, list(held.entries))

    def _trim(self, held: _EngineEntries) -> None:
        least, most = _ENGINE_ENTRIES
        share = min(max(least, _POOL_ENTRIES // len(self._by_engine)), most)
        if (excess := len(held.entries) - share) > 0:
            self._drop(held, list(islice(held.entries, excess)))

    def _drop(self, held: _EngineEntries, keys: Iterable[int]) -> None:
        entries, by_key, alone = held.entries, self._holders, held.alone
        for key in keys:
            del entries[key]
            if (holders := by_key.pop(key)) is not alone and len(holders) > 1:
                by_key[key] = tuple(each for each in holders if each is not held)

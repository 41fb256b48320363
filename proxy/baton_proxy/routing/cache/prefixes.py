"""Which engines of a pool are likely to have which prefixes cached, going by what they were sent.

An engine's cache is least recently used, so a prefix lasts until some number of tokens has been
stored after it. That number is the engine's *reach*. It starts as the size of its cache, if the
engine tells, and follows the cached-token counts of its answers. Entries outlive the reach, so that
a hit which was not expected can lengthen it again.
"""

import math
import random
from collections import OrderedDict
from collections.abc import Collection, Container, Mapping
from typing import NamedTuple

from baton_proxy.fleet.engine import Engine
from baton_proxy.routing.cache.prompt import Prompt

_POOL_ENTRIES = 200_000  # of about 200 bytes each, which its engines share equally
_ENGINE_ENTRIES = (4096, 16_384)  # the least is about a million tokens of chats
_TEMPLATE_TOKENS = 8  # follow a prompt's text, and are not there when the text goes on
_SHRINK = 0.8  # at most, for one miss: it may have had another cause
_GROW = 1.1


class Hit(NamedTuple):
    cached: int  # tokens
    missing: int
    age: float  # tokens that the engine has stored since
    cut: int  # where the prefix ends, in bytes
    # So many more are cached if the prompt goes on with the answer that the engine wrote there.
    answer_tokens: int = 0


class _Stamp(NamedTuple):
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
        """Hits are multiples of this. RBLN's scheduler finds parts of blocks too."""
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
        """With `last_cuts`, only so many of each prompt's prefixes are kept."""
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
        unread: Mapping[Engine, Container[int]] | None = None,
    ) -> dict[Engine, Hit]:
        """The longest prefix that each engine should still have. It may skip those not `among`.

        An engine's `unread` keys do not count.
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
                    if hit.age <= held.reach and not (
                        unread and key in unread.get(held.engine, ())
                    ):
                        hits[held.engine] = hit
        return hits

    def holders(self, prompt: Prompt, limit: int) -> set[Engine]:
        """Up to `limit` engines that were sent the longest prefixes of a prompt."""
        found: set[Engine] = set()
        for key in reversed(prompt.keys):
            holders = self._holders.get(key, ())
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
        # The end first, since that is what vLLM evicts first.
        for key, cut in zip(prompt.keys[self._kept], prompt.cuts[self._kept], strict=True):
            if key in entries:
                known = known or held.hit(key, prompt, cut)
                entries.move_to_end(key)
            else:
                holders[key] = holders.get(key, ()) + held.alone
            entries[key] = stamp
        if answer_tokens:
            entries[prompt.keys[-1]] = stamp._replace(answer_tokens=answer_tokens)
        held.own += new_tokens + -new_tokens % held.block_tokens
        self._trim(held)
        return known

    def correct(self, engine: Engine, known: Hit, cached_tokens: int) -> None:
        """Learn from what an engine found cached, where `add` had returned `known`."""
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
        """An engine did not compute a prompt after all, so it has no more of it than before."""
        if (held := self._by_engine.get(engine)) is not None:
            for key, cut in zip(prompt.keys, prompt.cuts, strict=True):
                is_new = known is None or cut > known.cut
                if is_new and held.entries.pop(key, None) is not None:
                    self._unhold(key, held)

    def expire(self, engine: Engine, age: float) -> None:
        """Drop an engine's entries that more than `age` of this replica's tokens have followed."""
        held = self._by_engine[engine]
        entries, oldest = held.entries, held.own - age
        expired = []
        for key, stamp in entries.items():
            if stamp.own >= oldest:
                break
            expired.append(key)
        for key in expired:
            del entries[key]
            self._unhold(key, held)

    def forget(self, engine: Engine) -> None:
        if (held := self._by_engine.pop(engine, None)) is not None:
            for key in held.entries:
                self._unhold(key, held)

    def _trim(self, held: _EngineEntries) -> None:
        least, most = _ENGINE_ENTRIES
        share = min(max(least, _POOL_ENTRIES // len(self._by_engine)), most)
        for _ in range(len(held.entries) - share):
            self._unhold(held.entries.popitem(last=False)[0], held)

    def _unhold(self, key: int, held: _EngineEntries) -> None:
        holders = self._holders.pop(key)
        if len(holders) > 1:
            self._holders[key] = tuple(each for each in holders if each is not held)

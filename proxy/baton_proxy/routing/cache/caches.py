"""Combines the prefix index and the KV events into one view of what engines have cached."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from baton_proxy.fleet.engine import BOTH, Engine, Role
from baton_proxy.routing.cache.blocks import BlockIndex
from baton_proxy.routing.cache.prefixes import Hit, PrefixIndex
from baton_proxy.routing.cache.prompt import END_CUTS, Prompt
from baton_proxy.routing.cache.turns import Turns

_FIRST_TOKENS_PER_BYTE = 0.25
_FIRST_BYTES = 4096
_MEMORY = 0.98  # for each prompt that is counted
_MAX_BYTES_PER_TOKEN = 16
_MAX_MODELS = 1024
_MAX_MISCOUNTS = 3
# A decode engine that turns out to lack a prefix stalls its streams, so only a recent one counts:
# within this share of its cache or, if it does not tell the size of that, within so many tokens.
_SURE_SHARE = 0.5
_SURE_TOKENS = 16_384
_LENDERS = 8  # how many holders of a prefix are taken from each index


class Claim(NamedTuple):
    """A prompt that counts as cached on an engine, though its prefill there has not ended."""

    engine: Engine
    prompt: Prompt
    known: Hit | None  # what the engine had of it before


class Holding(NamedTuple):
    """What an engine is likely to have of a prompt, in tokens."""

    cached: int
    missing: int
    cut: int | None = None  # where its prefix ends in the text; None if known from KV events
    has_answer: bool = False

    def beyond(self, other: "Holding") -> int:
        """Count the tokens cached here but not in `other`. Cuts decide before token estimates."""
        if self.cut and other.cut and (self.cut, self.has_answer) <= (other.cut, other.has_answer):
            return 0
        return max(0, self.cached - other.cached)


NOTHING = Holding(0, 0)


class Caches:
    def __init__(self) -> None:
        # An engine without a fixed role is in the first index, whatever it did with a prompt.
        # On decode a prefix matters only where it is most of the prompt, or of its last turn's.
        self.prefixes = {Role.PREFILL: PrefixIndex(), Role.DECODE: PrefixIndex(last_cuts=END_CUTS)}
        self.blocks = BlockIndex()
        self.computing: dict[Engine, dict[Prompt, int]] = {}  # open claims, and the bytes it had
        self._turns = Turns()
        self._densities: dict[str | None, tuple[float, float]] = {}  # tokens and bytes, by model
        # How often in a row `/tokenize` has not come to the tokens that a prompt really had.
        self._miscounts: dict[str | None, int] = {}

    def estimate(self, prompt: Prompt, model: str | None) -> None:
        """Give a prompt its likely number of tokens, unless it has the true one."""
        if prompt.text is not None:
            self._turns.mark(prompt, lambda key: any(key in i for i in self.prefixes.values()))
        if not prompt.is_counted:
            tokens, size = self._density(model)
            prompt.tokens = max(1, round(prompt.size * tokens / size))

    def count(self, prompt: Prompt, model: str | None, tokens: int) -> None:
        """Record an engine's exact count of a prompt's tokens, to improve later estimates."""
        tokens -= prompt.output_tokens
        if prompt.token_ids is not None:
            miscounts = self._miscounts.pop(model, 0)
            if tokens != len(prompt.token_ids) and len(self._miscounts) < _MAX_MODELS:
                self._miscounts[model] = miscounts + 1
        if not prompt.is_counted and tokens <= prompt.size <= tokens * _MAX_BYTES_PER_TOKEN:
            prompt.tokens, prompt.is_counted = tokens, True
            all_tokens, size = self._density(model)
            if model in self._densities or len(self._densities) < _MAX_MODELS:
                self._densities[model] = (
                    all_tokens * _MEMORY + tokens,
                    size * _MEMORY + prompt.size,
                )

    def missing(
        self,
        engines: Sequence[Engine],
        prompt: Prompt,
        model: str | None,
        role: Role = Role.PREFILL,
    ) -> dict[Engine, int]:
        """Count the prompt's uncached tokens on each engine of a pool that has part of it."""
        likely, at_worst = self.guess(engines, prompt, model, role)
        return likely if role is Role.PREFILL else at_worst

    def guess(
        self, engines: Sequence[Engine], prompt: Prompt, model: str | None, role: Role
    ) -> tuple[dict[Engine, int], dict[Engine, int]]:
        """Estimate the uncached tokens twice: as is likely, and trusting only recent prefixes."""
        likely, at_worst = {}, {}
        for engine, hit in self.prefixes[role].find(prompt, engines).items():
            if hit.cached or hit.answer_tokens:
                # A chat template can change an answer, so that is never sure.
                likely[engine] = max(0, hit.missing - hit.answer_tokens)
                if hit.cached and hit.age <= _sure_tokens(engine):
                    at_worst[engine] = hit.missing
        if ids := self._ids(prompt, model):
            for engine, cached in self.blocks.find(engines, ids, model, prompt.salt).items():
                # Its events are more exact, but do not show the prefills that are still open.
                missing = min(len(ids) - cached, self._after_open_legs(engine, prompt))
                likely[engine] = at_worst[engine] = missing
        if more := prompt.output_tokens:  # which no other engine has
            likely = {engine: tokens + more for engine, tokens in likely.items()}
            at_worst = {engine: tokens + more for engine, tokens in at_worst.items()}
        return likely, at_worst

    def lenders(self, prompt: Prompt, model: str | None) -> dict[Engine, Holding]:
        """Find the engines, of any pool, from which a prefix of the prompt can be fetched now."""
        found = set(self.blocks.followed if self._ids(prompt, model) else ())
        for index in self.prefixes.values():
            found |= index.holders(prompt, _LENDERS)
        able = [engine for engine in found if engine.signed_addresses and engine.is_healthy]
        if not able:
            return {}
        held = self.holdings(able, prompt, model, is_computed=True)
        return {engine: held[engine] for engine in able if held.get(engine, NOTHING).cached}

    def holdings(
        self,
        engines: Sequence[Engine],
        prompt: Prompt,
        model: str | None,
        is_computed: bool = False,
    ) -> dict[Engine, Holding]:
        """Estimate what each engine has of a prompt. With `is_computed`, skip open prefills."""
        pending = {each: self._pending_keys(each) for each in engines} if is_computed else None
        held: dict[Engine, Holding] = {}
        for index in self.prefixes.values():
            for engine, hit in index.find(prompt, engines, pending).items():
                more = hit.answer_tokens
                one = Holding(hit.cached + more, max(0, hit.missing - more), hit.cut, more > 0)
                held[engine] = max(one, held.get(engine, one), key=lambda each: each.cached)
        if ids := self._ids(prompt, model):
            for engine, cached in self.blocks.find(engines, ids, model, prompt.salt).items():
                if not is_computed:
                    cached = max(cached, len(ids) - self._after_open_legs(engine, prompt))
                held[engine] = Holding(cached, len(ids) - cached)
        return held

    def claim(self, engine: Engine, prompt: Prompt, new_tokens: int) -> Claim:
        known = self.prefixes[Role.PREFILL].add(engine, prompt, new_tokens)
        self.computing.setdefault(engine, {})[prompt] = known.cut if known else 0
        return Claim(engine, prompt, known)

    def settle(self, claim: Claim, was_computed: bool) -> None:
        engine, prompt, known = claim
        if (prompts := self.computing.get(engine)) is not None:
            prompts.pop(prompt, None)
            if not prompts:
                del self.computing[engine]
        if not was_computed:
            self.prefixes[Role.PREFILL].withdraw(engine, prompt, known)

    def note_answering(
        self, engine: Engine, role: Role, prompt: Prompt, new_tokens: int, answer_tokens: int = 0
    ) -> None:
        """Record that an engine has a prompt's KV, loaded or computed, and perhaps its answer's."""
        role = Role.PREFILL if BOTH in engine.roles else role
        index, report = self.prefixes[role], engine.work.report
        index.add(engine, prompt, new_tokens, answer_tokens)
        if answer_tokens:
            self._turns.note_answered(prompt)
        if role is Role.DECODE:  # older ones could never be trusted, and slow look-ups down
            index.expire(engine, (report and report.cache_tokens) or _SURE_TOKENS)

    def forget(self, engine: Engine) -> None:
        for index in self.prefixes.values():
            index.forget(engine)
        self.blocks.forget(engine)

    def _ids(self, prompt: Prompt, model: str | None) -> Sequence[int] | None:
        return prompt.token_ids if self._miscounts.get(model, 0) < _MAX_MISCOUNTS else None

    def _pending_keys(self, engine: Engine) -> set[int]:
        claims = self.computing.get(engine, {}).items()
        return {key for each, had in claims for key in each.keys[bisect_right(each.cuts, had) :]}

    def _after_open_legs(self, engine: Engine, prompt: Prompt) -> int:
        coming = {key for other in self.computing.get(engine, ()) for key in other.keys}
        cuts = (cut for key, cut in zip(prompt.keys, prompt.cuts, strict=True) if key in coming)
        return prompt.tokens - prompt.tokens * max(cuts, default=0) // prompt.size

    def _density(self, model: str | None) -> tuple[float, float]:
        return self._densities.get(model) or (_FIRST_BYTES * _FIRST_TOKENS_PER_BYTE, _FIRST_BYTES)


def _sure_tokens(engine: Engine) -> float:
    report = engine.work.report
    if report is None or report.cache_tokens is None:
        return _SURE_TOKENS
    if report.ranks > 1:  # another of its ranks may get the request
        return -1
    return report.cache_tokens * min(_SURE_SHARE, 1 - (report.kv_usage or 0))

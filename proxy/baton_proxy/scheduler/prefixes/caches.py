"""Combines the prefix index and the KV events into one view of what engines have cached."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import TypeVar

import xxhash
from msgspec import Struct

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.routing.policy import Demand
from baton_proxy.routing.prompt import Prompt
from baton_proxy.scheduler.estimates.curve import Mean
from baton_proxy.scheduler.prefixes.blocks import BlockIndex
from baton_proxy.scheduler.prefixes.index import Hit, PastVisit, PrefixIndex
from baton_proxy.scheduler.tuning import MEMORY_SAMPLES

_T = TypeVar("_T")
_FIRST_GUESS = 1024.0, 4096.0  # tokens and bytes, of a prompt assumed of every model
_MAX_BYTES_PER_TOKEN = 16
_MAX_MODELS = 1024
_MAX_SESSIONS = 65_536
_MAX_PREFIXES, _MAX_SIZES = 16_384, 64  # of plain prompts, and the latest sizes for each prefix


class Memory(Struct, array_like=True):
    """What one replica knows of the caches, for another that has not seen them fill."""

    visits: list[PastVisit] = []  # these two are of one engine
    sessions: list[int] = []
    sizes: dict[int, tuple[int, ...]] = {}


class Caches:
    def __init__(self) -> None:
        self.prefixes, self.blocks = PrefixIndex(), BlockIndex()
        # The share of an answer's KV that its next turn finds. A chat template may rewrite it.
        self.answer_share = Mean(0.5)
        self._homes: OrderedDict[int, Engine] = OrderedDict()  # by the hash of a session's id
        self._densities: dict[str | None, tuple[float, float]] = {}  # tokens and bytes, by model
        # The share of prompts whose tokens `/tokenize` has got wrong, by model.
        self._miscounts: dict[str | None, Mean] = {}
        # A plain text has no turns to show where an earlier prompt ends in it. So answered prompts'
        # sizes are kept, under the last prefix that a longer prompt is cut at too.
        self._sizes: OrderedDict[int, tuple[int, ...]] = OrderedDict()

    def estimate(self, prompt: Prompt, model: str | None) -> None:
        """Give a prompt its likely number of tokens, unless it has the true one."""
        if prompt.text is not None:
            keys = prompt.lasting_keys if self._sizes else ()
            sizes = {size for key in keys for size in self._sizes.get(key, ())}
            prompt.cut_at_longest(sizes, self.prefixes.__contains__)
        if not prompt.is_counted:
            tokens, size = self._densities.get(model, _FIRST_GUESS)
            prompt.tokens = max(1, round(prompt.size * tokens / size))

    def count(self, prompt: Prompt, model: str | None, tokens: int) -> None:
        """Record an engine's exact count of a prompt's tokens, to improve later estimates."""
        tokens -= prompt.output_tokens
        if model not in self._densities and len(self._densities) >= _MAX_MODELS:
            return
        all_tokens, size = self._densities.setdefault(model, _FIRST_GUESS)
        if prompt.token_ids is not None:
            # Its count starts full, so that it takes a run of them to lose trust.
            miscounts = self._miscounts.setdefault(model, Mean(0, count=MEMORY_SAMPLES))
            miscounts.note(tokens != len(prompt.token_ids))
        if not prompt.is_counted and tokens <= prompt.size <= tokens * _MAX_BYTES_PER_TOKEN:
            prompt.tokens, prompt.is_counted, kept = tokens, True, 1 - 1 / MEMORY_SAMPLES
            self._densities[model] = all_tokens * kept + tokens, size * kept + prompt.size

    def correct(self, engine: Engine, hit: Hit | None, known: Hit | None, cached: int) -> None:
        """Learn from the tokens that were `cached`, given the expected `hit` and `Visit.known`."""
        if known is not None:
            self.prefixes.correct(engine, known, cached)
        if hit is not None and hit.answer_tokens and cached >= hit.cached / 2:
            self.answer_share.note(min(max((cached - hit.cached) / hit.answer_tokens, 0), 1))

    def find(self, engines: Collection[Engine], demand: Demand) -> dict[Engine, Hit]:
        """Estimate what each of `engines` has of a request's prompt, if it has any."""
        if (prompt := demand.prompt) is None:
            return {}
        hits = self.prefixes.find(prompt, engines)
        for engine, cached in self.published(engines, prompt, demand.model).items():
            # Its events are more exact, but show neither the prefills that are still open, nor what
            # it had stored before this replica listened.
            if (hit := hits.get(engine)) is None or not hit.is_recalled or hit.cached < cached:
                pending = max(0, hit.cached - cached) if hit and hit.pending else 0
                missing = prompt.tokens - cached - pending
                hits[engine] = Hit(cached + pending, missing, pending=pending)
        for hit in hits.values() if prompt.output_tokens else ():
            hit.missing += prompt.output_tokens  # which no other engine has
        for engine, hit in () if demand.heeds_rank else hits.items():
            hit.doubt = max(hit.doubt, 1 - 1 / len(engine.port_mates))
        return hits

    def published(
        self, engines: Collection[Engine], prompt: Prompt, model: str | None
    ) -> Mapping[Engine, int]:
        """Count the tokens of a prompt that KV events show on each of `engines` that has any."""
        if (ids := prompt.token_ids) and self._miscounts.get(model, Mean(0)).value <= 0.5:
            return self.blocks.find(engines, ids, model, prompt.salt)
        told = prompt.published
        return told and {engine: told[engine] for engine in engines if engine in told}

    def holders(self, demand: Demand, limit: int) -> list[Engine]:
        """Return the engines that are likeliest to have a request's prompt or its conversation."""
        if (prompt := demand.prompt) is None:
            return []
        found = self.prefixes.holders(prompt, limit)
        if prompt.token_ids:  # KV events are kept by engine, so each must be asked
            found += self.blocks.followed
        found += [engine for engine, tokens in prompt.published.items() if tokens]
        return [*found, home] if (home := self.home(demand)) else found

    def home(self, demand: Demand) -> Engine | None:
        """Return the engine that last decoded for a request's conversation, by prefix or session.

        It may still have a part of that, even if the whole is out of its reach.
        """
        if demand.prompt and (last := self.prefixes.last_turn(demand.prompt, Role.DECODE)):
            return last.cache.engine
        return self._homes.get(_session(demand)) if demand.session_id else None

    def note_home(self, demand: Demand, engine: Engine) -> None:
        if demand.session_id:
            self._homes[key := _session(demand)] = engine
            self._homes.move_to_end(key)
            if len(self._homes) > _MAX_SESSIONS:
                self._homes.popitem(last=False)

    def note_answered(self, prompt: Prompt) -> None:
        if prompt.is_plain:
            sizes = self._sizes.pop(key := prompt.lasting_keys[-1], ())
            self._sizes[key] = (prompt.size, *(s for s in sizes if s != prompt.size))[:_MAX_SIZES]
            if len(self._sizes) > _MAX_PREFIXES:
                self._sizes.popitem(last=False)

    def memory(self, engine: Engine | None, now: float) -> Memory:
        """Return what is known of an engine's cache or, without one, what is of no one engine."""
        if engine is None:
            return Memory(sizes=dict(self._sizes))
        sessions = [key for key, home in self._homes.items() if home is engine]
        return Memory(self.prefixes.past_visits(engine, now), sessions)

    def recall(self, engine: Engine | None, memory: Memory, now: float) -> None:
        """Add another replica's `memory`. What this one knows itself stays as it is."""
        _fill(self._sizes, memory.sizes, _MAX_PREFIXES)
        if engine is not None:
            _fill(self._homes, dict.fromkeys(memory.sessions, engine), _MAX_SESSIONS)
            self.prefixes.recall(engine, memory.visits, now)

    def forget(self, engine: Engine) -> None:
        self.prefixes.forget(engine)
        self.blocks.forget(engine)
        for key in [key for key, home in self._homes.items() if home is engine]:
            del self._homes[key]


def _session(demand: Demand) -> int:
    """Hash a session's id with its prompt's space, so that no team can steer another's."""
    space = demand.prompt.space if demand.prompt else b""
    return xxhash.xxh3_64_intdigest(space + (demand.session_id or b""))


def _fill(table: OrderedDict[int, _T], older: Mapping[int, _T], most: int) -> None:
    """Put the newest of some entries before a table's own, as far as it has room."""
    for key, value in reversed([*older.items()]):
        if key not in table and len(table) < most:
            table[key] = value
            table.move_to_end(key, last=False)

"""Combines the prefix index and the KV events into one view of what engines have cached."""

from collections import OrderedDict
from collections.abc import Collection

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.routing.policy import Demand
from baton_proxy.routing.prompt import Prompt
from baton_proxy.scheduler.estimates.curve import Mean
from baton_proxy.scheduler.prefixes.blocks import BlockIndex
from baton_proxy.scheduler.prefixes.index import Hit, PrefixIndex
from baton_proxy.scheduler.tuning import MEMORY_SAMPLES

_FIRST_GUESS = 1024.0, 4096.0  # tokens and bytes, of a prompt assumed of every model
_MAX_BYTES_PER_TOKEN = 16
_MAX_MODELS = 1024
_MAX_SESSIONS = 65_536
_MAX_PREFIXES, _MAX_SIZES = 16_384, 64  # of plain prompts, and the latest sizes for each prefix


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
        hits, ids = self.prefixes.find(prompt, engines), prompt.token_ids
        if ids and self._miscounts.get(demand.model, Mean(0)).value <= 0.5:
            for engine, cached in self.blocks.find(engines, ids, demand.model, prompt.salt).items():
                # Its events are more exact, but do not show the prefills that are still open.
                hit = hits.get(engine)
                pending = max(0, hit.cached - cached) if hit and hit.pending else 0
                hits[engine] = Hit(cached + pending, len(ids) - cached - pending, pending=pending)
        for hit in hits.values() if prompt.output_tokens else ():
            hit.missing += prompt.output_tokens  # which no other engine has
        return hits

    def holders(self, demand: Demand, limit: int) -> list[Engine]:
        """Return the engines that are likeliest to have a request's prompt or its conversation."""
        if (prompt := demand.prompt) is None:
            return []
        found = self.prefixes.holders(prompt, limit)
        if prompt.token_ids:  # KV events are kept by engine, so each must be asked
            found += self.blocks.followed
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

    def forget(self, engine: Engine) -> None:
        self.prefixes.forget(engine)
        self.blocks.forget(engine)
        for key in [key for key, home in self._homes.items() if home is engine]:
            del self._homes[key]


def _session(demand: Demand) -> int:
    """Hash a session's id with its prompt's space, so that no team can steer another's."""
    return hash((demand.session_id, demand.prompt and demand.prompt.space))

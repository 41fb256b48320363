"""Narrows a job's candidates to those that have room, and then to the few worth costing."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from baton_proxy.fleet.engine import Engine
from baton_proxy.scheduler.placement.evictions import Evictions
from baton_proxy.scheduler.placement.filters import Context, preferred
from baton_proxy.scheduler.rank import Rank
from baton_proxy.scheduler.tuning import ANSWER_TOKENS

# These bound the CPU time for a job. So many engines are looked at in a large pool, and so many are
# costed of those that are best in each way, and of those that hold the prompt.
_SAMPLE, _BEST, _HOLDERS = 48, 2, 3


class Shortlist:
    _insists = False  # on a share of the engines that other callers fill

    def __init__(self, context: Context) -> None:
        self._context, self._world, self._entry = context, context.world, context.entry
        self.policy = context.world.rules.policies.get(context.role)
        self.holders = context.world.caches.holders(context.entry.demand, _HOLDERS)
        some = context.decodes if self.policy else self._sample(context.decodes)
        self.evictions = Evictions(context, some)
        self.roomy = [each for each in some if self.has_room(each)]
        if not self.roomy and some is not context.decodes:
            self.roomy = [*self._sample([each for each in context.decodes if self.has_room(each)])]
        if not self.roomy:  # other callers do not wait here, and would take every slot that frees
            self._insists = True
            shared = (each for each in context.decodes if each.work.others)
            self.roomy = [*self._sample([each for each in shared if self.has_room(each)])]

    def has_room(self, engine: Engine) -> bool:
        entry, has_room, demand = self._entry, engine.work.has_room, self._entry.demand
        if not demand.may_wait:
            return True
        keeper = None if demand.is_retry else self._world.kept.get(engine)
        if keeper and keeper is not entry and demand.priority >= keeper.demand.priority:
            return False
        load, insists = engine.load and engine.load + entry.job.choices - 1, self._insists
        if has_room(load, tokens := entry.tokens + ANSWER_TOKENS, insists):
            return True
        if (prompt := demand.prompt) is None or not has_room(load, 0, insists):
            return False
        tokens -= self._world.caches.prefixes.held_tokens(engine, prompt)
        return has_room(load, tokens, insists)

    def decodes(self) -> list[Engine]:
        """Return the engines to cost for the decode or, with a policy, those that it may choose."""
        world, entry, context, roomy = self._world, self._entry, self._context, self.roomy
        if not entry.demand.may_wait:
            roomy = [each for each in roomy if each.work.has_room(each.load, 0)] or roomy
        wanted = preferred(roomy, entry.job.shunned.get(context.role))
        if not context.has_two_way:
            wanted = world.pairs.partnered(wanted, context.prefills) or wanted
        if self.policy is not None or len(context.decodes) == 1:
            return [*wanted]
        engines = self._best(
            wanted,
            lambda rank: (rank.batch + len(rank.prefills), rank.used_at),
            lambda rank: (-rank.busy_secs, rank.engine.order),
            lambda rank: (not rank.guards, bool(rank.prefills), rank.batch),
            lambda rank: self.evictions.fill(rank.engine),
        )
        if given_up := [each for each in self.evictions.given_up if each in wanted]:
            engines += self._best(given_up, lambda rank: rank.backlog_secs(context.now))
        if len(wanted) == len(roomy) < len(context.decodes) and not entry.demand.is_retry:
            # A full engine is worth waiting for if it has the prompt, or saves a free one.
            engines += [each for each in self.holders if each in context.decodes]
            if context.has_two_way and len(context.decodes) <= _SAMPLE:
                engines.append(max(context.decodes, key=lambda each: world.ranks[each].busy_secs))
        return [*dict.fromkeys(engines)]

    def prefills(self, decode: Engine) -> Sequence[Engine]:
        """Return the engines whose KV `decode` can load."""
        engines = self._world.pairs.partners(decode, self._context.prefills)
        if not self._entry.demand.model:  # each engine would take that for its own first model
            engines = [each for each in engines if each.first_model == decode.first_model]
        return engines

    def best_prefills(self, engines: Sequence[Engine]) -> list[Engine]:
        now = self._context.now
        return self._best(
            self._sample(engines),
            lambda rank: (rank.weight, rank.backlog_secs(now), rank.used_at),
            lambda rank: (rank.backlog_secs(now) + rank.busy_secs, rank.batch),
        )

    def _best(self, engines: Sequence[Engine], *keys: Callable[[Rank], Any]) -> list[Engine]:
        """Return the prompt's holders among `engines`, and those that come first by any key."""
        if len(engines) <= _BEST * len(keys):
            return [*engines]
        ranks = [*map(self._world.ranks.__getitem__, engines)]
        best = [rank.engine for key in keys for rank in sorted(ranks, key=key)[:_BEST]]
        return self._with_holders(best, engines)

    def _sample(self, engines: Sequence[Engine]) -> Sequence[Engine]:
        """Cut a large pool down to the holders, and enough others that some are of each kind."""
        if len(engines) <= _SAMPLE:
            return engines
        start, stride = self._world.chance.randrange(len(engines)), len(engines) / _SAMPLE
        some = (engines[start - int(number * stride)] for number in range(_SAMPLE))
        return self._with_holders(some, engines)

    def _with_holders(self, some: Iterable[Engine], among: Sequence[Engine]) -> list[Engine]:
        return [*dict.fromkeys([*some, *(each for each in self.holders if each in among)])]

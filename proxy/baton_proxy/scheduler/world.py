"""What the scheduler has been told to do, and what it knows of the engines."""

import random
from collections.abc import Mapping
from typing import NamedTuple

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.pairs import Pairs
from baton_proxy.fleet.registry import Fleet
from baton_proxy.routing.policy import Policy
from baton_proxy.scheduler.entry import Entry
from baton_proxy.scheduler.estimates.curve import Fading
from baton_proxy.scheduler.estimates.latency import Latency
from baton_proxy.scheduler.estimates.links import Links
from baton_proxy.scheduler.prefixes.caches import Caches
from baton_proxy.scheduler.rank import Rank
from baton_proxy.scheduler.tuning import SLOW_SECS
from baton_proxy.settings import Targets

_MAX_SCALE = 64


class Rules(NamedTuple):
    policies: Mapping[Role, Policy | None] = {}
    min_prefill_tokens: int = 0
    targets: Targets | None = None  # if any are given, they decide for fixed pools too
    fetches: bool = True
    model_targets: Mapping[str, Targets] = {}  # by case-folded name, in place of `targets`

    def targets_of(self, model: str | None) -> Targets | None:
        """Return the targets that were given for a model, which is named as `first_model`."""
        if self.model_targets and model:
            return self.model_targets.get(model.casefold(), self.targets)
        return self.targets


class World:
    def __init__(self, fleet: Fleet, rules: Rules) -> None:
        self.fleet, self.rules, self.chance = fleet, rules, random.Random(0)
        self.caches, self.pairs, self.links = Caches(), Pairs(fleet), Links()
        self.ranks: dict[Engine, Rank] = {}
        self.kept: dict[Engine, Entry] = {}  # overdue jobs, for which an engine's memory comes free
        self._latencies: dict[tuple[str | None, str], Latency] = {}  # by model and kernel
        self._own, self._others = Fading(SLOW_SECS), Fading(SLOW_SECS)  # requests, over reports
        fleet.on_lost += [self.caches.forget, self.pairs.forget, self.links.forget]
        fleet.on_removed.append(self._forget)
        fleet.on_added.append(self.adopt)
        fleet.on_ready.append(self.adopt)
        for engine in fleet:
            self.adopt(engine)

    def targets(self, model: str | None) -> Targets:
        return self.rules.targets_of(model) or Targets()

    def note_load(self, engine: Engine, now: float) -> None:
        self._own.add(engine.load, now)
        self._others.add(engine.work.others, now)

    def traffic_scale(self, now: float) -> float:
        """Return how many times the known traffic the engines get, with that of other callers."""
        return min(1 + self._others.total(now) / (1 + self._own.total(now)), _MAX_SCALE)

    def adopt(self, engine: Engine) -> None:
        """Give an engine a rank, with the latency estimates of its kind."""
        traits = engine.traits
        kind = engine.first_model, traits.fingerprint.get("kernel", "") if traits else ""
        if (latency := self._latencies.get(kind)) is None:
            latency = self._latencies[kind] = Latency()
        if traits is not None:
            latency.note_traits(traits)
        if (rank := self.ranks.get(engine)) is None:
            rank = self.ranks[engine] = Rank(engine, latency)
        rank.latency = latency
        # vLLM gives ranks ports of their own only for a mixture of experts.
        if (traits and traits.step_group) or (engine.siblings[1:] and engine.dp_rank is None):
            latency.note_stepping_together()
        rank.join([self.ranks.get(each, rank) for each in engine.siblings])

    def _forget(self, engine: Engine) -> None:
        del self.ranks[engine]
        self.kept.pop(engine, None)

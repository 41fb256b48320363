"""Picks each engine in turn."""

from collections.abc import Sequence

from baton_proxy.fleet.engine import Engine
from baton_proxy.routing.policy import Demand


class Policy:
    def __init__(self) -> None:
        # One count a model: with a shared one, alternating models would each stick to one engine.
        self._turns: dict[str | None, int] = {}

    def choose(self, engines: Sequence[Engine], demand: Demand) -> Engine:
        model = demand.model if demand.model in engines[0].models else None
        turn = self._turns[model] = self._turns.get(model, -1) + 1
        return engines[turn % len(engines)]

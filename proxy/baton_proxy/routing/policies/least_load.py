"""Picks the engine with the fewest requests in flight. Equal engines take turns."""

from collections.abc import Sequence

from baton_proxy.fleet.engine import Engine
from baton_proxy.routing.policy import Demand


class Policy:
    def __init__(self) -> None:
        self._turn = -1

    def choose(self, engines: Sequence[Engine], demand: Demand) -> Engine:
        least = min(engine.all_load for engine in engines)
        equals = [engine for engine in engines if engine.all_load == least]
        self._turn += 1
        return equals[self._turn % len(equals)]

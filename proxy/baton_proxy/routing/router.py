"""Gives a request its places on engines."""

import time
from collections.abc import Container, Mapping

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.registry import Fleet
from baton_proxy.routing.policy import Demand, Policy


class Seat:
    """A place on an engine, which counts as its load until it is left."""

    __slots__ = ("_held", "engine")

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._held = True
        engine.load += 1

    def leave(self) -> None:
        if self._held:
            self._held = False
            self.engine.load -= 1


class Router:
    def __init__(self, fleet: Fleet, policies: Mapping[Role, Policy]) -> None:
        self._fleet = fleet
        self._policies = policies

    def seat(self, role: Role, demand: Demand, tried: Container[Engine]) -> Seat | None:
        engines = self._fleet.candidates(role, demand.model, tried)
        if not engines:
            return None
        now = time.monotonic()
        willing = [engine for engine in engines if engine.shunned_until <= now]
        return Seat(self._policies[role].choose(willing or engines, demand))

    def candidates(self, role: Role, demand: Demand, tried: Container[Engine] = ()) -> list[Engine]:
        return self._fleet.candidates(role, demand.model, tried)

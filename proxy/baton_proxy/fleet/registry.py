"""The two pools."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from baton_proxy.fleet.engine import Engine, Role


class Fleet:
    def __init__(self, engines: Iterable[Engine]) -> None:
        self._pools: dict[Role, dict[str, Engine]] = {role: {} for role in Role}
        for engine in engines:
            self._pools[engine.role].setdefault(engine.url, engine)

    def __iter__(self) -> Iterator[Engine]:
        for pool in self._pools.values():
            yield from pool.values()

    def has_healthy(self, role: Role | None = None) -> bool:
        """In one pool or, without a role, in either."""
        engines = self if role is None else self._pools[role].values()
        return any(engine.is_healthy for engine in engines)

    def candidates(self, role: Role, model: str | None, tried: Container[Engine]) -> list[Engine]:
        """The healthy engines of a pool that serve `model`.

        A model that no engine is known to serve rules none out, so the client gets vLLM's own 404.
        """
        usable = [e for e in self._pools[role].values() if e.is_healthy and e not in tried]
        serving = [engine for engine in usable if model in engine.models]
        if serving or any(model in engine.models for engine in self):
            return serving
        return usable

    def models(self) -> list[dict[str, Any]]:
        """The healthy engines' model cards. A decode engine's card wins, as it sets the limits."""
        cards: dict[str, dict[str, Any]] = {}
        for engine in self:
            if engine.is_healthy:
                cards.update(engine.models)
        return list(cards.values())

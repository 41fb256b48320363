"""The two pools."""

import asyncio
import contextlib
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Container,
    Coroutine,
    Iterable,
    Iterator,
)
from typing import Any

from baton_proxy.fleet.engine import Engine, Role

Listener = Callable[[Engine], None]


class Fleet:
    def __init__(self, engines: Iterable[Engine] = ()) -> None:
        self._pools: dict[Role, dict[str, Engine]] = {role: {} for role in Role}
        self.on_added: list[Listener] = []
        self.on_removed: list[Listener] = []
        # It was put out or removed, so what was learnt about its process may hold no longer.
        self.on_lost: list[Listener] = []
        for engine in engines:
            self.add(engine)

    def __iter__(self) -> Iterator[Engine]:
        for pool in self._pools.values():
            yield from pool.values()

    def __len__(self) -> int:
        return sum(map(len, self._pools.values()))

    def find(self, role: Role, url: str) -> Engine | None:
        return self._pools[role].get(url)

    def pool(self, role: Role) -> Collection[Engine]:
        return self._pools[role].values()

    def add(self, engine: Engine) -> None:
        if self._pools[engine.role].setdefault(engine.url, engine) is engine:
            engine.on_lost = self.on_lost
            for listener in self.on_added:
                listener(engine)

    def remove(self, engine: Engine) -> None:
        del self._pools[engine.role][engine.url]
        for listener in (*self.on_lost, *self.on_removed):
            listener(engine)

    def move(self, engine: Engine, url: str, name: str) -> None:
        """The same server goes by another URL from now on."""
        pool = self._pools[engine.role]
        del pool[engine.url]
        engine.move(url, name)
        pool[engine.url] = engine

    @contextlib.asynccontextmanager
    async def tending(
        self, job: Callable[[Engine], Coroutine[Any, Any, None]]
    ) -> AsyncIterator[None]:
        """While the context lasts, run `job` for each engine for as long as it is in the fleet."""
        tasks: dict[Engine, asyncio.Task[None]] = {}

        def start(engine: Engine) -> None:
            tasks[engine] = asyncio.create_task(job(engine))

        def stop(engine: Engine) -> None:
            tasks.pop(engine).cancel()

        for engine in self:
            start(engine)
        self.on_added.append(start)
        self.on_removed.append(stop)
        try:
            yield
        finally:
            self.on_added.remove(start)
            self.on_removed.remove(stop)
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)

    def has_healthy(self, role: Role | None = None) -> bool:
        """In one pool or, without a role, in either. One that is draining does not count."""
        engines = self if role is None else self._pools[role].values()
        return any(engine.takes_requests for engine in engines)

    def knows(self, model: str | None) -> bool:
        for pool in self._pools.values():
            for engine in pool.values():
                if model in engine.models:
                    return True
        return False

    def candidates(self, role: Role, model: str | None, tried: Container[Engine]) -> list[Engine]:
        """The engines of a pool that take requests and serve `model`.

        A model that no engine is known to serve rules none out, so the client gets vLLM's own 404.
        """
        pool = self._pools[role].values()
        usable = [e for e in pool if e.is_healthy and not e.is_draining and e not in tried]
        serving = [engine for engine in usable if model in engine.models]
        return serving if serving or self.knows(model) else usable

    def models(self) -> list[dict[str, Any]]:
        """The healthy engines' model cards. A decode engine's card wins, as it sets the limits."""
        cards: dict[str, dict[str, Any]] = {}
        for engine in self:
            if engine.takes_requests:
                cards.update(engine.models)
        return list(cards.values())

"""Holds the engines by URL, and the pools that each is in."""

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
from itertools import repeat
from operator import attrgetter, contains
from typing import Any

from baton_proxy.fleet.engine import BOTH, POOLS, Engine, Pool, Role
from baton_proxy.loop.jobs import keep_running

Listener = Callable[[Engine], None]
ModelPool = tuple[str, Pool]  # the name is "" while no engine has told one

# Each request looks at every engine with these, which keep that loop in C.
_MODELS, _SCREENS_EMBEDS = attrgetter("models"), attrgetter("identity.screens_embeds")


class Fleet:
    def __init__(self, engines: Iterable[Engine] = ()) -> None:
        self._engines: dict[str, Engine] = {}
        self._pools: dict[Pool, dict[str, Engine]] = {pool: {} for pool in POOLS}
        self._siblings: dict[str, list[Engine]] = {}  # by deployment
        self._filed: dict[Engine, str] = {}  # each engine's key in that
        self.expected: set[Pool] = set()  # the pools that the settings name
        self.expected_models: Collection[str] = ()  # likewise
        self.on_added: list[Listener] = []
        self.on_ready: list[Listener] = []
        self.on_removed: list[Listener] = []
        # Called when an engine turns unhealthy or is removed, as its process may be replaced.
        self.on_lost: list[Listener] = []
        for engine in engines:
            self.add(engine)

    def __iter__(self) -> Iterator[Engine]:
        """Iterate over each engine once, beginning with the prefill pool."""
        return iter({url: e for pool in self._pools.values() for url, e in pool.items()}.values())

    def __len__(self) -> int:
        return len(self._engines)

    def members(self) -> Iterator[tuple[Pool, Engine]]:
        """Yield each engine once for each pool that it is in."""
        for role, pool in self._pools.items():
            for engine in pool.values():
                yield role, engine

    def get(self, url: str) -> Engine | None:
        return self._engines.get(url)

    def behind(self, server_url: str) -> list[Engine]:
        """Return the engine at a URL, or the ranks behind it."""
        return [each for each in self._engines.values() if each.server_url == server_url]

    def find(self, role: Pool, url: str) -> Engine | None:
        return self._pools[role].get(url)

    def pool(self, role: Pool) -> Collection[Engine]:
        return self._pools[role].values()

    def pools_in_use(self) -> list[Pool]:
        """Return the pools that should have engines."""
        pools = [pool for pool in POOLS if self._pools[pool] or pool in self.expected]
        return pools if BOTH in pools else list(Role)

    def model_pools(self) -> dict[ModelPool, list[Engine]]:
        """Group the engines that have told their models. A pool that should have some is listed."""
        found: dict[str, dict[Pool, list[Engine]]] = {}
        for pool, engine in self.members():
            if engine.first_model is not None:
                found.setdefault(engine.first_model, {}).setdefault(pool, []).append(engine)
        found |= {name: {} for name in self.expected_models if not self._is_served(name)}
        if len(found) < 2:
            name, pools = next(iter(found.items()), ("", {}))
            return {(name, pool): pools.get(pool, []) for pool in self.pools_in_use()}
        return {
            (name, pool): pools.get(pool, [])
            for name, pools in sorted(found.items())
            for pool in (pools if BOTH in pools else Role if pools else self.pools_in_use())
        }

    def able(self, role: Role) -> Collection[Engine]:
        """Return the engines of that role's pool, and those that have no fixed role."""
        fixed, both = self._pools[role], self._pools[BOTH]
        return ({**fixed, **both} if fixed and both else fixed or both).values()

    def add(self, engine: Engine) -> None:
        """Add an engine. If its URL is known already, the known engine gains its roles."""
        known = self._engines.setdefault(engine.url, engine)
        is_new = not any(known.url in pool for pool in self._pools.values())
        known.roles |= engine.roles
        for role in engine.roles:
            self._pools[role][known.url] = known
        if is_new:
            engine.on_ready, engine.on_lost = self.on_ready, self.on_lost
            self.regroup(engine)
            for listener in self.on_added:
                listener(engine)

    def leave(self, engine: Engine, role: Pool) -> None:
        """Take an engine out of one pool, and out of the fleet if that was its last."""
        if engine.roles == {role}:
            self.remove(engine)
        else:
            del self._pools[role][engine.url]
            engine.roles.remove(role)
            engine.draining.discard(role)

    def remove(self, engine: Engine) -> None:
        for index in self._indexes(engine):
            del index[engine.url]
        self._ungroup(engine)
        for listener in (*self.on_lost, *self.on_removed):
            listener(engine)

    def move(self, engine: Engine, url: str, name: str) -> None:
        """Give an engine another URL for the same server."""
        old = engine.url
        engine.move(url, name)
        for index in self._indexes(engine):
            index[engine.url] = index.pop(old)
        self.regroup(engine)

    def regroup(self, engine: Engine) -> None:
        """Put an engine among its siblings, as its URL and its last report show them."""
        if self._filed.get(engine) != (key := engine.deployment) and self.get(engine.url) is engine:
            self._ungroup(engine)
            self._filed[engine], engine.siblings = key, self._siblings.setdefault(key, [])
            engine.siblings.append(engine)

    @contextlib.asynccontextmanager
    async def tending(
        self, job: Callable[[Engine], Coroutine[Any, Any, None]]
    ) -> AsyncIterator[None]:
        """While the context lasts, run `job` for each engine for as long as it is in the fleet."""
        tasks: dict[Engine, asyncio.Task[None]] = {}

        def start(engine: Engine) -> None:
            tasks[engine] = asyncio.create_task(keep_running(job, engine))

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
        """Whether an engine takes requests in that role, or in any. A draining one does not."""
        if role is None:
            return any(engine.takes_requests for engine in self._engines.values())
        return any(engine.takes(role) for engine in self.able(role))

    def knows(self, model: str | None) -> bool:
        """Whether a model is served, or should be. Requests for others get an engine's 404."""
        return self._is_served(model) or model in self.expected_models

    def _is_served(self, model: str | None) -> bool:
        return any(map(contains, map(_MODELS, self._engines.values()), repeat(model)))

    def all_screen_embeds(self) -> bool:
        return bool(self._engines) and all(map(_SCREENS_EMBEDS, self._engines.values()))

    def candidates(self, role: Role, model: str | None, tried: Container[Engine]) -> list[Engine]:
        """Return the engines that take legs of a role, serve `model`, and are not in `tried`.

        A model that no engine is known to serve rules none out, so the client gets vLLM's own 404.
        """
        usable = [
            engine
            for engine in self.able(role)
            if engine.is_healthy and engine not in tried
            if not engine.draining or engine.takes(role)
        ]
        serving = [engine for engine in usable if model in engine.models]
        return serving if serving or self.knows(model) else usable

    def models(self) -> list[dict[str, Any]]:
        """Return the healthy engines' model cards, preferring the longest decode context."""
        cards: dict[str, dict[str, Any]] = {}
        for role in Role:
            engines = (engine for engine in self.able(role) if engine.takes(role))
            for engine in sorted(engines, key=lambda each: each.context_tokens or 0):
                cards.update(engine.models)
        return list(cards.values())

    def _ungroup(self, engine: Engine) -> None:
        if (key := self._filed.pop(engine, None)) is not None:
            engine.siblings.remove(engine)
            engine.siblings = [engine]
            if not self._siblings[key]:
                del self._siblings[key]

    def _indexes(self, engine: Engine) -> list[dict[str, Engine]]:
        return [self._engines, *(self._pools[role] for role in engine.roles)]

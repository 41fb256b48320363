"""A request's places on engines, and the books that they keep while they are held."""

import time
from collections.abc import Callable

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.routing.cache.caches import Caches
from baton_proxy.routing.policy import Demand

ANSWER_TOKENS = 256  # assumed of each answer, until its engine reports what it holds


class Seat:
    """A place on an engine, which counts as its load until it is left.

    Its role is the pool that the engine was taken from.
    """

    __slots__ = ("_held", "engine", "role")

    def __init__(self, engine: Engine, role: Role) -> None:
        self.engine = engine
        self.role = role
        self._held = True
        engine.load += 1
        engine.loads[role] += 1

    def leave(self) -> None:
        if self._held:
            self._held = False
            self.engine.load -= 1
            self.engine.loads[self.role] -= 1
            self._give_back()

    def _give_back(self) -> None:
        pass


class AnswerSeat(Seat):
    """On the engine that writes the answer."""

    __slots__ = ("_caches", "_demand", "_is_sent", "_on_leave", "_tokens")

    def __init__(
        self, engine: Engine, demand: Demand, caches: Caches, on_leave: Callable[[], None]
    ) -> None:
        super().__init__(engine, demand.role or Role.DECODE)
        self._demand, self._caches, self._on_leave = demand, caches, on_leave
        self._tokens = min(demand.tokens + ANSWER_TOKENS, engine.work.cache_tokens)
        self._is_sent = False
        engine.work.tokens += self._tokens

    def send(self) -> None:
        self._is_sent = True
        self.engine.work.sent_tokens += self._tokens

    def note_output(self) -> None:
        engine, prompt = self.engine, self._demand.prompt
        if prompt is not None and engine.is_healthy:
            self._caches.note_answering(engine, self.role, prompt, self._demand.uncached(engine))

    def _give_back(self) -> None:
        self.engine.work.tokens -= self._tokens
        self.engine.work.sent_tokens -= self._tokens * self._is_sent
        self._on_leave()


class PrefillSeat(Seat):
    """Its prompt counts as cached from the start, so that others like it follow it there."""

    __slots__ = ("_caches", "_clock", "_demand", "_indexed", "_known", "_on_leave", "_read_tokens")

    def __init__(
        self,
        engine: Engine,
        demand: Demand,
        caches: Caches,
        on_leave: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
        is_indexed: bool = True,
    ) -> None:
        super().__init__(engine, Role.PREFILL)
        self._demand, self._caches, self._on_leave, self._clock = demand, caches, on_leave, clock
        self._read_tokens: int | None = None
        self._known = None
        engine.backlog.add(self, demand.uncached(engine), demand.now)
        self._indexed = prompt = demand.prompt if is_indexed else None
        if prompt is not None:
            self._known = caches.prefixes[self.role].add(engine, prompt, demand.uncached(engine))
            caches.reading.setdefault(engine, {})[prompt] = None

    def note_answer(self, prompt_tokens: int, cached_tokens: int | None) -> None:
        """The engine's own counts: 0 and None for those that it does not give."""
        engine, demand = self.engine, self._demand
        self._read_tokens = demand.uncached(engine)
        if demand.prompt is None or not prompt_tokens:
            return
        self._caches.count(demand.prompt, demand.model, prompt_tokens)
        if cached_tokens is not None:
            self._read_tokens = max(0, prompt_tokens - cached_tokens)
            if self._known is not None:
                cached = cached_tokens * demand.tokens // prompt_tokens  # in the estimate's scale
                self._caches.prefixes[self.role].correct(engine, self._known, cached)

    def _give_back(self) -> None:
        engine, caches = self.engine, self._caches
        engine.backlog.remove(self, self._clock(), self._read_tokens)
        if (prompt := self._indexed) is not None:
            del caches.reading[engine][prompt]
            if not caches.reading[engine]:
                del caches.reading[engine]
            if self._read_tokens is None:
                caches.prefixes[self.role].withdraw(engine, prompt, self._known)
        self._on_leave()

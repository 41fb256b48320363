"""Baton's real router and queue in front of stepped engines, in virtual time."""

import asyncio
import random
import selectors
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from baton_connector.wire.traits import Traits
from baton_proxy.fleet.engine import BOTH, Engine, Pool, Role
from baton_proxy.fleet.latency import Targets
from baton_proxy.fleet.registry import Fleet
from baton_proxy.fleet.report import Report
from baton_proxy.routing.cache.prompt import Prompt
from baton_proxy.routing.fair_queue import Hold
from baton_proxy.routing.policy import Demand, make_policy
from baton_proxy.routing.queue import Queue, RefusedError
from baton_proxy.routing.router import Places, Router
from bench.mixes import text_of
from bench.stepped import Ask, Costs, Job, Stepped

HOP_SECS = 0.002  # from the proxy to an engine's scheduler
REPORT_SECS = 0.25


class Layout(NamedTuple):
    prefill: int = 0
    decode: int = 0  # without a prefill pool these are plain engines
    both: int = 0
    policy: str = "cache_aware"
    replicas: int = 1

    def __str__(self) -> str:
        if self.both:
            return "Baton" if self.replicas == 1 else f"Baton, {self.replicas} replicas"
        return f"{self.prefill}:{self.decode}" if self.prefill else "plain"

    def pools(self) -> list[Pool]:
        return [Role.PREFILL] * self.prefill + [Role.DECODE] * self.decode + [BOTH] * self.both


class Outcome(NamedTuple):
    first_token: float
    longest_gap: float
    mean_gap: float
    ask: Ask | None = None
    why: str | None = None
    prefill: int = -1  # by its place in the layout
    decode: int = -1

    def meets(self, targets: Targets, by_mean: bool = False) -> bool:
        gap = self.mean_gap if by_mean else self.longest_gap
        return self.first_token <= targets.first_token_secs and gap <= targets.token_gap_secs


REFUSED = Outcome(float("inf"), 0, 0)


class VirtualLoop(asyncio.SelectorEventLoop):
    """Instead of waiting, it moves its clock on."""

    def __init__(self) -> None:
        self.now = 1000.0
        super().__init__(_Skipper(self))

    def time(self) -> float:
        return self.now


class _Skipper(selectors.SelectSelector):
    def __init__(self, loop: VirtualLoop) -> None:
        super().__init__()
        self._loop = loop

    def select(self, timeout: float | None = None) -> list[Any]:
        assert timeout is not None, "nothing will ever happen"
        self._loop.now += timeout
        return []


class Replica:
    """What a proxy does with a request, less the I/O."""

    def __init__(self, layout: Layout, cores: Sequence[Stepped], targets: Targets) -> None:
        self._loop = loop = asyncio.get_running_loop()
        engines = [Engine(f"e{n}:1", pool) for n, pool in enumerate(layout.pools())]
        self.cores = dict(zip(engines, cores, strict=True))
        self._places = {engine: at for at, engine in enumerate(engines)}
        self.legs = dict.fromkeys(engines, 0)
        policies = {role: make_policy(layout.policy) for role in Role}
        self.router = router = Router(Fleet(engines), policies, 64, loop.time)
        router.targets = targets
        self.queue = Queue(None, None, router.running, clock=loop.time)
        router.on_room = self.queue.wake
        for engine in engines:
            self._report(engine)
            engine.mark_healthy({"m": {}})

    def note_step(self, engine: Engine) -> None:
        if streams := len(engine.activity.running):
            engine.note_token(self._loop.time())
            engine.tokens += streams - 1

    async def serve(self, ask: Ask) -> Outcome:
        reservation = self.router.reservation("m")
        reservation.note_arrival(ask.priority, ask.tokens, self._loop.time())
        try:
            return await self._serve(ask)
        finally:
            reservation.note_end(ask.priority)

    async def _serve(self, ask: Ask) -> Outcome:
        since, router = self._loop.time(), self.router
        prompt = Prompt(text_of(ask))
        is_split = prompt.size // 4 >= router.min_prefill_tokens("m")
        demand = Demand("m", None, prompt, is_split, 0.0, 0, {}, None, ask.limit, True, since)
        demand = replace(demand, priority=ask.priority)
        found: list[Places] = []

        def place() -> bool | Hold:
            nonlocal demand
            places = router.place(router.candidates(Role.DECODE, demand), demand, (), True)
            if isinstance(places, Hold):
                demand = replace(demand, is_late=places.due_at is not None)
                return places
            found.extend([places] if places else [])
            return bool(places)

        router.note_arrival("m")
        if not (self.queue.is_clear("m") and place() is True):
            try:
                await self.queue.wait("m", ask.priority, prompt.size, place, ask.priority)
            except RefusedError:
                return REFUSED
        answer, prefill, _ = found[0]
        if prefill:
            job = await self._leg(
                prefill.engine, ask._replace(answer_tokens=1), False, lambda: None
            )
            prefill.note_answer(ask.tokens, job.cached_tokens)
            prefill.leave()
        times = []

        def note_output() -> None:
            times.append(self._loop.time())
            answer.note_output()

        answer.send()
        job = await self._leg(answer.engine, ask, prefill is not None, note_output)
        answer.leave()
        mean_gap = (self._loop.time() - times[0]) / (ask.answer_tokens - 1)
        places = (self._places[seat.engine] for seat in (prefill or answer, answer))
        return Outcome(times[0] - since, job.longest_gap, mean_gap, ask, answer.why, *places)

    async def _leg(
        self, engine: Engine, ask: Ask, has_ticket: bool, on_token: Callable[[], None]
    ) -> Job:
        ended = self._loop.create_future()

        def end() -> None:
            if not ended.done():
                ended.set_result(None)

        job = Job(ask.blocks, ask.tokens, ask.answer_tokens, has_ticket, on_token, end)
        self.legs[engine] += 1
        self._loop.call_later(HOP_SECS, self.cores[engine].add, job)
        await ended
        self.legs[engine] -= 1
        return job

    def _report(self, engine: Engine) -> None:
        core, costs = self.cores[engine], self.cores[engine].costs
        report = Report(
            running=core.running,
            waiting=len(core.waiting) + core.loading,
            blocked=len(core.waiting),
            slots=costs.slots if costs.tells_slots else None,
            kv_usage=min(1.0, core.held_tokens / costs.cache_tokens),
            cache_tokens=costs.cache_tokens,
            block_tokens=costs.block_tokens,
            stored_tokens=core.stored_tokens,
            traits=Traits(dict(costs.traits)) if costs.traits else None,
            output_tokens=core.output_tokens,
        )
        engine.note_report(report, self.legs[engine])
        self.router.note_report(engine)
        self._loop.call_later(REPORT_SECS * random.uniform(0.8, 1.2), self._report, engine)


class Run(NamedTuple):
    outcomes: list[Outcome]  # of the requests that had ended
    replicas: list[Replica]
    began: float


def simulate(
    layout: Layout,
    costs: Costs,
    targets: Targets,
    asks: Sequence[Ask],
    is_lost: Callable[[Outcome], bool] = lambda outcome: False,
    make_core: Callable[[Costs, Callable[[Any], None]], Any] = Stepped,
    until_secs: float | None = None,
) -> Run:
    """`is_lost` is shown each outcome, and may end the run early."""

    async def play() -> Run:
        random.seed(0)
        chance, began = random.Random(0), loop.time()
        viewers: dict[Stepped, list[tuple[Replica, Engine]]] = {}

        def on_step(core: Stepped) -> None:
            for replica, engine in viewers[core]:
                replica.note_step(engine)

        cores = [make_core(costs, on_step) for _ in layout.pools()]
        run = Run([], [Replica(layout, cores, targets) for _ in range(layout.replicas)], began)
        for replica in run.replicas:
            for engine, core in replica.cores.items():
                viewers.setdefault(core, []).append((replica, engine))
        over = loop.create_future()

        async def serve(ask: Ask) -> None:
            try:
                run.outcomes.append(outcome := await chance.choice(run.replicas).serve(ask))
            except Exception as error:
                over.set_exception(error)
                return
            if (is_lost(outcome) or len(run.outcomes) == len(asks)) and not over.done():
                over.set_result(None)

        def start(ask: Ask) -> None:
            tasks.append(loop.create_task(serve(ask)))

        tasks: list[asyncio.Task[None]] = []
        timers = [loop.call_at(began + ask.secs, start, ask) for ask in asks]
        await asyncio.wait([over], timeout=until_secs)
        if over.done():
            over.result()
        for each in (*timers, *tasks):
            each.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        return run

    loop = VirtualLoop()
    try:
        return loop.run_until_complete(play())
    finally:
        loop.close()

"""Simulated traffic in real time, through `baton serve` or vllm-router, to stepped engines."""

import asyncio
import contextlib
import math
import random
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import aiohttp

from baton_proxy.fleet.engine import BOTH
from baton_proxy.settings import Targets
from baton_proxy.simulation.asks import Ask, Result
from baton_proxy.simulation.cluster import Layout
from baton_proxy.simulation.engine import Costs
from tests.support.engines import BATON, linked_proxies
from tests.support.outside.peers import balancer
from tests.support.simulated.ranks import Ranks
from tests.support.simulated.stepping import Stepping, body_of


class Live(NamedTuple):
    results: list[Result]
    cut_streams: int  # that were on the engine which was killed


class Punctual:
    """An engine's clock, which times each step from when the last was due to end.

    Timed from when it did end, a step would also take the timer's lateness and the writing of its
    tokens. The engine would then be slower than its costs say.
    """

    def __init__(self) -> None:
        self._loop, self._due_at = asyncio.get_running_loop(), math.inf
        self.time = self._loop.time

    def call_later(self, secs: float, action: Callable[..., None], /, *arguments: object) -> None:
        def run() -> None:
            self._due_at = due_at
            action(*arguments)
            self._due_at = math.inf

        due_at = min(self._due_at, self.time()) + secs
        self._loop.call_at(due_at, run)


class _Scene(NamedTuple):
    engines: list[Stepping]
    session: aiohttp.ClientSession
    urls: list[str]  # of the replicas, of which each request takes one at random
    began: float

    async def ask(self, ask: Ask) -> Result:
        """Send a request after its `secs`."""
        await asyncio.sleep(ask.secs)
        text = ask.text(self.engines[0].steps.costs.block_tokens).decode()
        body = body_of(ask, text, max_tokens=ask.limit)
        headers = {} if ask.session is None else {"X-Session-ID": str(ask.session)}
        since, times = time.monotonic(), []
        url = f"{random.choice(self.urls)}/v1/completions"
        async with self.session.post(url, json=body, headers=headers) as response:
            if response.status == 429:
                return Result(ask, ended=time.monotonic() - self.began)
            async for line in response.content:
                if b'"text"' in line:
                    times.append(time.monotonic())
        shown = (ask.answer_tokens - ask.hidden_tokens) * ask.choices
        assert len(times) == shown, (response.status, len(times), shown)
        gaps = [later - earlier for earlier, later in pairwise(times[:: ask.choices])] or [0.0]
        ended = time.monotonic() - self.began
        return Result(ask, times[0] - since, max(gaps), sum(gaps) / len(gaps), ended)


async def play(
    layout: Layout, costs: Costs, targets: Targets, asks: Sequence[Ask], death_at: float = math.inf
) -> Live:
    """`death_at` seconds in, the engine with the most streams is killed."""
    cut_streams = 0

    def kill() -> None:
        nonlocal cut_streams
        victim = max(scene.engines, key=lambda engine: len(engine.steps.streams))
        cut_streams = len(victim.steps.streams)
        victim.kill()

    async with start_scene(layout, costs, targets) as scene:
        if death_at < math.inf:
            asyncio.get_running_loop().call_later(death_at, kill)
        results = await asyncio.gather(*map(scene.ask, asks))
    return Live(results, cut_streams)


async def converse(
    layout: Layout,
    costs: Costs,
    targets: Targets,
    clients: Sequence[Iterator[Ask]],
    warm_up_secs: float,
    secs: float,
    policy: str | None = None,
) -> tuple[list[Result], int]:
    """Return the results, and the prompt tokens that were computed after the warm-up.

    Each client sends a request its own pause after the last one's end. With a `policy` the engines
    are plain, and vllm-router is in front of them.
    """
    results: list[Result] = []

    async def talk(asks: Iterator[Ask]) -> None:
        for ask in asks:
            results.append(await scene.ask(ask))

    def computed_tokens() -> int:
        return sum(engine.steps.computed_tokens for engine in scene.engines)

    async with start_scene(layout, costs, targets, policy) as scene:
        tasks = [asyncio.create_task(talk(asks)) for asks in clients]
        await asyncio.sleep(warm_up_secs)
        before = computed_tokens()
        await asyncio.sleep(secs)
        for task in tasks:
            task.result() if task.done() else task.cancel()
        return results, computed_tokens() - before


@contextlib.asynccontextmanager
async def start_scene(
    layout: Layout, costs: Costs, targets: Targets, policy: str | None = None
) -> AsyncIterator[_Scene]:
    """Start the engines, and `baton serve` or else vllm-router with that policy."""
    with contextlib.ExitStack() as stack:
        command, engines = [*BATON, "serve", "--policy", layout.policy], []
        for number, pool in enumerate(layout.pools(), 1):
            weights = None if policy else "same"
            engine = Stepping(costs, weights, lends=not policy, loop=Punctual())
            engines.append(await engine.start())
            stack.callback(engine.control.close)
            stack.callback(engine.steps.die)  # so that no answer is left waiting
            stack.callback(engine.kill)
            if number % layout.ranks == 0:
                server = engine
                if layout.ranks > 1:
                    server = await Ranks(engines[-layout.ranks :]).start()
                    stack.callback(server.control.close)
                    stack.callback(server.kill)
                command += ["--engine" if pool is BOTH else f"--{pool.value}", server.url]
        if layout.both:
            command += ["--first-token-target-ms", str(round(1000 * targets.first_token_secs))]
            command += ["--token-gap-target-ms", str(round(1000 * targets.token_gap_secs))]
        logs, running = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            contextlib.ExitStack(),
        )

        def start() -> list[str]:
            if policy is None:
                return [
                    each.url for each in linked_proxies(running, command, logs, layout.replicas)
                ]
            router = balancer(logs / "router", [engine.url for engine in engines], policy)
            return [
                running.enter_context(contextlib.closing(router)).wait_until_ready("/readiness").url
            ]

        try:
            urls = await asyncio.to_thread(start)
            await asyncio.sleep(1)  # for the other engines' first reports
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
                yield _Scene(engines, session, urls, time.monotonic())
        finally:
            await asyncio.to_thread(running.close)  # the engines go on, so that its streams can end

"""The traffic of `bench.goodput` in real time, through `baton serve` and stepped engines."""

import asyncio
import contextlib
import math
import tempfile
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import aiohttp

from baton_proxy.fleet.engine import BOTH
from baton_proxy.settings import Targets
from bench.mixes import text_of
from bench.stepped import Ask, Costs
from bench.virtual import REFUSED, Layout, Outcome
from tests.support.engines import BATON, Server
from tests.support.simulated.stepping import Stepping, body_of


class Live(NamedTuple):
    outcomes: list[Outcome]
    cut_streams: int  # that were on the engine which was killed


async def play(
    layout: Layout, costs: Costs, targets: Targets, asks: Sequence[Ask], death_at: float = math.inf
) -> Live:
    """`death_at` seconds in, the engine with the most streams is killed."""
    with contextlib.ExitStack() as stack:
        command, engines, cut_streams = [*BATON, "serve"], [], 0
        for pool in layout.pools():
            engines.append(engine := await Stepping(costs).start())
            stack.callback(engine.control.close)
            stack.callback(engine.kill)
            command += ["--engine" if pool is BOTH else f"--{pool.value}", engine.url]
        if layout.both:
            command += ["--first-token-target-ms", str(round(1000 * targets.first_token_secs))]
            command += ["--token-gap-target-ms", str(round(1000 * targets.token_gap_secs))]
        log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
        proxy = stack.enter_context(contextlib.closing(Server(command, log, "/readiness")))
        await asyncio.to_thread(proxy.wait_until_ready)
        await asyncio.sleep(1)  # for the other engines' first reports

        def kill() -> None:
            nonlocal cut_streams
            victim = max(engines, key=lambda engine: len(engine.steps.streams))
            cut_streams = len(victim.steps.streams)
            victim.kill()

        if death_at < math.inf:
            asyncio.get_running_loop().call_later(death_at, kill)
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(proxy.url, connector=connector) as session:
            outcomes = await asyncio.gather(*(_ask(session, ask) for ask in asks))
        return Live(outcomes, cut_streams)


async def _ask(session: aiohttp.ClientSession, ask: Ask) -> Outcome:
    await asyncio.sleep(ask.secs)
    body = body_of(ask, text_of(ask).decode(), max_tokens=ask.limit)
    began, times = time.monotonic(), []
    async with session.post("/v1/completions", json=body) as response:
        if response.status == 429:
            return REFUSED
        async for line in response.content:
            if b'"text"' in line:
                times.append(time.monotonic())
    assert len(times) == ask.answer_tokens, (response.status, len(times), ask.answer_tokens)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    return Outcome(times[0] - began, max(gaps), sum(gaps) / len(gaps))

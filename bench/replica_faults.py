"""A team's limits behind four replicas, and the loss of their decider. See `bench.replicas`."""

import argparse
import asyncio
import contextlib
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import aiohttp
import uvloop

from tests.support.engines import BATON, Server, linked_proxies
from tests.support.metrics import Scrape
from tests.support.simulated.replicas import ADMIN, Wire
from tests.support.simulated.reporting import Reporting
from tests.support.simulated.writer import writes

_REPLICAS, _SPREAD = 4, (1, 12, 4, 3)  # of a team's clients
_MAX_RUNNING, _TOKENS_A_MINUTE, _LIMITS_SECS = 4, 30_000, 30.0
_TOKEN_SECS, _FAULT_SECS = 0.02, 4.0
_TEAMS = f"""
teams:
  few: {{api-key: sk-few, max-running: {_MAX_RUNNING}}}
  slow: {{api-key: sk-slow, tokens-per-minute: {_TOKENS_A_MINUTE}}}
  roomy: {{api-key: sk-roomy, max-running: 1000}}
"""


class _Scene(NamedTuple):
    engines: list[Reporting]
    proxies: list[Server]
    wires: list[Wire]  # all that lead to the first proxy
    session: aiohttp.ClientSession

    async def stream(self, proxy: Server, team: str, tokens: int) -> list[float] | None:
        """Return when it began and when each token came, or None if it got a 429."""
        body = {"prompt": "Hello", "stream": True, "max_tokens": tokens}
        headers, times = {"authorization": f"Bearer sk-{team}"}, [time.monotonic()]
        async with self.session.post(
            f"{proxy.url}/v1/completions", json=body, headers=headers
        ) as got:
            if got.status == 429:
                return None
            times += [time.monotonic() async for line in got.content if b'"text"' in line]
        assert len(times) == 1 + tokens, (got.status, len(times))
        return times

    async def read(self, proxy: Server, path: str) -> aiohttp.ClientResponse:
        async with self.session.get(f"{proxy.url}{path}", headers=ADMIN) as response:
            await response.read()
        return response


@contextlib.asynccontextmanager
async def _scene(count: int) -> AsyncIterator[_Scene]:
    loop, wires, running = asyncio.get_running_loop(), list[Wire](), contextlib.ExitStack()

    def way_to(server: Server) -> str:
        if server.log.name != "proxy-0":
            return server.url
        wires.append(Wire(server.http.base_url.port))
        return asyncio.run_coroutine_threadsafe(wires[-1].start(), loop).result().url

    with contextlib.ExitStack() as stack:
        engines = [await Reporting().start() for _ in range(3)]
        for engine in engines:
            writes(engine, pause_secs=_TOKEN_SECS)
            stack.callback(engine.control.close)
            stack.callback(engine.kill)
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (logs / "baton.yaml").write_text(_TEAMS)
        command = [*BATON, "serve", f"--config={logs / 'baton.yaml'}"]
        command += [f"--decode={engine.url}" for engine in engines]
        try:
            proxies = await asyncio.to_thread(linked_proxies, running, command, logs, count, way_to)
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
                yield _Scene(engines, proxies, wires, session)
        finally:
            await asyncio.to_thread(running.close)
            for wire in wires:
                wire.close()


async def _limits(count: int) -> tuple[int, int]:
    """Return the most requests that one team had on the engines, and the other's tokens."""
    counts = Counter[str]()

    async def client(team: str, tokens: int) -> None:
        while time.monotonic() < began + _LIMITS_SECS:
            (proxy,) = random.choices(scene.proxies, _SPREAD[:count])
            if await scene.stream(proxy, team, tokens) is None:
                await asyncio.sleep(0.02)
            else:
                counts[team] += tokens + 2  # the prompt's

    def watch(engine: Reporting) -> None:
        write = engine.behave

        async def behave(seen, reply) -> None:
            is_few = seen.body["max_tokens"] == 7
            counts["open"] += is_few
            counts["most"] = max(counts["most"], counts["open"])
            # Until just before its last token, after which the proxy has yet to close it.
            asyncio.get_running_loop().call_later(
                5 * _TOKEN_SECS, counts.subtract, {"open": is_few}
            )
            await write(seen, reply)

        engine.behave = behave

    async with _scene(count) as scene:
        for engine in scene.engines:
            watch(engine)
        began = time.monotonic()
        await asyncio.gather(*(client(*each) for each in [("few", 7)] * 16 + [("slow", 30)] * 40))
    return counts["most"], counts["slow"]


def limits(options: argparse.Namespace) -> None:
    allowed = _TOKENS_A_MINUTE * (1 + _LIMITS_SECS / 60)
    for count in (1, _REPLICAS):
        most, tokens = uvloop.run(_limits(count))
        print(
            f"{count} replicas: at most {most} ran with max-running {_MAX_RUNNING}, and "
            f"{tokens / allowed:.3f} of the token limit was served"
        )


class _Harm(NamedTuple):
    ttft_secs: float  # these two are the longest
    itl_secs: float
    requests: int
    left: float  # the requests that are still counted afterwards


async def _failover(fault: str) -> _Harm:
    """Any request that fails on the other replicas fails the run."""
    streams: list[list[float]] = []
    is_over = False

    async def client(proxy: Server, tokens: int) -> None:
        while not is_over:
            times = await scene.stream(proxy, "roomy", tokens)
            assert times is not None
            streams.append(times)

    async with _scene(3) as scene:
        decider, *others = scene.proxies
        assert Scrape(await (await scene.read(decider, "/metrics")).text())("baton_decides")
        clients = asyncio.gather(
            *(client(each, n) for each in others for n in (1, 3, 10, 100, 400))
        )
        own = asyncio.gather(*(client(decider, 50) for _ in range(4)), return_exceptions=True)
        await asyncio.sleep(1 + random.random())
        number = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP, "stopped": signal.SIGTERM}
        if fault in number:
            decider.process.send_signal(number[fault])
        for wire in scene.wires:
            wire.is_cut = fault == "cut off"
        await asyncio.sleep(_FAULT_SECS)
        if fault == "frozen":
            decider.process.send_signal(signal.SIGCONT)
        for wire in scene.wires if fault == "cut off" else ():
            wire.heal()
        await asyncio.sleep(2)
        is_over = True
        await clients
        await own
        await asyncio.sleep(0.5)
        left, alive = 0.0, others if fault in ("killed", "stopped") else scene.proxies
        for proxy in alive:
            status = await (await scene.read(proxy, "/status")).json()
            assert len(status["replicas"]) == len(alive), status["warnings"]
            left += sum(row["load"] for row in status["workers"])
            left += sum(row["running"] + row["waiting"] for row in status["teams"])
    theirs = [times for times in streams if len(times) != 51]
    ttft_secs = max(times[1] - times[0] for times in theirs)
    itl_secs = max(b - a for times in theirs for a, b in pairwise(times[1:]))
    return _Harm(ttft_secs, itl_secs, len(theirs), left)


def failover(options: argparse.Namespace) -> None:
    print("decider   longest TTFT  longest ITL  requests, none failed  counted afterwards")
    for fault in ("unharmed", "stopped", "killed", "frozen", "cut off"):
        runs = [uvloop.run(_failover(fault)) for _ in range(options.rounds)]
        worst = _Harm(*map(max, zip(*runs, strict=True)))
        print(
            f"{fault:<10}{worst.ttft_secs:10.2f} s{worst.itl_secs * 1000:10.0f} ms"
            f"{sum(each.requests for each in runs):23}{worst.left:20.0f}",
            flush=True,
        )

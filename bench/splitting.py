"""What splitting is for, and where it loses: two real engines, a core each, used in four ways.

Rounds are interleaved, and a set-up is frozen outside its turn. A pair of engines takes 7 GiB of
memory, and Baton's two set-ups share one. It takes about 20 minutes, and needs `make peers`.
"""

import argparse
import asyncio
import contextlib
import os
import random
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

import aiohttp
import numpy as np

from bench.chart import draw_gaps
from bench.yardsticks import OWN_CORES, on_core, ratio
from tests.support.engines import BATON, MODEL, Server, baton_engine, plain_engine
from tests.support.outside.peers import nixl_engine, round_robin, vllm_router

SHORT, LONG = 100, 1024  # tokens of a prompt
# Slower machines get shorter prompts, or one engine could not read them as fast as they come.
LONG_SECS, LEAST_SPLIT_TOKENS = 3.3, 66
STREAMS, STREAM_TOKENS = 4, 64
# About three times what a long prompt takes alone, and a pause that a reader would notice.
FIRST_TOKEN_LIMIT_SECS, GAP_LIMIT_SECS = 10.0, 1.0
TITLES = {
    "plain": "Two plain engines",
    "nixl": "vllm-router with NIXL",
    "pools": "Baton, fixed pools",
    "two-way": "Baton, no fixed roles",
}


class Timed(NamedTuple):
    """One request."""

    began: float
    times: list[float]  # of its events

    @property
    def first_token(self) -> float:
        return self.times[0] - self.began

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.times)]


Ask = Callable[[int, int], Awaitable[None]]  # by the tokens of the prompt and of the answer


class Mix(NamedTuple):
    """Steady streams while long prompts arrive."""

    prompts: int
    tokens: int
    every_secs: float

    async def __call__(self, ask: Ask) -> None:
        async def long_prompt(number: int) -> None:
            await asyncio.sleep((number + 0.5) * self.every_secs)
            await ask(self.tokens, 8)

        async def reader(number: int) -> None:
            await asyncio.sleep(number)
            while not long_prompts.done():
                await ask(SHORT, STREAM_TOKENS)

        long_prompts = asyncio.gather(*map(long_prompt, range(self.prompts)))
        await asyncio.gather(long_prompts, *map(reader, range(STREAMS)))


async def only_prompts(ask: Ask) -> None:
    """Four long prompts at once, with short answers."""
    await asyncio.gather(*(ask(LONG, 2) for _ in range(4)))


async def only_answers(ask: Ask) -> None:
    """Sixteen tiny prompts at once, with longer answers."""
    await asyncio.gather(*(ask(8, 32) for _ in range(16)))


async def warm_up(ask: Ask) -> None:
    await asyncio.gather(*(ask(SHORT, 4) for _ in range(4)))


WORKS: dict[str, Callable[[Ask], Awaitable[None]]] = {
    "frequent": Mix(10, LONG // 2, 3.0),
    "rare": Mix(4, LONG, 12.0),
    "only-prompts": only_prompts,
    "only-answers": only_answers,
}


def scaled(tokens: int, scale: float) -> int:
    return max(round(scale * tokens), min(tokens, LEAST_SPLIT_TOKENS))


async def run(
    front: Server, work: Callable[[Ask], Awaitable[None]], seed: str, scale: float = 1.0
) -> list[Timed]:
    requests, chance = [], random.Random(seed)

    async def ask(prompt_tokens: int, max_tokens: int) -> None:
        tokens = range(scaled(prompt_tokens, scale))
        prompt = [chance.randrange(1000, 40_000) for _ in tokens]  # never cached
        body = {"model": MODEL, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        timed, line = Timed(time.monotonic(), []), b""
        async with session.post(
            "/v1/completions", json={**body, "stream": True, "ignore_eos": True}
        ) as response:
            async for each in response.content:
                if b'"text":' in each:
                    timed.times.append(time.monotonic())
                    line = each
        assert b'"finish_reason":"length"' in line, (response.status, line)
        requests.append(timed)

    async with aiohttp.ClientSession(front.url) as session:
        await work(ask)
    return requests


class Setup(NamedTuple):
    front: Server
    engines: list[Server]

    def signal(self, number: int) -> None:
        # The front first to stop and last to go on, or it would find its engines frozen.
        servers = [self.front, *self.engines]
        for server in servers if number == signal.SIGSTOP else reversed(servers):
            os.killpg(server.process.pid, number)

    @contextlib.contextmanager
    def thawed(self) -> Iterator[None]:
        self.signal(signal.SIGCONT)
        time.sleep(3)  # for the timers that ran out meanwhile
        yield
        self.signal(signal.SIGSTOP)

    def crossed_tokens(self) -> float:
        by_source = "vllm:prompt_tokens_by_source_total"
        return sum(e.metrics()(by_source, source="external_kv_transfer") for e in self.engines)


def start(stack: contextlib.ExitStack, logs: Path, names: Sequence[str]) -> dict[str, Setup]:
    def either(log: Path, at: int) -> Server:
        return baton_engine(log, "both")

    def baton(log: Path, prefill: str, decode: str) -> Server:
        return Server([*BATON, "serve", "--prefill", prefill, "--decode", decode], log)

    def two_way(log: Path, *urls: str) -> Server:
        targets = ["--first-token-target-ms", str(1000 * FIRST_TOKEN_LIMIT_SECS)]
        targets += ["--token-gap-target-ms", str(1000 * GAP_LIMIT_SECS)]
        return Server([*BATON, "serve", *targets, "--worker-urls", *urls], log)

    kinds = {
        "plain": (
            lambda log, at: plain_engine(log),
            lambda log, *urls: round_robin(log, urls),
        ),
        "nixl": (
            lambda log, at: nixl_engine(
                log, ("kv_producer", "kv_consumer")[at], MODEL, "sm,tcp,self"
            ),
            vllm_router,
        ),
        "pools": (either, baton),
        "two-way": (either, two_way),
    }
    setups, pairs = {}, defaultdict(list)
    for name in names:
        make_engine, make_front = kinds[name]
        for engine in (engines := pairs[make_engine]):
            os.killpg(engine.process.pid, signal.SIGCONT)
        for at, core in enumerate(() if engines else OWN_CORES):
            with on_core(core):
                engine = make_engine(logs / f"{name} {at}.log", at)
            engine.http.headers["connection"] = "close"  # a thawed engine closes idle ones
            engines.append(stack.enter_context(contextlib.closing(engine)))
        front = make_front(logs / f"{name}.log", *(e.wait_until_ready().url for e in engines))
        stack.enter_context(contextlib.closing(front)).wait_until_ready("/readiness")
        setup = setups[name] = Setup(front, engines)
        stack.callback(setup.signal, signal.SIGCONT)
        with setup.thawed():
            asyncio.run(run(front, warm_up, "warm"))
    return setups


def figures(requests: list[Timed]) -> dict[str, float]:
    gaps = [gap for each in requests for gap in each.gaps]
    firsts = [each.first_token for each in requests]
    within = [
        each.first_token <= FIRST_TOKEN_LIMIT_SECS and max(each.gaps, default=0) <= GAP_LIMIT_SECS
        for each in requests
    ]
    return {
        "median first token, s": statistics.median(firsts),
        "longest first token, s": max(firsts),
        "median token gap, s": statistics.median(gaps),
        "p99 token gap, s": float(np.quantile(gaps, 0.99)),
        "longest token gap, s": max(gaps),
        "within both limits": statistics.mean(within),
        "tokens a second": sum(len(each.times) for each in requests) / secs_taken(requests),
    }


def secs_taken(requests: list[Timed]) -> float:
    return max(each.times[-1] for each in requests) - min(each.began for each in requests)


def report(results: dict[str, dict[str, list[float]]]) -> None:
    for figure, by_setup in results.items():
        print(figure)
        last = list(by_setup)[-1]
        for name, values in by_setup.items():
            line = f"  {name:<24}{statistics.median(values):8.3f}"
            if name != last and all(values):
                line += f"   {last} over it: {ratio(by_setup[last], values)}"
            print(line)


def find_scale(setup: Setup) -> float:
    with setup.thawed():
        (alone,) = asyncio.run(run(setup.engines[0], lambda ask: ask(LONG, 1), "scale"))
    scale = min(1.0, LONG_SECS / alone.first_token)
    print(f"short and long prompts have {scaled(SHORT, scale)} and {scaled(LONG, scale)} tokens")
    return scale


def measure(name: str, setup: Setup, work_name: str, number: int, scale: float) -> list[Timed]:
    work, before = WORKS[work_name], setup.crossed_tokens()
    requests = asyncio.run(run(setup.front, work, f"{name} {work_name} {number}", scale))
    if isinstance(work, Mix):  # a recompute would answer too
        prompts = 1 if name == "two-way" else work.prompts  # it splits only where it must
        least = prompts * (scaled(work.tokens, scale) - 1)
        assert (setup.crossed_tokens() - before >= least) == (name != "plain"), name
    return requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument(
        "--setups", nargs="+", choices=TITLES, default=["plain", "pools", "two-way"]
    )
    parser.add_argument("--chart", type=Path, help="draw the first work's last round to this file")
    options = parser.parse_args()
    results, drawn = defaultdict(lambda: defaultdict(list)), {}
    with contextlib.ExitStack() as stack:
        setups = start(
            stack, Path(stack.enter_context(tempfile.TemporaryDirectory())), options.setups
        )
        scale = find_scale(setups[options.setups[0]])
        for number, work, name in product(range(options.rounds), options.works, setups):
            with setups[name].thawed():
                requests = measure(name, setups[name], work, number, scale)
            is_mix = isinstance(WORKS[work], Mix)
            found = figures(requests) if is_mix else {"until all are done, s": secs_taken(requests)}
            for figure, value in found.items():
                results[f"{work}: {figure}"][name].append(value)
            if work == options.works[0]:
                drawn[TITLES[name]] = [each.times for each in requests]
    report(results)
    if options.chart:
        draw_gaps(drawn, options.chart)


if __name__ == "__main__":
    main()

"""How well `baton plan` predicts, as a ratio to the goodput that is then measured live.

A proxy learns its engines' costs from a light load, and `baton plan` predicts their goodput.
Other draws of the same traffic are then played below and above that rate. `stand-ins` does so on
stepped engines, and `real` on two vLLM engines, there also with the costs of `baton check --size`.
`speed` times the plan for an hour's trace that needs about 32 engines.
"""

import argparse
import asyncio
import contextlib
import json
import math
import random
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from itertools import count, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import aiohttp
import msgspec
import uvloop

from baton_proxy.settings import GOOD_SHARE, Targets
from baton_proxy.simulation.asks import Ask, Result
from baton_proxy.simulation.cluster import Layout
from baton_proxy.simulation.profile import Profile
from bench.live import start_scene
from bench.mixes import KINDS, TARGETS
from bench.yardsticks import OWN_CORES, on_core
from tests.support.engines import BATON, MODEL, Server, baton_engine, started

Send = Callable[[Ask], Awaitable[Result]]
_STAND_INS, _BLOCK_TOKENS = 4, 512
_WARM_UP_REQUESTS, _WARM_UP_LOAD = 100, 0.4
_REAL_TARGETS = Targets(3.0, 0.4)
_ids = count()


class Sizes(NamedTuple):
    prompts: tuple[int, int]
    answers: tuple[int, int]

    def asks(self, rate: float, requests: int) -> list[Ask]:
        chance, asks = random.Random(next(_ids)), []
        for share in sorted(chance.random() for _ in range(requests)):
            tokens, answer_tokens = (chance.randint(*each) for each in self)
            blocks = tuple(islice(_ids, -(-tokens // _BLOCK_TOKENS)))
            asks.append(Ask(share * requests / rate, blocks, tokens, answer_tokens))
        return asks

    def flags(self, rate: float) -> list[str]:
        prompts, answers = ("-".join(map(str, each)) for each in self)
        return ["--rate", str(rate), "--prompt-tokens", prompts, "--answer-tokens", answers]


SIZES = {
    "chat": Sizes((500, 3000), (50, 250)),
    "prompt-heavy": Sizes((2000, 6000), (8, 32)),
    "answer-heavy": Sizes((50, 200), (150, 450)),
}


def plan(*flags: str) -> dict:
    done = subprocess.run([*BATON, "plan", "--json", *flags], capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def predicted(engines: int, rate: float, sizes: Sizes, *flags: str) -> float:
    """Plan for rates that come nearer, until the table has a fleet of that size."""
    while True:
        found = plan(*sizes.flags(rate), *flags)
        if rates := [each["baton"] for each in found["goodput"] if each["engines"] == engines]:
            return rates[0]
        rate *= engines / found["engines"]


async def measured(send: Send, sizes: Sizes, targets: Targets, rate: float, secs: float) -> float:
    """Play rates a tenth apart, until two enclose the goodput, and interpolate between those."""
    misses: dict[float, float] = {}
    rate /= math.sqrt(1.1)
    while len({each > 1 - GOOD_SHARE for each in misses.values()}) < 2:
        results = await asyncio.gather(*map(send, sizes.asks(rate, round(rate * secs))))
        misses[rate] = sum(not each.meets(targets) for each in results) / len(results)
        print(f"  {1 - misses[rate]:.1%} of {len(results)} at {rate:.2f} a second", flush=True)
        rate *= 1.1 if misses[rate] <= 1 - GOOD_SHARE else 1 / 1.1
    (one, its), (other, theirs) = [*misses.items()][-2:]
    return one + (other - one) * (1 - GOOD_SHARE - its) / (theirs - its)


async def stand_ins(options: argparse.Namespace) -> None:
    for kind in options.kinds:
        await _on_stand_ins(kind, {mix: SIZES[mix] for mix in options.mixes}, options.secs)


async def _on_stand_ins(kind: str, mixes: dict[str, Sizes], secs: float) -> None:
    """Run a cluster for each mix. A plan takes every core, so none is made while they are timed."""
    costs = KINDS[kind]._replace(fingerprint={"kernel": f"{kind}-any"})
    async with contextlib.AsyncExitStack() as stack:
        cases = []
        for sizes in mixes.values():
            scene = start_scene(Layout(both=_STAND_INS), costs, TARGETS)
            most = _STAND_INS / costs.busy_secs(*(sum(each) // 2 for each in sizes))
            cases.append((await stack.enter_async_context(scene), sizes, most))
        await asyncio.gather(
            *(
                scene.ask(ask)
                for scene, sizes, most in cases
                for ask in sizes.asks(_WARM_UP_LOAD * most, _WARM_UP_REQUESTS)
            )
        )
        rates, runs = [], []
        for scene, sizes, most in cases:
            flags = "--proxy", scene.urls[0], "--admin-key", "the-admin-key"
            rates.append(await asyncio.to_thread(predicted, _STAND_INS, 0.7 * most, sizes, *flags))
            runs.append(measured(scene.ask, sizes, TARGETS, rates[-1], secs))
        for mix, rate, live in zip(mixes, rates, await asyncio.gather(*runs), strict=True):
            print(f"{kind} {mix}: planned {rate:.2f}, live {live:.2f}, ratio {rate / live:.2f}")


async def real(options: argparse.Namespace) -> None:
    sizes, chance = Sizes((100, 700), (16, 48)), random.Random(0)
    targets = ["--first-token-target-ms", str(1000 * _REAL_TARGETS.first_token_secs)]
    targets += ["--token-gap-target-ms", str(1000 * _REAL_TARGETS.token_gap_secs)]

    async def send(ask: Ask) -> Result:
        await asyncio.sleep(ask.secs)
        prompt = [chance.randrange(1000, 40_000) for _ in range(ask.tokens)]
        body = {"model": MODEL, "prompt": prompt, "max_tokens": ask.answer_tokens, "temperature": 0}
        since, body = time.monotonic(), {**body, "stream": True, "ignore_eos": True}
        async with session.post("/v1/completions", json=body) as response:
            times = [time.monotonic() async for line in response.content if b'"text"' in line]
        gap = max((later - earlier for earlier, later in pairwise(times)), default=0.0)
        return Result(ask, times[0] - since, gap) if times else Result(ask)

    with contextlib.ExitStack() as stack:
        folder, engines = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for core in OWN_CORES:
            with on_core(core):
                engine = baton_engine(folder / f"{core}.log", "both")
            engines.append(stack.enter_context(contextlib.closing(engine)))
        urls = [each.wait_until_ready().url for each in engines]
        command = [*BATON, "serve", *targets, "--worker-urls", *urls]
        front = started(stack, Server(command, folder / "proxy.log", "/readiness"))
        file = str(folder / "costs.json")
        lengths = ["--prompt-tokens", "400", "--answer-tokens", "32", "--concurrency", "8"]
        command = [*BATON, "check", front.url, "--size", *lengths, "--costs", file]
        await asyncio.to_thread(subprocess.run, command, check=True)
        from_file = predicted(len(urls), 1.0, sizes, "--costs", file, *targets)
        async with aiohttp.ClientSession(front.url) as session:
            await asyncio.gather(*map(send, sizes.asks(0.6 * from_file, _WARM_UP_REQUESTS // 2)))
            from_proxy = predicted(len(urls), from_file, sizes, "--proxy", front.url)
            print(f"planned {from_proxy:.2f} and {from_file:.2f}", flush=True)
            live = await measured(send, sizes, _REAL_TARGETS, from_proxy, options.secs)
    for name, rate in (("the proxy's costs", from_proxy), ("a file of costs", from_file)):
        print(f"with {name}: planned {rate:.2f}, live {live:.2f}, ratio {rate / live:.2f}")


def speed(options: argparse.Namespace) -> None:
    costs = KINDS["rbln"]
    profile = Profile(
        step_secs=costs.step,
        stream_secs=costs.stream,
        token_secs=costs.token,
        transfer_secs=costs.link,
        mixes_steps=costs.mixes,
        chunk_tokens=costs.chunk_tokens,
        slots=costs.slots,
        cache_tokens=costs.cache_tokens,
        fetches=True,
    )
    with tempfile.TemporaryDirectory() as folder:
        file, trace = Path(folder, "costs.json"), Path(folder, "trace.jsonl")
        file.write_bytes(msgspec.json.encode(profile))
        _write_trace(trace, SIZES["chat"].asks(36, 36 * 3600))
        began = time.monotonic()
        engines = plan(str(trace), "--costs", str(file))["engines"]
        print(f"{36 * 3600:,} requests need {engines} engines: {time.monotonic() - began:.0f} s")


def _write_trace(path: Path, asks: Sequence[Ask]) -> None:
    rows = (
        {"timestamp": 1000 * a.secs, "input_length": a.tokens, "output_length": a.answer_tokens}
        for a in asks
    )
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def main() -> None:
    parts = {"stand-ins": stand_ins, "real": real, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["rbln", "gpu"])
    parser.add_argument("--mixes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--secs", type=float, default=150.0, help="of each live run")
    options = parser.parse_args()
    if asyncio.iscoroutine(work := parts[options.part](options)):
        uvloop.run(work)


if __name__ == "__main__":
    main()

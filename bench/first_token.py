"""Time to first token behind `baton serve`, and behind vllm-router's policies.

A trace is replayed as chat requests on the stand-ins of `bench/prefills.py`. Needs `make peers`.
"""

import argparse
import asyncio
import contextlib
import json
import random
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import aiohttp
import uvloop

from bench.prefills import Pools, pools
from bench.workload import Arrival, Result, load
from tests.support.engines import BATON, Server, linked_proxies
from tests.support.outside.peers import vllm_router

POLICIES = ("cache_aware", "power_of_two", "round_robin", "random", "sticky_least_loaded")
NUM_DECODES = 2


class Front(NamedTuple):
    policy: str | None = None  # of vllm-router, or else it is Baton
    flags: tuple[str, ...] = ()
    follows_events: bool = False
    replicas: int = 1  # of which each request takes one at random


OURS = {
    "baton": Front(),
    "baton, no fetch": Front(flags=("--no-fetch",)),
    "baton, events": Front(follows_events=True),
    "baton, two replicas": Front(replicas=2),
}


async def replay(urls: list[str], trace: list[Arrival]) -> list[float]:
    """Times are from when a request was due, so a proxy cannot gain by holding the client up."""
    chats = ({"messages": [{"role": "user", "content": each.text()}]} for each in trace)
    bodies = [json.dumps({"model": "m", **chat, "max_tokens": 8, "stream": True}) for chat in chats]
    headers, chance = {"content-type": "application/json"}, random.Random(0)

    async def ask(url: str, due: float, body: str) -> float:
        async with session.post(
            f"{url}/v1/chat/completions", data=body, headers=headers
        ) as response:
            first = await response.content.readline()
            secs = time.monotonic() - due
            assert b" word" in first, (response.status, first)
            await response.read()
            return secs

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        began, asking = time.monotonic(), []
        for arrival, body in zip(trace, bodies, strict=True):
            if (early_secs := began + arrival.secs - time.monotonic()) > 0:
                await asyncio.sleep(early_secs)
            asking.append(asyncio.create_task(ask(chance.choice(urls), began + arrival.secs, body)))
        return await asyncio.gather(*asking)


def start(stack: contextlib.ExitStack, front: Front, engines: Pools, logs: Path) -> list[Server]:
    (prefill, *prefills), (decode, *decodes) = engines.prefills, engines.decodes
    flags = [*(f"--prefill={url}" for url in prefills), *(f"--decode={url}" for url in decodes)]
    if front.policy:
        words = [word for flag in flags for word in flag.split("=")]
        router = vllm_router(
            logs / "router", prefill, decode, flags=[*words, "--policy", front.policy]
        )
        return [stack.enter_context(contextlib.closing(router)).wait_until_ready("/readiness")]
    if front.follows_events:
        flags += [f"--kv-event-source={url}={place}" for url, place in engines.prefills.items()]
    # The stand-ins' decode engines compute nothing, so every prompt must be split.
    flags += ["--min-prefill-tokens=0", *front.flags]
    command = [*BATON, "serve", "--prefill", prefill, "--decode", decode, *flags]
    return linked_proxies(stack, command, logs, front.replicas)


def run(front: Front, trace: list[Arrival], num_prefills: int, gbps: float) -> tuple[Result, float]:
    """Also returns the share of all blocks that were fetched."""
    with contextlib.ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engines = stack.enter_context(pools(num_prefills, NUM_DECODES, gbps, front.follows_events))
        urls = [server.url for server in start(stack, front, engines, logs)]
        time.sleep(1 + num_prefills / 100)  # for the last engines to join
        secs = uvloop.run(replay(urls, trace))
        reused, fetched = (n / sum(len(each.blocks) for each in trace) for n in engines.blocks)
        return Result.of(secs, reused), fetched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, nargs="?", help="without one, chats are made up")
    parser.add_argument("--engines", type=int, default=8, help="in the prefill pool")
    parser.add_argument("--gbps", type=float, default=100, help="of the link between any two")
    parser.add_argument("--ours", nargs="+", default=list(OURS), choices=OURS)
    parser.add_argument("--policies", nargs="*", default=POLICIES, help="of vllm-router")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    trace = load(options.trace)
    theirs = {f"vllm-router {policy}": Front(policy) for policy in options.policies}
    for _ in range(options.rounds):
        results = {}
        for name, front in ({name: OURS[name] for name in options.ours} | theirs).items():
            results[name], fetched = run(front, trace, options.engines, options.gbps)
            print(f"{name:<33}{results[name]}   fetched {fetched:5.1%}", flush=True)
        for name in options.ours if theirs else ():
            mean = results[name].mean_ms / min(results[each].mean_ms for each in theirs)
            p99 = results[name].p99_ms / min(results[each].p99_ms for each in theirs)
            print(f"{name}, over the best of vllm-router: mean {mean:.2f}, p99 {p99:.2f}")


if __name__ == "__main__":
    main()

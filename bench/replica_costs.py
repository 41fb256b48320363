"""What it costs to ask a peer: in TTFT, and in each replica's CPU time. See `bench.replicas`."""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
import uvloop

from bench import rig
from bench.rig import Work
from tests.support.engines import BATON, Server, linked_proxies

_ALONE = Work("4 KB, one at a time", 4000, 16, 0, 1, 500)
_LONG = Work("4 KB, 1,000 tokens, 32 at once", 4000, 1000, 0, 32, 640)
_LARGE = Work("128 KB, 16 tokens, 32 at once", 128_000, 16, 0, 32, 640)
_IDLE_SECS = 2.0


@contextlib.contextmanager
def _cluster(size: int, has_roles: bool) -> Iterator[tuple[Server, list[Server]]]:
    """A proxy that is alone, and three that are linked, in front of the same engines."""
    with contextlib.ExitStack() as stack:
        flags = rig.start_engines(stack, size // 2, None, has_roles)
        named = [f"{flag if has_roles else '--engine'}={url}" for flag, url in flags]
        groups = []
        for count in (1, 3):
            logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            groups.append(linked_proxies(stack, [*BATON, "serve", *named], logs, count))
        yield groups[0][0], groups[1]


def _cpu_secs(server: Server) -> float:
    """To the nanosecond, which `cpu_times` is not."""
    threads = psutil.Process(server.process.pid).threads()
    stats = (Path(f"/proc/{server.process.pid}/task/{each.id}/schedstat") for each in threads)
    return sum(int(path.read_text().split()[0]) for path in stats) / 1e9


async def _spent(door: Server, servers: Sequence[Server], work: Work) -> list[float]:
    """Return each server's CPU time for a request to `door`, less what it takes when idle."""
    start = [*map(_cpu_secs, servers)]
    await asyncio.sleep(_IDLE_SECS)
    before, began = [*map(_cpu_secs, servers)], time.monotonic()
    await rig.cost(door, work)
    idle, requests = (time.monotonic() - began) / _IDLE_SECS, work.requests + work.concurrency
    rows = zip(start, before, map(_cpu_secs, servers), strict=True)
    return [(after - then - idle * (then - first)) / requests for first, then, after in rows]


async def _first_token_secs(servers: Sequence[Server]) -> list[float]:
    """Return the median behind each. They take turns, request by request."""
    times: list[list[float]] = [[] for _ in servers]
    async with contextlib.AsyncExitStack() as stack:
        sessions = [await stack.enter_async_context(rig.client(each)) for each in servers]
        for _ in range(_ALONE.requests):
            for session, own in zip(sessions, times, strict=True):
                chat = [{"role": "user", "content": f"{next(rig.SERIALS):09} " + "word " * 800}]
                body = {
                    "model": "m",
                    "messages": chat,
                    "stream": True,
                    "max_tokens": 2,
                    "user": "0",
                }
                began = time.perf_counter()
                async with session.post("/v1/chat/completions", json=body) as response:
                    assert b" word" in await response.content.readline()
                    own.append(time.perf_counter() - began)
                    await response.read()
                await asyncio.sleep(0.007)  # so that no turn pays for the news of the last
    return [*map(statistics.median, times)]


def cost(options: argparse.Namespace) -> None:
    for size, has_roles in ((2, True), (6, False), (100, False)):
        with _cluster(size, has_roles) as (alone, (decider, asker, third)):
            secs = uvloop.run(_first_token_secs([alone, asker]))
            print(
                f"{size} engines, {'fixed pools' if has_roles else 'two-way'}: the median TTFT is "
                f"{secs[0] * 1e3:.2f} ms alone,\n"
                f"and {(secs[1] - secs[0]) * 1e3:.2f} ms more through a peer\n"
                f"{'µs of CPU a request':>42}   alone   asker decider   third  decider / alone"
            )
            for work in (_ALONE, rig.CHAT, _LONG, _LARGE):
                rounds = [
                    uvloop.run(_spent(alone, [alone], work))
                    + uvloop.run(_spent(asker, [asker, decider, third], work))
                    for _ in range(options.rounds)
                ]
                secs = [*map(statistics.median, zip(*rounds, strict=True))]
                figures = "".join(f"{each * 1e6:8.0f}" for each in secs)
                print(f"{work.name:>42}{figures}{secs[2] / secs[0]:17.2f}", flush=True)

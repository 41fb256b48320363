"""Resident memory of `baton serve` with its defaults, and of vllm-router. Needs `make peers`."""

import argparse
import asyncio

import psutil
import uvloop

from bench.rig import CHAT, LARGE, STREAMS, ask, client, cost, proxies
from tests.support.engines import Server

# Long enough for each stream's transcript to fill and be packed, and for all to be open at once.
OPEN = STREAMS._replace(tokens=200, gap_secs=0.3)
RAMP_SECS = 15


def megabytes(server: Server) -> float:
    return psutil.Process(server.process.pid).memory_info().rss / 1e6


async def peak_megabytes(server: Server, streams: int) -> float:
    async def stream(number: int) -> None:
        await asyncio.sleep(RAMP_SECS * number / streams)
        await ask(session, OPEN)

    async with client(server) as session:
        running, peak = asyncio.gather(*map(stream, range(streams))), 0.0
        while not running.done():
            await asyncio.wait([running], timeout=0.1)
            peak = max(peak, megabytes(server))
        running.result()
        return peak


def row(name: str, ours: float, theirs: float) -> None:
    print(f"{name:<34}{ours:>6,.0f} MB{theirs:>10,.0f} MB{ours / theirs:>8.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--streams", type=int, default=5000)
    options = parser.parse_args()
    print(f"{'':<34}{'Baton':>9}{'vllm-router':>13}{'ratio':>8}")
    with proxies() as servers:
        row("idle", *map(megabytes, servers))
        done = 0
        for share in (0.1, 0.5, 1):
            work = CHAT._replace(requests=int(share * options.requests) - done)
            done += work.requests
            for server in servers:
                uvloop.run(cost(server, work))
            row(f"after {done:,} chats of 4 KB", *map(megabytes, servers))
    with proxies() as servers:
        for server in servers:
            uvloop.run(cost(server, LARGE))
        row(f"after {LARGE.requests} of 128 KB", *map(megabytes, servers))
    with proxies() as servers:
        peaks = [uvloop.run(peak_megabytes(server, options.streams)) for server in servers]
        row(f"the peak with {options.streams:,} open streams", *peaks)


if __name__ == "__main__":
    main()

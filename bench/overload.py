"""What accepted requests see at three times a cluster's capacity, beside what they see at half.

`baton serve` has its defaults. The stand-in decode engines have 8 slots each, which the proxy must
learn from their metrics. Requests arrive at random, whether or not earlier ones were answered.
"""

import argparse
import asyncio
import contextlib
import random
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
import uvloop

from tests.support.engines import BATON, Server
from tests.support.simulated.reporting import Reporting

SLOTS, NUM_DECODES, ANSWER_SECS = 8, 2, 0.5
CAPACITY = SLOTS * NUM_DECODES / ANSWER_SECS  # requests a second
PHASES = (("half", 0.5, 1), ("3 times, at first", 3, 1.5), *[("3 times", 3, 1)] * 3)


async def offer(session: aiohttp.ClientSession, rate: float, secs: float) -> list[asyncio.Task]:
    async def ask() -> float | None:
        began, body = time.monotonic(), {"prompt": random.randbytes(2000).hex(), "stream": True}
        async with session.post("/v1/completions", json=body) as response:
            await response.read()
        assert response.status in (200, 429), response.status
        return time.monotonic() - began if response.status == 200 else None

    asking, due = [], time.monotonic()
    for _ in range(round(rate * secs)):
        due += random.expovariate(rate)
        await asyncio.sleep(due - time.monotonic())
        asking.append(asyncio.create_task(ask()))
    return asking


async def run(phase_secs: float, flags: list[str], log: Path) -> None:
    prefill = await Reporting().start()
    decodes = [await Reporting(slots=SLOTS, secs=ANSWER_SECS).start() for _ in range(NUM_DECODES)]
    command = [*BATON, "serve", "--prefill", prefill.url, *flags]
    command += [word for engine in decodes for word in ("--decode", engine.url)]
    with contextlib.closing(Server(command, log, "/readiness")) as proxy:
        await asyncio.to_thread(proxy.wait_until_ready)
        phases, connector = [], aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(proxy.url, connector=connector) as session:
            for name, load, length in PHASES:
                asking = await offer(session, load * CAPACITY, length * phase_secs)
                rss = psutil.Process(proxy.process.pid).memory_info().rss
                phases.append((name, length * phase_secs, asking, rss))
            print(f"{'load':<20}{'median':>8}{'p99':>8}{'served':>9}{'memory':>10}")
            usual = None
            for name, secs, asking, rss in phases:
                times = [each for each in await asyncio.gather(*asking) if each is not None]
                median, p99 = statistics.median(times), statistics.quantiles(times, n=100)[98]
                usual, served = usual or median, len(times) / secs / CAPACITY
                print(
                    f"{name:<20}{median / usual:>8.2f}{p99 / usual:>8.2f}{served:>9.0%}"
                    f"{rss / 2**20:>6.0f} MiB"
                )
    print("Times are ratios to the first median, and requests served a share of capacity.")
    for engine in (prefill, *decodes):
        engine.kill()
        engine.control.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--secs", type=float, default=20, help="of each phase")
    options, proxy_flags = parser.parse_known_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as logs:
        uvloop.run(run(options.secs, proxy_flags, Path(logs, "log")))


if __name__ == "__main__":
    main()

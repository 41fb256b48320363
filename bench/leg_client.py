"""CPU time that one request's two legs cost in Baton's pooled client, aiohttp and httpx.

A request is a 4 KB prefill leg answered with JSON, then a 4 KB decode leg answered with 16 events.
The engine is a minimal server in another process, so only the client's own time is counted.
Rounds are interleaved, and each figure is a ratio to Baton's client in the same round.
"""

import argparse
import asyncio
import json
import multiprocessing
import socket
import statistics
import time
from collections.abc import Awaitable, Callable

import aiohttp
import httpx
import uvloop

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.upstream.connection import read_all
from baton_proxy.upstream.connection_pool import PooledClient
from baton_proxy.upstream.endpoint import tls_context

BODY = json.dumps({"messages": [{"role": "user", "content": "x" * 4000}]}).encode()
EVENT = b"data: %b\n\n" % json.dumps({"choices": [{"delta": {"content": "x" * 200}}]}).encode()
NUM_EVENTS = 16
JSON_TYPE = {"content-type": "application/json"}

Leg = Callable[[str], Awaitable[bytes]]


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(len(BODY))
            if head.startswith(b"POST /prefill"):
                writer.write(
                    b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(EVENT), EVENT)
                )
                continue
            writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
            for _ in range(NUM_EVENTS):
                writer.write(b"%x\r\n%b\r\n" % (len(EVENT), EVENT))
                await asyncio.sleep(0)
            writer.write(b"0\r\n\r\n")
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


def run_engine(listener: socket.socket) -> None:
    async def serve() -> None:
        await (await asyncio.start_server(answer, sock=listener)).serve_forever()

    uvloop.run(serve())


async def cpu_secs_per_request(leg: Leg, requests: int, concurrency: int) -> float:
    each = max(1, requests // concurrency)

    async def user() -> None:
        for _ in range(each):
            assert await leg("/prefill") == EVENT
            assert await leg("/decode") == EVENT * NUM_EVENTS

    began = time.process_time()
    await asyncio.gather(*(user() for _ in range(concurrency)))
    return (time.process_time() - began) / (each * concurrency)


async def compare(url: str, rounds: int, requests: int, concurrency: int) -> None:
    engine, pooled = Engine(url, Role.DECODE), PooledClient(tls_context())
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    async with (
        aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session,
        httpx.AsyncClient(base_url=url, limits=limits, trust_env=False) as client,
    ):

        async def with_baton(path: str) -> bytes:
            headers = b"content-type: application/json\r\n"
            return await read_all(await pooled.post(engine, path, headers, BODY))

        async def with_aiohttp(path: str) -> bytes:
            async with session.post(path, data=BODY, headers=JSON_TYPE) as response:
                return b"".join([part async for part in response.content.iter_any()])

        async def with_httpx(path: str) -> bytes:
            async with client.stream("POST", path, content=BODY, headers=JSON_TYPE) as response:
                return b"".join([part async for part in response.aiter_raw()])

        legs = {"baton": with_baton, "aiohttp": with_aiohttp, "httpx": with_httpx}
        costs: dict[str, list[float]] = {name: [] for name in legs}
        for _ in range(1 + rounds):
            for name, leg in legs.items():
                costs[name].append(await cpu_secs_per_request(leg, requests, concurrency))
    pooled.close()
    print(f"{'client':<9}{'CPU a request':>14}   ratio to baton (least to most)")
    for name, (_, *secs) in costs.items():  # the first round is a warm-up
        ratios = [theirs / ours for theirs, ours in zip(secs, costs["baton"][1:], strict=True)]
        print(
            f"{name:<9}{statistics.median(secs) * 1e6:>11,.0f} µs   "
            f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=1600)
    parser.add_argument("--concurrency", type=int, default=32)
    options = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        engine = multiprocessing.Process(target=run_engine, args=(listener,), daemon=True)
        engine.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        uvloop.run(compare(url, options.rounds, options.requests, options.concurrency))


if __name__ == "__main__":
    main()

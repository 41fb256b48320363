"""Time to first token behind `baton serve` with its defaults, and behind vllm-router's policies.

A trace is replayed as chat requests. The prefill engines are stand-ins that work first in, first
out, with a real prefix cache, and the decode engines answer at once. None has metrics or KV events.
Needs `make peers`.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import re
import socket
import tempfile
import time
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import aiohttp
import msgspec
import uvloop

from bench.rig import LAST, PATHS, ticket
from bench.workload import BLOCK_CHARS, BLOCK_SECS, BLOCK_TOKENS, Arrival, Cache, Result, load
from tests.support.engines import BATON, Server
from tests.support.outside.peers import vllm_router

POLICIES = ("cache_aware", "power_of_two", "round_robin", "random", "sticky_least_loaded")
NUM_DECODES = 2
STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


class StandIn:
    def __init__(self, reused: "multiprocessing.sharedctypes.Synchronized[int]") -> None:
        self._cache, self._free_at, self._reused = Cache(), 0.0, reused

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                length = re.search(rb"(?i)content-length: (\d+)", head)
                data = await reader.readexactly(int(length[1])) if length else b""
                body = msgspec.json.decode(data or b"{}")
                if head.split()[1] not in PATHS:
                    writer.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
                    continue
                answer = await self._read(body) if "messages" in body else {"data": [{"id": "m"}]}
                if body.get("stream"):
                    writer.write(STREAM + LAST[False])
                else:
                    data = msgspec.json.encode(answer)
                    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: "
                    writer.write(b"%b%d\r\n\r\n%b" % (head, len(data), data))

    async def _read(self, body: dict) -> dict:
        """Any engine computes a prompt that comes without a ticket."""
        if (body.get("kv_transfer_params") or {}).get("do_remote_prefill"):
            return {}
        text = body["messages"][0]["content"]
        starts = (text[at : at + 16] for at in range(0, len(text), BLOCK_CHARS))
        blocks = list(accumulate(starts, lambda prefix, block: hash((prefix, block))))
        cached, now = self._cache.use(blocks), time.monotonic()
        self._reused.value += cached
        self._free_at = max(self._free_at, now) + (len(blocks) - cached) * BLOCK_SECS
        await asyncio.sleep(self._free_at - now)
        details = {"cached_tokens": cached * BLOCK_TOKENS}
        usage = {"prompt_tokens": len(blocks) * BLOCK_TOKENS, "prompt_tokens_details": details}
        return {
            "choices": [{"finish_reason": "length"}],
            "usage": usage,
            "kv_transfer_params": ticket(),
        }


@contextlib.contextmanager
def engines(count: int) -> Iterator[tuple[list[str], "multiprocessing.sharedctypes.Synchronized"]]:
    """New for each run, in one process. Yields their URLs, and their count of reused blocks."""
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    reused = multiprocessing.Value("q", 0)

    async def serve() -> None:
        for listener in listeners:
            await asyncio.start_server(StandIn(reused).serve, sock=listener, limit=1 << 20)
        await asyncio.Future()

    process = multiprocessing.Process(target=lambda: uvloop.run(serve()), daemon=True)
    process.start()
    try:
        yield [f"http://127.0.0.1:{each.getsockname()[1]}" for each in listeners], reused
    finally:
        process.kill()
        for listener in listeners:
            listener.close()


async def replay(url: str, trace: list[Arrival]) -> list[float]:
    """Times are from when a request was due, so a proxy cannot gain by holding the client up."""
    chats = ({"messages": [{"role": "user", "content": each.text()}]} for each in trace)
    bodies = [json.dumps({"model": "m", **chat, "max_tokens": 8, "stream": True}) for chat in chats]
    headers = {"content-type": "application/json"}

    async def ask(due: float, body: str) -> float:
        async with session.post("/v1/chat/completions", data=body, headers=headers) as response:
            first = await response.content.readline()
            secs = time.monotonic() - due
            assert b" word" in first, (response.status, first)
            await response.read()
            return secs

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        began, asking = time.monotonic(), []
        for arrival, body in zip(trace, bodies, strict=True):
            if (early_secs := began + arrival.secs - time.monotonic()) > 0:
                await asyncio.sleep(early_secs)
            asking.append(asyncio.create_task(ask(began + arrival.secs, body)))
        return await asyncio.gather(*asking)


def run(policy: str | None, trace: list[Arrival], num_prefills: int, log: Path) -> Result:
    """Behind vllm-router with a `policy`, and behind Baton without one."""
    with engines(num_prefills + NUM_DECODES) as (urls, reused):
        roles = ["--prefill"] * num_prefills + ["--decode"] * NUM_DECODES
        flags = [word for pair in zip(roles, urls, strict=True) for word in pair]
        if policy is None:
            server = Server([*BATON, "serve", *flags], log)
        else:
            server = vllm_router(log, urls[0], urls[-1], flags=[*flags[2:-2], "--policy", policy])
        with contextlib.closing(server):
            server.wait_until_ready("/readiness")
            time.sleep(1 + num_prefills / 100)  # for the last engines to join
            secs = uvloop.run(replay(server.url, trace))
        return Result.of(secs, reused.value / sum(len(each.blocks) for each in trace))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, nargs="?", help="without one, chats are made up")
    parser.add_argument("--engines", type=int, default=8, help="in the prefill pool")
    parser.add_argument("--policies", nargs="+", default=POLICIES, help="of vllm-router")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    trace = load(options.trace)
    for _ in range(options.rounds):
        results = {}
        for policy in (None, *options.policies):
            with tempfile.TemporaryDirectory() as logs:
                results[policy] = run(policy, trace, options.engines, Path(logs, "log"))
            print(
                f"{f'vllm-router {policy}' if policy else 'baton':<33}{results[policy]}", flush=True
            )
        ours = results.pop(None)
        mean = ours.mean_ms / min(each.mean_ms for each in results.values())
        p99 = ours.p99_ms / min(each.p99_ms for each in results.values())
        print(f"ratio to the best of vllm-router: mean {mean:.2f}, p99 {p99:.2f}\n")


if __name__ == "__main__":
    main()

"""Baton and vllm-router in front of the same minimal engines, and a load to put on them."""

import asyncio
import contextlib
import multiprocessing
import resource
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil
import uvloop

from bench.minimal_engine import MinimalEngine
from bench.yardsticks import ANY_CORES, Cores, on_core
from tests.support.engines import Server
from tests.support.outside.peers import vllm_router


class Work(NamedTuple):
    name: str
    prompt_bytes: int
    tokens: int  # 0: not streamed
    gap_secs: float
    concurrency: int
    requests: int


class Cost(NamedTuple):
    """Of one request."""

    cpu_secs: float
    wall_secs: float


CHAT = Work("4 KB, 16 tokens, 32 at once", 4000, 16, 0, 32, 1600)
STREAMS = Work("256 streams of 100 tokens", 4000, 100, 0.02, 256, 512)
LARGE = Work("128 KB, not streamed", 128_000, 0, 0, 32, 640)

SERIALS = count()  # a prompt that came before could skip its prefill leg
KV_ROLES = {"--prefill": "kv_producer", "--decode": "kv_consumer"}


def run_engines(listeners: list[socket.socket], kv_role: str) -> None:
    async def serve(listener: socket.socket) -> None:
        server = await asyncio.start_server(
            MinimalEngine(kv_role).serve, sock=listener, backlog=4096
        )
        await server.serve_forever()

    async def serve_all() -> None:
        await asyncio.gather(*map(serve, listeners))

    uvloop.run(serve_all())


def start_engines(
    stack: contextlib.ExitStack, pool_size: int, core: int | None, has_roles: bool
) -> list[tuple[str, str]]:
    """Return each engine's flag and URL."""
    hard, flags = resource.getrlimit(resource.RLIMIT_NOFILE)[1], []
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    for role, kv_role in KV_ROLES.items():
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(pool_size)]
        given = (listeners, kv_role if has_roles else "kv_both")
        engines = multiprocessing.Process(target=run_engines, args=given)
        with on_core(core):
            engines.start()
        stack.callback(engines.kill)
        for listener in map(stack.enter_context, listeners):
            flags.append((role, f"http://127.0.0.1:{listener.getsockname()[1]}"))
    return flags


@contextlib.contextmanager
def proxies(
    pool_size: int = 1, cores: Cores = ANY_CORES, has_roles: bool = True
) -> Iterator[tuple[Server, Server]]:
    """Baton with its defaults, and vllm-router. `cores` are the engines' and the proxies'."""
    with contextlib.ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        flags = start_engines(stack, pool_size, cores[0], has_roles)
        (_, prefill), *more, (_, decode) = flags
        with on_core(cores[1]):
            named = sum(flags, ()) if has_roles else ("--worker-urls", *(url for _, url in flags))
            command = [sys.executable, "-m", "baton_deploy", "serve", *named]
            baton = stack.enter_context(contextlib.closing(Server(command, logs / "baton")))
            router = vllm_router(logs / "router", prefill, decode, flags=sum(more, ()))
            stack.enter_context(contextlib.closing(router))
        yield baton.wait_until_ready("/readiness"), router.wait_until_ready("/readiness")


async def ask(session: aiohttp.ClientSession, work: Work) -> None:
    text = f"{next(SERIALS):09} " + "word " * (work.prompt_bytes // 5 - 2)
    body = {"model": "m", "messages": [{"role": "user", "content": text}]}
    body |= {"stream": work.tokens > 0, "max_tokens": work.tokens or 16, "user": str(work.gap_secs)}
    async with session.post("/v1/chat/completions", json=body) as response:
        data = await response.read()
        assert b'"length"' in data and data.count(b" word") == work.tokens, data


def client(server: Server) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0))


async def cost(server: Server, work: Work) -> Cost:
    process = psutil.Process(server.process.pid)

    async def user(session: aiohttp.ClientSession, numbers: Iterator[int]) -> None:
        for _ in numbers:
            await ask(session, work)

    async with client(server) as session:
        # The first wave is not counted: it reopens the connections that the other's turn left idle.
        for numbers in (iter(range(work.concurrency)), iter(range(work.requests))):
            cpu_began, began = sum(process.cpu_times()[:2]), time.monotonic()
            await asyncio.gather(*(user(session, numbers) for _ in range(work.concurrency)))
        cpu_secs = sum(process.cpu_times()[:2]) - cpu_began
        return Cost(cpu_secs / work.requests, (time.monotonic() - began) / work.requests)


def idle_share(server: Server) -> float:
    """The share of a core that it takes without requests."""
    return psutil.Process(server.process.pid).cpu_percent(interval=2) / 100


def interleaved(servers: tuple[Server, ...], work: Work, rounds: int) -> list[list[Cost]]:
    """Each server's cost in each round, after one that warms them up."""
    costs = [[uvloop.run(cost(server, work)) for server in servers] for _ in range(rounds + 1)]
    return [list(column) for column in zip(*costs[1:], strict=True)]

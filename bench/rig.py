"""Baton and vllm-router in front of the same minimal engines, and a load to put on them.

The engines write vLLM's events, with the token ids that Baton asks for in order to resume streams.
"""

import asyncio
import contextlib
import functools
import json
import multiprocessing
import re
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
import msgspec
import psutil
import uvloop

from baton_connector.transfer.control import ControlServer
from baton_connector.wire.address import Address
from baton_connector.wire.signing import NO_SECRET
from baton_connector.wire.ticket import Ticket, write_ticket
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
PATHS = (b"/v1/chat/completions", b"/v1/models", b"/health")
HEAD = {"id": "chatcmpl-926bbd643fe74c80", "object": "chat.completion.chunk", "created": 1798219699}
USAGE = {"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 0}}
compact = msgspec.json.encode


@functools.cache
def ticket() -> dict:
    """The same for all of a process's engines, with a control port that takes the releases."""
    port = ControlServer(Address("127.0.0.1", 0), (), NO_SECRET, 30).port
    return write_ticket(Ticket("e", "127.0.0.1", port, "0" * 32, 30_000, "d", {}), NO_SECRET)


def chunk(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def token(has_ids: bool, finish: str | None = None, **more: object) -> bytes:
    choice = {"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": finish}
    choice["token_ids"] = [21661] if has_ids else None
    return chunk(compact({**HEAD, "model": "m", "choices": [choice], **more}))


@functools.cache
def first_token(has_ids: bool, prompt_tokens: int) -> bytes:
    return token(has_ids, prompt_token_ids=[21661] * prompt_tokens if has_ids else None)


NEXT = {ids: token(ids) for ids in (False, True)}
ENDING = chunk(compact({**HEAD, "choices": [], "usage": USAGE})) + chunk(b"[DONE]") + b"0\r\n\r\n"
LAST = {ids: token(ids, "length") + ENDING for ids in (False, True)}


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    gone = (asyncio.IncompleteReadError, OSError, RuntimeError)  # the last is uvloop's, on a write
    with contextlib.closing(writer), contextlib.suppress(*gone):
        while head := await reader.readuntil(b"\r\n\r\n"):
            length = re.search(rb"(?i)content-length: (\d+)", head)
            body = json.loads(await reader.readexactly(int(length[1])) or b"{}") if length else {}
            if head.split()[1] not in PATHS:  # vllm-router tries routes that vLLM has off
                writer.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
                continue
            if not body.get("stream"):
                lent = ticket() if body.get("max_tokens") == 1 else None
                whole = {"choices": [{"finish_reason": "length"}], "data": [{"id": "m"}]}
                data = compact({**whole, "usage": USAGE, "kv_transfer_params": lent})
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n")
                writer.write(b"content-length: %d\r\n\r\n%b" % (len(data), data))
                continue
            has_ids = bool(body.get("return_token_ids"))
            first = first_token(has_ids, len(body["messages"][0]["content"]) // 4)
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n")
            writer.write(b"transfer-encoding: chunked\r\n\r\n")
            for data in (first, *[NEXT[has_ids]] * (body["max_tokens"] - 2)):
                writer.write(data)
                await asyncio.sleep(float(body["user"]))
            writer.write(LAST[has_ids])


def run_engines(listeners: list[socket.socket]) -> None:
    async def serve() -> None:
        servers = [await asyncio.start_server(answer, sock=s, backlog=4096) for s in listeners]
        await asyncio.gather(*(server.serve_forever() for server in servers))

    uvloop.run(serve())


@contextlib.contextmanager
def proxies(
    pool_size: int = 1, cores: Cores = ANY_CORES, has_roles: bool = True
) -> Iterator[tuple[Server, Server]]:
    """Baton with its defaults, and vllm-router. `cores` are the engines' and the proxies'."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.ExitStack() as stack:
        logs, flags = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for role in ("--prefill", "--decode"):
            listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(pool_size)]
            engines = multiprocessing.Process(target=run_engines, args=(listeners,))
            with on_core(cores[0]):
                engines.start()
            stack.callback(engines.kill)
            for listener in map(stack.enter_context, listeners):
                flags.append((role, f"http://127.0.0.1:{listener.getsockname()[1]}"))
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


def interleaved(servers: tuple[Server, ...], work: Work, rounds: int) -> list[list[Cost]]:
    """Each server's cost in each round, after one that warms them up."""
    costs = [[uvloop.run(cost(server, work)) for server in servers] for _ in range(rounds + 1)]
    return [list(column) for column in zip(*costs[1:], strict=True)]

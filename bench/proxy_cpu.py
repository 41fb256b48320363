"""CPU time that a request costs in `baton serve` with its defaults, and in vllm-router.

The engines are minimal servers in another process that write vLLM's events, token ids included.
Rounds are interleaved, and each ratio is to vllm-router in the same round. Needs `make peers`.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import re
import socket
import statistics
import sys
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil
import uvloop

from baton_connector.wire.signing import NO_SECRET
from baton_connector.wire.ticket import Ticket, write_ticket
from bench.yardsticks import ratio
from tests.support.engines import Server
from tests.support.peers import vllm_router
from tests.support.waiting import free_port


class Work(NamedTuple):
    name: str
    prompt_bytes: int
    tokens: int  # 0: not streamed
    gap_secs: float
    concurrency: int
    requests: int


WORKS = [
    Work("4 KB, 16 tokens, 32 at once", 4000, 16, 0, 32, 1600),
    Work("256 streams of 100 tokens", 4000, 100, 0.02, 256, 512),
    Work("128 KB, not streamed", 128_000, 0, 0, 32, 640),
]
SERIALS = count()  # a prompt that came before could skip its prefill leg
PATHS = (b"/v1/chat/completions", b"/v1/models", b"/health")
HEAD = {"id": "chatcmpl-926bbd643fe74c80", "object": "chat.completion.chunk", "created": 1798219699}
USAGE = {"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 0}}
TICKET = write_ticket(Ticket("e", "127.0.0.1", free_port(), "0" * 32, 30_000, "d", {}), NO_SECRET)


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def chunk(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def token(has_ids: bool, finish: str | None = None, **more: object) -> bytes:
    choice = {"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": finish}
    choice["token_ids"] = [21661] if has_ids else None
    return chunk(compact({**HEAD, "model": "m", "choices": [choice], **more}))


FIRST = {ids: token(ids, prompt_token_ids=[21661] * 1000 if ids else None) for ids in (False, True)}
NEXT = {ids: token(ids) for ids in (False, True)}
ENDING = chunk(compact({**HEAD, "choices": [], "usage": USAGE})) + chunk(b"[DONE]") + b"0\r\n\r\n"
LAST = {ids: token(ids, "length") + ENDING for ids in (False, True)}


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, OSError):
        while head := await reader.readuntil(b"\r\n\r\n"):
            length = re.search(rb"(?i)content-length: (\d+)", head)
            body = json.loads(await reader.readexactly(int(length[1])) or b"{}") if length else {}
            if head.split()[1] not in PATHS:  # vllm-router tries routes that vLLM has off
                writer.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
                continue
            if not body.get("stream"):
                is_prefill = body.get("max_tokens") == 1
                whole = {"choices": [{"finish_reason": "length"}], "data": [{"id": "m"}]}
                data = compact(
                    {**whole, "usage": USAGE, "kv_transfer_params": TICKET if is_prefill else None}
                )
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n")
                writer.write(b"content-length: %d\r\n\r\n%b" % (len(data), data))
                continue
            has_ids = bool(body.get("return_token_ids"))
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n")
            writer.write(b"transfer-encoding: chunked\r\n\r\n")
            for data in (FIRST[has_ids], *[NEXT[has_ids]] * (body["max_tokens"] - 2)):
                writer.write(data)
                await asyncio.sleep(float(body["user"]))
            writer.write(LAST[has_ids])


def run_engine(listener: socket.socket) -> None:
    async def serve() -> None:
        await (await asyncio.start_server(answer, sock=listener, backlog=1024)).serve_forever()

    uvloop.run(serve())


async def cpu_secs_per_request(server: Server, work: Work) -> float:
    process = psutil.Process(server.process.pid)

    async def user(session: aiohttp.ClientSession, numbers: Iterator[int]) -> None:
        for _ in numbers:
            text = f"{next(SERIALS)} " + "word " * (work.prompt_bytes // 5)
            body = {"model": "m", "messages": [{"role": "user", "content": text}]}
            asked = {"stream": work.tokens > 0, "max_tokens": work.tokens or 16}
            async with session.post(
                "/v1/chat/completions", json={**body, **asked, "user": str(work.gap_secs)}
            ) as response:
                data = await response.read()
                assert b'"length"' in data and data.count(b" word") == work.tokens, data

    async with aiohttp.ClientSession(
        server.url, connector=aiohttp.TCPConnector(limit=0)
    ) as session:
        # The first wave is not counted: it reopens the connections that the other's turn left idle.
        for numbers in (iter(range(work.concurrency)), iter(range(work.requests))):
            began = sum(process.cpu_times()[:2])
            await asyncio.gather(*(user(session, numbers) for _ in range(work.concurrency)))
        return (sum(process.cpu_times()[:2]) - began) / work.requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with contextlib.ExitStack() as stack:
        logs, urls = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for _ in range(2):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            multiprocessing.Process(target=run_engine, args=(listener,), daemon=True).start()
            urls.append(f"http://127.0.0.1:{listener.getsockname()[1]}")
        command = [sys.executable, "-m", "baton_deploy", "serve"]
        baton = Server([*command, "--prefill", urls[0], "--decode", urls[1]], logs / "baton")
        servers = [baton, vllm_router(logs / "router", *urls)]
        for server in servers:
            stack.enter_context(contextlib.closing(server)).wait_until_ready("/readiness")
        print(f"{'work':<30}{'baton':>10}{'vllm-router':>14}   ratio (least to most)")
        for work in WORKS:
            costs = [
                [uvloop.run(cpu_secs_per_request(s, work)) for s in servers]
                for _ in range(rounds + 1)
            ][1:]
            columns = list(zip(*costs, strict=True))
            ours, theirs = (statistics.median(secs) * 1e6 for secs in columns)
            print(f"{work.name:<30}{ours:>7,.0f} µs{theirs:>11,.0f} µs   {ratio(*columns)}")


if __name__ == "__main__":
    main()

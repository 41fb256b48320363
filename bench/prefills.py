"""Stand-in engines for a trace: first in, first out, with a real prefix cache that they share.

They have Baton's metrics, vLLM's KV events and `/tokenize`. A step computes one block. A fetch
waits for the holder's step, gets only blocks that are computed, and idles the fetcher meanwhile.
Decode engines answer at once, and keep no cache.
"""

import asyncio
import contextlib
import json
import multiprocessing
import re
import socket
import time
from collections.abc import Iterator
from itertools import accumulate, count
from typing import Any, NamedTuple

import msgspec
import uvloop
import zmq

from baton_connector.transfer.control import ControlServer
from baton_connector.wire.address import Address
from baton_connector.wire.fetching import read_hint
from baton_connector.wire.signing import NO_SECRET
from baton_connector.wire.traits import Traits
from bench.minimal_engine import LAST_CHUNKS, token
from bench.workload import BLOCK_CHARS, BLOCK_SECS, BLOCK_TOKENS, CACHE_BLOCKS, SPEED, Cache
from tests.support.waiting import free_port

# Llama-3.1-8B's, divided by the trace's speed-up so that links keep their real speeds.
TOKEN_BYTES = (128 << 10) // SPEED
_TRAITS = Traits(
    {}, chunk_tokens=BLOCK_TOKENS, lends_cache=True, fetches=True, token_bytes=TOKEN_BYTES
)
_STREAM = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    + token(False, "length")
    + LAST_CHUNKS
)
_TICKET = {"do_remote_prefill": True}
_JSON = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"


class Pools(NamedTuple):
    prefills: dict[str, str]  # where each URL's KV events are
    decodes: list[str]
    blocks: Any  # shared counts of those that were reused, and of those that were fetched


class Decode:
    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                length = re.search(rb"(?i)content-length: (\d+)", head)
                data = await reader.readexactly(int(length[1])) if length else b""
                body = msgspec.json.decode(data or b"{}")
                if (page := await self.answer(head.split()[1].decode(), body)) is None:
                    writer.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
                else:
                    is_stream = body.get("stream")
                    writer.write(_STREAM if is_stream else _JSON % (len(page), page))

    async def answer(self, path: str, body: dict) -> bytes | None:
        if path == "/v1/chat/completions":
            assert body["kv_transfer_params"]["do_remote_prefill"], "a prompt was not split"
        elif path not in ("/v1/models", "/health"):
            return None
        return b'{"data": [{"id": "m"}]}'


class Prefill(Decode):
    def __init__(self, peers: list["Prefill"], blocks: Any, bytes_per_sec: float) -> None:
        self._peers, self._blocks, self._bytes_per_sec = peers, blocks, bytes_per_sec
        self._number, self._cache, self._free_at = len(peers), Cache(), 0.0
        self._ready_at: dict[int, float] = {}  # by block
        self._links: dict[int, tuple[float, float]] = {}  # by peer
        self._legs = self._answers = self._stored = 0
        self._events: zmq.Socket | None = None
        self._batches = count()
        self._control = ControlServer(Address("127.0.0.1", 0), [], NO_SECRET, lease_secs=30)

    def publish(self, endpoint: str) -> None:
        self._events = zmq.Context.instance().socket(zmq.PUB)
        self._events.bind(endpoint)

    async def answer(self, path: str, body: dict) -> bytes | None:
        if path == "/metrics":
            return self._metrics()
        if path == "/tokenize":
            return b'{"tokens":[%b]}' % b"".join(b"%d," % n * BLOCK_TOKENS for n in _ids(body))[:-1]
        if path == "/v1/chat/completions":
            return msgspec.json.encode(await self._read(body))
        return await super().answer(path, body)

    async def _read(self, body: dict) -> dict:
        ids, now = _ids(body), time.monotonic()
        blocks = list(accumulate(ids, lambda prefix, block: hash((prefix, block))))
        own, start = self._cache.count(blocks), max(self._free_at, now)
        fetched, fetch_secs = 0, 0.0
        if hint := read_hint(body["kv_transfer_params"]):
            holder = self._peers[int(hint.cards[0])]
            start = max(start, now + max(0, holder._free_at - now) % BLOCK_SECS)
            fetched = max(0, holder._lend(blocks, now) - own)
            num_bytes = fetched * BLOCK_TOKENS * TOKEN_BYTES
            fetch_secs = num_bytes / self._bytes_per_sec
        evicted: list[int] = []
        self._cache.use(blocks, evicted.append)
        self._free_at = start + fetch_secs
        for at, block in enumerate(blocks[own:]):
            self._free_at += BLOCK_SECS * (at >= fetched)
            self._ready_at[block] = self._free_at
        if self._events is not None:
            loop = asyncio.get_running_loop()
            loop.call_later(start - now, self._tell, ids, blocks, own, evicted)
        self._legs += 1
        await asyncio.sleep(self._free_at - now)
        self._legs, self._answers = self._legs - 1, self._answers + 1
        self._stored += (len(blocks) - own) * BLOCK_TOKENS
        self._blocks[0] += own + fetched
        self._blocks[1] += fetched
        if fetched:
            so_far = self._links.get(holder._number, (0, 0))
            self._links[holder._number] = so_far[0] + num_bytes, so_far[1] + fetch_secs
        details = {"cached_tokens": (own + fetched) * BLOCK_TOKENS}
        usage = {"prompt_tokens": len(blocks) * BLOCK_TOKENS, "prompt_tokens_details": details}
        choices = [{"finish_reason": "length"}]
        return {"choices": choices, "usage": usage, "kv_transfer_params": _TICKET}

    def _lend(self, blocks: list[int], now: float) -> int:
        held = blocks[: self._cache.count(blocks)]
        ready = next((at for at, each in enumerate(held) if self._ready_at[each] > now), len(held))
        return self._cache.use(held[:ready])

    def _tell(self, ids: list[int], blocks: list[int], own: int, evicted: list[int]) -> None:
        stored = {
            "type": "BlockStored",
            "block_hashes": blocks[own:],
            "parent_block_hash": blocks[own - 1] if own else None,
            "token_ids": [token for each in ids[own:] for token in [each] * BLOCK_TOKENS],
            "block_size": BLOCK_TOKENS,
        }
        batch = [0.0, [{"type": "BlockRemoved", "block_hashes": evicted}, stored], None]
        number = next(self._batches).to_bytes(8, "big")
        self._events.send_multipart([b"", number, msgspec.msgpack.encode(batch)])

    def _metrics(self) -> bytes:
        lines = [
            f"num_requests_running {min(1, self._legs)}",
            f"num_requests_waiting {max(0, self._legs - 1)}",
            f'cache_config_info{{block_size="{BLOCK_TOKENS}",num_gpu_blocks="{CACHE_BLOCKS}"}} 1',
            f'prompt_tokens_by_source_total{{source="local_compute"}} {self._stored}',
            f"generation_tokens_total {self._answers}",
            f"baton_traits{{traits={json.dumps(msgspec.json.encode(_TRAITS).decode())}}} 1",
            f'baton_card{{card="{self._number}"}} 1',
            f'baton_control{{host="127.0.0.1",port="{self._control.port}"}} 1',
        ]
        for number, (num_bytes, secs) in self._links.items():
            peer = f'{{peer="127.0.0.1:{self._peers[number]._control.port}"}}'
            lines += [f"baton_link_bytes_total{peer} {num_bytes}"]
            lines += [f"baton_link_seconds_total{peer} {secs}"]
        return "".join(f"vllm:{line}\n" for line in lines).encode()


def _ids(body: dict) -> list[int]:
    """The trace's, of a prompt's blocks."""
    text = body["messages"][0]["content"]
    return [int(text[at + 6 : at + 15]) for at in range(0, len(text), BLOCK_CHARS)]


@contextlib.contextmanager
def pools(num_prefills: int, num_decodes: int, gbps: float, has_events: bool) -> Iterator[Pools]:
    """New for each run, in one process."""
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(num_prefills + num_decodes)]
    urls = [f"http://127.0.0.1:{each.getsockname()[1]}" for each in listeners]
    endpoints = {url: f"tcp://127.0.0.1:{free_port()}" for url in urls[:num_prefills]}
    blocks = multiprocessing.Array("q", 2)

    async def serve() -> None:
        prefills: list[Prefill] = []
        for endpoint in endpoints.values():
            prefills.append(engine := Prefill(prefills, blocks, gbps * 1e9 / 8))
            if has_events:
                engine.publish(endpoint)
        engines = [*prefills, *(Decode() for _ in range(num_decodes))]
        for engine, listener in zip(engines, listeners, strict=True):
            await asyncio.start_server(engine.serve, sock=listener, limit=1 << 20)
        await asyncio.Future()

    process = multiprocessing.Process(target=lambda: uvloop.run(serve()), daemon=True)
    process.start()
    try:
        yield Pools(endpoints, urls[num_prefills:], blocks)
    finally:
        process.kill()
        for listener in listeners:
            listener.close()

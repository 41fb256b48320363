"""An engine that does no work, but says all that a real one with BatonConnector says to a proxy.

It writes vLLM's events, with the token ids that Baton asks for in order to resume streams. It
publishes a metrics page of vLLM's size, and gives early tickets on a real control port.
"""

import asyncio
import contextlib
import functools
import json
import re

import msgspec

from baton_connector.transfer.control import ControlServer
from baton_connector.wire.address import Address
from baton_connector.wire.fetching import sign_address
from baton_connector.wire.messages import Begun
from baton_connector.wire.signing import NO_SECRET
from baton_connector.wire.ticket import (
    Ticket,
    requested_early_lease_id,
    requested_lease_id,
    write_ticket,
)
from baton_connector.wire.traits import Generation, Traits

CHUNK_TOKENS = 2048  # vLLM's default
STEP_SECS = 0.02  # a prefill of several chunks takes so long, so that a decode leg can overlap it
FINGERPRINT = {
    "weights": "meta-llama/Llama-3.1-8B-Instruct@0e9e39f249a16976918f6564b8830bc894c89659",
    **dict.fromkeys(("overrides", "config", "quantization", "window", "media"), ""),
    **dict.fromkeys(("rope", "layers", "groups", "pages"), "5d41402abc4b2a76"),
    "dtype": "bfloat16",
    "kv_dtype": "bfloat16",
    "block_size": "16",
    "kernel": "FLASH_ATTN",
}
TRAITS = Traits(
    FINGERPRINT,
    chunk_tokens=CHUNK_TOKENS,
    token_bytes=128 << 10,
    generation=Generation(),
    **dict.fromkeys(("lends_early", "lends_cache", "fetches", "checks_weights"), True),
    **dict.fromkeys(("reads_salt_in_id", "screens_embeds"), True),
)
LABELS = 'engine="0",model_name="m"'
HISTOGRAMS = "".join(
    f'vllm:request_time_{number}_seconds_bucket{{{LABELS},le="{2.0**bucket}"}} 0.0\n'
    for number in range(32)
    for bucket in range(24)
)
HEAD = {"id": "chatcmpl-926bbd643fe74c80", "object": "chat.completion.chunk", "created": 1798219699}
GONE = (asyncio.IncompleteReadError, OSError, RuntimeError)  # the last is uvloop's, on a write
compact = msgspec.json.encode


def chunk(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


LAST_CHUNKS = chunk(b"[DONE]") + b"0\r\n\r\n"


@functools.cache
def token(has_ids: bool, finish: str | None = None, prompt_tokens: int = 0) -> bytes:
    choice = {"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": finish}
    choice["token_ids"] = [21661] if has_ids else None
    event = {**HEAD, "model": "m", "choices": [choice]}
    if prompt_tokens:
        event["prompt_token_ids"] = [21661] * prompt_tokens if has_ids else None
    return chunk(compact(event))


def usage(prompt: int, cached: int, output: int) -> dict:
    counts = {"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output}
    return {**counts, "prompt_tokens_details": {"cached_tokens": cached}}


def whole(writer: asyncio.StreamWriter, data: bytes, kind: bytes = b"application/json") -> None:
    writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\n" % kind)
    writer.write(b"content-length: %d\r\n\r\n%b" % (len(data), data))


class MinimalEngine:
    def __init__(self, kv_role: str) -> None:
        self._kv_role = kv_role
        self._control = ControlServer(Address("127.0.0.1", 0), (), NO_SECRET, 30)
        self._running = self._output_tokens = 0
        self._loads: dict[int, int] = {}  # by the prefill engine's control port

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(*GONE):
            while head := await reader.readuntil(b"\r\n\r\n"):
                length = re.search(rb"(?i)content-length: (\d+)", head)
                data = await reader.readexactly(int(length[1])) if length else b""
                match head.split()[1]:
                    case b"/v1/chat/completions":
                        await self._chat(json.loads(data), writer)
                    case b"/v1/models" | b"/health":
                        whole(writer, compact({"data": [{"id": "m", "max_model_len": 1 << 20}]}))
                    case b"/metrics":
                        whole(writer, self._metrics().encode(), b"text/plain")
                    case _:  # vllm-router tries routes that vLLM has off
                        writer.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")

    async def _chat(self, body: dict, writer: asyncio.StreamWriter) -> None:
        prompt, params = len(body["messages"][0]["content"]) // 4, body.get("kv_transfer_params")
        if ticket := (params or {}).get("baton"):
            self._loads[ticket["port"]] = self._loads.get(ticket["port"], 0) + 1
        counts = usage(prompt, prompt - 1 if ticket else 0, body["max_tokens"])
        self._running += 1
        try:
            if body.get("stream"):
                await self._stream(body, counts, writer)
            else:
                lent = await self._prefill(params, prompt)
                answer = {**HEAD, "choices": [{"finish_reason": "length"}], "usage": counts}
                whole(writer, compact({**answer, "kv_transfer_params": lent}))
        finally:
            self._running -= 1
            self._output_tokens += body["max_tokens"]

    async def _prefill(self, params: dict | None, prompt_tokens: int) -> dict | None:
        if (lease_id := requested_lease_id(params)) is None:
            return None
        if early_id := requested_early_lease_id(params):
            self._control.tell(Begun(early_id, compact(self._ticket(early_id, is_early=True))))
        if prompt_tokens > CHUNK_TOKENS:
            await asyncio.sleep(STEP_SECS)
        return self._ticket(early_id or lease_id)

    async def _stream(self, body: dict, counts: dict, writer: asyncio.StreamWriter) -> None:
        has_ids = bool(body.get("return_token_ids"))
        first = token(has_ids, None, counts["prompt_tokens"])
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n")
        writer.write(b"transfer-encoding: chunked\r\n\r\n")
        for data in (first, *[token(has_ids)] * (body["max_tokens"] - 2)):
            writer.write(data)
            await asyncio.sleep(float(body["user"]))
        ending = token(has_ids, "length")
        if (body.get("stream_options") or {}).get("include_usage"):
            ending += chunk(compact({**HEAD, "choices": [], "usage": counts}))
        writer.write(ending + LAST_CHUNKS)

    def _ticket(self, lease_id: str, is_early: bool = False) -> dict:
        ticket = Ticket(
            *("e", "127.0.0.1", self._control.port, lease_id, 30_000, "d" * 32, FINGERPRINT),
            is_early=is_early,
        )
        return write_ticket(ticket, NO_SECRET)

    def _metrics(self) -> str:
        port, traits = self._control.port, json.dumps(compact(TRAITS).decode())
        samples = [
            ("num_requests_running", "", self._running),
            ("num_requests_waiting", "", 0),
            ("kv_cache_usage_perc", "", self._running / 1e4),
            ("cache_config_info", ',block_size="16",num_gpu_blocks="2000000"', 1),
            ("generation_tokens_total", "", self._output_tokens),
            ("baton_slots", "", 8192),
            ("baton_role", f',kv_role="{self._kv_role}"', 1),
            ("baton_traits", f",traits={traits}", 1),
            ("baton_control", f',host="127.0.0.1",port="{port}"', 1),
            ("baton_card", f',card="{sign_address(Address("127.0.0.1", port), NO_SECRET)}"', 1),
        ]
        for peer_port, loads in self._loads.items():
            peer = f',peer="127.0.0.1:{peer_port}"'
            samples += [
                ("baton_peer_loads_total", f'{peer},outcome="ok"', loads),
                ("baton_link_bytes_total", peer, loads << 27),
                ("baton_link_seconds_total", peer, loads / 50),
            ]
        lines = (f"vllm:{name}{{{LABELS}{more}}} {value}\n" for name, more, value in samples)
        return "".join(lines) + HISTOGRAMS

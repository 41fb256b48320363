"""Makes the proxy's own calls to engines, such as health probes, scrapes and tokenizing."""

import asyncio
import contextlib
import json
import re
import ssl
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import msgspec

from baton_proxy.formats import headers, loose_json
from baton_proxy.formats.errors import ApiError
from baton_proxy.formats.tickets import was_aborted
from baton_proxy.loop.lateness import ends_within
from baton_proxy.upstream.connection import LegError, read_all
from baton_proxy.upstream.connection_pool import PooledClient
from baton_proxy.upstream.endpoint import Endpoint

PROBE_SECS = 5.0
_TOKENIZE_SECS = 1.0
_MAX_PAGE_BYTES = 16 << 20
_JSON = [(b"content-type", b"application/json")]

# The series that move only when an engine steps. The last moves during a chunked prefill.
_WORK = re.compile(
    r"^vllm:(?:generation_tokens_total|prompt_tokens_total|iteration_tokens_total_count"
    r"|kv_cache_usage_perc)\b.*",
    re.MULTILINE,
)
_RANK = re.compile(r'[{,]engine="([0-9]{1,9})"')


class CallError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def lacks_route(self) -> bool:
        """Whether the server answered, but does not support this call."""
        return self.status in (200, 404)


class CallTimeoutError(CallError):
    pass


class AbortedError(CallError):
    pass


class LocalError(CallError):
    """The proxy could not make the call, which says nothing about the engine."""


class _Tokens(msgspec.Struct):
    tokens: list[int]


class Calls:
    def __init__(self, engine_key: Callable[[], str], tls: ssl.SSLContext) -> None:
        self._engine_key = engine_key
        # Apart from the legs', so that those are never sent on a connection that a call has spoilt.
        self._client = PooledClient(tls)
        self.forget = self._client.forget

    def close(self) -> None:
        self._client.close()

    async def health(self, engine: Endpoint) -> None:
        await self._call(engine, "/health")

    async def models(self, engine: Endpoint) -> dict[str, dict[str, Any]]:
        page = await self._call(engine, "/v1/models")
        try:
            return {card["id"]: card for card in json.loads(page)["data"]}
        except (ValueError, KeyError, TypeError, RecursionError):
            raise CallError("/v1/models is not an OpenAI model list") from None

    async def metrics(self, engine: Endpoint) -> bytes:
        return await self._call(engine, "/metrics", is_frequent=True)

    async def page(self, engine: Endpoint, path: str) -> bytes:
        return await self._call(engine, path, is_frequent=True)

    async def order(
        self, engine: Endpoint, path: str, body: bytes, timeout_secs: float
    ) -> tuple[int, bytes]:
        """Post to an admin route, and return the status and body of whatever it answers."""
        return await self._answer(engine, path, body, timeout_secs, is_frequent=False)

    async def tokenize(self, engine: Endpoint, body: bytes) -> list[int]:
        """Tokenize a prompt, with a short timeout because the wait adds to a request's TTFT."""
        page = await self._call(engine, "/tokenize", body, _TOKENIZE_SECS, is_frequent=True)
        try:
            return msgspec.json.decode(page, type=_Tokens).tokens
        except msgspec.DecodeError:
            raise CallError("/tokenize answered without `tokens`") from None

    async def work_done(self, engine: Endpoint, timeout_secs: float | None = None) -> list[str]:
        """Return the metric lines that change as the engine steps, or none if it has no metrics."""
        try:
            page = await self._call(engine, "/metrics", None, timeout_secs)
        except LocalError:
            raise
        except CallError:
            return []
        by_rank: defaultdict[int, list[str]] = defaultdict(list)
        for line in (lines := _WORK.findall(page.decode(errors="replace"))):
            by_rank[int(found[1]) if (found := _RANK.search(line)) else 0].append(line)
        if engine.dp_rank is None or engine.dp_rank >= len(by_rank):
            return lines
        return by_rank[sorted(by_rank)[engine.dp_rank]]

    async def generate(self, engine: Endpoint, model: str | None, timeout_secs: float) -> None:
        """Have the engine's core produce one token: the only proof that it works."""
        engine.probes += 1
        try:
            body = _one_token(model)
            if was_aborted(await self._call(engine, "/v1/completions", body, timeout_secs)):
                raise AbortedError("it aborts requests, as when it is shutting down")
        except CallError as error:
            if error.status not in (400, 404, 501):
                raise
            # It serves a model that does not generate, such as one for embeddings.
            body = json.dumps({"model": model, "input": "Hi"}).encode()
            await self._call(engine, "/pooling", body, timeout_secs, fails_from=500)
        finally:
            engine.probes -= 1
        engine.note_progress()

    async def system_fingerprint(self, engine: Endpoint, model: str | None) -> str:
        """Return the `system_fingerprint` of the engine's answers, or "" if they have none."""
        match loose_json.decode(await self._call(engine, "/v1/completions", _one_token(model))):
            case {"system_fingerprint": str(fingerprint)}:
                return fingerprint
        return ""

    async def ask(
        self,
        engine: Endpoint,
        path: str,
        key: str,
        body: bytes | None = None,
        timeout_secs: float | None = None,
    ) -> Any:
        """Call `path`, and return the field `key` of its JSON answer."""
        page = await self._call(engine, path, body, timeout_secs)
        try:
            return json.loads(page)[key]
        except (ValueError, KeyError, TypeError):
            raise CallError(f"{path} answered without `{key}`", 200) from None

    async def _call(
        self,
        engine: Endpoint,
        path: str,
        body: bytes | None = None,
        timeout_secs: float | None = None,
        fails_from: int = 201,
        is_frequent: bool = False,
    ) -> bytes:
        status, page = await self._answer(
            engine, path, body, timeout_secs or PROBE_SECS, is_frequent
        )
        if status >= fails_from:
            hint = "; check --engine-api-key" if status in (401, 403) else ""
            raise CallError(f"{path} answered {status}{hint}", status)
        return page

    async def _answer(
        self,
        engine: Endpoint,
        path: str,
        body: bytes | None,
        timeout_secs: float,
        is_frequent: bool,
    ) -> tuple[int, bytes]:
        """Make one call. A rare one dials anew, so it fails if the engine no longer listens."""
        task = asyncio.create_task(self._fetch(engine, path, body, not is_frequent))
        try:
            await ends_within(task, timeout_secs)
        finally:
            is_late = task.cancel()
            error = None if is_late else task.exception()
        if is_late:
            raise CallTimeoutError(f"no answer to {path} in {timeout_secs:g} s")
        if isinstance(error, LegError):
            raise CallError(f"cannot be reached: {error}" if error.sent else str(error))
        if isinstance(error, ApiError):
            raise LocalError("the proxy cannot open a connection to it")
        return task.result()

    async def _fetch(
        self, engine: Endpoint, path: str, body: bytes | None, needs_new_connection: bool
    ) -> tuple[int, bytes]:
        lines = headers.to_engine(_JSON, self._engine_key(), needs_id=False)
        method = "GET" if body is None else "POST"
        answer = await self._client.post(
            engine, path, lines, body or b"", method, needs_new_connection
        )
        with contextlib.closing(answer):
            return answer.status, await read_all(answer, _MAX_PAGE_BYTES)


def _one_token(model: str | None) -> bytes:
    return json.dumps({"model": model, "prompt": "Hi", "max_tokens": 1}).encode()

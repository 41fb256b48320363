"""The calls that the proxy makes to engines on its own account."""

import json
import re
import ssl
from collections.abc import Awaitable, Callable
from typing import Any

import httpx

from baton_proxy.fleet.engine import Engine

PROBE_SECS = 5.0
_VERSION = re.compile(r"(?!0\.1\.dev)(\d+)\.(\d+)")  # a build without git tags says 0.1.dev
_JSON = {"content-type": "application/json"}

# The series that move only when an engine steps. The last moves during a chunked prefill.
_WORK = re.compile(
    r"^vllm:(?:generation_tokens_total|prompt_tokens_total|iteration_tokens_total_count"
    r"|kv_cache_usage_perc)\b.*",
    re.MULTILINE,
)


class CallError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class CallTimeoutError(CallError):
    pass


class Calls:
    def __init__(
        self,
        engine_key: Callable[[], str],
        tls: ssl.SSLContext,
        get: Callable[[Engine, str, float], Awaitable[tuple[int, bytes]]] | None = None,
    ) -> None:
        """`get` is a cheaper way than httpx to fetch a page, for the probes of a large fleet."""
        self._get = get
        self._engine_key = engine_key
        self._client = httpx.AsyncClient(
            # A kept connection would idle for about as long as vLLM waits before closing it.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            # Calls must reach an engine as its legs do: past any HTTP_PROXY, with the same trust.
            trust_env=False,
            verify=tls,
        )

    async def aclose(self) -> None:
        await self._client.aclose()

    async def health(self, engine: Engine) -> None:
        await self._call(engine, "/health")

    async def models(self, engine: Engine) -> dict[str, dict[str, Any]]:
        response = await self._call(engine, "/v1/models")
        try:
            return {card["id"]: card for card in response.json()["data"]}
        except (ValueError, KeyError, TypeError):
            raise CallError("/v1/models is not an OpenAI model list") from None

    async def work_done(self, engine: Engine) -> list[str]:
        """A reading that changes as the engine works. Empty if it reports no metrics."""
        try:
            return _WORK.findall((await self._call(engine, "/metrics")).text)
        except CallError:
            return []

    async def generate(self, engine: Engine, model: str | None, timeout_secs: float) -> None:
        """Have the engine's core produce one token: the only proof that it works."""
        try:
            body = json.dumps({"model": model, "prompt": "Hi", "max_tokens": 1}).encode()
            await self._call(engine, "/v1/completions", body, timeout_secs)
        except CallError as error:
            if error.status not in (400, 404, 501):
                raise
            # It serves a model that does not generate, such as one for embeddings.
            body = json.dumps({"model": model, "input": "Hi"}).encode()
            await self._call(engine, "/pooling", body, timeout_secs, fails_from=500)
        engine.note_progress()

    async def version(self, engine: Engine) -> tuple[int, ...] | None:
        """The first two numbers of its vLLM's version. None if it does not tell."""
        try:
            found = _VERSION.match(str(await self.ask(engine, "/version", "version")))
        except CallError:
            return None
        return tuple(map(int, found.groups())) if found else None

    async def ask(
        self,
        engine: Engine,
        path: str,
        key: str,
        body: bytes | None = None,
        timeout_secs: float | None = None,
    ) -> Any:
        """One field of an answer."""
        response = await self._call(engine, path, body, timeout_secs)
        try:
            return response.json()[key]
        except (ValueError, KeyError, TypeError):
            raise CallError(f"{path} answered without `{key}`") from None

    async def _call(
        self,
        engine: Engine,
        path: str,
        body: bytes | None = None,
        timeout_secs: float | None = None,
        fails_from: int = 201,
    ) -> httpx.Response:
        timeout_secs = timeout_secs or PROBE_SECS
        if body is None and self._get is not None:
            status, page = await self._get(engine, path, timeout_secs)
            response = httpx.Response(status, content=page)
        else:
            response = await self._request(engine, path, body, timeout_secs)
        if (status := response.status_code) >= fails_from:
            hint = "; check --engine-api-key" if status in (401, 403) else ""
            raise CallError(f"{path} answered {status}{hint}", status)
        return response

    async def _request(
        self, engine: Engine, path: str, body: bytes | None, timeout_secs: float
    ) -> httpx.Response:
        key, headers = self._engine_key(), {**_JSON, "host": engine.authority.decode()}
        try:
            return await self._client.request(
                "GET" if body is None else "POST",
                engine.url + path,
                content=body,
                headers=headers | ({"authorization": f"Bearer {key}"} if key else {}),
                extensions={"sni_hostname": engine.server_name},
                timeout=timeout_secs,
            )
        except httpx.TimeoutException:
            raise CallTimeoutError(f"no answer to {path} in {timeout_secs:g} s") from None
        except httpx.HTTPError as error:
            raise CallError(f"cannot be reached: {str(error) or type(error).__name__}") from None

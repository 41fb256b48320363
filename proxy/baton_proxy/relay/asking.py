"""The proxy's own calls that are too frequent for httpx: probes, metrics, a prompt's tokens."""

import asyncio
import contextlib
import random
from collections.abc import Callable

import msgspec

from baton_proxy.api import errors, loose_json, routes
from baton_proxy.api.plan import RENDERING_KEYS, is_token_ids, prompts
from baton_proxy.fleet.calls import PROBE_SECS, CallError, CallTimeoutError
from baton_proxy.fleet.engine import Engine
from baton_proxy.relay import headers
from baton_proxy.relay.leg import LegClient, LegError, read_all
from baton_proxy.relay.request import Request
from baton_proxy.streams.continuation import as_chat, is_text_only

_TOKENIZE_SECS = 1.0
_JSON = [(b"content-type", b"application/json")]


class _Tokens(msgspec.Struct):
    tokens: list[int]


def for_tokenizing(request: Request) -> bytes | list[int]:
    """A prompt as a body for `/tokenize`, or as the ids that it is. Raises `CallError`."""
    route, body = request.route, request.body
    rendering = body.only(body.fields.keys() & RENDERING_KEYS)
    if route is routes.CHAT:
        return rendering.splice({})
    if route is not routes.COMPLETIONS:
        if is_text_only(body) and (chat := as_chat(body)) is not None:
            return loose_json.encode({"model": request.demand.model, **chat})
    elif len(given := prompts(body)) == 1:
        if not is_token_ids(given[0]):
            return rendering.splice({"prompt": given[0]})
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(given[0], type=list[int])
    raise CallError("the prompt cannot be rendered")


class Asking:
    def __init__(self, client: LegClient, engine_key: Callable[[], str]) -> None:
        self._client = client
        self._engine_key = engine_key

    async def metrics(self, engine: Engine) -> bytes:
        return await self._page(engine, "/metrics", None, PROBE_SECS)

    async def probe(self, engine: Engine, path: str, secs: float) -> tuple[int, bytes]:
        """On a new connection, since an engine that has stopped listening must fail it."""
        return await self._call(engine, path, None, secs, is_probe=True)

    async def token_ids(self, request: Request, engines: list[Engine]) -> list[int] | None:
        """As one of `engines` would make them. None for media, or if it cannot tell at once."""
        if request.route is routes.CHAT and not is_text_only(request.body):
            return None
        with contextlib.suppress(CallError, msgspec.DecodeError):
            if isinstance(prompt := for_tokenizing(request), list):
                return prompt
            answer = await self._page(random.choice(engines), "/tokenize", prompt, _TOKENIZE_SECS)
            return msgspec.json.decode(answer, type=_Tokens).tokens
        return None

    async def _page(self, engine: Engine, path: str, body: bytes | None, secs: float) -> bytes:
        status, data = await self._call(engine, path, body, secs)
        if status != 200:
            raise CallError(f"{path} answered {status}", status)
        return data

    async def _call(
        self, engine: Engine, path: str, body: bytes | None, secs: float, is_probe: bool = False
    ) -> tuple[int, bytes]:
        async def call() -> tuple[int, bytes]:
            lines = headers.to_engine(_JSON, self._engine_key(), needs_id=False)
            method = "GET" if body is None else "POST"
            answer = await self._client.post(engine, path, lines, body or b"", method, is_probe)
            with contextlib.closing(answer):
                return answer.status, await read_all(answer)

        # Not `wait_for`, which before Python 3.12 can swallow a cancellation.
        task = asyncio.create_task(call())
        try:
            await asyncio.wait([task], timeout=secs)
        finally:
            is_late = task.cancel()
            error = None if is_late else task.exception()
        if is_late:
            raise CallTimeoutError(f"no answer to {path} in {secs:g} s")
        if isinstance(error, LegError):
            raise CallError(f"cannot be reached: {error}" if error.sent else str(error))
        if isinstance(error, errors.ApiError):
            raise CallError("cannot be reached: the proxy cannot open a connection")
        return task.result()

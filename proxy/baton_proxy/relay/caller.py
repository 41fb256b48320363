"""The client's end of a request, over raw ASGI."""

import asyncio
from typing import Any

from starlette.types import Receive, Scope, Send

from baton_proxy.api import errors
from baton_proxy.relay.leg import Headers


class CallerLeftError(Exception):
    pass


class Caller:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.method: str = scope["method"]
        self.headers: Headers = scope["headers"]
        self.header = dict(self.headers).get
        self.has_left = False
        self.interruptible = True  # whether leaving cancels the request's task
        self._receive = receive
        self._send = send
        self._has_started = False
        self._watcher: asyncio.Task[None] | None = None

    async def read_body(self, limit_bytes: int) -> bytes:
        if int(self.header(b"content-length", b"0")) > limit_bytes:
            raise errors.too_large(limit_bytes)
        parts, size = [], 0
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise CallerLeftError
            parts.append(message.get("body", b""))
            size += len(parts[-1])
            if size > limit_bytes:
                raise errors.too_large(limit_bytes)
            if not message.get("more_body"):
                return b"".join(parts)

    def watch(self) -> None:
        """From now on, cancel the current task if the client leaves."""
        task = asyncio.current_task()
        assert task is not None
        self._watcher = asyncio.create_task(self._watch(task))

    def stop_watching(self) -> None:
        if self._watcher is not None:
            self._watcher.cancel()

    async def start(self, status: int, headers: Headers) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        self._has_started = True

    async def write(self, data: bytes, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def respond(self, status: int, headers: Headers, body: bytes) -> None:
        await self.start(status, [(b"content-length", b"%d" % len(body)), *headers])
        await self.write(body, more=False)

    async def refuse(self, error: errors.ApiError) -> None:
        if self._has_started:
            # How vLLM itself ends a stream that fails after its status has gone out.
            await self.write(b"data: %b\n\ndata: [DONE]\n\n" % error.body, more=False)
            return
        headers = [(name.encode(), value.encode()) for name, value in error.headers.items()]
        await self.respond(
            error.status, [(b"content-type", b"application/json"), *headers], error.body
        )

    async def _watch(self, task: "asyncio.Task[Any]") -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.has_left = True
        if self.interruptible:
            task.cancel()

"""The client's end of a request, over raw ASGI."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from starlette.types import Receive, Scope, Send

from baton_proxy.formats import errors
from baton_proxy.formats.headers import Headers, new_request_id
from baton_proxy.loop.pacing import pause
from baton_proxy.server.uploads import FREE_BYTES, Upload
from baton_proxy.server.uvicorn_parts import IS_HELD, ON_LEAVING, hold_head, outlet

# In a scope: the server's own `send`, past a middleware that leaves bodies as they are.
SERVER_SEND = "baton.server_send"
_EVENT_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8")]
# nginx holds an answer back until its buffer is full, unless it is told not to.
_UNBUFFERED = [(b"x-accel-buffering", b"no"), (b"cache-control", b"no-cache")]
_COMMENT = b": keep-alive\n\n"


class CallerLeftError(Exception):
    pass


class Writer(Protocol):
    """Anything that writes to the client's transport directly, bypassing `Caller.write`."""

    has_written: bool


class Caller:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.query: bytes = scope.get("query_string", b"")
        self.host: str = (scope.get("client") or ("",))[0]
        self.headers: Headers = scope["headers"]
        self.header = dict(reversed(self.headers)).get  # of a repeated one the first, as in vLLM
        self.request_id = self.header(b"x-request-id") or new_request_id()
        self.has_left = False
        self.has_started = False
        self.has_body = False
        self.has_written = False  # since the last look at how quiet the stream is
        self.is_queued = False  # it may yet get a 429
        # Asked when the client leaves: whether the request's task should go on all the same.
        self.goes_on: Callable[[], bool] | None = None
        self.more_headers: Callable[[], Headers] | None = None  # for whatever it is answered
        self._state: dict[str, Any] = scope.get("state", {})
        self._upload: Upload | None = None
        self._receive = receive
        self._send = send
        self._server_send: Send = scope.get(SERVER_SEND, send)
        self._on_leaving = scope.get(ON_LEAVING)  # None under another server
        self._task: asyncio.Task[Any] | None = None  # while it is watched
        self._watcher: asyncio.Task[None] | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._commenting: asyncio.Task[None] | None = None
        self._expects_refusal: Callable[[], Awaitable[bool]] | None = None
        self._holds_status = False
        self._writer: Writer | None = None

    def identity(self, has_keys: bool) -> tuple[bytes, str]:
        """Identify the client by its key and, if keys are unchecked dummies, its address too."""
        key = self.header(b"authorization", b"").partition(b" ")[2].strip()
        return key or self.header(b"x-api-key", b""), "" if has_keys else self.host

    async def read_body(self, limit_bytes: int, upload_of: Callable[[int], Upload]) -> bytes:
        """Read the request body. `upload_of` reserves memory, given the body's largest size."""
        if (length := int(self.header(b"content-length", b"0"))) > limit_bytes:
            raise errors.too_large(limit_bytes)
        parts, size = [], 0
        while True:
            if self._upload is None and max(length, size) > FREE_BYTES:
                self._upload = upload_of(length or limit_bytes)
                await self._hold(self._upload, size)
            message = await self._receive()
            if message["type"] == "http.disconnect":
                self.has_left = True
                raise CallerLeftError
            parts.append(message.get("body", b""))
            size += len(parts[-1])
            if size > limit_bytes:
                raise errors.too_large(limit_bytes)
            if self._upload is not None:
                await self._hold(self._upload, size)
            if not message.get("more_body"):
                await pause()
                return b"".join(parts)

    def release_body(self) -> None:
        if self._upload is not None:
            self._upload.hold(0)

    def watch(self, keep_alive_secs: float, expects_refusal: Callable[[], Awaitable[bool]]) -> None:
        """Cancel the current task if the client leaves, and send keep-alives in long silences."""
        self._expects_refusal = expects_refusal
        task = self._task = asyncio.current_task()
        assert task is not None
        if self._on_leaving is not None:
            self._on_leaving(self._note_leaving)
        else:
            self._watcher = asyncio.create_task(self._watch())
        if keep_alive_secs:
            self._alarm = task.get_loop().call_later(keep_alive_secs, self._look, keep_alive_secs)

    def stop_watching(self) -> None:
        if self._task is None:
            return
        if self._on_leaving is not None:
            self._on_leaving(None)
        for job in (self._watcher, self._alarm, self._commenting):
            if job is not None:
                job.cancel()
        # Each refers back to us, and the cycle would keep the request's body for the collector.
        self._task = self._watcher = self._alarm = self._commenting = self._expects_refusal = None

    async def start(self, status: int, headers: Headers) -> None:
        self.has_started = True
        if self.request_id:
            headers = [*headers, (b"x-request-id", self.request_id)]
        if self.more_headers is not None:
            headers = headers + self.more_headers()
        hold_head(self._server_send)
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def start_stream(self, headers: Headers) -> None:
        if not self.has_started:
            await self.start(200, headers + _UNBUFFERED)

    def outlet(self) -> asyncio.Transport | None:
        return outlet(self._server_send)

    def follow(self, writer: Writer) -> None:
        """Count `writer`'s writes as activity too, so that they postpone keep-alive comments."""
        self._writer = writer

    def stop_following(self) -> None:
        self._take_note_of_writer()
        self._writer = None

    async def write(self, data: bytes, more: bool) -> None:
        self.has_body = self.has_written = True
        await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def end_stream(self, last: bytes = b"") -> None:
        self.stop_watching()
        await self.write(last, more=False)

    async def respond(self, status: int, headers: Headers, body: bytes) -> None:
        self.stop_watching()
        await self.start(status, [(b"content-length", b"%d" % len(body)), *headers])
        await self.write(body, more=False)

    async def refuse(self, error: errors.ApiError) -> None:
        named = {"content-type": "application/json", **error.headers}
        headers = [(name.encode(), value.encode("latin-1")) for name, value in named.items()]
        await self.respond(error.status, headers, error.body)

    async def _hold(self, upload: Upload, num_bytes: int) -> None:
        if not upload.fits:
            self._state[IS_HELD] = True
            await upload.wait()
            self._state[IS_HELD] = False
        upload.hold(num_bytes)

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._note_leaving()

    def _note_leaving(self) -> None:
        self.has_left = True
        if self._task is not None and not (self.goes_on and self.goes_on()):
            self._task.cancel()

    def _take_note_of_writer(self) -> None:
        if self._writer is not None and self._writer.has_written:
            self.has_written, self._writer.has_written = True, False

    def _look(self, keep_alive_secs: float) -> None:
        """Send a keep-alive if idle. Polling twice an interval saves a new timer for each write."""
        self._take_note_of_writer()
        if not self.has_written and (self._commenting is None or self._commenting.done()):
            self._commenting = asyncio.create_task(self._comment())
        self.has_written = False
        loop = asyncio.get_running_loop()
        self._alarm = loop.call_later(keep_alive_secs / 2, self._look, keep_alive_secs)

    async def _comment(self) -> None:
        """Send a keep-alive comment, unless its status 200 could hide a refusal still to come."""
        if self.is_queued and not self.has_started:
            return
        if not (self.has_started or self._holds_status) and self._expects_refusal is not None:
            self._holds_status = await self._expects_refusal()
        if self.has_started or not self._holds_status:
            await self.start_stream(_EVENT_STREAM)
            await self.write(_COMMENT, more=True)

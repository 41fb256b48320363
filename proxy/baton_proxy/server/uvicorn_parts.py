"""The only file that touches uvicorn's private parts, for what ASGI has no way to do.

- Limits on a head's size and on a sender's pace.
- Word of a client's leaving by callback. ASGI's own way costs each request a second task.
- Writing from a callback, which saves waking the request's task for each token.
- Sending an answer's head with its first bytes, which saves a system call and a packet.

`tests/proxy/server/test_uvicorn.py` fails when a part changes. pyproject.toml bounds the version.
"""

import asyncio
import functools
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, cast

from starlette.types import Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from baton_proxy.formats.errors import error_body

ON_LEAVING = "baton.on_leaving"  # in a request's scope: takes the callback, or None for no more
MIN_BYTES_PER_SEC = 8 << 10
# Closed with unread input, a socket is reset, and its client may never see the error.
_LINGER_SECS = 1.0


def limited_protocol(max_head_bytes: int, timeout_secs: float) -> Any:
    return functools.partial(_Limited, max_head_bytes, timeout_secs)


class _HeadTooLargeError(Exception):
    pass


class _Limited(HttpToolsProtocol):
    """A request has `timeout_secs` to arrive, and each byte of its body buys some of that back."""

    def __init__(self, max_head_bytes: int, timeout_secs: float, **given: Any) -> None:
        super().__init__(**given)
        self._max_head_bytes = max_head_bytes
        self._timeout_secs = timeout_secs
        self._deadline: float | None = None  # while a request is on its way in
        self._alarm: asyncio.TimerHandle | None = None
        self._in_head = True
        self._has_advanced = False
        self._unparsed_bytes = 0  # of a head, of trailers, or of chunk extensions
        self._is_refused = False
        self._on_leaving: Callable[[], None] | None = None  # one request is answered at a time

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = self.loop.time() + self._timeout_secs
        self._set_alarm()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        super().connection_lost(exc)
        if self._on_leaving is not None:
            self._on_leaving()

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        if self._deadline is None:
            self._deadline = self.loop.time() + self._timeout_secs
        self._has_advanced = False
        super().data_received(data)
        self._unparsed_bytes = 0 if self._has_advanced else self._unparsed_bytes + len(data)
        if self._unparsed_bytes > self._max_head_bytes:
            self._refuse_head()
        elif self._alarm is None:
            self._set_alarm()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[ON_LEAVING] = self._call_on_leaving  # type: ignore[literal-required]
        self._deadline = self._deadline or self.loop.time() + self._timeout_secs

    def on_headers_complete(self) -> None:
        size = len(self.url) + sum([len(name) + len(value) + 4 for name, value in self.headers])
        if size > self._max_head_bytes:
            self._refuse_head()
            raise _HeadTooLargeError  # stops the parser
        self._in_head, self._has_advanced = False, True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._has_advanced = True
        if self._deadline is not None:
            earned = self._deadline + len(body) / MIN_BYTES_PER_SEC
            self._deadline = min(earned, self.loop.time() + self._timeout_secs)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_head, self._deadline = True, None
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "The request is not valid HTTP/1.1.")

    def _call_on_leaving(self, callback: Callable[[], None] | None) -> None:
        self._on_leaving = callback
        if callback is not None:
            self.flow.resume_reading()  # a large body pauses it, and the close would go unseen

    def _set_alarm(self) -> None:
        self._alarm = None
        if self._deadline is not None:
            self._alarm = self.loop.call_at(self._deadline, self._on_alarm)

    def _on_alarm(self) -> None:
        if self._deadline is not None and self._deadline <= self.loop.time():
            if not self._is_answering_another():
                self._refuse(
                    408,
                    f"The request timed out: it was sent too slowly. The limit is "
                    f"{self._timeout_secs:g} s, and {MIN_BYTES_PER_SEC} bytes a second after that.",
                )
                return
            self._deadline = self.loop.time() + self._timeout_secs
        self._set_alarm()

    def _is_answering_another(self) -> bool:
        is_busy = self.cycle is not None and not self.cycle.response_complete
        return bool(self.pipeline) or (self._in_head and is_busy)

    def _refuse_head(self) -> None:
        self._refuse(431, f"The request's headers are over {self._max_head_bytes} bytes.")

    def _refuse(self, status: int, message: str) -> None:
        if self._is_refused or self.transport.is_closing():
            return
        self._is_refused = True
        is_answered = not self._in_head and self.cycle.response_started
        if is_answered or self._is_answering_another():
            self.transport.close()
            return
        if not self._in_head:  # tell the request's task, which waits for the body
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        body = error_body(status, message)
        self.transport.write(
            b"HTTP/1.1 %d %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
            b"connection: close\r\n\r\n%b"
            % (status, HTTPStatus(status).phrase.encode(), len(body), body)
        )
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self.loop.call_later(_LINGER_SECS, self.transport.close)


def outlet(send: Send) -> asyncio.Transport | None:
    """Where the chunks of a body that has begun may be written, between calls of `send`.

    None under another server, or inside a middleware.
    """
    cycle = _cycle(send)
    return cycle.transport if cycle is not None and cycle.chunked_encoding else None


def hold_head(send: Send) -> None:
    """Keep the head that is sent next until a body is sent, even an empty one."""
    if (cycle := _cycle(send)) is not None and cycle.scope["method"] != "HEAD":
        cycle.transport = cast(asyncio.Transport, _HeldHead(cycle))


class _HeldHead:
    """Stands in for a request's transport, for two writes."""

    __slots__ = ("_cycle", "_head", "transport")

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self.transport = cycle.transport
        self._cycle = cycle
        self._head = b""

    def write(self, data: bytes) -> None:
        if not self._head:
            self._head = data
        else:
            self._cycle.transport = self.transport
            self.transport.write(self._head + data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.transport, name)


def _cycle(send: Send) -> RequestResponseCycle | None:
    cycle = getattr(send, "__self__", None)
    return cycle if isinstance(cycle, RequestResponseCycle) else None

"""The only file that touches uvicorn's private parts, for what ASGI has no way to do.

- Limits on a head's size, and on how slowly a client may send and read.
- What real clients need of HTTP: offers to upgrade, HTTP/1.0, and an answer before their body.
- Handing a connection over to another protocol, for the links between replicas.
- A callback for when a client disconnects. ASGI's own way costs each request a second task.
- Writing from a callback, which saves waking the request's task for each token.
- Sending an answer's head with its first bytes, which saves a system call and a packet.

`tests/proxy/server/test_uvicorn.py` fails when a part changes. pyproject.toml bounds the version.
"""

import asyncio
import functools
from collections.abc import Callable
from http import HTTPStatus
from itertools import chain
from typing import Any, cast

import httptools
from starlette.types import Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from baton_proxy.formats.errors import error_body
from baton_proxy.upstream.sockets import give_up_after

ON_LEAVING = "baton.on_leaving"  # in a request's scope: takes the callback, or None for no more
# In a request's state: true while its body is left unread on purpose, and false after that.
IS_HELD = "baton.is_held"
MIN_BYTES_PER_SEC = 8 << 10
# Closed with unread input, a socket is reset, and its client may never see the error. So input is
# thrown away until it pauses for the first time here, or for at most the second.
_LINGER_SECS, _MAX_LINGER_SECS = 1.0, 30.0
_MAX_PIPELINED = 64
_LATE_SECS = 1.0  # an alarm this late shows that the proxy was not reading


# Given a request's target, the protocol that it offers and its connection, it may return an heir.
Upgrade = Callable[[bytes, bytes, asyncio.Transport], asyncio.Protocol | None]


def limited_protocol(
    max_head_bytes: int,
    timeout_secs: float,
    write_timeout_secs: float,
    upgrade: Upgrade | None = None,
) -> Any:
    return functools.partial(_Limited, max_head_bytes, timeout_secs, write_timeout_secs, upgrade)


class _RefusedError(Exception):
    """Raised in a parser callback to stop parsing a request that is refused."""


class _Limited(HttpToolsProtocol):
    """uvicorn's protocol with limits. A request has `timeout_secs`; body bytes earn time back."""

    def __init__(
        self,
        max_head_bytes: int,
        timeout_secs: float,
        write_timeout_secs: float,
        upgrade: Upgrade | None,
        **given: Any,
    ) -> None:
        self._upgrade = upgrade
        self._heir: asyncio.Protocol | None = None  # it stays behind us, so that uvicorn closes it
        self._pieces: list[bytes] = []  # of a body. One read can hold 40,000 tiny chunks.
        self.on_body = self._pieces.append  # type: ignore[method-assign,assignment]
        super().__init__(**given)
        self._write_timeout_secs = write_timeout_secs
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
        give_up_after(transport, self._write_timeout_secs)
        self._deadline = self.loop.time() + self._timeout_secs
        self._set_alarm()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        super().connection_lost(exc)
        if self._heir is not None:
            self._heir.connection_lost(exc)
        if self._on_leaving is not None:
            self._on_leaving()

    def data_received(self, data: bytes) -> None:
        if self._heir is not None:
            self._heir.data_received(data)
            return
        if self._is_refused:
            self._has_advanced = True
            return
        if self._deadline is None:
            self._deadline = self.loop.time() + self._timeout_secs
        self._has_advanced = False
        self._unset_keepalive_if_required()
        self._parse(data)
        if not self._in_head:
            self._take_body()
            if self.cycle.transport is self.transport:
                self.cycle.transport = cast(asyncio.Transport, _Lingering(self))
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
        size = len(self.url) + sum(map(len, chain(*self.headers))) + 4 * len(self.headers)
        if size > self._max_head_bytes:
            self._refuse_head()
            raise _RefusedError
        if len(self.pipeline) >= _MAX_PIPELINED:
            raise _RefusedError
        self._has_advanced = True
        if self.parser.should_upgrade():
            return  # it is parsed again without the offer
        self._in_head = False
        super().on_headers_complete()
        if self.scope["http_version"] == "1.0":
            _send_no_chunks(self.cycle)

    def on_message_complete(self) -> None:
        if self._in_head:
            return
        self._take_body()
        self._in_head, self._deadline = True, None
        if isinstance(self.cycle.transport, _Lingering):
            self.cycle.transport = self.transport
        super().on_message_complete()

    def _parse(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                break
            except httptools.HttpParserUpgrade as offer:
                # The parser takes what follows such a head for the new protocol, and not the body.
                if (method := self.parser.get_method()) == b"CONNECT":
                    break
                if self._upgrade is not None and not self._is_answering_another():
                    offered = dict(self.headers).get(b"upgrade", b"")
                    self._heir = self._upgrade(self.url, offered, self.transport)
                if self._heir is not None:
                    self._deadline = None
                    return
                version = self.parser.get_http_version().encode()
                lines = [b"%b: %b\r\n" % each for each in self.headers if each[0] != b"upgrade"]
                head = b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(lines))
                data = head + data[offer.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
        self._refuse(400, "The request is not valid HTTP/1.1.")

    def _take_body(self) -> None:
        if self._pieces:
            body, self._has_advanced = b"".join(self._pieces), True
            self._pieces.clear()
            if self._deadline is not None:
                earned = self._deadline + len(body) / MIN_BYTES_PER_SEC
                self._deadline = min(earned, self.loop.time() + self._timeout_secs)
            HttpToolsProtocol.on_body(self, body)

    def _call_on_leaving(self, callback: Callable[[], None] | None) -> None:
        self._on_leaving = callback
        if callback is not None and self.transport.is_closing():  # while its body was being read
            callback()
        elif callback is not None:
            self.flow.resume_reading()  # a large body pauses it, and the close would go unseen

    def _set_alarm(self) -> None:
        self._alarm = None
        if self._deadline is not None:
            self._alarm = self.loop.call_at(self._deadline, self._on_alarm)

    def _on_alarm(self) -> None:
        if self._deadline is not None and self._deadline <= self.loop.time():
            is_held = not self._in_head and self._was_held()
            is_late = self.loop.time() - self._deadline > _LATE_SECS
            if not (is_held or is_late or self._is_answering_another()):
                self._refuse(
                    408,
                    f"The request timed out: it was sent too slowly. The limit is "
                    f"{self._timeout_secs:g} s, and {MIN_BYTES_PER_SEC} bytes a second after that.",
                )
                return
            self._deadline = self.loop.time() + self._timeout_secs
        self._set_alarm()

    def _was_held(self) -> bool:
        state = self.scope["state"]
        return bool(state.get(IS_HELD)) or state.pop(IS_HELD, None) is not None

    def _is_answering_another(self) -> bool:
        is_busy = self.cycle is not None and not self.cycle.response_complete
        return bool(self.pipeline) or (self._in_head and is_busy)

    def _refuse_head(self) -> None:
        self._refuse(431, f"The request's headers are over {self._max_head_bytes} bytes.")

    def _refuse(self, status: int, message: str) -> None:
        if self._is_refused or self.transport.is_closing():
            return
        is_answered = not self._in_head and self.cycle.response_started
        if is_answered or self._is_answering_another():
            self._is_refused = True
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
        self._close_gently()

    def _close_gently(self) -> None:
        self._is_refused, self._has_advanced = True, True
        if not self.transport.is_closing():
            if self.transport.can_write_eof():
                self.transport.write_eof()
            self.flow.resume_reading()
            self._linger(until=self.loop.time() + _MAX_LINGER_SECS)

    def _linger(self, until: float) -> None:
        if self._has_advanced and self.loop.time() < until:
            self._has_advanced = False
            self.loop.call_later(_LINGER_SECS, self._linger, until)
        else:
            self.transport.close()


class _Lingering:
    """Stands in for a request's transport while its body is on its way in."""

    def __init__(self, protocol: _Limited) -> None:
        self.close = protocol._close_gently
        self._transport = protocol.transport

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


def _send_no_chunks(cycle: RequestResponseCycle) -> None:
    """Answer an HTTP/1.0 client without chunks: a body of no length ends with the connection."""
    send, has_length = cycle.send, True

    async def send_plainly(message: Any) -> None:
        nonlocal has_length
        while cycle.flow.write_paused and not cycle.disconnected:
            await cycle.flow.drain()
        if message["type"] == "http.response.start":
            has_length = b"content-length" in dict(message.get("headers", ()))
            cycle.chunked_encoding = None if has_length else False
        elif not has_length:
            cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.send = send_plainly  # type: ignore[method-assign]


def outlet(send: Send) -> asyncio.Transport | None:
    """Return the transport to which a started body's chunks may be written, between `send` calls.

    None under another server, or inside a middleware.
    """
    cycle = _cycle(send)
    return cycle.transport if cycle is not None and cycle.chunked_encoding else None


def hold_head(send: Send) -> None:
    """Keep the head that is sent next until a body is sent, even an empty one."""
    if (cycle := _cycle(send)) is not None and cycle.scope["method"] != "HEAD":
        cycle.transport = cast(asyncio.Transport, _HeldHead(cycle))


class _HeldHead:
    """Stands in for a request's transport, to join the head and the first body write."""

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

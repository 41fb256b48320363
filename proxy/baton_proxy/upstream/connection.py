"""One HTTP/1.1 connection to an engine: httptools parses, and this file only buffers and wakes."""

import asyncio
from collections.abc import Callable
from typing import Protocol, cast

import httptools

from baton_proxy.formats.events import ANY_EVENT_END, EVENT_END, MAX_EVENT_BYTES
from baton_proxy.formats.headers import Headers, encodings
from baton_proxy.upstream.inflater import Inflater

# Past this much unread body the socket is left alone, so a slow client slows only its own stream.
_HIGH_WATER_BYTES = 1 << 16
_MAX_ANSWER_BYTES = 512 << 20  # that are not streamed; embeddings can come to hundreds of MB
_MAX_HEAD_BYTES = 1 << 20
_ENCODING_HEADERS = (b"content-encoding", b"transfer-encoding")
_CRLF = b"\r\n"
_SIZE_LINES = {size: b"%x\r\n" % size for size in range(1, 1024)}  # formatting one takes longer
# By the length of one whole chunk, its first line and the size of its data.
_CHUNKS = {len(line) + size + 2: (line, size) for size, line in _SIZE_LINES.items()}
_NO_CHUNK = b"", -1


class LegError(Exception):
    """The engine gave no complete answer. Unless `sent`, it certainly never saw the request."""

    def __init__(self, message: str, sent: bool = True) -> None:
        super().__init__(message)
        self.sent = sent
        self.is_stale = False  # a kept connection closed before a byte of the answer


class Converter(Protocol):
    def feed(self, data: bytes) -> bytes: ...


class Answer:
    """An engine's HTTP response. It stays readable after its connection is reused."""

    def __init__(self, connection: "Connection") -> None:
        self.status = 0
        self.headers: Headers = []  # names in lower case
        self.content_type = b""  # in lower case
        self.parsed_bytes = 0
        self.has_ended = False
        self._connection = connection
        self._transport = connection.transport
        self._parts: list[bytes] = []
        self._unread_bytes = 0
        self._paused = False
        self._is_poured = False
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def head(self) -> None:
        while not self.status:
            await self._more()

    async def read(self) -> bytes:
        """Return the body bytes that have come since the last call; empty only at the end."""
        while not self._parts and not self.has_ended:
            await self._more()
        data = b"".join(self._parts)
        self._parts.clear()
        self._unread_bytes = 0
        if self._paused:
            self._resume()
        return data

    async def wait_for_event(self) -> None:
        """Wait until the body holds a complete event or has ended, without consuming it."""
        if self._parts and EVENT_END in self._parts[0]:  # as it often comes with the head
            return
        seen, searched = bytearray(), 0
        while not self.has_ended and len(seen) <= MAX_EVENT_BYTES:
            seen += await self.read()
            if seen.find(EVENT_END, searched) >= 0 or ANY_EVENT_END.search(seen, searched):
                break
            searched = max(0, len(seen) - 1)
        self.put_back(bytes(seen))

    def put_back(self, data: bytes) -> None:
        """Put `data` back, so that the next `read` starts with it."""
        if data:
            self._parts.insert(0, data)

    async def peek_at_all(self) -> bytes:
        """Wait for the end and return the body unconsumed. A long body never gets that far."""
        while not self.has_ended:
            await self._more()
        return b"".join(self._parts)

    async def pour(self, converter: Converter, outlet: asyncio.Transport) -> None:
        """Convert each piece as it comes and write it to `outlet` as a chunk, with no task woken.

        Returns on `wake`, when `outlet` lags, and once `read` has something, as at the end.
        """
        if not self._parts and not self.has_ended:
            more, self._is_poured = self._more(), True
            self._connection.converter, self._connection.outlet = converter, outlet
            try:
                await more
            finally:
                self._stop_pouring()

    def close(self) -> None:
        """Close the response. If it has not ended, the engine sees its client disconnect."""
        if not self.has_ended:
            self._transport.abort()

    def feed(self, data: bytes) -> None:
        if not data:  # which would read as the end
            return
        self._parts.append(data)
        self._unread_bytes += len(data)
        if self._unread_bytes > _HIGH_WATER_BYTES and not self._paused:
            self._paused = True
            self._transport.pause_reading()

    def end(self) -> None:
        self.has_ended = True
        if self._paused:
            self._resume()

    def fail(self, error: Exception) -> None:
        self._error = error

    def wake(self) -> None:
        self._stop_pouring()
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _stop_pouring(self) -> None:
        if self._is_poured:  # or the connection may carry another answer by now
            self._is_poured, self._connection.converter = False, None

    def _resume(self) -> None:
        self._paused = False
        if not self._transport.is_closing():
            self._transport.resume_reading()

    def _more(self) -> asyncio.Future[None]:
        if self._error is not None:
            raise self._error
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter


async def read_all(answer: Answer, limit_bytes: int = _MAX_ANSWER_BYTES) -> bytes:
    parts, size = [], 0
    while part := await answer.read():
        parts.append(part)
        if (size := size + len(part)) > limit_bytes:
            raise LegError(f"its answer is over {limit_bytes} bytes")
    return b"".join(parts)


class Connection(asyncio.Protocol):
    __slots__ = (
        *("_answer", "_body", "_inflater", "_is_between_chunks", "_on_idle", "_on_lost"),
        *("_parser", "converter", "on_body", "outlet", "transport"),
    )
    transport: asyncio.Transport
    outlet: asyncio.Transport

    def __init__(
        self, on_idle: Callable[["Connection"], None], on_lost: Callable[["Connection"], None]
    ) -> None:
        self.converter: Converter | None = None  # while an answer is being poured
        self._is_between_chunks = False
        self._inflater: Inflater | None = None  # for a gateway that compresses unasked
        self._on_idle = on_idle
        self._on_lost = on_lost
        self._body: list[bytes] = []  # of one read from the socket
        self.on_body = self._body.append
        self._parser = httptools.HttpResponseParser(self)
        self._answer: Answer | None = None

    def request(self, head: bytes, body: bytes) -> Answer:
        answer = Answer(self)
        if self.transport.is_closing():
            answer.fail(LegError("the engine closed the connection", sent=False))
        else:
            self._answer = answer
            self.transport.writelines((head, body))
        return answer

    def cut(self, problem: str) -> None:
        self._fail(LegError(problem))
        self.transport.abort()

    # Called by asyncio

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        # Nearly every token is one whole chunk, which would leave the parser as it found it.
        if self.converter is not None and self._is_between_chunks:
            line, size = _CHUNKS.get(len(data), _NO_CHUNK)
            if len(body := data.removeprefix(line).removesuffix(_CRLF)) != size:
                body = self._parse(data)
        else:
            body = self._parse(data)
        if not body or (converter := self.converter) is None:
            return
        outlet = self.outlet
        try:
            if size := len(body := converter.feed(body)):
                outlet.write((_SIZE_LINES.get(size) or b"%x\r\n" % size) + body + _CRLF)
            if outlet.get_write_buffer_size() <= _HIGH_WATER_BYTES:
                return
        except Exception as error:
            if not outlet.is_closing():  # it is the converter's error, not the engine's
                self._fail(error)
                self.transport.abort()
        if self._answer is not None:
            self._answer.wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_lost(self)
        if (answer := self._answer) is not None:
            framed = any(n in (b"content-length", b"transfer-encoding") for n, _ in answer.headers)
            if answer.status and not framed and exc is None:
                answer.end()  # a body without a length ends with its connection
            else:
                self._fail(LegError(f"the engine closed the connection{f': {exc}' if exc else ''}"))
            answer.wake()
        del self._parser  # it refers back to us, and the cycle would wait for the collector

    # Called by httptools. An exception here, such as for bytes after the answer, is a parse error.

    def on_message_begin(self) -> None:
        assert self._answer is not None

    def on_header(self, name: bytes, value: bytes) -> None:
        assert self._answer is not None
        if not self._answer.status:  # or it is a trailer
            self._answer.headers.append((name := name.lower(), value))
            if name == b"content-type":
                self._answer.content_type = value.lower()
            elif name in _ENCODING_HEADERS and value != b"chunked":
                found = encodings(self._answer.headers)
                self._inflater = Inflater(found) if found else None

    def on_headers_complete(self) -> None:
        assert self._answer is not None
        if (status := self._parser.get_status_code()) >= 200:
            self._answer.status = status
        else:
            self._answer.headers, self._answer.content_type = [], b""

    def on_message_complete(self) -> None:
        assert self._answer is not None
        if not self._answer.status:  # a 1xx: the real answer follows
            return
        if self._body:
            self._answer.feed(self._take_body())
        if self._inflater is not None:
            self._inflater.finish()
            self._inflater = None
        self._answer.end()
        self._answer = None
        # An engine can answer before it has read a large request; the rest would be in the way.
        if self._parser.should_keep_alive() and not self.transport.get_write_buffer_size():
            self._on_idle(self)
        else:
            self.transport.abort()

    def _parse(self, data: bytes) -> bytes:
        """Parse `data`, and return its body bytes if they are poured. If not, buffer them."""
        answer = self._answer
        if answer is None:
            self.transport.abort()
            return b""
        answer.parsed_bytes += len(data)
        try:
            self._parser.feed_data(data)
            body = self._take_body()
        except (httptools.HttpParserError, httptools.HttpParserUpgrade, ValueError) as error:
            self.cut(f"the engine's answer cannot be read: {error.__context__ or error}")
            self._body.clear()
            return b""
        if not answer.status and answer.parsed_bytes > _MAX_HEAD_BYTES:
            self.cut(f"the engine's headers are over {_MAX_HEAD_BYTES} bytes")
        # This CRLF is not the body's, and follows no size line, so it can only end a chunk.
        self._is_between_chunks = (
            body[-2:] == EVENT_END and data[-3:] == b"\n\r\n" and self._inflater is None
        )
        if self.converter is not None and self._answer is not None:
            return body
        if body:
            answer.feed(body)
        answer.wake()
        return b""

    def _take_body(self) -> bytes:
        body = b"".join(self._body)
        self._body.clear()
        return body if self._inflater is None else self._inflater.feed(body)

    def _fail(self, error: Exception) -> None:
        if self._answer is not None:
            self._answer.fail(error)
            self._answer.wake()
            self._answer = None

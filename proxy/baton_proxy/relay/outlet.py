"""Two things that ASGI has no way to do, done on uvicorn's own objects where they are found.

Writing from a callback saves waking the request's task for each token, only for that to hand the
bytes to uvicorn. Sending an answer's head with its first bytes saves a system call and a packet.
"""

import asyncio
from typing import Any, cast

from starlette.types import Send
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle


class Outlet:
    __slots__ = ("flow", "transport")

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self.flow = cycle.flow
        held = cycle.transport
        self.transport = held.transport if isinstance(held, _HeldHead) else held

    @classmethod
    def behind(cls, send: Send) -> "Outlet | None":
        """For a stream that has begun. None under another server, or behind a middleware."""
        cycle = _cycle(send)
        return cls(cycle) if cycle is not None and cycle.chunked_encoding else None

    @property
    def is_open(self) -> bool:
        """Not while the client lags: the task must then wait for it, and so slow the engine."""
        return not (self.flow.write_paused or self.transport.is_closing())

    def write(self, data: bytes) -> None:
        self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))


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

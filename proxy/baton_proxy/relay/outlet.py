"""Writes to a client's stream from a callback, which ASGI has no way to do.

It saves waking the request's task for each token, only for that to hand the bytes to uvicorn.
"""

from starlette.types import Send
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle


class Outlet:
    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle = cycle

    @classmethod
    def behind(cls, send: Send) -> "Outlet | None":
        """For a stream that has begun. None under another server, or behind a middleware."""
        cycle = getattr(send, "__self__", None)
        is_usable = isinstance(cycle, RequestResponseCycle) and cycle.chunked_encoding
        return cls(cycle) if cycle is not None and is_usable else None

    @property
    def is_open(self) -> bool:
        """Not while the client lags: the task must then wait for it, and so slow the engine."""
        cycle = self._cycle
        return not (cycle.flow.write_paused or cycle.transport.is_closing())

    def write(self, data: bytes) -> None:
        self._cycle.transport.write(b"%x\r\n%b\r\n" % (len(data), data))

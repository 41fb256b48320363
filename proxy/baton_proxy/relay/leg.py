"""What a request needs from the client that carries its legs."""

from collections.abc import Callable
from typing import Protocol

from baton_proxy.fleet.engine import Engine

Headers = list[tuple[bytes, bytes]]
# While a read waits, each piece of body is offered to this first. True takes it.
Shortcut = Callable[[bytes], bool]


class LegError(Exception):
    """The engine gave no whole answer. Unless `sent`, it certainly never saw the request."""

    def __init__(self, message: str, sent: bool = True) -> None:
        super().__init__(message)
        self.sent = sent
        self.is_stale = False  # a kept connection closed before a byte of the answer


class Answer(Protocol):
    status: int
    headers: Headers  # names in lower case
    has_ended: bool
    shortcut: Shortcut | None  # for the next read alone

    async def read(self) -> bytes:
        """All of the body that has come since the last call; empty only at its end."""

    def close(self) -> None:
        """Be done with the answer. If it has not ended, the engine sees its client leave."""


class LegClient(Protocol):
    async def post(
        self,
        engine: Engine,
        path: str,
        headers: bytes,
        body: bytes,
        method: str = "POST",
        needs_new_connection: bool = False,
    ) -> Answer:
        """Return once the answer's head is in. `headers` are whole lines, less host and length."""

    def cut(self, engine: Engine, problem: str) -> None:
        """Fail every leg that is open on an engine."""

    def close(self) -> None: ...


async def read_all(answer: Answer) -> bytes:
    parts = []
    while part := await answer.read():
        parts.append(part)
    return b"".join(parts)

"""Runs an attempt's decode leg beside its prefill leg, from the moment that the prefill begins."""

import asyncio
from collections.abc import Awaitable, Coroutine
from typing import Any, Protocol

from baton_connector.wire.watching import Watched


class Decoding(Protocol):
    def open_early(self, ticket: bytes) -> Coroutine[Any, Any, None] | None:
        """What sends the decode leg, and waits as for any other. None if it cannot go now."""

    def ends_badly(self) -> Coroutine[Any, Any, bool]:
        """Wait for the end of an open leg's answer, which stays unread. Raises if it breaks."""

    def take_back(self) -> None:
        """Hang up on the leg, as its ticket is void. Its seat stays."""


class Overlap:
    """Nothing reaches the client before the prefill leg's answer, which has its token counts."""

    def __init__(self, decoding: Decoding) -> None:
        self._decoding: Decoding | None = decoding
        self._tasks: list[asyncio.Future[Any]] = []
        self.opening: asyncio.Future[None] | None = None  # the decode leg's, while that is alive

    async def run(self, prefill: Awaitable[None], watched: Watched) -> bool:
        """Return true once the prefill leg is answered, or false if the decode leg has an error.

        Raises the failure of either. That of the prefill comes first, as it causes the other's.
        """
        reading = self._start(prefill)
        if await self._decode_fails_first(reading, watched):
            return False
        if watched.withdrawn.done():
            self.drop_decode_leg()
        await reading
        return True

    def drop_decode_leg(self) -> None:
        if self.opening is not None and self._decoding is not None:
            self.opening.cancel()
            self.opening = None
            self._decoding.take_back()

    def close(self) -> None:
        for task in self._tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()  # another failure has been raised in its place
        # They refer back to the attempt, and the cycle would keep its body for the collector.
        self._tasks.clear()
        self._decoding = self.opening = None

    async def _decode_fails_first(self, reading: "asyncio.Future[Any]", watched: Watched) -> bool:
        """False once the prefill leg has ended or its lease is withdrawn, or if no leg can go."""
        decoding, endings = self._decoding, (reading, watched.withdrawn)
        assert decoding is not None

        async def comes_first(step: asyncio.Future[Any]) -> bool:
            await asyncio.wait([step, *endings], return_when=asyncio.FIRST_COMPLETED)
            return not any(ending.done() for ending in endings)

        if not await comes_first(watched.begun):
            return False
        if (sending := decoding.open_early(watched.begun.result())) is None:
            return False
        self.opening = self._start(sending)
        if not await comes_first(self.opening):
            return False
        self.opening.result()
        verdict = self._start(decoding.ends_badly())
        try:
            if await comes_first(verdict) and verdict.result():
                return True
        finally:
            verdict.cancel()
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        return False

    def _start(self, work: Awaitable[Any]) -> "asyncio.Future[Any]":
        self._tasks.append(task := asyncio.ensure_future(work))
        return task

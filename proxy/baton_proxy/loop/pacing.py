"""Spreads long work over many turns of the event loop, so that tokens pass between its steps."""

import asyncio
import functools
import time
from collections.abc import Generator
from typing import TypeVar

_T = TypeVar("_T")
Steps = Generator[None, None, _T]  # work that yields wherever it may be interrupted

_TURN_SECS = 0.005  # no step begins later than this into a turn
_NEXT_UP = 32  # so many look for time in each turn; the rest sleep


class _Pacer:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.waiting = 0
        self._loop = loop
        self._ends_at: float | None = None
        self._next_up = asyncio.Semaphore(_NEXT_UP)

    def has_time(self) -> bool:
        if self._ends_at is None:
            self._ends_at = time.monotonic() + _TURN_SECS
            self._loop.call_soon(self._begin_turn)
            return True
        return time.monotonic() < self._ends_at

    async def wait(self) -> None:
        self.waiting += 1
        try:
            async with self._next_up:
                for _ in range(2):  # or the job that spent this turn would get the next one too
                    await asyncio.sleep(0)
                while not self.has_time():  # noqa: ASYNC110
                    await asyncio.sleep(0)
        finally:
            self.waiting -= 1

    def _begin_turn(self) -> None:
        self._ends_at = None


_pacer_of = functools.lru_cache(maxsize=4)(_Pacer)


async def pause() -> None:
    """Call it before a step. It returns at once while the turn has time and nobody is waiting."""
    pacer = _pacer_of(asyncio.get_running_loop())
    if pacer.waiting or not pacer.has_time():
        await pacer.wait()


async def paced(steps: Steps[_T]) -> _T:
    while True:
        await pause()
        try:
            next(steps)
        except StopIteration as end:
            result: _T = end.value
            return result


def at_once(steps: Steps[_T]) -> _T:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: _T = end.value
            return result

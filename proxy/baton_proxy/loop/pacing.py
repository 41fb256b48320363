"""Spreads long work over many turns of the event loop, so that tokens pass between its steps."""

import asyncio
import functools
import time
from collections import OrderedDict
from collections.abc import Generator
from itertools import islice
from typing import TypeVar

_T = TypeVar("_T")
Steps = Generator[None, None, _T]  # work that yields wherever it may be interrupted

_TURN_SECS = 0.005  # no step begins later than this into a turn


class _Pacer:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.waiting: OrderedDict[object, asyncio.Future[None]] = OrderedDict()  # oldest first
        self._loop = loop
        self._ends_at: float | None = None
        self._served = 0  # of those that wait, in this turn
        self._is_ticking = False

    def has_time(self) -> bool:
        if self._ends_at is None:
            self._ends_at = time.monotonic() + _TURN_SECS
            self._tick_soon()
            return True
        return time.monotonic() < self._ends_at

    async def wait(self) -> None:
        place, has_time = object(), False
        try:
            while not has_time:
                alarm = self.waiting[place] = self._loop.create_future()
                self._tick_soon()
                await alarm
                has_time = self.has_time()
            self._served += 1
        finally:
            del self.waiting[place]

    def _tick_soon(self) -> None:
        if not self._is_ticking:
            self._is_ticking = True
            self._loop.call_soon(self._begin_turn)

    def _begin_turn(self) -> None:
        """Wake a few more than the last turn had time for. Each one too many costs CPU time."""
        for alarm in islice(self.waiting.values(), self._served + 2):
            if not alarm.done():
                alarm.set_result(None)
        self._ends_at, self._served, self._is_ticking = None, 0, False
        if self.waiting:
            self._tick_soon()


_pacer_of = functools.lru_cache(maxsize=4)(_Pacer)


async def pause() -> None:
    """Wait for a loop turn with time for a step. It returns at once if this turn has some."""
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

"""Virtual time: a clock that jumps from one timer to the next."""

import heapq
import math
from collections.abc import Callable
from itertools import count
from typing import Any

from msgspec import Struct


class Timer(Struct):
    action: Callable[..., None] | None
    arguments: tuple[Any, ...]

    def cancel(self) -> None:
        self.action = None


class Agenda:
    """Has the two methods of an event loop that the scheduler's driver and the engines use."""

    def __init__(self) -> None:
        self.is_stopped = False
        self._now = 1000.0  # since the scheduler takes 0 for the distant past
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = count()

    def time(self) -> float:
        return self._now

    def call_later(self, secs: float, action: Callable[..., None], *arguments: Any) -> Timer:
        timer = Timer(action, arguments)
        heapq.heappush(self._timers, (self._now + secs, next(self._order), timer))
        return timer

    def run(self, secs: float = math.inf) -> None:
        """Run the timers of the next `secs`, or until one of them sets `is_stopped`."""
        until, timers, self.is_stopped = self._now + secs, self._timers, False
        while timers and timers[0][0] <= until and not self.is_stopped:
            self._now, _, timer = heapq.heappop(timers)
            if timer.action is not None:
                timer.action(*timer.arguments)
        if not self.is_stopped and secs < math.inf:
            self._now = until

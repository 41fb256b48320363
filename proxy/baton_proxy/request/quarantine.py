"""Remembers, for a while, the requests that were found to crash engines."""

import time
from collections.abc import Callable

_MAX_ENTRIES = 4096


class Quarantine:
    def __init__(self, secs: float) -> None:
        self._secs = secs
        self._until: dict[int, float] = {}  # by likeness, soonest first

    def add(self, likeness: int) -> None:
        self._until.pop(likeness, None)
        self._until[likeness] = time.monotonic() + self._secs
        if len(self._until) > _MAX_ENTRIES:
            del self._until[next(iter(self._until))]

    def secs_left(self, likeness: Callable[[], int]) -> float:
        """Return how long a request stays refused. `likeness` is called only if any is held."""
        while self._until:
            now, (first, until) = time.monotonic(), next(iter(self._until.items()))
            if until > now:
                return self._until.get(likeness(), now) - now
            del self._until[first]
        return 0.0

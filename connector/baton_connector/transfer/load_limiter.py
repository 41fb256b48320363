"""Bounds the loads that share a rank's link. More would only slow each other, and lose packets."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Protocol

MAX_LOADS = 16


class Load(Protocol):
    @property
    def is_cancelled(self) -> bool: ...

    @property
    def moved_at(self) -> float: ...

    @property
    def awaits_prefill(self) -> bool: ...


class LoadLimiter:
    """Admits `MAX_LOADS` at once, not counting those that await a prefill or have gone quiet."""

    def __init__(self, quiet_secs: float) -> None:
        self._quiet_secs = quiet_secs
        self._next_up = threading.Lock()
        self._changed = threading.Condition()
        self._began: dict[Load, float] = {}

    @contextlib.contextmanager
    def turn(self, load: Load) -> Iterator[int]:
        """Wait for a load's turn, and yield how many others are moving."""
        with self._next_up, self._changed:
            while (count := self._count_moving()) >= MAX_LOADS and not load.is_cancelled:
                self._changed.wait(self._quiet_secs / 4)
            self._began[load] = time.monotonic()
        try:
            yield count
        finally:
            with self._changed:
                del self._began[load]
                self._changed.notify()

    def _count_moving(self) -> int:
        since = time.monotonic() - self._quiet_secs
        return sum(
            max(began, load.moved_at) > since and not load.awaits_prefill
            for load, began in self._began.items()
        )

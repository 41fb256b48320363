"""Measures the event loop's lag, and keeps it from counting as an engine's slowness."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

_SLICE_SECS = 0.1
_MIN_SLICES = 16  # more than the turns that one call takes
_LAG_INTERVAL_SECS = 0.05


async def ends_within(task: "asyncio.Future[Any]", secs: float) -> bool:
    """Return whether `task` ends within `secs`, not counting time that the loop was stalled.

    It leaves the task running. `wait_for` would not, and before Python 3.12 it can swallow a
    cancellation that comes just as the task ends.
    """
    slices = max(_MIN_SLICES, math.ceil(secs / _SLICE_SECS))
    for _ in range(slices):
        if (await asyncio.wait([task], timeout=secs / slices))[0]:
            return True
    return False


async def watch_lag(observe: Callable[[float], None]) -> None:
    while True:
        due = time.monotonic() + _LAG_INTERVAL_SECS
        await asyncio.sleep(_LAG_INTERVAL_SECS)
        observe(max(0.0, time.monotonic() - due))

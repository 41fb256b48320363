"""Lets running requests finish when the proxy shuts down."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

_POLL_SECS = 0.05


class Drain:
    def __init__(self) -> None:
        self.has_begun = False
        self.on_begun: Callable[[], None] = lambda: None
        self.refuses_requests = False
        self.requests: set[asyncio.Task[Any] | None] = set()

    async def run(
        self, delay_secs: float, limit_secs: float, is_forced: Callable[[], bool]
    ) -> None:
        """Take requests for `delay_secs` more, then give those that run `limit_secs` to finish."""
        self.has_begun = True
        self.on_begun()
        await _wait(delay_secs, is_forced)
        self.refuses_requests = True
        await _wait(limit_secs, lambda: is_forced() or not self.requests)
        for task in filter(None, self.requests):
            task.cancel()


async def _wait(secs: float, is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + secs
    while time.monotonic() < deadline and not is_done():  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECS)

"""Lets running requests finish when the proxy shuts down."""

import asyncio
from collections.abc import Callable
from typing import Any

from baton_proxy.loop.jobs import until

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
        await until(is_forced, delay_secs, _POLL_SECS)
        self.refuses_requests = True
        await until(lambda: is_forced() or not self.requests, limit_secs, _POLL_SECS)
        for task in filter(None, self.requests):
            task.cancel()

"""Runs the background jobs that last as long as the proxy does."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

logger = logging.getLogger(__name__)

_FIRST_REST_SECS, _MAX_REST_SECS = 0.25, 10.0


async def keep_running(job: Callable[..., Awaitable[None]], *args: object) -> None:
    """Run a job until it returns. Each time that it raises, log that and restart it."""
    rest_secs = _FIRST_REST_SECS
    while True:
        began = time.monotonic()
        try:
            return await job(*args)
        except Exception:
            if time.monotonic() - began > _MAX_REST_SECS:
                rest_secs = _FIRST_REST_SECS
            name = " of ".join([getattr(job, "__qualname__", "a job"), *map(str, args)])
            logger.exception("%s failed, and starts again in %g s", name, rest_secs)
        await asyncio.sleep(rest_secs)
        rest_secs = min(2 * rest_secs, _MAX_REST_SECS)


async def every(secs: float, chore: Callable[[], None]) -> None:
    while True:
        chore()
        await asyncio.sleep(secs)


async def until(is_done: Callable[[], bool], secs: float, look_secs: float) -> None:
    """Wait for a condition that nothing signals, for `secs` at most."""
    deadline = time.monotonic() + secs
    while time.monotonic() < deadline and not is_done():  # noqa: ASYNC110
        await asyncio.sleep(look_secs)


def abandon(task: "asyncio.Future[Any]") -> None:
    """Cancel a task or, if it has already failed, keep asyncio from logging its error."""
    if not task.cancel() and not task.cancelled():
        task.exception()


def first_of(*futures: "asyncio.Future[Any]") -> "asyncio.Future[None]":
    """Return a future that is done once any of these is. It is far cheaper than `asyncio.wait`."""
    first: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def note_done(_: object) -> None:
        if not first.done():
            first.set_result(None)

    for future in futures:
        future.add_done_callback(note_done)
    return first


@contextlib.asynccontextmanager
async def in_background(*jobs: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

"""Times a stream while a long prompt is computed beside it."""

import asyncio
import contextlib
import time
from itertools import pairwise
from typing import NamedTuple

from baton_deploy.check.calls import Server
from baton_deploy.check.engine import COMPLETIONS
from baton_deploy.check.prompts import Prompt

_TOKENS_AROUND = 10  # that the stream gets before the prompt, and after it


class Stall(NamedTuple):
    times: list[float]  # of the stream's tokens
    sent_at: float  # the long prompt
    answered_at: float

    @property
    def longest_gap_secs(self) -> float:
        return max(later - earlier for earlier, later in pairwise(self.times))


async def time_stall(server: Server, short: Prompt, long: Prompt, most_tokens: int) -> Stall:
    """Stream an answer of at most `most_tokens` to `short`, and send `long` in the middle of it."""

    async def prefill() -> tuple[float, float]:
        sent_at = time.monotonic()
        await server.fetch(COMPLETIONS, long.body(1))
        return sent_at, time.monotonic()

    times: list[float] = []
    task, left = None, _TOKENS_AROUND
    try:
        async with contextlib.aclosing(
            server.token_times(COMPLETIONS, short.body(most_tokens))
        ) as s:
            async for at in s:
                times.append(at)
                if len(times) == _TOKENS_AROUND:
                    task = asyncio.create_task(prefill())
                if task and task.done() and not (left := left - 1):
                    break
        if task is None:
            raise server.misread(COMPLETIONS, f"its stream ended after {len(times)} tokens")
        return Stall(times, *await task)
    finally:
        if task is not None:
            task.cancel()

"""Notices a hung engine core, which still answers `/health`, by its lack of progress.

Progress is output on any leg. In its absence the engine's metrics are read, and if they stand still
too it is asked for a token. One long step of prefill shows in none of the three, so the patience
grows with the prompts that the step may hold.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable

from baton_proxy.fleet.engine import Engine
from baton_proxy.upstream.calls import CallError, Calls

_TICKS = 15  # in --stall-secs
_QUIET_TICKS = 3  # silence that is not worth a call
_SHUN_TICKS = 5
# With the default --stall-secs, 100 tokens a second: half the pace of a small model on one core.
_TOKENS_PER_STALL = 1500
_BATCH_TOKENS = 2048  # short prompts share a step up to about this size, on the slowest engines
# A request that silences a second engine may only be slow on any: the first of its kind can make an
# engine compile a kernel, for a minute on a CPU.
_LAST_CHANCE_STALLS = 7
_ARRIVAL_SECS = 0.1  # a leg sent later than this into a silence cannot be in the step behind it


class StallWatch:
    def __init__(
        self, calls: Calls, engine: Engine, stall_secs: float, on_hang: Callable[[str], None]
    ) -> None:
        self._calls = calls
        self._engine = engine
        self._stall_secs = stall_secs
        self._tick_secs = stall_secs / _TICKS
        self._on_hang = on_hang
        self._questioning: asyncio.Task[None] | None = None

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(self._tick_secs)
                self._tick()
        finally:
            self._stop_questioning()

    def _tick(self) -> None:
        engine = self._engine
        oldest = next(iter(engine.waits.values()), None)
        began = max(engine.progress_at, oldest.since) if oldest else time.monotonic()
        quiet_secs = time.monotonic() - began
        if quiet_secs < _QUIET_TICKS * self._tick_secs:
            self._stop_questioning()
        elif self._questioning is None:
            self._questioning = asyncio.create_task(self._question())
        elif quiet_secs > self._patience_secs(began):
            self._on_hang(f"hung: it made no progress in {quiet_secs:.0f} s")
        elif quiet_secs > _SHUN_TICKS * self._tick_secs:
            engine.shun(2 * self._tick_secs)  # or new legs would pile up behind the silence

    def _patience_secs(self, began: float) -> float:
        waits = [w for w in self._engine.waits.values() if w.since <= began + _ARRIVAL_SECS]
        sizes = [wait.prompt_tokens for wait in waits]
        tokens = max(*sizes, min(sum(sizes), _BATCH_TOKENS))
        # An inline image is far fewer tokens than its size suggests.
        tokens = min(tokens, self._engine.context_tokens or tokens)
        extra = _LAST_CHANCE_STALLS if any(wait.is_last_chance for wait in waits) else 0
        return self._stall_secs * (1 + extra + tokens / _TOKENS_PER_STALL)

    async def _question(self) -> None:
        """Runs until the silence ends. Metrics come first, as a token costs the engine a step."""
        engine, asking = self._engine, None
        try:
            reading = await self._calls.work_done(engine)
            while True:
                await asyncio.sleep(self._tick_secs)
                earlier, reading = reading, await self._calls.work_done(engine)
                if earlier and reading and reading != earlier:
                    engine.note_progress()
                elif asking is None or asking.done():
                    asking = asyncio.create_task(self._ask_for_token())
        finally:
            if asking is not None:
                asking.cancel()

    async def _ask_for_token(self) -> None:
        with contextlib.suppress(CallError):
            model = next(iter(self._engine.models), None)
            await self._calls.generate(self._engine, model, self._stall_secs)

    def _stop_questioning(self) -> None:
        if self._questioning is not None:
            self._questioning.cancel()
            self._questioning = None

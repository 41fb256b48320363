"""Notices a hung engine core, which still answers `/health`, by its lack of progress.

Progress is output on any leg. Without any, the engine's metrics are scraped, and if they stand
still too it is asked for a token. One long prefill step shows in none of the three, so the time
allowed grows with the prompts that the step may hold.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable

from baton_proxy.fleet.engine import Engine
from baton_proxy.loop.jobs import keep_running
from baton_proxy.upstream.calls import PROBE_SECS, CallError, Calls, LocalError

_TICKS = 15  # in --stall-secs
_QUIET_TICKS = 3  # silence that is not worth a call
_BACK_OFF_TICKS = 5
# With the default --stall-secs, 100 tokens a second: half the speed of a small model on one core.
_TOKENS_PER_STALL = 1500
_BATCH_TOKENS = 2048  # short prompts share a step up to about this size, on the slowest engines
# An engine's first request can make it compile a kernel, for a minute on a CPU. So can the first of
# a kind, which may be why a request silences a second engine.
_EXTRA_STALLS = 7
_ANSWER_TOKENS_PER_STALL = 75  # with the default, 5 tokens a second
_MAX_ANSWER_TOKENS = 1 << 15
_ARRIVAL_SECS = 0.1  # a leg sent later than this into a silence cannot be in the step behind it


class StallWatch:
    """Backs off from an engine whose legs are silent, and in the end reports it as hung."""

    def __init__(
        self,
        calls: Calls,
        engine: Engine,
        stall_secs: float,
        on_hang: Callable[[str], None],
        on_silence: Callable[[], None],
    ) -> None:
        self._calls = calls
        self._engine = engine
        self._stall_secs = stall_secs
        self._tick_secs = stall_secs / _TICKS
        self._on_hang, self._on_silence = on_hang, on_silence
        self._looking: asyncio.Task[None] | None = None
        self._stands_still = False  # as two scrapes of its metrics show
        self._cannot_connect = False  # through the proxy's own fault
        self._began = self._excused_secs = 0.0  # of a silence, and the proxy's own part in it

    async def run(self) -> None:
        try:
            while True:
                due = time.monotonic() + self._tick_secs
                await asyncio.sleep(self._tick_secs)
                self._tick(late_secs=time.monotonic() - due)
        finally:
            self._stop_looking()

    def _tick(self, late_secs: float) -> None:
        engine = self._engine
        oldest = next((wait for wait in engine.waits.values() if not wait.is_early), None)
        began = max(engine.progress_at, oldest.since) if oldest else time.monotonic()
        if began != self._began:
            self._began, self._excused_secs = began, 0.0
        # A client that does not read silences its own leg, and may hold the engine's last slot.
        held = engine.held_legs
        is_held = held > 0 and (held == len(engine.waits) or not self._stands_still)
        self._excused_secs += late_secs + self._tick_secs * (self._cannot_connect or is_held)
        quiet_secs = time.monotonic() - began - self._excused_secs
        if quiet_secs < _QUIET_TICKS * self._tick_secs:
            self._stop_looking()
        elif self._looking is None:
            self._on_silence()
            self._looking = asyncio.create_task(keep_running(self._look_for_progress))
        elif quiet_secs > self._patience_secs(began):
            self._on_hang(f"hung: it made no progress in {quiet_secs:.0f} s")
        elif quiet_secs > _BACK_OFF_TICKS * self._tick_secs:
            engine.back_off(2 * self._tick_secs, is_silent=True)  # or new legs would pile up there

    def _patience_secs(self, began: float) -> float:
        engine = self._engine
        # Its step may wait for those of its siblings.
        waits = [wait for each in engine.siblings for wait in each.waits.values()]
        waits = [wait for wait in waits if wait.since <= began + _ARRIVAL_SECS]
        sizes = [wait.prompt_tokens for wait in waits]
        tokens = max(0, *sizes, min(sum(sizes), _BATCH_TOKENS))
        # An inline image is far fewer tokens than its size suggests.
        tokens = min(tokens, engine.context_tokens or tokens)
        may_compile = not engine.answered_at or any(wait.is_last_chance for wait in waits)
        extra: float = _EXTRA_STALLS if may_compile and engine.is_healthy else 0
        unseen = max(wait.unseen_tokens for wait in engine.waits.values())
        is_streaming = any(wait.is_running for wait in engine.waits.values())
        if unseen and not (self._stands_still or is_streaming):
            # Its slots may be full of answers that are sent only when they end.
            unseen = min(unseen, engine.context_tokens or _MAX_ANSWER_TOKENS)
            extra = _EXTRA_STALLS + unseen / _ANSWER_TOKENS_PER_STALL
        return self._stall_secs * (1 + extra + tokens / _TOKENS_PER_STALL)

    async def _look_for_progress(self) -> None:
        """Look for progress until the silence ends: in metrics first, as a token costs a step."""
        engine, asking, earlier = self._engine, None, None
        try:
            while True:
                scraped = await self._work_done()
                self._stands_still = bool(scraped) and scraped == earlier
                if earlier and scraped and scraped != earlier:
                    engine.note_progress()
                elif earlier is not None and (asking is None or asking.done()):
                    asking = asyncio.create_task(self._ask_for_token())
                earlier = scraped or earlier or []
                await asyncio.sleep(self._tick_secs)
        finally:
            if asking is not None:
                asking.cancel()

    async def _work_done(self) -> list[str]:
        self._cannot_connect = False
        try:
            return await self._calls.work_done(self._engine, max(self._stall_secs, PROBE_SECS))
        except LocalError:
            self._cannot_connect = True
            return []

    async def _ask_for_token(self) -> None:
        with contextlib.suppress(CallError):
            model = next(iter(self._engine.models), None)
            await self._calls.generate(self._engine, model, self._stall_secs)

    def _stop_looking(self) -> None:
        if self._looking is not None:
            self._looking.cancel()
            self._looking, self._stands_still, self._cannot_connect = None, False, False

"""Probes engines, takes the failing ones out of service, and brings them back."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from baton_proxy.fleet.engine import Engine
from baton_proxy.fleet.registry import Fleet
from baton_proxy.fleet.stalls import StallWatch
from baton_proxy.loop.jobs import in_background, keep_running
from baton_proxy.upstream.calls import (
    AbortedError,
    CallError,
    Calls,
    CallTimeoutError,
    LocalError,
)

# A busy engine can be slow once; a refused connection or an error status needs no second opinion.
_MAX_TIMEOUTS = 2
_UNHEALTHY_INTERVAL_SECS = 0.5
_MIN_INTERVAL_SECS = 0.05  # however many legs fail
_VERDICT_SECS = 1.0
_SURVEY_SECS, _SURVEY_SECS_PER_ENGINE = 0.25, 0.01  # at least, between two surveys
_PAUSE_SECS = 0.5  # for an answer from `/is_sleeping`; a paused core has nothing else to do
# After SIGTERM, vLLM ends its core and keeps its connections open, and so does one that sleeps.
_STRANDED_SECS, _STRANDED_LOOK_SECS = 2.0, 0.25


class Health:
    """Watches every engine while `watching` lasts.

    `cut` fails all of an engine's open legs. `scrape` runs just before an engine is let in.
    """

    def __init__(
        self,
        calls: Calls,
        interval_secs: float,
        stall_secs: float,
        cut: Callable[[Engine, str], None],
        scrape: Callable[[Engine], Awaitable[object]],
    ) -> None:
        self.calls = calls
        self.interval_secs = interval_secs
        self.stall_secs = stall_secs
        self.cut = cut
        self.scrape = scrape
        self._probes: dict[Engine, _Probe] = {}
        self._survey: asyncio.Task[None] | None = None  # the next survey, until it begins
        self._survey_at = 0.0

    @contextlib.asynccontextmanager
    async def watching(self, fleet: Fleet) -> AsyncIterator[None]:
        self._probes = {engine: _Probe(self, engine) for engine in fleet}
        fleet.on_lost.append(self._doubt_siblings)
        firsts = [probe.verdict for probe in self._probes.values()]
        async with fleet.tending(self._watch), in_background(keep_running(self._free_stranded)):
            if firsts:  # engines that are up already should be in before the first request arrives
                await asyncio.wait(firsts, timeout=_VERDICT_SECS)
            yield

    async def _watch(self, engine: Engine) -> None:
        probe = self._probes[engine] = self._probes.get(engine) or _Probe(self, engine)
        try:
            async with in_background(keep_running(probe.stalls.run)):
                await keep_running(probe.run)
        finally:
            del self._probes[engine]

    async def _free_stranded(self) -> None:
        """Cut the silent legs of engines that cannot serve, once another could take them."""
        while True:
            await asyncio.sleep(_STRANDED_LOOK_SECS)
            stranded = [engine for engine, probe in self._probes.items() if probe.strands_legs()]
            for engine in stranded if any(each.takes_requests for each in self._probes) else ():
                engine.was_stopped = True  # one that crashes ends its legs itself
                self.cut(engine, f"it has stopped serving: {engine.problem}")

    def eject(self, engine: Engine, problem: str) -> None:
        if engine.is_healthy:
            engine.mark_unhealthy(problem)
            self.look_at(engine)

    def look_at(self, engine: Engine) -> None:
        """Start a probe of an engine now, without waiting for its result."""
        if (probe := self._probes.get(engine)) is not None:
            probe.wake.set()

    def _doubt_siblings(self, engine: Engine) -> None:
        for sibling in engine.siblings:
            if sibling.is_healthy and sibling is not engine:
                self.look_at(sibling)

    async def survey(self) -> None:
        """Probe all engines, to learn their models. Callers share surveys, and wait briefly."""
        self._survey = self._survey or asyncio.create_task(self._run_survey())
        await asyncio.wait([self._survey], timeout=_VERDICT_SECS)

    async def _run_survey(self) -> None:
        await asyncio.sleep(self._survey_at - time.monotonic())
        secs = max(_SURVEY_SECS, len(self._probes) * _SURVEY_SECS_PER_ENGINE)
        self._survey, self._survey_at = None, time.monotonic() + secs
        await asyncio.gather(*(self.is_alive(each) for each in self._probes if each.is_healthy))

    async def is_alive(self, engine: Engine, needs_token: bool = False) -> bool:
        """Probe an engine now, and put it out if it fails. A slow one counts as alive.

        With `needs_token`, one that is alive is also put out if it fails to generate.
        """
        if (probe := self._probes.get(engine)) is None:
            return engine.is_healthy
        probe.needs_token |= needs_token
        verdict = probe.verdict
        probe.wake.set()
        await asyncio.wait([verdict], timeout=_VERDICT_SECS)
        return not verdict.done() or verdict.result()


class _Probe:
    def __init__(self, health: Health, engine: Engine) -> None:
        self._health = health
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._timeouts = 0
        self._has_joined = False
        self._stopped_at: float | None = None  # since when it has refused connections, or slept
        self._is_asleep = False  # or paused, until it generates a token
        self._has_stale_gauge = False  # it stays at asleep when `/resume` does the waking
        self._tells_of_pause = True  # whether it has `/is_sleeping`, a development-mode route
        self.needs_token = False
        self.wake = asyncio.Event()
        self.stalls = StallWatch(
            health.calls, engine, health.stall_secs, self._give_up, self.wake.set
        )
        # The result of the next check to begin, as one under way may predate a given failure.
        self.verdict: asyncio.Future[bool] = self._loop.create_future()

    async def run(self) -> None:
        while True:
            self.wake.clear()
            verdict, self.verdict = self.verdict, self._loop.create_future()
            is_alive = self._engine.is_healthy  # unless the check shows otherwise
            try:
                with contextlib.suppress(LocalError):
                    if is_alive := await self._check():
                        await self._check_generation()
            finally:
                verdict.set_result(is_alive)
            is_well = self._engine.is_healthy and not self._timeouts
            interval_secs = self._health.interval_secs
            nap_secs = interval_secs if is_well else min(interval_secs, _UNHEALTHY_INTERVAL_SECS)
            alarm = self._loop.call_later(nap_secs, self.wake.set)
            await asyncio.sleep(min(nap_secs, _MIN_INTERVAL_SECS))
            await self.wake.wait()
            alarm.cancel()

    def strands_legs(self) -> bool:
        return self._stopped_at is not None and self._is_silent(since=self._stopped_at)

    def _is_silent(self, since: float) -> bool:
        engine = self._engine
        is_awaited = len(engine.waits) > engine.held_legs
        return is_awaited and time.monotonic() - max(since, engine.progress_at) > _STRANDED_SECS

    async def _check(self) -> bool:
        engine, calls, began = self._engine, self._health.calls, time.monotonic()
        has_answered = False
        try:
            await calls.health(engine)
            has_answered = True
            engine.models = await calls.models(engine)
        except LocalError:
            raise
        except CallTimeoutError as error:
            self._timeouts = 0 if engine.progress_at > began else self._timeouts + 1
            if self._timeouts >= _MAX_TIMEOUTS:
                self._give_up(f"frozen: {error}")
            return False
        except CallError as error:
            # Its legs stay open while they show progress: one that is draining may finish them.
            engine.mark_unhealthy(str(error))
            self._stopped_at = None if has_answered else self._stopped_at or began
            # It may come back as another process.
            self._is_asleep, self._has_stale_gauge, self._tells_of_pause = False, False, True
            return False
        self._timeouts = 0
        if engine.is_healthy and (self._shows_sleep() or await self._is_paused()):
            self._put_to_sleep()
            return False
        if not self._is_asleep:
            self._stopped_at = None
        return True

    def _put_to_sleep(self) -> None:
        """Take a sleeping engine out: it passes other checks, but holds requests until woken."""
        self._engine.mark_unhealthy("it is asleep or paused", was_stopped=True)
        self._is_asleep, self._stopped_at = True, time.monotonic()

    def _shows_sleep(self) -> bool:
        report = self._engine.work.report
        shows_sleep = bool(report and report.is_asleep)
        self._has_stale_gauge &= shows_sleep or report is None
        return shows_sleep and not self._has_stale_gauge

    async def _is_paused(self) -> bool:
        """Ask a silent engine whether it is paused, which no metric shows.

        Others are not asked: if its core is exiting, vLLM waits for ever and its process never
        ends.
        """
        engine = self._engine
        report, oldest = engine.work.report, next(iter(engine.waits.values()), None)
        can_tell = self._tells_of_pause and report is not None and report.is_asleep is not None
        if not (can_tell and oldest and self._is_silent(since=oldest.since)):
            return False
        try:
            question = ("/is_sleeping", "is_sleeping", None, _PAUSE_SECS)
            return await self._health.calls.ask(engine, *question) is True
        except CallError as error:
            self._tells_of_pause = not error.lacks_route
            return False

    async def _check_generation(self) -> None:
        """Let an engine in. One that was taken out, or is in doubt, must first generate a token."""
        engine, was_in = self._engine, self._engine.is_healthy
        needs_token, self.needs_token = self.needs_token, False
        if must_generate := self._has_joined and (needs_token or not was_in):
            # One that is in may just be busy, and must not keep its probes waiting.
            timeout_secs = _VERDICT_SECS if was_in else self._health.stall_secs
            try:
                model = engine.first_model
                await self._health.calls.generate(engine, model, timeout_secs)
            except LocalError:
                raise
            except CallError as error:
                is_busy = isinstance(error, CallTimeoutError) or error.status in (429, 503)
                if not (is_busy and (was_in or self._is_asleep)):
                    engine.mark_unhealthy(
                        f"generates no token: {error}", isinstance(error, AbortedError)
                    )
                return
        if not was_in:
            self._has_joined = True
            await self._health.scrape(engine)
            self._has_stale_gauge |= must_generate
            if self._shows_sleep():
                self._put_to_sleep()
            else:
                self._is_asleep, self._stopped_at = False, None
                engine.mark_healthy(engine.models)

    def _give_up(self, problem: str) -> None:
        self._engine.mark_unhealthy(problem)
        self._health.cut(self._engine, problem)

"""Scrapes each engine's metrics, often enough to route by."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable

from baton_proxy.fleet.engine import Engine
from baton_proxy.fleet.registry import Fleet
from baton_proxy.fleet.report import read_report
from baton_proxy.upstream.calls import CallError, Calls, LocalError

_INTERVAL_SECS = 0.25
_MAX_SCRAPES_PER_SEC = 100  # across the fleet, so a large one is scraped less often
_SILENT_INTERVAL_SECS = 2.0  # for an engine that has no metrics
_MAX_MISSES = 3  # before its last report is dropped
_TRAITS_SECS = 15.0


class Scraper:
    def __init__(self, fleet: Fleet, calls: Calls, on_report: Callable[[Engine], None]) -> None:
        self.on_doubt: Callable[[Engine], None] = lambda engine: None  # it may have failed
        self._fleet = fleet
        self._calls = calls
        self._on_report = on_report

    async def follow(self, engine: Engine) -> None:
        misses = 0
        while True:
            is_silent = engine.is_healthy and engine.work.report is None
            least_secs = _SILENT_INTERVAL_SECS if is_silent else _INTERVAL_SECS
            secs = max(least_secs, len(self._fleet) / _MAX_SCRAPES_PER_SEC)
            await asyncio.sleep(secs * random.uniform(0.8, 1.2))  # replicas must not act in step
            if engine.is_healthy:
                misses = 0 if await self.read(engine) else misses + 1
                if misses == 1 and engine.work.report is not None:
                    self.on_doubt(engine)
                if misses == _MAX_MISSES:
                    engine.work.reset()

    async def read(self, engine: Engine) -> bool:
        """Scrape an engine; return whether it worked. One that owes traits runs a step first."""
        earlier, has_report = engine.work.report, await self._scrape(engine)
        was_asked = earlier is not None and earlier.owes_traits
        report = engine.work.report
        if report is not None and report.owes_traits and not (was_asked or report.is_asleep):
            with contextlib.suppress(CallError):
                await self._calls.generate(engine, engine.first_model, _TRAITS_SECS)
            return await self._scrape(engine)
        return has_report

    async def _scrape(self, engine: Engine) -> bool:
        own_legs, asked_at = engine.known_legs, time.monotonic()
        try:
            report = read_report(await self._calls.metrics(engine))
        except LocalError:
            return True  # the proxy's own fault, so the last report stands
        except CallError:
            return False
        if report is None:
            return False
        if report.is_asleep and engine.work.report and not engine.work.report.is_asleep:
            self.on_doubt(engine)
        engine.work.asked_at = asked_at
        engine.note_report(report, max(own_legs, engine.known_legs))
        if len(report.controls) >= report.ranks:
            engine.control.learn(report.controls)
        self._on_report(engine)
        if report.is_stopping and engine.is_healthy:
            engine.mark_unhealthy("it is shutting down", was_stopped=True)
        return True

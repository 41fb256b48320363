"""Scrapes each engine's metrics, often enough to route by."""

import asyncio
import contextlib
import random
import re
import time
from collections.abc import Callable

from baton_proxy.fleet.engine import Engine
from baton_proxy.fleet.registry import Fleet
from baton_proxy.fleet.report import Report, read_reports
from baton_proxy.upstream.calls import CallError, Calls, LocalError
from baton_proxy.upstream.endpoint import Endpoint, rank_url

_INTERVAL_SECS = 0.25
_MAX_SCRAPES_PER_SEC = 100  # across the fleet, so a large one is scraped less often
_SILENT_INTERVAL_SECS = 2.0  # for an engine that has no metrics
_MAX_MISSES = 3  # before its last report is dropped
_TRAITS_SECS = 15.0


class Scraper:
    """Scrapes a server once for all the ranks behind its port, and tells how many those are."""

    def __init__(
        self,
        fleet: Fleet,
        calls: Calls,
        on_report: Callable[[Engine], None],
        on_ranks: Callable[[str, int], None],
        declared_ranks: int,
    ) -> None:
        self.on_doubt: Callable[[Engine], None] = lambda engine: None  # it may have failed
        self._fleet = fleet
        self._calls = calls
        self._on_report, self._on_ranks = on_report, on_ranks
        self._declared_ranks = declared_ranks  # for servers whose metrics do not show theirs

    async def follow(self, engine: Engine) -> None:
        misses = 0
        while True:
            is_silent = engine.is_healthy and engine.work.report is None
            least_secs = _SILENT_INTERVAL_SECS if is_silent else _INTERVAL_SECS
            secs = max(least_secs, len(self._fleet) / _MAX_SCRAPES_PER_SEC)
            await asyncio.sleep(secs * random.uniform(0.8, 1.2))  # replicas must not act in step
            if (ranks := [each for each in engine.port_mates if each.is_healthy])[:1] == [engine]:
                misses = 0 if await self.read(engine) else misses + 1
                for each in ranks:
                    if misses == 1 and each.work.report is not None:
                        self.on_doubt(each)
                    if misses == _MAX_MISSES:
                        each.work.reset()

    async def read(self, engine: Engine) -> bool:
        """Scrape an engine; return whether it worked. One that owes traits runs a step first."""
        earlier, has_report = engine.work.report, await self._scrape(engine)
        was_asked = earlier is not None and earlier.owes_traits
        report = engine.work.report
        if report is not None and report.owes_traits and not (was_asked or report.is_asleep):
            with contextlib.suppress(CallError):
                await self._calls.generate(engine, engine.first_model, _TRAITS_SECS)
            has_report = await self._scrape(engine)
        if engine.fetches and not engine.is_healthy:  # for the streams that may move to it
            await learn_release(self._calls, engine)
        return has_report

    async def _scrape(self, engine: Engine) -> bool:
        own_legs, asked_at = {each: each.known_legs for each in engine.port_mates}, time.monotonic()
        try:
            reports = read_reports(await self._calls.metrics(engine))
        except LocalError:
            return True  # the proxy's own fault, so the last report stands
        except CallError:
            reports = []
        if len(reports) < 2 and await self._has_declared_ranks(engine):
            self._on_ranks(engine.server_url, self._declared_ranks)
            return False  # its figures are of no one rank
        if reports:
            self._on_ranks(engine.server_url, len(reports))
        for each, legs in own_legs.items():
            if (rank := each.dp_rank or 0) < len(reports) and (each.is_healthy or each is engine):
                each.work.asked_at = asked_at
                self._note(each, reports[rank], max(legs, each.known_legs))
        return bool(reports)

    async def _has_declared_ranks(self, engine: Engine) -> bool:
        """Ask a server that is being let in for its last rank: a fleet's servers can differ."""
        if self._declared_ranks > 1 and not engine.is_healthy:
            last = Endpoint(
                rank_url(engine.server_url, self._declared_ranks - 1), engine.server_name
            )
            try:
                await self._calls.system_fingerprint(last, engine.first_model)
            except CallError as error:
                if error.status not in (400, 404):
                    return engine.dp_rank is not None
                self._on_ranks(engine.server_url, 1)
                return False
            finally:
                self._calls.forget(last)
            return True
        return self._declared_ranks > 1 and engine.dp_rank is not None

    def _note(self, engine: Engine, report: Report, own_legs: int) -> None:
        if report.is_asleep and engine.work.report and not engine.work.report.is_asleep:
            self.on_doubt(engine)
        engine.note_report(report, own_legs)
        self._fleet.regroup(engine)
        if report.controls:
            engine.control.learn(report.controls)
        self._on_report(engine)
        if report.is_stopping and engine.is_healthy:
            engine.mark_unhealthy("it is shutting down", was_stopped=True)


async def learn_release(calls: Calls, engine: Engine) -> tuple[int, ...]:
    """Return an engine's vLLM version as (major, minor), or () if it does not say."""
    if engine.release is None:
        with contextlib.suppress(CallError):
            version = str(await calls.ask(engine, "/version", "version"))
            engine.release = tuple(map(int, re.findall(r"\d{1,9}", version)[:2]))
    return engine.release or ()

"""Keeps this replica's last minutes in memory, for the status page."""

import time
from collections import deque
from collections.abc import Mapping
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

from baton_proxy.fleet.engine import BOTH, Pool
from baton_proxy.fleet.pressure import Pressure
from baton_proxy.telemetry.access import Record
from baton_proxy.telemetry.metrics import Metrics
from baton_proxy.telemetry.recent_warnings import RecentWarnings

_CHART_SAMPLES = 300
_QUANTILE_SAMPLES = 10  # each point of a chart is of so many samples' requests
_PRESSURE_SAMPLES = 30
_REQUESTS, _KEPT_REQUESTS = 30, 5000  # that are shown, and that can be found
_LEAST_ID_CHARS = 8
_WAITING = 0.5  # requests on average, which make a pool the bottleneck
_NEARLY_FULL = 0.8
_GOOD_SHARE = 0.9


class Verdict(NamedTuple):
    pool: Pool | None
    text: str


class Status:
    def __init__(self, metrics: Metrics) -> None:
        self.requests: deque[Record] = deque(maxlen=_KEPT_REQUESTS)
        self.warnings = RecentWarnings()
        self._metrics = metrics
        self._charted = {
            "first_token": metrics.first_token,
            "token_gap": metrics.token_gap,
            "handover": metrics.handover,
        }
        self._counts = deque([self._read_counts()], maxlen=_QUANTILE_SAMPLES)
        self._points: deque[dict[str, object]] = deque(maxlen=_CHART_SAMPLES)
        self._pressures: deque[Mapping[Pool, Pressure]] = deque(maxlen=_PRESSURE_SAMPLES)

    def sample(self) -> None:
        """Add a point to the page's charts. Call it once a second."""
        point: dict[str, object] = {"time": time.time()}
        for name, histogram in self._charted.items():
            point[name] = [histogram.quantile(q, self._counts[0][name]) for q in (0.5, 0.99)]
        self._points.append(point)
        self._counts.append(self._read_counts())
        self._pressures.append(self._metrics.pressures())
        self._metrics.teams.sample()
        self.warnings.sample()

    def find(self, text: str) -> list[Record]:
        """Find the newest requests whose id holds `text` or is part of it, as of vLLM's ids."""
        if not (text := text.strip().lower()):
            return list(islice(reversed(self.requests), _REQUESTS))
        ids = [(record.request_id.lower(), record) for record in reversed(self.requests)]
        found = [record for name, record in ids if name == text] or [
            record
            for name, record in ids
            if text in name or (len(name) >= _LEAST_ID_CHARS and name in text)
        ]
        return found[:_REQUESTS]

    def describe(self, request_id: str = "") -> dict[str, Any]:
        now = self._metrics.pressures()
        pools = {}
        for role, pool in now.items():
            past = [each[role] for each in self._pressures if role in each] or [pool]
            busy, waiting = (fmean(each[at] for each in past) for at in (1, 2))
            pools[role] = Pressure(pool.engines, busy, waiting)
        wanted, attainment = self._metrics.wanted(), self._metrics.attainment
        shares = attainment.shares()
        return {
            "time": time.time(),
            "pools": {role.value: pool._asdict() for role, pool in pools.items()},
            "bottleneck": bottleneck(pools)._asdict(),
            "targets": attainment.targets._asdict(),
            "within_targets": shares,
            "engines_wanted": {role.value: count for role, count in wanted.items()},
            "advice": advice(pools, wanted, shares),
            "latency": list(self._points),
            "requests": self.find(request_id),
            "teams": self._metrics.teams.rows(),
        }

    def _read_counts(self) -> dict[str, list[int]]:
        return {name: histogram.counts.copy() for name, histogram in self._charted.items()}


def bottleneck(pools: Mapping[Pool, Pressure]) -> Verdict:
    empty = [role for role, pool in pools.items() if not pool.engines]
    if len(empty) == len(pools):
        return Verdict(None, "No engine is ready.")
    if BOTH in pools:
        return Verdict(None, "The proxy gives engines their roles, request by request.")
    if empty:
        return Verdict(empty[0], f"No {empty[0].value} engine is ready, so no request is split.")
    role = max(pools, key=lambda role: pools[role].waiting)
    if (waiting := pools[role].waiting) >= _WAITING:
        name = role.value
        text = f"{name.title()} is the bottleneck: {waiting:.1f} requests wait for it on average."
        return Verdict(role, f"{text} Add {name} engines.")
    role = max(pools, key=lambda role: pools[role].busy)
    if (busy := pools[role].busy) >= _NEARLY_FULL:
        return Verdict(role, f"{role.value.title()} is {busy:.0%} busy, and will run out first.")
    return Verdict(None, "Neither pool is a bottleneck: both have room.")


def advice(
    pools: Mapping[Pool, Pressure], wanted: Mapping[Pool, int], shares: Mapping[str, float]
) -> str:
    changes = {role: count - pools[role].engines for role, count in wanted.items()}
    if more := [_engines(count, role) for role, count in changes.items() if count > 0]:
        return f"To meet the targets, recent traffic needs {' and '.join(more)} more."
    if shares.get("both", 1.0) < _GOOD_SHARE:
        return (
            "The engines can carry this traffic, yet streams miss their targets. Unless it came in "
            "a burst or an engine failed, the targets are tighter than these engines can meet."
        )
    if fewer := [_engines(-count, role) for role, count in changes.items() if count < 0]:
        return f"Recent traffic would meet the targets with {' and '.join(fewer)} fewer."
    return "The fleet is the right size for recent traffic."


def _engines(count: int, role: Pool) -> str:
    kind = "" if role is BOTH else f"{role.value} "
    return f"{count} {kind}engine{'s' * (count != 1)}"

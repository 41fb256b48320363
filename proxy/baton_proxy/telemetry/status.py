"""What the status page shows: the last minutes of this replica, kept in memory."""

import asyncio
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from baton_proxy.fleet.engine import Role
from baton_proxy.fleet.pressure import Pressure
from baton_proxy.telemetry.access import Record
from baton_proxy.telemetry.metrics import Metrics

SAMPLE_SECS = 1.0
_CHART_SAMPLES = 300
_QUANTILE_SAMPLES = 10  # each point of a chart is of so many samples' requests
_PRESSURE_SAMPLES = 30
_REQUESTS = 30
_WAITING = 0.5  # requests on average, which make a pool the bottleneck
_NEARLY_FULL = 0.8


class Verdict(NamedTuple):
    pool: Role | None
    text: str


class Status:
    def __init__(self, metrics: Metrics) -> None:
        self.requests: deque[Record] = deque(maxlen=_REQUESTS)
        self._metrics = metrics
        self._charted = {
            "first_token": metrics.first_token,
            "token_gap": metrics.token_gap,
            "handover": metrics.handover,
        }
        self._counts = deque([self._read_counts()], maxlen=_QUANTILE_SAMPLES)
        self._points: deque[dict[str, object]] = deque(maxlen=_CHART_SAMPLES)
        self._pressures: deque[Mapping[Role, Pressure]] = deque(maxlen=_PRESSURE_SAMPLES)

    async def follow(self) -> None:
        while True:
            self.sample()
            await asyncio.sleep(SAMPLE_SECS)

    def sample(self) -> None:
        point: dict[str, object] = {"time": time.time()}
        for name, histogram in self._charted.items():
            point[name] = [histogram.quantile(q, self._counts[0][name]) for q in (0.5, 0.99)]
        self._points.append(point)
        self._counts.append(self._read_counts())
        self._pressures.append(self._metrics.pressures())

    def describe(self) -> dict[str, Any]:
        now = self._metrics.pressures()
        past = self._pressures or [now]
        pools = {
            role: Pressure(
                now[role].engines,
                sum(each[role].busy for each in past) / len(past),
                sum(each[role].waiting for each in past) / len(past),
            )
            for role in Role
        }
        return {
            "time": time.time(),
            "pools": {role.value: pool._asdict() for role, pool in pools.items()},
            "bottleneck": bottleneck(pools)._asdict(),
            "latency": list(self._points),
            "requests": list(reversed(self.requests)),
        }

    def _read_counts(self) -> dict[str, list[int]]:
        return {name: histogram.counts.copy() for name, histogram in self._charted.items()}


def bottleneck(pools: Mapping[Role, Pressure]) -> Verdict:
    empty = [role for role, pool in pools.items() if not pool.engines]
    if len(empty) == len(pools):
        return Verdict(None, "No engine is ready.")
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

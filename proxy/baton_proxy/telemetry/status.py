"""Keeps the last minutes in memory, for the status page: this replica's, and its peers' counts."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from itertools import islice
from statistics import fmean
from typing import Any

from baton_proxy.fleet.engine import Pool
from baton_proxy.fleet.pressure import Pressure, Reach
from baton_proxy.fleet.registry import ModelPool
from baton_proxy.settings import Targets
from baton_proxy.telemetry.advice import advice
from baton_proxy.telemetry.attainment import shares_of, tallies
from baton_proxy.telemetry.metrics import Metrics
from baton_proxy.telemetry.recent_warnings import WARNING_SECS, Troubles
from baton_proxy.telemetry.requests import Requests
from baton_proxy.telemetry.teams import Key
from baton_proxy.telemetry.verdict import bottleneck

_SECS = 60  # that counts are kept for
_CHART_SAMPLES = 300
_QUANTILE_SECS = 10  # each point of a chart is of so many seconds' requests
_PRESSURE_SAMPLES = 30


class Status:
    def __init__(self, metrics: Metrics) -> None:
        self.requests = Requests()
        self.troubles = Troubles()
        self.on_counted: Callable[[Counter[Key]], None] = lambda counts: None  # on this replica
        self._metrics, self.targets_apply = metrics, metrics.targets_apply
        self._charted = {
            "first_token": metrics.first_token,
            "token_gap": metrics.token_gap,
            "handover": metrics.handover,
        }
        # A key here begins with the name of its table.
        self._collected: Counter[Key] = Counter()
        self._seconds = deque([Counter[Key]()], maxlen=_SECS)
        self._points: deque[dict[str, object]] = deque(maxlen=_CHART_SAMPLES)
        self._pressures: deque[Mapping[ModelPool, Pressure]] = deque(maxlen=_PRESSURE_SAMPLES)

    def collect(self) -> None:
        """Add all that this replica has counted since the last call to the current second."""
        lists = {name: histogram.counts for name, histogram in self._charted.items()}
        totals = Counter[Key]()
        for name, counts in lists.items():
            totals.update({(name, str(at)): count for at, count in enumerate(counts) if count})
        tables: dict[str, Mapping[Key, int]] = {
            "teams": self._metrics.teams.counts,
            "troubles": self.troubles,
            "groups": self._metrics.attainment.by_group(),
        }
        for name, table in tables.items():
            totals.update({(name, *key): count for key, count in table.items()})
        if news := totals - self._collected:
            self._collected = totals
            self.add(news)
            self.on_counted(news)

    def add(self, counts: Mapping[Key, int]) -> None:
        self._seconds[-1].update(counts)

    def sample(self) -> None:
        """Add a point to the page's charts. Call it once a second."""
        self.collect()
        point: dict[str, object] = {"time": time.time()}
        recent = self._recent(_QUANTILE_SECS)
        for name, histogram in self._charted.items():
            rises = _listed(recent[name], len(histogram.counts))
            point[name] = [histogram.quantile(share, rises) for share in (0.5, 0.99)]
        self._points.append(point)
        self._seconds.append(Counter())
        self._pressures.append(self._metrics.pressures())

    def sentences(self, *kinds: str) -> list[str]:
        return Troubles(self._recent(WARNING_SECS)["troubles"]).sentences(*kinds)

    def missed_targets(self, names_models: bool) -> list[str]:
        groups = tallies(self._recent(_SECS)["groups"]) if self.targets_apply() else []
        groups.sort(key=lambda each: each.both - each.streams)
        return [fault for each in groups if (fault := each.fault(names_models))]

    def describe(
        self,
        waiting_by_team: Mapping[str, int],
        targets_of: Callable[[str], Targets],
        reach_of: Callable[[str], Reach],
    ) -> dict[str, Any]:
        models: defaultdict[str, dict[Pool, Pressure]] = defaultdict(dict)
        for key, pool in self._metrics.pressures().items():
            past = [each[key] for each in self._pressures if key in each] or [pool]
            busy, waiting = (fmean(each[at] for each in past) for at in (1, 2))
            models[key[0]][key[1]] = Pressure(pool.engines, busy, waiting)
        all_wanted, attainment = self._metrics.wanted(), self._metrics.attainment
        recent = self._recent(_SECS)
        groups = tallies(recent["groups"])
        totals = [*map(sum, zip((0, 0, 0, 0), *(each[1:] for each in groups), strict=True))]
        rows = {}
        for model, pools in models.items():
            wanted = {role: all_wanted[model, role] for role in pools}
            rows[model] = {
                "pools": {role.value: pool._asdict() for role, pool in pools.items()},
                "bottleneck": bottleneck(pools)._asdict(),
                "targets": targets_of(model)._asdict(),
                "engines_wanted": {role.value: count for role, count in wanted.items()},
                "advice": advice(pools, wanted, reach_of(model), targets_of(model)),
            }
        return {
            "time": time.time(),
            **(_of_all(rows, attainment.targets) if len(rows) > 1 else next(iter(rows.values()))),
            "models": rows,
            "within_targets": shares_of(totals),
            "streams": [
                {"targets": each.group.targets._asdict(), "text": each.sentence(len(rows) > 1)}
                for each in groups
            ],
            "latency": list(self._points),
            "teams": self._metrics.teams.rows(recent["teams"], waiting_by_team),
        }

    def _recent(self, secs: int) -> defaultdict[str, Counter[Key]]:
        """Sum the last seconds' counts, by table."""
        tables: defaultdict[str, Counter[Key]] = defaultdict(Counter)
        for second in islice(reversed(self._seconds), secs):
            for key, count in second.items():
                tables[key[0]][key[1:]] += count
        return tables


def _of_all(models: Mapping[str, Any], targets: Targets) -> dict[str, Any]:
    """Sum up the rows of several models, in the shape of one."""
    pools: defaultdict[str, list[Pressure]] = defaultdict(list)
    wanted = Counter[str]()
    for row in models.values():
        wanted.update(row["engines_wanted"])
        for role, pool in row["pools"].items():
            pools[role].append(Pressure(**pool))
    totals = {role: [*map(sum, zip(*each, strict=True))] for role, each in pools.items()}
    return {
        "pools": {
            role: {"engines": engines, "busy": busy / len(pools[role]), "waiting": waiting}
            for role, (engines, busy, waiting) in totals.items()
        },
        "bottleneck": {
            "pool": next(filter(None, (r["bottleneck"]["pool"] for r in models.values())), None),
            "text": "\n".join(f"{name}: {r['bottleneck']['text']}" for name, r in models.items()),
        },
        "targets": targets._asdict(),
        "engines_wanted": wanted,
        "advice": "\n".join(f"{name}: {row['advice']}" for name, row in models.items()),
    }


def _listed(table: Counter[Key], length: int) -> list[int]:
    return [table[(str(at),)] for at in range(length)]

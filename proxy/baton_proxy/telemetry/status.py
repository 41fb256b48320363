"""Keeps the last minutes in memory, for the status page: this replica's, and its peers' counts."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from baton_proxy.fleet.engine import BOTH, Pool
from baton_proxy.fleet.pressure import Pressure
from baton_proxy.fleet.registry import ModelPool
from baton_proxy.settings import Targets
from baton_proxy.telemetry.access import Record
from baton_proxy.telemetry.attainment import shares_of
from baton_proxy.telemetry.metrics import Metrics
from baton_proxy.telemetry.recent_warnings import WARNING_SECS, Troubles
from baton_proxy.telemetry.teams import Key

_T = TypeVar("_T")

_SECS = 60  # that counts are kept for
_CHART_SAMPLES = 300
_QUANTILE_SECS = 10  # each point of a chart is of so many seconds' requests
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
        self.troubles = Troubles()
        self.on_counted: Callable[[Counter[Key]], None] = lambda counts: None  # on this replica
        self._metrics = metrics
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
        lists["streams"] = [*self._metrics.attainment.counts()]
        totals = Counter[Key]()
        for name, counts in lists.items():
            totals.update({(name, str(at)): count for at, count in enumerate(counts) if count})
        for name, table in (("teams", self._metrics.teams.counts), ("troubles", self.troubles)):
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

    def find(self, request_id: str) -> list[Record]:
        return best_matches([*reversed(self.requests)], request_id, lambda each: each.request_id)

    def sentences(self) -> list[str]:
        return Troubles(self._recent(WARNING_SECS)["troubles"]).sentences()

    def describe(
        self, waiting_by_team: Mapping[str, int], targets_of: Callable[[str], Targets]
    ) -> dict[str, Any]:
        models: defaultdict[str, dict[Pool, Pressure]] = defaultdict(dict)
        for key, pool in self._metrics.pressures().items():
            past = [each[key] for each in self._pressures if key in each] or [pool]
            busy, waiting = (fmean(each[at] for each in past) for at in (1, 2))
            models[key[0]][key[1]] = Pressure(pool.engines, busy, waiting)
        all_wanted, attainment = self._metrics.wanted(), self._metrics.attainment
        recent = self._recent(_SECS)
        shares = shares_of(_listed(recent["streams"], len(attainment.counts())))
        rows = {}
        for model, pools in models.items():
            wanted = {role: all_wanted[model, role] for role in pools}
            rows[model] = {
                "pools": {role.value: pool._asdict() for role, pool in pools.items()},
                "bottleneck": bottleneck(pools)._asdict(),
                "targets": targets_of(model)._asdict(),
                "engines_wanted": {role.value: count for role, count in wanted.items()},
                # The shares are of all models' streams.
                "advice": advice(pools, wanted, shares if len(models) == 1 else {}),
            }
        return {
            "time": time.time(),
            **(_of_all(rows, attainment.targets) if len(rows) > 1 else next(iter(rows.values()))),
            "models": rows,
            "within_targets": shares,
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


def best_matches(newest_first: Sequence[_T], text: str, id_of: Callable[[_T], str]) -> list[_T]:
    """Find the newest requests whose id holds `text` or is part of it, as of vLLM's ids."""
    if not (text := text.strip().lower()):
        return [*newest_first[:_REQUESTS]]
    ids = [(id_of(each).lower(), each) for each in newest_first]
    found = [each for name, each in ids if name == text] or [
        each
        for name, each in ids
        if text in name or (len(name) >= _LEAST_ID_CHARS and name in text)
    ]
    return found[:_REQUESTS]


def _listed(table: Counter[Key], length: int) -> list[int]:
    return [table[(str(at),)] for at in range(length)]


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

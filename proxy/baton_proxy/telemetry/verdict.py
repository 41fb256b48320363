"""Says what is worst about the cluster now: its `state`, and the causes in order."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from baton_proxy.fleet.engine import BOTH, NOT_PROBED, Pool
from baton_proxy.fleet.pressure import Pressure
from baton_proxy.telemetry.words import counted, listed

_WAITING = 0.5  # requests on average, which make a pool the bottleneck
_NEARLY_FULL = 0.8


class Bottleneck(NamedTuple):
    pool: Pool | None
    text: str


def verdict(
    status: Mapping[str, Any], obstacle: str, expected: Collection[Pool], faults: Sequence[str]
) -> dict[str, Any]:
    """Judge the rest of `/status`. `obstacle` is why the proxy is not ready, if it is not."""
    engines = {row["url"]: row for row in status["workers"] if not row["is_draining"]}
    causes = [
        *filter(None, [obstacle]),
        *(() if obstacle else _empty_pools(status["models"], expected)),
        *_engines_out(engines),
        *faults,
        *map(": ".join, status["problems"].items()),
    ]
    count = sum(row["is_healthy"] for row in engines.values())
    ready = f"{counted(count, 'engine')} {'is' if count == 1 else 'are'} ready."
    joint = "\n" if len(status["models"]) > 1 else " "
    return {
        "state": "not_ready" if obstacle else "degraded" if causes else "serving",
        "headline": causes[0] if causes else ready + joint + status["bottleneck"]["text"],
        "causes": causes,
    }


def _empty_pools(models: Mapping[str, Any], expected: Collection[Pool]) -> Iterator[str]:
    for name, model in models.items():
        empty = {role for role, pool in model["pools"].items() if not pool["engines"]}
        if empty == model["pools"].keys() or empty & {*expected} - {BOTH}:
            yield f"{name}: " * (len(models) > 1) + model["bottleneck"]["text"]


def _engines_out(engines: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    out = {url: row["problem"] for url, row in engines.items() if not row["is_healthy"]}
    if out := {url: problem for url, problem in out.items() if problem != NOT_PROBED}:
        share = f"{len(out):,} of {counted(len(engines), 'engine')}"
        named = listed([f"{url} ({problem})" for url, problem in out.items()])
        yield f"{share} {'is' if len(out) == 1 else 'are'} out: {named}."


def bottleneck(pools: Mapping[Pool, Pressure]) -> Bottleneck:
    empty = [role for role, pool in pools.items() if not pool.engines]
    if len(empty) == len(pools):
        return Bottleneck(None, "No engine is ready.")
    if (both := pools.get(BOTH)) is not None:
        queue = f"{both.waiting:.1f} requests wait" if both.waiting >= 0.05 else "no request waits"
        return Bottleneck(None, f"On average the engines are {both.busy:.0%} busy, and {queue}.")
    if empty:
        return Bottleneck(empty[0], f"No {empty[0].value} engine is ready, so no request is split.")
    role = max(pools, key=lambda role: pools[role].waiting)
    if (waiting := pools[role].waiting) >= _WAITING:
        name = role.value
        text = f"{name.title()} is the bottleneck: {waiting:.1f} requests wait for it on average."
        return Bottleneck(role, text)
    role = max(pools, key=lambda role: pools[role].busy)
    if (busy := pools[role].busy) >= _NEARLY_FULL:
        return Bottleneck(role, f"{role.value.title()} is {busy:.0%} busy, and will run out first.")
    return Bottleneck(None, "Neither pool is a bottleneck: both have room.")

"""A proxy's `/status` as tables."""

from collections.abc import Iterator
from typing import Any

import msgspec

from baton_deploy.check.output import printable, table


class Worker(msgspec.Struct):
    url: str
    worker_type: str
    is_healthy: bool
    is_draining: bool
    load: int
    models: list[str]
    problem: str | None
    # Only `/status` is sure to have these.
    other_load: int = 0
    slots: int | None = None
    kv_usage: float | None = None
    unpaired: dict[str, str] = {}


class _Team(msgspec.Struct):
    name: str
    priority: int
    running: int
    waiting: int
    max_running: int | None
    tokens: int
    tokens_per_minute: int | None
    requests: int
    refused: int
    within_targets: float | None


class _Replica(msgspec.Struct):
    name: str
    release: str
    is_this_one: bool
    decides: bool
    is_draining: bool
    requests: int


class _Bottleneck(msgspec.Struct):
    text: str


class Status(msgspec.Struct):
    ready: bool
    workers: list[Worker]
    bottleneck: _Bottleneck
    requests: list[dict[str, Any]]
    problems: dict[str, str]
    warnings: list[str]
    teams: list[_Team]
    advice: str
    within_targets: dict[str, float]
    replicas: list[_Replica] = []
    models: dict[str, Any] = {}


def as_text(status: Status) -> str:
    warnings = [*status.warnings, *map(": ".join, status.problems.items())]
    state = "Not ready" if not status.ready else "Serving, with warnings" if warnings else "Serving"
    models = ", ".join(dict.fromkeys(name for each in status.workers for name in each.models))
    head = ("engine", "role", "state", "requests", "KV memory", "model")[
        : 5 + (len(status.models) > 1)
    ]
    parts = [
        _lines(f"{state}: {models}" if models else state, *(f"WARN  {each}" for each in warnings)),
        table(head, [_engine_row(each)[: len(head)] for each in status.workers]),
        _lines(*_engine_notes(status)),
    ]
    if status.teams:
        names = ("team", "priority", "open", "waiting", "tokens/min", "requests/min", "refused")
        parts.append(table((*names, "in targets"), [_team_row(each) for each in status.teams]))
    if len(status.replicas) > 1:
        rows = [_replica_row(each) for each in status.replicas]
        parts.append(table(("replica", "state", "release", "open"), rows))
    within = status.within_targets.get("both")
    share = "" if within is None else f"{within:.0%} of the last minute's streams met both targets."
    parts.append(_lines(*status.bottleneck.text.split("\n"), share, *status.advice.split("\n")))
    return "\n\n".join(filter(None, parts))


def _lines(*lines: str) -> str:
    return "\n".join(printable(line) for line in lines if line)


def _engine_row(worker: Worker) -> tuple[str, ...]:
    state = "draining" if worker.is_draining else "ready" if worker.is_healthy else "out"
    load = _of(worker.load + worker.other_load, worker.slots)
    return (
        worker.url,
        worker.worker_type,
        state,
        load,
        _percent(worker.kv_usage),
        "".join(worker.models[:1]),
    )


def _engine_notes(status: Status) -> Iterator[str]:
    for worker in status.workers:
        if worker.problem:
            yield f"{worker.url}: {worker.problem}"
        for url, why in worker.unpaired.items():
            yield f"{worker.url} is not paired with {url}: {why}"


def _team_row(team: _Team) -> tuple[str, ...]:
    return (
        *(team.name, str(team.priority), _of(team.running, team.max_running), str(team.waiting)),
        *(_of(team.tokens, team.tokens_per_minute), f"{team.requests:,}", f"{team.refused:,}"),
        _percent(team.within_targets),
    )


def _replica_row(replica: _Replica) -> tuple[str, ...]:
    state = ("decides" if replica.decides else "relays") + ", shutting down" * replica.is_draining
    name = replica.name + " (this one)" * replica.is_this_one
    return name, state, replica.release, str(replica.requests)


def _of(count: int, most: int | None) -> str:
    return f"{count:,} of {most:,}" if most else f"{count:,}"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"

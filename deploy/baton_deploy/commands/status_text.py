"""A proxy's `/status` as text."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import msgspec

from baton_deploy.check.output import paragraph, printable, table


class Worker(msgspec.Struct):
    url: str
    worker_type: str
    is_healthy: bool
    is_draining: bool
    load: int
    models: list[str]
    problem: str | None
    # Only `/status` is sure to have these.
    doing: str = "-"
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


class _Sentence(msgspec.Struct):
    text: str


class Request(msgspec.Struct):
    request_id: str
    route: str
    time: float
    team: str | None
    model: str | None
    replica: str
    story: list[str]


class Status(msgspec.Struct):
    state: str
    headline: str
    causes: list[str]
    warnings: list[str]
    ready: bool
    workers: list[Worker]
    bottleneck: _Sentence
    streams: list[_Sentence]
    requests: list[Request]
    is_exact_match: bool
    teams: list[_Team]
    advice: str
    replicas: list[_Replica]
    models: dict[str, Any]


def request_as_text(request: Request, link: str) -> str:
    came = datetime.fromtimestamp(request.time).astimezone().isoformat(" ", "seconds")
    facts = [request.route, request.model, request.team and f"team {request.team}"]
    head = f"{', '.join(filter(None, facts))}; it came to {request.replica} at {came}"
    story = "\n".join(paragraph("  ", each) for each in request.story)
    return f"{_lines(f'Request {request.request_id}', head)}\n\n{story}\n\n{_lines(link)}"


def as_text(status: Status) -> str:
    state = status.state.replace("_", " ").capitalize()
    notes = [each for each in status.warnings if each not in status.causes]
    models = ", ".join(dict.fromkeys(name for each in status.workers for name in each.models))
    head = ["engine", "role", "state", "now", "requests", "KV memory"]
    head += ["model"] * (len(status.models) > 1)
    parts = [
        _lines(
            f"{state}: {models}" if models else state,
            *status.headline.split("\n"),
            *(f"WARN  {each}" for each in status.causes[1:]),
            *(f"NOTE  {each}" for each in notes),
        ),
        table(head, [_engine_row(each)[: len(head)] for each in status.workers]),
        _lines(*_engine_notes(status)),
    ]
    if status.teams:
        names = ("team", "priority", "open", "waiting", "tokens/min", "requests/min", "refused")
        parts.append(table((*names, "in targets"), [_team_row(each) for each in status.teams]))
    if len(status.replicas) > 1:
        rows = [_replica_row(each) for each in status.replicas]
        parts.append(table(("replica", "state", "release", "open"), rows))
    load = status.bottleneck.text if status.causes else ""
    shares = (each.text for each in status.streams)
    parts.append(_lines(*load.split("\n"), *shares, *status.advice.split("\n")))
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
        worker.doing if worker.is_healthy or worker.load else "-",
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

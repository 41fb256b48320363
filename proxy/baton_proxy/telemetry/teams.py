"""Counts each team's use of the cluster, for the metrics and the status page."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton_proxy.fleet.registry import Fleet
from baton_proxy.teams.team import Teams
from baton_proxy.telemetry.access import Record

Key = tuple[str, ...]

_KINDS = ("prompt", "cached", "output")
# The series of a model or a team that is gone stay so long, for their last counts to be scraped.
_GONE_SECS, _MOST_GONE = 120.0, 64


class TeamUse(Collector):
    def __init__(self, teams: Teams, fleet: Fleet) -> None:
        self._teams, self._fleet = teams, fleet
        self._shown: dict[tuple[str, str], tuple[int, ...]] = {}  # `_tokens`, as last scraped
        self._gone: dict[tuple[str, str], float] = {}  # since when, oldest first
        self._tokens: dict[tuple[str, str], list[int]] = {}  # by team and model, then by kind
        self._refusals: Counter[tuple[str, str]] = Counter()
        self.counts: Counter[Key] = Counter()  # by team, and what is counted

    def note(self, record: Record, is_within_targets: bool | None) -> None:
        """Count an ended request. `is_within_targets` is None unless the targets apply to it."""
        if (team := record.team) is None:
            return
        if record.output_tokens is not None:
            if (tokens := self._tokens.get(owner := (team, record.model or ""))) is None:
                if not len(self._tokens) % _MOST_GONE:
                    self._prune()
                tokens = self._tokens.setdefault(owner, [0, 0, 0])
            tokens[0] += (prompt := max(0, record.prompt_tokens or 0))
            tokens[1] += max(0, record.cached_tokens or 0)
            tokens[2] += (output := max(0, record.output_tokens))
        else:
            prompt = output = 0
        if record.refusal is not None:
            self._refusals[team, record.refusal] += 1
        if self._teams.are_defined:  # or the status page has no table of them
            counts = self.counts
            counts[team, "requests"] += 1
            counts[team, "tokens"] += prompt + output
            counts[team, "refused"] += record.refusal is not None
            counts[team, "streams"] += is_within_targets is not None
            counts[team, "within_targets"] += bool(is_within_targets)

    def rows(self, recent: Counter[Key], waiting: Mapping[str, int]) -> list[dict[str, Any]]:
        """Return each team's row, with its `recent` counts, if the settings name teams."""
        rows = []
        for name, team in self._teams.items() if self._teams.are_defined else ():
            given, streams = team.settings, recent[name, "streams"]
            has_key = given.api_key or given.api_key_file
            if has_key or team.running or self.counts[name, "requests"] or recent[name, "requests"]:
                row = {
                    "name": name,
                    "priority": given.priority,
                    "running": team.slots,
                    "waiting": waiting.get(name, 0),
                    "max_running": given.max_running,
                    "tokens_per_minute": given.tokens_per_minute,
                    "requests_per_minute": given.requests_per_minute,
                    **{count: recent[name, count] for count in ("requests", "refused", "tokens")},
                    "within_targets": recent[name, "within_targets"] / streams if streams else None,
                }
                rows.append(row)
        return sorted(rows, key=lambda row: (row["priority"], row["name"]))

    def _prune(self) -> None:
        """Drop old series. What no scrape has shown of one goes to its team's without a model."""
        now, models = (
            time.monotonic(),
            {"", *(name for each in self._fleet for name in each.models)},
        )
        gone = (own for own in self._tokens if own[0] not in self._teams or own[1] not in models)
        since = sorted(
            (self._gone.get(owner, now), number, owner) for number, owner in enumerate(gone)
        )
        self._gone = {owner: at for at, _, owner in since[-_MOST_GONE:] if at > now - _GONE_SECS}
        for owner in (owner for _, _, owner in since if owner not in self._gone):
            counts, shown = self._tokens.pop(owner), self._shown.pop(owner, (0, 0, 0))
            if tuple(counts) != shown and owner[0] in self._teams:
                rest = self._tokens.setdefault((owner[0], ""), [0, 0, 0])
                rest[:] = (a + b - c for a, b, c in zip(rest, counts, shown, strict=True))

    def collect(self) -> Iterator[Metric]:
        self._prune()
        # `increase` would miss all that a series has counted before it is first scraped.
        models = {each.first_model for each in self._fleet}
        for name, team in self._teams.items():
            self._refusals[name, "overload"] += 0
            for model in filter(team.settings.may_call, filter(None, models)):
                self._tokens.setdefault((name, model), [0, 0, 0])
        self._shown = {owner: tuple(counts) for owner, counts in self._tokens.items()}
        text = "Tokens used. Those that were cached are among the prompt's too."
        tokens = CounterMetricFamily("baton_tokens", text, labels=["team", "model", "kind"])
        for owner, counts in self._tokens.items():
            for kind, count in zip(_KINDS, counts, strict=True):
                tokens.add_metric([*owner, kind], count)
        text = "A team's requests that got a 429."
        refusals = CounterMetricFamily("baton_team_refusals", text, labels=["team", "reason"])
        for labels, count in self._refusals.items():
            refusals.add_metric(labels, count)
        text = "A team's requests that wait or run."
        running = GaugeMetricFamily("baton_team_running_requests", text, labels=["team"])
        for name, team in self._teams.items():
            running.add_metric([name], sum(not each.is_foreign for each in team.running))
        yield from (tokens, refusals, running)

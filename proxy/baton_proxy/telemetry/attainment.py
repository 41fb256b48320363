"""Measures the share of streams that meet the TTFT and ITL targets."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton_proxy.settings import GOOD_SHARE, Targets
from baton_proxy.telemetry.access import Record
from baton_proxy.telemetry.words import counted, duration, percent

_NAMES = ("first_token", "token_gap", "both")
_SAMPLES = 60
_LEAST_MISSES = 2  # one slow stream says nothing about a cluster


class Group(NamedTuple):
    """The streams that have the same targets."""

    model: str
    team: str  # if the targets are its own
    targets: Targets


class Tally(NamedTuple):
    """How many of a group's streams there were, and how many met each target and both."""

    group: Group
    streams: int
    first_token: int
    token_gap: int
    both: int

    def sentence(self, names_model: bool) -> str:
        ttft, itl = map(duration, self.group.targets)
        return (
            f"In the last minute, {percent(self.first_token / self.streams)} of "
            f"{self._name(names_model)} began within {ttft}, and "
            f"{percent(self.token_gap / self.streams)} had no ITL over {itl}."
        )

    def fault(self, names_model: bool) -> str:
        """Say which targets too many have missed, or return "" if enough have met both."""
        if self.both >= GOOD_SHARE * self.streams or self.streams - self.both < _LEAST_MISSES:
            return ""
        counts = zip((self.first_token, self.token_gap), self.group.targets, strict=True)
        missed = " and ".join(
            f"{self.streams - met:,} missed the {name} target of {duration(secs)}"
            for name, (met, secs) in zip(("TTFT", "ITL"), counts, strict=True)
            if met < self.streams
        )
        return (
            f"Only {percent(self.both / self.streams)} of {self._name(names_model)} met their "
            f"targets in the last minute: of {counted(self.streams, 'stream')}, {missed}."
        )

    def _name(self, names_model: bool) -> str:
        model, team, _ = self.group
        return f"team {team}'s " * bool(team) + "streams" + f" of {model}" * names_model


def tallies(counts: Mapping[tuple[str, ...], int]) -> list[Tally]:
    """Sum counts whose keys are those of `Attainment.by_group`."""
    sums = defaultdict[Group, list[int]](lambda: [0] * 4)
    for (model, team, ttft, itl, *flags), count in counts.items():
        met = [each == "True" for each in flags]
        totals = sums[Group(model, team, Targets(float(ttft), float(itl)))]
        totals[:] = (
            n + count * is_so for n, is_so in zip(totals, (1, *met, all(met)), strict=True)
        )
    return [Tally(group, *totals) for group, totals in sorted(sums.items())]


class Attainment(Collector):
    def __init__(self, targets: Targets) -> None:
        self.targets = targets
        self._streams = self._first_token = self._token_gap = self._both = 0
        self._groups: Counter[tuple[Group, bool, bool]] = Counter()
        self._past = deque([self.counts()], maxlen=_SAMPLES)

    def note(self, record: Record, group: Group) -> bool | None:
        """Count a streaming request. One that the cluster refuses or breaks meets no target.

        Returns whether it met both, or None if it does not count.
        """
        ttft_secs, itl_secs = group.targets
        if record.status == 429 or record.outcome == "server_error":
            meets_ttft = meets_itl = False
        elif record.first_token_secs is not None:
            meets_ttft = record.first_token_secs <= ttft_secs
            meets_itl = (record.longest_gap_secs or 0) <= itl_secs
        elif record.outcome == "client_left" and record.secs > ttft_secs:
            meets_ttft, meets_itl = False, True
        else:
            return None
        self._groups[group, meets_ttft, meets_itl] += 1
        self._streams += 1
        self._first_token += meets_ttft
        self._token_gap += meets_itl
        self._both += meets_ttft and meets_itl
        return meets_ttft and meets_itl

    def by_group(self) -> dict[tuple[str, ...], int]:
        """Return the counts under keys of text, which replicas can send each other."""
        return {
            (model, team, *map(str, (*targets, *met))): count
            for ((model, team, targets), *met), count in self._groups.items()
        }

    def sample(self) -> None:
        """Save the counts for `shares`. Call it once a second."""
        self._past.append(self.counts())

    def shares(self) -> dict[str, float]:
        """Return the share of the last minute's streams that met each target, if there were any."""
        return shares_of([a - b for a, b in zip(self.counts(), self._past[0], strict=True)])

    def collect(self) -> Iterator[Metric]:
        streams, *met = self.counts()
        yield CounterMetricFamily("baton_streams", "Streams that the targets apply to.", streams)
        text = "Streams that met a latency target."
        counts = CounterMetricFamily("baton_streams_within_target", text, labels=["target"])
        text = "The share of the last minute's streams that met a latency target."
        shares = GaugeMetricFamily("baton_within_target_ratio", text, labels=["target"])
        limits = GaugeMetricFamily("baton_target_seconds", "A latency target.", labels=["target"])
        for family, values in (
            (counts, zip(_NAMES, met, strict=True)),
            (shares, self.shares().items()),
            (limits, zip(_NAMES, self.targets, strict=False)),
        ):
            for name, value in values:
                family.add_metric([name], value)
            yield family

    def counts(self) -> tuple[int, int, int, int]:
        return self._streams, self._first_token, self._token_gap, self._both


def shares_of(counts: Sequence[int]) -> dict[str, float]:
    streams, *met = counts
    return {name: n / streams for name, n in zip(_NAMES, met, strict=True)} if streams else {}

"""Measures the share of streams that meet the TTFT and ITL targets."""

from collections import deque
from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton_proxy.settings import Targets
from baton_proxy.telemetry.access import Record

_NAMES = ("first_token", "token_gap", "both")
_SAMPLES = 60


class Attainment(Collector):
    def __init__(self, targets: Targets) -> None:
        self.targets = targets
        self._streams = self._first_token = self._token_gap = self._both = 0
        self._past = deque([self.counts()], maxlen=_SAMPLES)

    def note(self, record: Record, targets: Targets) -> bool | None:
        """Count a streaming request. One that the cluster refuses or breaks meets no target.

        Returns whether it met both, or None if it does not count.
        """
        ttft_secs, itl_secs = targets
        if record.status == 429 or record.outcome == "server_error":
            meets_ttft = meets_itl = False
        elif record.first_token_secs is not None:
            meets_ttft = record.first_token_secs <= ttft_secs
            meets_itl = (record.longest_gap_secs or 0) <= itl_secs
        elif record.outcome == "client_left" and record.secs > ttft_secs:
            meets_ttft, meets_itl = False, True
        else:
            return None
        self._streams += 1
        self._first_token += meets_ttft
        self._token_gap += meets_itl
        self._both += meets_ttft and meets_itl
        return meets_ttft and meets_itl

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

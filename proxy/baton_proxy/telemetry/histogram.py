"""A histogram that is cheap enough to observe every token.

prometheus_client's takes two locks and walks its buckets, which costs about ten times as much.
"""

import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = tuple(map(float, bounds))
        self.counts = [0] * (len(bounds) + 1)  # by bucket; the last has no upper bound
        self.total = 0.0

    def observe(self, amount: float) -> None:
        self.counts[bisect_left(self.bounds, amount)] += 1
        self.total += amount

    def quantile(self, share: float, rises: Sequence[int]) -> float | None:
        """Estimate a quantile, as Prometheus would, from how much each bucket has risen."""
        if not any(rises):
            return None
        sums = list(accumulate(rises))
        rank = share * sums[-1]
        if (at := bisect_left(sums, rank)) == len(self.bounds):
            return self.bounds[-1]
        low, high = self.bounds[at - 1] if at else 0.0, self.bounds[at]
        return high - (high - low) * (sums[at] - rank) / rises[at]


class Histograms(Collector):
    """One metric: a histogram for each value of a label, or one alone under the value ""."""

    def __init__(
        self, name: str, text: str, series: Mapping[str, Histogram], label: str = ""
    ) -> None:
        self._name, self._text, self._series = name, text, series
        self._labels = [label] if label else []
        self._created = time.time()

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
        for value, histogram in self._series.items():
            labels = dict.fromkeys(self._labels, value)
            bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
            family.add_metric(list(labels.values()), buckets, histogram.total)
            family.add_sample(f"{self._name}_created", labels, self._created)
        yield family

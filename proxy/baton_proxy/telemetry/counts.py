"""A counter that is cheap enough for every request. prometheus_client's takes two locks."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector


class Counts(defaultdict[str | tuple[str, ...], int], Collector):
    """One metric, keyed by its label's value or by a tuple of its labels' values."""

    __hash__ = object.__hash__  # type: ignore[assignment]  # the registry keeps it in a dict

    def __init__(self, name: str, text: str, *labels: str) -> None:
        super().__init__(int)
        self._name, self._text, self._labels = name, text, labels

    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily(self._name, self._text, labels=self._labels)
        for values, count in self.items():
            family.add_metric([values] if isinstance(values, str) else values, count)
        yield family

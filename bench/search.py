"""Finds a layout's goodput: the highest rate at which nine requests in ten meet both targets."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from baton_proxy.settings import Targets
from baton_proxy.simulation.asks import Ask, Result
from baton_proxy.simulation.cluster import Cluster, Layout
from baton_proxy.simulation.engine import Costs
from bench import mixes

SHARE = 0.9
_PRECISION = 1.025
_LEAST_CYCLES, _LEAST_REQUESTS = 2, 1500  # of a run
_LEAST_LOAD = 0.01  # of what the engines could do without targets. Below that the goodput is 0.


class Case(NamedTuple):
    size: int
    costs: Costs
    targets: Targets
    traffic: mixes.Traffic
    by_mean: bool = False  # a stream's mean gap is judged, not its longest
    make_cluster: Callable[[Layout, Costs, Targets], Cluster] = Cluster

    def asks(self, rate: float) -> list[Ask]:
        cycles = max(_LEAST_CYCLES, math.ceil(_LEAST_REQUESTS / rate / mixes.CYCLE_SECS))
        return self.traffic(rate, cycles * mixes.CYCLE_SECS)

    def capacity(self) -> float:
        """About the rate that would keep all the engines busy."""
        return self.size / statistics.mean(map(self._busy_secs, self.asks(1.0)))

    def carries(self, layout: Layout, rate: float) -> bool:
        asks = self.asks(rate)
        spare = (1 - SHARE) * len(asks)

        cluster = self.make_cluster(layout, self.costs, self.targets)

        def note(result: Result) -> None:
            nonlocal spare
            spare -= not result.meets(self.targets, self.by_mean)
            cluster.agenda.is_stopped = spare < 0 or len(cluster.results) == len(asks)

        cluster.on_result = note
        cluster.offer(asks)
        cluster.agenda.run()
        return spare >= 0

    def goodput(self, layout: Layout, guess: float, least: float = 0.0) -> float:
        """Requests a second. 0 if it does not carry `least`, which saves the search."""
        least, step = max(least, _LEAST_LOAD * self.capacity()), 1.1
        low, high, rate = 0.0, math.inf, max(guess, least)
        while not low or high > _PRECISION * low:
            if self.carries(layout, rate):
                low = rate
            elif (high := rate) <= least:
                return 0.0
            if low and high < math.inf:
                rate = math.sqrt(low * high)
            else:
                rate, step = low * step or max(least, high / step), step**2
        return low

    def fixed(self, finds_all: bool) -> dict[Layout, float]:
        """The goodput of plain engines and of each split, or only of those that may be the best."""
        found: dict[Layout, float] = {}
        for layout in self._fixed_layouts():
            best = max(found.values(), default=0.0)
            least = 0.0 if finds_all else best * _PRECISION
            found[layout] = self.goodput(layout, least or 0.7 * self.capacity(), least)
        return found

    def _busy_secs(self, ask: Ask) -> float:
        return self.costs.busy_secs(ask.tokens, ask.answer_tokens)

    def _fixed_layouts(self) -> Iterator[Layout]:
        """The likely best first. Plain engines get two policies."""
        asks, size = self.asks(1.0), self.size
        prefill_secs = sum(self.costs.prefill_secs(ask.tokens) for ask in asks)
        likely = size * prefill_secs / sum(map(self._busy_secs, asks))
        for prefill in sorted(range(1, size), key=lambda count: abs(count - likely)):
            yield Layout(prefill, size - prefill)
        for policy in ("cache_aware", "round_robin"):
            yield Layout(decode=size, policy=policy)


def simulate(cluster: Cluster, asks: Sequence[Ask]) -> list[Result]:
    """Offer requests to a cluster, and run it until all have ended."""

    def note(_: Result) -> None:
        cluster.agenda.is_stopped = len(cluster.results) == total

    total, cluster.on_result = len(cluster.results) + len(asks), note
    cluster.offer(asks)
    cluster.agenda.run()
    return cluster.results[total - len(asks) :]


def make_case(size: int, kind: str, mix: str, trace: Path | None = None) -> Case:
    costs = mixes.KINDS[kind]
    if mix == "trace":
        assert trace is not None
        targets = mixes.TARGETS if trace.suffix.lower() == ".csv" else mixes.TRACE_TARGETS
        return Case(size, costs, targets, mixes.traced(trace))
    if mix in mixes.MIXES:
        return Case(size, costs, mixes.TARGETS, mixes.steady(mixes.MIXES[mix]))
    # Both phases ask as much of the fleet, so that neither is the easy one.
    names = ("prompt-heavy", "answer-heavy")
    rates = [make_case(size, kind, name).capacity() for name in names]
    weights = [rate / statistics.mean(rates) for rate in rates]
    phases = [(mixes.MIXES[name], weight) for name, weight in zip(names, weights, strict=True)]
    return Case(size, costs, mixes.TARGETS, mixes.shifting(phases))

"""Finds the fewest engines for some traffic, and the goodput of fleets near that size."""

import gc
import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from baton_deploy.plan.traffic import Row, Traffic
from baton_proxy.settings import GOOD_SHARE, Targets
from baton_proxy.simulation.asks import Result
from baton_proxy.simulation.cluster import Cluster, Layout
from baton_proxy.simulation.engine import Costs
from baton_proxy.simulation.leaping import Leaping
from baton_proxy.telemetry.words import counted

_MOST_ENGINES = 1024
_MISSES = 1 - GOOD_SHARE
_HOPELESS = 1.1 * _MISSES  # of a run's requests, at which it is stopped
_LOOKS = 100  # at whether that is so, in each run
_USUAL_LOAD = 0.7  # of a fleet's time, from which a search begins
_LEAST_LOAD = 0.02  # a layout that carries no more has no goodput
# A search ends once it has two scales within this ratio, or misses within that of those allowed.
# The second pair is for the other sizes of a table, when its runs have been slow.
_NEAR, _ROUGHLY_NEAR = (1.08, 1.2), (1.2, 2.5)
_SLOW_TRIES = 50_000
_TOKENS_A_TRY = 40_000  # a prompt of that length doubles the CPU time of the scheduler's tries
_FIRST_STEP = 1.05
_USUAL_SLOPE = 10.0  # misses grow with about this power of the traffic
SMALL_FLEET = 8  # in a larger one, the best split of another size is near enough
_STRESSES = 1.15, 1.5, 2.0  # times the goodput, at which it shows what a fleet lacks
_COPING = 2 * _MISSES  # in the short runs under stress, which are noisy


class Goodput(NamedTuple):
    layout: Layout
    scale: float


class Search:
    """Simulates one traffic on one kind of engine. `tell` is told of each run before it begins."""

    def __init__(
        self, traffic: Traffic, costs: Costs, targets: Targets, tell: Callable[[str], None]
    ) -> None:
        self.traffic, self.costs, self.targets, self._tell = traffic, costs, targets, tell
        self._misses: dict[Layout, dict[float, float]] = {}  # by scale
        # CPU time goes by the scheduler's tries. Unlike a clock, they let a plan be repeated.
        self.tries: dict[Layout, float] = {}  # for each request of the last run
        self._all_tries = 0.0
        self._try_size = 1 + fmean(row.tokens for row in traffic.rows) / _TOKENS_A_TRY
        steps = fmean(row.answer_tokens for row in traffic.rows)
        self._life_secs = targets.first_token_secs + steps * (costs.step + costs.stream)

    def misses(self, layout: Layout, scale: float) -> float:
        known = self._misses.setdefault(layout, {})
        if scale not in known:
            known[scale] = self._run(layout, scale, self.costs)
        return known[scale]

    def most_engines(self, scale: float) -> int:
        """Return the largest fleet that is worth trying. In it, nearly all engines are idle."""
        return min(math.ceil(16 * scale * self.traffic.load) + 16, _MOST_ENGINES)

    def fewest_engines(self, scale: float, guess: int | None) -> int | None:
        """Return the size of the smallest two-way fleet that carries the traffic, if any does."""
        load, most = scale * self.traffic.load, self.most_engines(scale)
        if load > most:
            return None
        size = min(guess or math.ceil(load / _USUAL_LOAD), most)
        known: dict[float, float] = {}  # misses, by each engine's share of the traffic
        low, high = 0, most + 1  # too few, and enough
        while high > low + 1:
            known[1 / size] = self.misses(Layout(both=size), scale)
            low, high = (low, size) if known[1 / size] <= _MISSES else (size, high)
            size = min(max(low + 1, round(1 / _next_scale(known))), high - 1)
        return high if high <= most else None

    def goodput(self, layout: Layout, guess: float, is_needed_size: bool) -> Goodput:
        """Find the highest scale that a layout carries, from the runs so far or else a guess."""
        least = _LEAST_LOAD * len(layout.pools()) / self.traffic.load
        if not self._misses.get(layout):
            self.misses(layout, max(guess, least))
        while True:
            low, high = _bracket(known := self._misses[layout])
            if high <= least:
                return Goodput(layout, 0.0)
            is_rough = self._all_tries > _SLOW_TRIES and not is_needed_size
            scales, misses = _ROUGHLY_NEAR if is_rough else _NEAR
            ratios = (known[end] / _MISSES for end in (low, high) if end in known)
            if high < scales * low or any(1 / misses < ratio < misses for ratio in ratios):
                return Goodput(layout, _crossing(known))
            self.misses(layout, max(least, _next_scale(known)))

    def by_size(
        self, sizes: Sequence[int], layout_of: Callable[[int], Layout], each_scale: float
    ) -> list[Goodput]:
        """Find one kind of layout's goodputs. The first engines should carry `each_scale` each."""
        found: list[Goodput] = []
        for size in sizes:
            found.append(self.goodput(layout_of(size), each_scale * size, not found))
            each_scale = found[-1].scale / size
        return found

    def best_splits(self, sizes: Sequence[int], each_scale: float) -> list[Goodput]:
        """Move engines from one pool to the other for as long as that helps."""
        share, found = self._prefill_share(), list[Goodput]()
        for size in (size for size in sizes if size > 1):
            count, stride = min(max(1, round(share * size)), size - 1), math.ceil(size / 16)
            best = self.goodput(Layout(count, size - count), each_scale * size, not found)
            for step in (stride, -stride) if not found or size <= SMALL_FLEET else ():
                while 0 < (other := best.layout.prefill + step) < size:
                    layout, scale = Layout(other, size - other), best.scale or each_scale * size / 4
                    if layout in self._misses or self.misses(layout, scale * 1.02) > _MISSES:
                        break
                    best = self.goodput(layout, scale, not found)
            found.append(best)
            share, each_scale = best.layout.prefill / size, best.scale / size or each_scale
        return found

    def limit(self, found: Goodput) -> str:
        """Name what lets a fleet carry the most traffic, if its engines have twice as much."""
        costs = self.costs
        prefill = {name: getattr(costs, name) / 2 for name in ("prompt", "token", "attention")}
        betters = {
            "prefill": costs._replace(**prefill),
            "decode": costs._replace(step=costs.step / 2, stream=costs.stream / 2),
            "cache": costs._replace(cache_tokens=2 * costs.cache_tokens),
        }
        for stress in _STRESSES:  # until it tells them apart
            misses = {
                name: self._run(found.layout, found.scale * stress, better, 0.5, _COPING)
                for name, better in betters.items()
            }
            betters = {name: each for name, each in betters.items() if misses[name] <= _COPING}
            if len(betters) < 2:
                break
        return min(misses, key=misses.__getitem__)

    def _prefill_share(self) -> float:
        rows, costs = self.traffic.rows, self.costs
        secs = sum(costs.prefill_secs(r.tokens - r.known_tokens, r.known_tokens) for r in rows)
        return secs / self.traffic.secs / self.traffic.load

    def _run(
        self,
        layout: Layout,
        scale: float,
        costs: Costs,
        length: float = 1.0,
        most: float = _HOPELESS,
    ) -> float:
        """Return the share of requests that miss a target. Stop once it must be over `most`."""
        traffic, size, rate = self.traffic, len(layout.pools()), self.traffic.rate * scale
        self._tell(f"Simulating {counted(size, 'engine')} ({layout}) at {rate:.3g} requests/s")
        secs = length * traffic.run_requests / rate
        secs = max(secs, min(2 * secs, 10 * self._life_secs))  # or no queue would have time to show
        lead_secs = min(secs / 4, max(2 * self._life_secs, 40 / rate))
        asks = traffic.play(scale, -lead_secs, secs, size * costs.cache_tokens)
        cluster = Cluster(layout, costs, self.targets, Leaping, min(size / rate, 2.0))
        total, judged, missed = sum(ask.secs >= lead_secs for ask in asks), 0, 0
        agenda, scheduler = cluster.agenda, cluster.replicas[0].scheduler
        ttft_secs, late = self.targets.first_token_secs, 0

        def judge(result: Result) -> None:
            nonlocal judged, missed
            if result.ask.secs >= lead_secs:
                judged, missed = judged + 1, missed + (not _meets(result, self.targets))
                agenda.is_stopped = judged == total

        cluster.on_result = judge
        cluster.offer(asks)
        gc.disable()  # which takes a fifth of the time, and finds nothing until the end
        while judged < total and missed + late <= most * total:
            agenda.run(secs / _LOOKS)
            # A long queue takes the most CPU time, and those that are late in it have missed.
            times = cluster.began + lead_secs, agenda.time() - ttft_secs
            queued = (each for line in scheduler.waiting.lines.values() for each in line.newcomers)
            late = sum(times[0] <= entry.demand.since < times[1] for entry in queued)
        gc.enable()
        self._all_tries += (tries := self._try_size * (scheduler.tries + len(cluster.results)))
        self.tries[layout] = tries / max(1, len(cluster.results))
        return (missed + late) / max(1, judged + late)


def idle_secs(costs: Costs, rows: Sequence[Row]) -> Targets:
    """Return the TTFT that idle engines keep for nine requests in ten, and their ITL."""
    secs = sorted(costs.prefill_secs(r.tokens - r.known_tokens, r.known_tokens) for r in rows)
    return Targets(secs[math.ceil(GOOD_SHARE * len(secs)) - 1], costs.step + costs.stream)


def _meets(result: Result, targets: Targets) -> bool:
    if result.ask.is_stream:
        return result.meets(targets)
    return result.first_token <= targets.first_token_secs  # nobody sees its ITL


def _bracket(known: Mapping[float, float]) -> tuple[float, float]:
    """Return the lowest scale that has had too many misses, after the highest below that."""
    high = min((scale for scale, misses in known.items() if misses > _MISSES), default=math.inf)
    return max((scale for scale in known if scale < high), default=0.0), high


def _crossing(known: Mapping[float, float]) -> float:
    """Estimate the scale that has just the allowed misses, from the runs on either side of it."""
    ends = [scale for scale in _bracket(known) if scale in known]
    points = [(math.log(scale), math.log(max(known[scale], _MISSES / 4))) for scale in ends]
    (x, y), (other_x, other_y) = points[0], points[-1]
    slope = (other_y - y) / (other_x - x) if len(points) > 1 else _USUAL_SLOPE
    return math.exp(x + (math.log(_MISSES) - y) / slope)


def _next_scale(known: Mapping[float, float]) -> float:
    """Choose a scale that narrows the search even if the estimate is wrong."""
    (low, high), scale = _bracket(known), _crossing(known)
    if low and high < math.inf:
        margin = (high / low) ** 0.25
        return float(min(max(scale, low * margin), high / margin))
    step = _FIRST_STEP ** (2.5 ** (len(known) - 1))
    return float(max(scale, low * step) if low else min(scale, high / step))

"""Makes a plan. Its records are also `--json`: add fields, and never rename one."""

import math
import multiprocessing
import signal
from collections.abc import Callable, Iterator
from functools import partial

from msgspec import Struct

from baton_deploy.launch.machine import cores
from baton_deploy.plan.search import SMALL_FLEET, Goodput, Search, idle_secs
from baton_deploy.plan.traces import Trace
from baton_deploy.plan.traffic import LEAST_REQUESTS, Traffic, TrafficError, block_tokens
from baton_proxy.scheduler.sizing import MAX_BATCH
from baton_proxy.settings import Targets
from baton_proxy.simulation.cluster import Layout
from baton_proxy.simulation.profile import Profile
from baton_proxy.telemetry.words import duration, out_of_reach

MOST_REQUESTS = 3000  # of a run, unless the user asks for more
_TRIES_A_RUN = 9000  # of the scheduler's, which take about three seconds


class Offered(Struct):
    """The traffic that was planned for."""

    requests_per_sec: float
    requests: int  # that were simulated, at scale 1
    prompt_tokens: int  # these are means
    cached_tokens: int  # with a cache that keeps everything
    answer_tokens: int


class Size(Struct):
    """The goodput of a fleet in each layout, in requests a second."""

    engines: int
    baton: float
    plain: float
    split: float | None = None
    prefill_engines: int | None = None  # of that split


class Plan(Struct, kw_only=True):
    engines: int | None = None
    limit: str | None = None
    within_targets: float | None = None
    problem: str | None = None  # why no fleet will do
    traffic: Offered
    targets: dict[str, float]
    goodput: list[Size] = []
    notes: list[str]
    costs: Profile


def make_plan(
    trace: Trace,
    profile: Profile,
    targets: Targets,
    scale_of: Callable[[float], float],
    requests: int | None,
    tell: Callable[[str], None],
) -> Plan:
    """Plan for a trace at the scale that `scale_of` gives for its rate. Raises `TrafficError`.

    A first search plays few requests. It shows how many a run can afford, unless `requests` says.
    """
    trace = _servable(trace, profile)
    costs = profile.costs(block_tokens(trace.rows))

    def find(most: int, guess: int | None) -> tuple[Search, float, int | None, str]:
        traffic = Traffic(trace.rows[: most if trace.is_steady else None], costs, most)
        search, scale = Search(traffic, costs, targets, tell), scale_of(traffic.rate)
        idle = idle_secs(costs, traffic.rows)
        if problem := out_of_reach(targets, idle, "one in ten of these prompts"):
            return search, scale, None, problem
        if engines := search.fewest_engines(scale, guess):
            return search, scale, engines, ""
        problem = (
            f"Not even {search.most_engines(scale):,} engines keep nine requests in ten within the "
            "targets. Loosen the targets, or plan for a part of the traffic."
        )
        return search, scale, None, problem

    first = min(requests or LEAST_REQUESTS, LEAST_REQUESTS)
    search, scale, engines, problem = find(first, None)
    most = requests or (_affordable(search, engines) if engines else first)
    if most > first < len(trace.rows):
        search, scale, engines, problem = find(most, engines)

    rows = search.traffic.rows
    sizes = ((row.tokens, row.known_tokens, row.answer_tokens) for row in rows)
    means = (round(sum(each) / len(rows)) for each in zip(*sizes, strict=True))
    plan = Plan(
        engines=engines,
        problem=problem or None,
        traffic=Offered(scale * search.traffic.rate, len(rows), *means),
        targets=targets._asdict(),
        notes=[*trace.notes, *_assumptions(trace, search.traffic, profile)],
        costs=profile,
    )
    if engines:
        plan.within_targets = 1 - search.misses(Layout(both=engines), scale)
        plan.limit, plan.goodput = _compare(search, engines, scale)
    return plan


def _affordable(search: Search, engines: int) -> int:
    """Count the requests that a run has time for, rounded down to a round number."""
    requests = _TRIES_A_RUN / search.tries[Layout(both=engines)]
    return min(int(requests / LEAST_REQUESTS * 2) * LEAST_REQUESTS // 2, MOST_REQUESTS)


def _assumptions(trace: Trace, traffic: Traffic, profile: Profile) -> Iterator[str]:
    if len(traffic.rows) < len(trace.rows) and not trace.is_steady:
        yield (
            f"The plan is for a busy stretch of {len(traffic.rows):,} of the {len(trace.rows):,} "
            f"requests, which lasts {duration(traffic.secs)}. --requests makes it longer."
        )
    if profile.slots is None:
        yield (
            f"The engines have not shown their --max-num-seqs, so {MAX_BATCH} is assumed. If it is "
            "lower, give it as --slots."
        )


def _servable(trace: Trace, profile: Profile) -> Trace:
    most = min(profile.context_tokens or math.inf, profile.cache_tokens or math.inf)
    rows = [row for row in trace.rows if row.tokens + row.answer_tokens <= most]
    if not (lost := len(trace.rows) - len(rows)):
        return trace
    text = f"{lost:,} of the {len(trace.rows):,} requests exceed the engines' {most:,} tokens"
    if lost > len(rows):
        raise TrafficError(f"{text}; take the costs from engines with a longer --max-model-len")
    return Trace(rows, [*trace.notes, f"{text}, and are left out."], trace.is_steady)


def _compare(search: Search, engines: int, scale: float) -> tuple[str, list[Size]]:
    """Find what limits the fleet, and the goodputs of its size and of others, on all cores."""
    others = {engines // 2, max(engines + 1, 3 * engines // 2)}
    others = (others | {engines - 1, 2 * engines} if engines <= SMALL_FLEET else others) - {0}
    sizes, each_scale = [engines, *sorted(others, reverse=True)], scale / engines
    with multiprocessing.get_context("fork").Pool(min(cores(), 3), _ignore_interrupts) as pool:
        splits = pool.apply_async(search.best_splits, (sizes, each_scale))
        batons = pool.apply_async(_baton, (search, sizes, each_scale))
        plains = pool.apply_async(search.by_size, (sizes, partial(Layout, 0), each_scale / 3))
        (limit, found), rate = batons.get(), search.traffic.rate
        rows = {
            size: Size(size, baton.scale * rate, plain.scale * rate)
            for size, baton, plain in zip(sizes, found, plains.get(), strict=True)
        }
        for layout, split_scale in splits.get():
            row = rows[layout.prefill + layout.decode]
            row.split, row.prefill_engines = split_scale * rate, layout.prefill
    return limit, [rows[size] for size in sorted(rows)]


def _baton(search: Search, sizes: list[int], each_scale: float) -> tuple[str, list[Goodput]]:
    found = search.by_size(sizes, partial(Layout, 0, 0), each_scale)
    return search.limit(found[0]), found


def _ignore_interrupts() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers

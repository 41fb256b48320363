"""Makes a plan. Its records are also `--json`: add fields, and never rename one."""

import math
import multiprocessing
import signal
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from baton_deploy.launch.machine import cores
from baton_deploy.plan.search import SMALL_FLEET, Goodput, Search, idle_secs
from baton_deploy.plan.traces import Trace
from baton_deploy.plan.traffic import Traffic, TrafficError, block_tokens
from baton_proxy.scheduler.sizing import MAX_BATCH
from baton_proxy.settings import Targets
from baton_proxy.simulation.cluster import Layout
from baton_proxy.simulation.profile import Profile
from baton_proxy.telemetry.words import duration, out_of_reach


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
    most_requests: int,
    tell: Callable[[str], None],
) -> Plan:
    """Plan for a trace at the scale that `scale_of` gives for its rate. Raises `TrafficError`."""
    trace = _servable(trace, profile)
    costs = profile.costs(block_tokens(trace.rows))
    traffic = Traffic(trace.rows, costs, most_requests)
    rows, scale, notes = traffic.rows, scale_of(traffic.rate), trace.notes
    if len(rows) < len(trace.rows):
        notes.append(
            f"The plan is for the busiest {len(rows):,} of the {len(trace.rows):,} requests, which "
            f"come within {duration(traffic.secs)}. --requests makes that stretch longer."
        )
    if profile.slots is None:
        notes.append(
            f"The engines have not shown their --max-num-seqs, so {MAX_BATCH} is assumed. If it is "
            "lower, give it as --slots."
        )
    sizes = ((row.tokens, row.known_tokens, row.answer_tokens) for row in rows)
    means = (round(sum(each) / len(rows)) for each in zip(*sizes, strict=True))
    offered = Offered(scale * traffic.rate, len(rows), *means)
    plan = Plan(traffic=offered, targets=targets._asdict(), notes=notes, costs=profile)

    search, prompts = Search(traffic, costs, targets, tell), "one in ten of these prompts"
    plan.problem = out_of_reach(targets, idle_secs(costs, rows), prompts) or None
    if plan.problem is None:
        if (engines := search.fewest_engines(scale)) is None:
            plan.problem = (
                f"Not even {search.most_engines(scale):,} engines keep nine requests in ten within "
                "the targets. Loosen the targets, or plan for a part of the traffic."
            )
        else:
            plan.engines = engines
            plan.within_targets = 1 - search.misses(Layout(both=engines), scale)
            plan.limit, plan.goodput = _compare(search, engines, scale)
    return plan


def _servable(trace: Trace, profile: Profile) -> Trace:
    most = min(profile.context_tokens or math.inf, profile.cache_tokens or math.inf)
    rows = [row for row in trace.rows if row.tokens + row.answer_tokens <= most]
    if not (lost := len(trace.rows) - len(rows)):
        return trace
    text = f"{lost:,} of the {len(trace.rows):,} requests exceed the engines' {most:,} tokens"
    if lost > len(rows):
        raise TrafficError(f"{text}; take the costs from engines with a longer --max-model-len")
    return Trace(rows, [*trace.notes, f"{text}, and are left out."])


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

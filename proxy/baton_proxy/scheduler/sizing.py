"""Estimates how many engines the recent traffic needs to meet its TTFT and ITL targets.

A prefill takes all of an engine, and a decode one of its slots. Each is sized as a queue with
several servers: the fewest with which nine requests in ten wait less than they may. What the
streams really get then corrects that: engines that meet the targets are enough, and engines that
miss them are not too many.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from operator import gt

from baton_proxy.fleet.engine import BOTH, POOLS, Engine, Pool, Role
from baton_proxy.fleet.pressure import Reach, servers
from baton_proxy.fleet.registry import ModelPool
from baton_proxy.scheduler.estimates.traffic import Traffic, shortfall
from baton_proxy.scheduler.placement.prices import slack
from baton_proxy.scheduler.rank import Rank
from baton_proxy.scheduler.scheduler import Scheduler
from baton_proxy.scheduler.tuning import FULL_SHARE
from baton_proxy.scheduler.world import World
from baton_proxy.settings import GOOD_SHARE, Targets

_LATE_SHARE = (1 - GOOD_SHARE) / 2  # in each of the two queues
_LEAST_REQUESTS, _ONE_STREAM = 5, 0.5  # in counts that fade
MAX_BATCH = 256  # vLLM's default, for an engine that tells no limit


def reach(scheduler: Scheduler, model: str, now: float) -> Reach:
    traffic, pools = scheduler.traffics.get(model), scheduler.fleet.model_pools()
    engines = [each for pool in POOLS for each in pools.get((model, pool), ())]
    if traffic is None or not engines:
        return Reach()
    traffic.fold(scheduler.waiting.length(model), now)
    streams, misses = traffic.streams.total(now), traffic.misses.total(now)
    targets = scheduler.world.targets(model)
    has_traffic = max(streams, traffic.arrivals.total(now)) >= _LEAST_REQUESTS
    if streams >= _ONE_STREAM and misses <= (1 - GOOD_SHARE) * streams:
        return Reach(has_traffic, is_on_target=True)
    if misses <= 1 + _ONE_STREAM:
        return Reach(has_traffic)
    prefilling, decoding = (scheduler.world.ranks[engines[at]].latency for at in (0, -1))
    step_secs = decoding.step_secs(1) if decoding.step.is_measured else 0.0
    secs = sorted(prefilling.prefill_secs(*each) for each in traffic.prompts)
    first_secs = 0.0
    if secs and prefilling.prefill.is_measured:
        first_secs = secs[math.ceil(GOOD_SHARE * len(secs)) - 1] + prefilling.mixes * step_secs
    idle = Targets(first_secs, step_secs)
    return Reach(has_traffic, False, idle if any(map(gt, idle, targets)) else None)


def wanted(scheduler: Scheduler, now: float) -> dict[ModelPool, int]:
    """Size each pool in servers, for all callers' traffic. Two-way ones cover what others lack."""
    pools, needs = scheduler.fleet.model_pools(), dict[ModelPool, int]()
    for model, traffic in scheduler.traffics.items():
        own = {pool: pools.get((model or "", pool), []) for pool in POOLS}
        if not (model and any(own.values())):
            continue
        found, targets = reach(scheduler, model, now), scheduler.world.targets(model)
        if found.idle:  # no fleet meets those, so it is sized for what the engines can do
            targets = targets.within_reach_of(found.idle)
        keeps_up = traffic.queued <= traffic.requests.slow * targets.first_token_secs / 2
        for pool, count in _sized(scheduler.world, own, traffic, targets, now).items():
            ready = servers(each for each in own[pool] if each.takes(pool))
            if keeps_up and (found.is_on_target or found.idle):
                count = min(count, ready)
            elif found.is_on_target is False and pool is BOTH:
                count = max(count, ready)
            needs[model, pool] = count
    return {key: max(1, needs.get(key, 0)) for key in pools}


def _sized(
    world: World, pools: Mapping[Pool, list[Engine]], traffic: Traffic, targets: Targets, now: float
) -> dict[Pool, int]:
    prefills, decodes, both = map(pools.__getitem__, POOLS)
    rank, scale = world.ranks[(decodes or both or prefills)[0]], world.traffic_scale(now)
    prefilling, decoding = _needs(traffic, rank, targets, scale)
    if not both:
        return {
            Role.PREFILL: math.ceil(prefilling / _ranks_each(prefills)),
            Role.DECODE: math.ceil(decoding / _ranks_each(decodes)),
        }
    # A rank that is free for long prompts has no streams, and nor have its mates.
    mates, prefixes = len(world.ranks[both[0]].mates), world.caches.prefixes
    lacks = prefilling - len(prefills), decoding - len(decodes)
    ranks = sum(math.ceil(max(0, lack) / mates) * mates for lack in lacks)
    # The prefills are only as short as they are while the caches keep the conversations.
    live = sum(prefixes.live_tokens(each, now) / each.work.cache_tokens for each in both)
    ranks = max(ranks, math.ceil(live * prefixes.returning_share(now) / FULL_SHARE))
    return {
        BOTH: math.ceil(ranks / _ranks_each(both)),
        Role.PREFILL: servers(prefills),
        Role.DECODE: servers(decodes),
    }


def _ranks_each(engines: Sequence[Engine]) -> int:
    return max(Counter(engine.server for engine in engines).values(), default=1)


def _needs(traffic: Traffic, rank: Rank, targets: Targets, scale: float) -> tuple[float, float]:
    """Return how many engines the long prefills need, and how many all the other work needs."""
    if (rate := traffic.requests.slow) < 1e-6:
        return 0.0, 0.0
    longs, long_load = traffic.longs.slow, traffic.long_secs.slow
    long_secs = long_load / longs if longs > 1e-9 else 0.0
    slack_secs = slack(targets.first_token_secs, long_secs)
    prefilling = 0.0
    if longs > _LATE_SHARE * rate:  # or so few may be late, to leave all the engines to the rest
        prefilling = _servers(scale * long_load, slack_secs / long_secs, _LATE_SHARE * rate / longs)
    steps = traffic.per_request(traffic.steps)
    batch = _most_answers(rank, traffic.per_request(traffic.tokens) + steps, targets.token_gap_secs)
    secs = steps * rank.step_secs(batch) + long_load / rate  # a slot is held during its prefill
    load = scale * (rate * secs + (traffic.prefill_secs.slow - long_load) * batch)
    return prefilling, _servers(load, slack_secs / max(secs, 1e-6), _LATE_SHARE) / batch


def _most_answers(rank: Rank, tokens: float, itl_secs: float) -> float:
    """Return the largest decode batch that fits a rank's slots, memory and ITL target."""
    work = rank.engine.work
    most = float(work.slots or MAX_BATCH)
    if work.report is not None and work.report.cache_tokens is not None:
        most = min(most, work.cache_tokens / max(1.0, tokens))
    if (alone_secs := rank.step_secs(1)) < itl_secs:  # or no number of engines would meet it
        most = min(most, 1 + (itl_secs - alone_secs) / (rank.step_secs(2) - alone_secs + 1e-12))
    return max(1.0, most)


def _servers(load: float, patience: float, late_share: float) -> float:
    """Return the fewest servers, and at least one, with which so little of a load is late."""
    servers = max(1.0, load)
    while shortfall(load, servers, patience) > late_share * load:
        servers *= 1.02
    return servers

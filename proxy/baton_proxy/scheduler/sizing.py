"""Estimates how many engines the recent traffic needs to meet its TTFT and ITL targets.

A prefill takes all of an engine, and a decode one of its slots. Each is sized as a queue with
several servers: the fewest with which nine requests in ten wait less than they may.
"""

import math
from collections import Counter
from collections.abc import Sequence

from baton_proxy.fleet.engine import BOTH, POOLS, Engine, Role
from baton_proxy.fleet.pressure import servers
from baton_proxy.fleet.registry import ModelPool
from baton_proxy.scheduler.estimates.traffic import Traffic, shortfall
from baton_proxy.scheduler.placement.prices import slack
from baton_proxy.scheduler.rank import Rank
from baton_proxy.scheduler.scheduler import Scheduler
from baton_proxy.settings import Targets

_LATE_SHARE = 0.05  # in each of the two queues
_MAX_BATCH = 256  # vLLM's default, for an engine that tells no limit


def wanted(scheduler: Scheduler, now: float) -> dict[ModelPool, int]:
    """Size each pool in servers, for all callers' traffic. Two-way ones cover what others lack."""
    world, pools, needs = scheduler.world, scheduler.fleet.model_pools(), Counter[ModelPool]()
    for model, traffic in scheduler.traffics.items():
        traffic.fold(scheduler.waiting.length(model), now)
        prefills, decodes, both = (pools.get((model or "", pool), []) for pool in POOLS)
        if not (model and (engines := decodes or both or prefills)):
            continue
        rank, scale = world.ranks[engines[0]], world.traffic_scale(now)
        prefilling, decoding = _needs(traffic, rank, world.targets(model), scale)
        if not both:
            needs[model, Role.PREFILL] = math.ceil(prefilling / _ranks_each(prefills))
            needs[model, Role.DECODE] = math.ceil(decoding / _ranks_each(decodes))
            continue
        # A rank that is free for long prompts has no streams, and nor have its mates.
        mates = len(world.ranks[both[0]].mates)
        lacks = prefilling - len(prefills), decoding - len(decodes)
        ranks = sum(math.ceil(max(0, lack) / mates) * mates for lack in lacks)
        needs[model, BOTH] = math.ceil(ranks / _ranks_each(both))
        needs[model, Role.PREFILL], needs[model, Role.DECODE] = map(servers, (prefills, decodes))
    return {key: max(1, needs[key]) for key in pools}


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
    most = float(work.slots or _MAX_BATCH)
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

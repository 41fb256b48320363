"""Estimates how many engines the recent traffic needs to meet its TTFT and ITL targets.

A prefill takes all of an engine, and a decode one of its slots. Each is sized as a queue with
several servers: its load, and as much more as lets nine requests in ten wait less than they may.
"""

import math
from collections import Counter
from collections.abc import Sequence

from baton_proxy.fleet.engine import BOTH, Engine, Pool, Role
from baton_proxy.fleet.registry import Fleet
from baton_proxy.routing.targets.estimate import STEP_SHARE
from baton_proxy.routing.targets.traffic import Traffic

_MAX_BATCH = 256  # vLLM's default, for an engine that tells no limit
_LEAST_SLACK_SHARE = 0.25  # of the TTFT target; no number of engines makes one prefill quicker
_SHARE_MEMORY = 0.9
_LEAST_SHARE = 1 / 64


class Sizing:
    def __init__(self, fleet: Fleet, traffics: dict[str | None, Traffic]) -> None:
        self._fleet, self._traffics = fleet, traffics
        self._own = self._everyones = 0.0  # requests on the engines, lately

    def sample(self) -> None:
        """Learn what share of the traffic this replica sees. Call it about once a second."""
        self._own = self._own * _SHARE_MEMORY + sum(engine.load for engine in self._fleet)
        self._everyones = self._everyones * _SHARE_MEMORY + sum(e.all_load for e in self._fleet)

    def wanted(self, now: float) -> dict[Pool, int]:
        """Size each pool for all replicas' traffic. Two-way engines cover what fixed pools lack."""
        fleet, needs = self._fleet, Counter[Pool]()
        share = max(self._own / self._everyones, _LEAST_SHARE) if self._everyones > 1 else 1.0
        for model, traffic in self._traffics.items():
            traffic.fold(now)
            if not (engines := [engine for engine in fleet if model in engine.models]):
                continue
            prefilling, decoding = _needs(traffic, engines, share)
            if not any(BOTH in engine.roles for engine in engines):
                needs[Role.PREFILL] += _rounded_up(prefilling)
                needs[Role.DECODE] += _rounded_up(decoding)
                continue
            fixed = Counter[Pool](role for e in engines for role in e.roles if role is not BOTH)
            lacking = max(0, prefilling - fixed[Role.PREFILL])
            lacking += max(0, decoding - fixed[Role.DECODE])
            # One engine cannot keep long prompts from its streams, however few there are.
            needs_two = traffic.has_many_longs and min(prefilling, decoding) > 0.05
            needs[BOTH] += max(_rounded_up(lacking), 2 * needs_two - sum(fixed.values()))
            needs.update(fixed)
        return {pool: max(1, needs[pool]) for pool in fleet.pools_in_use()}


def _needs(traffic: Traffic, engines: Sequence[Engine], share: float) -> tuple[float, float]:
    """Return how many engines the long prefills need, and how many all the other work needs."""
    if (placed := traffic.placed.lately) < 1e-6:
        return 0.0, 0.0
    scale = max(1.0, traffic.arrivals.lately / placed) / share
    decode = next((each for each in engines if each.roles != {Role.PREFILL}), engines[0])
    latency = decode.activity.latency
    ttft_secs = latency.targets.first_token_secs
    long_secs = traffic.mean_long_secs
    slack_secs = max(ttft_secs - long_secs, _LEAST_SLACK_SHARE * ttft_secs)
    prefilling = _servers(scale * traffic.long_secs.lately, long_secs, slack_secs)

    steps = traffic.steps.lately / placed
    batch = _most_answers(decode, traffic.tokens.lately / placed + steps)
    # A slot is held from the start of its prefill.
    secs = steps * latency.step_times.at(batch) + traffic.long_secs.lately / placed
    short_prefills = scale * (traffic.prefill_secs.lately - traffic.long_secs.lately)
    slots = _servers(scale * placed * secs + short_prefills * batch, secs, slack_secs)
    return prefilling, slots / batch


def _most_answers(engine: Engine, tokens: float) -> int:
    """Return the largest decode batch that fits an engine's slots, memory and ITL target."""
    latency, report = engine.activity.latency, engine.work.report
    most = engine.work.slots or _MAX_BATCH
    if report is not None and report.cache_tokens is not None:
        most = min(most, int(report.cache_tokens / max(1.0, tokens)))
    step_secs = STEP_SHARE * latency.targets.token_gap_secs
    if latency.step_times.at(1) > step_secs:  # no number of engines would meet that target
        return max(1, most)
    return next((n for n in range(most, 1, -1) if latency.step_times.at(n) <= step_secs), 1)


def _servers(load: float, service_secs: float, slack_secs: float) -> float:
    """Size a queue's servers. A wait's chance falls as exp(-spare servers * wait / service)."""
    return load + min(1.3 * math.sqrt(load), 1.5 * service_secs / slack_secs)


def _rounded_up(engines: float) -> int:
    return max(1, math.ceil(engines))

"""Sends prefill where the TTFT will be lowest, and decode where most KV memory is free."""

import math
from collections.abc import Sequence

from baton_proxy.fleet.backlog import LEG_TOKENS
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.workload import Workload
from baton_proxy.routing.policy import Demand

# A token that is computed again delays its own request once, and those that queue behind it too.
_MISS_WEIGHT = 4.0
_FIRST_SECS_PER_TOKEN = 1e-4  # until any engine has answered
# An engine's own speed counts once it has prefilled this share of what its peers have, for this
# long, and only if it differs from theirs by this factor.
_TRUST_SHARE, _TRUST_SECS, _SPEED_NOISE = 0.25, 1.0, 1.5
_MEAN_WEIGHT = 0.02
_OTHERS_ANSWER_TOKENS = 256
_REPORT_AGE_SECS = 0.125  # on average
_PASSING_LEGS = 2
_USUAL_SIZE = 4.0  # times the mean, as the prompts that one meets are mostly the long ones


class Policy:
    takes_samples = True

    def __init__(self) -> None:
        self._mean_tokens = 0.0  # other replicas' requests are taken to be like this one's
        self._turn = -1

    def choose(self, engines: Sequence[Engine], demand: Demand) -> Engine:
        if len(engines) == 1:
            return engines[0]
        is_prefill = (demand.role or engines[0].role) is Role.PREFILL and demand.is_split
        self._mean_tokens = self._mean_tokens or demand.tokens
        costs = self._secs(engines, demand) if is_prefill else self._kv_loads(engines, demand)
        least = min(costs)
        equals = [engine for engine, cost in zip(engines, costs, strict=True) if cost == least]
        self._turn += 1
        chosen = equals[self._turn % len(equals)]
        tokens = demand.uncached(chosen) if is_prefill else demand.tokens
        self._mean_tokens += _MEAN_WEIGHT * (tokens - self._mean_tokens)
        return chosen

    def _secs(self, engines: Sequence[Engine], demand: Demand) -> list[float]:
        now = demand.now
        speeds = [engine.backlog.throughput(now) for engine in engines]
        all_tokens, all_secs = map(sum, zip(*speeds, strict=True))
        usual = all_secs / all_tokens if all_secs > 1e-9 else _FIRST_SECS_PER_TOKEN
        doubt = max(_TRUST_SHARE * all_tokens / len(engines), _TRUST_SECS / usual)
        fresh = math.exp(-_REPORT_AGE_SECS / ((self._mean_tokens + LEG_TOKENS) * usual))
        costs = []
        for engine, (tokens, secs) in zip(engines, speeds, strict=True):
            secs_per_token = (secs + doubt * usual) / (tokens + doubt)
            if 1 / _SPEED_NOISE < secs_per_token / usual < _SPEED_NOISE:
                secs_per_token = usual  # or an idle pool would fill only one engine's cache
            others = _others_legs(engine.work, fresh) * (self._mean_tokens + LEG_TOKENS)
            ahead = engine.backlog.secs_left(now, secs_per_token) + demand.fetch_secs(engine)
            ahead += max(others * secs_per_token, engine.activity.stuck_secs)
            costs.append(ahead + _MISS_WEIGHT * demand.uncached(engine) * secs_per_token)
        return costs

    def _kv_loads(self, engines: Sequence[Engine], demand: Demand) -> list[float]:
        """Estimate each engine's share of KV memory in use with this request's uncached part."""
        loads = []
        for engine in engines:
            work = engine.work
            others = work.others * _OTHERS_ANSWER_TOKENS + max(0, work.surplus_tokens)
            if work.report is not None:
                # The requests whose KV is not in its report.
                unseen = work.others if work.report.kv_usage is None else work.report.blocked
                others += min(unseen, work.others) * self._mean_tokens
            loads.append((work.tokens + others + demand.uncached(engine)) / work.cache_tokens)
        return loads


def _others_legs(work: Workload, fresh: float) -> float:
    """Estimate other replicas' prefills on an engine. The share `fresh` of those reported remain.

    For the rest it counts where other replicas usually are, so each comes to keep to engines of its
    own. A whole queue is believed as it was reported.
    """
    legs = fresh * work.others + (1 - fresh) * _USUAL_SIZE * work.usual_others
    return max(legs, work.others) if work.others > _PASSING_LEGS else legs

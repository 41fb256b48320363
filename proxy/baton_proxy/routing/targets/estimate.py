"""Estimates what a request's prefill or decode would cost on one engine."""

from collections.abc import Iterable, Mapping

from baton_proxy.fleet.activity import Activity
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.routing.policy import Demand
from baton_proxy.routing.targets.traffic import Traffic

# A token that is computed again delays its own request once, and those that queue behind it too.
_MISS_WEIGHT = 4.0
_UNTIMED_TOKENS = 128  # assumed to fit in the ITL budget, until any prefill has been timed
_OTHERS_LEFT = 0.7  # of a usual long prompt, for each that another replica has on an engine
_MEASURED_SHARE = 0.97  # of the ITL target, for a stall that needs no estimate
# The share of the ITL target that a decode step may take before an engine counts as full. Steps
# vary around their estimate and grow with their contexts, and one slow step fails every stream.
STEP_SHARE = 0.85


class EngineEstimate:
    """One engine's expected wait, prefill time and decode step time for one request."""

    __slots__ = (
        *("can_prefill", "cost", "engine", "fits", "itl_secs", "guarded", "harm", "is_open"),
        *("own_secs", "prefill_secs", "stalls", "step_secs", "streams", "wait_secs"),
    )

    def __init__(self, engine: Engine, demand: Demand, others_secs: float) -> None:
        """Estimate one engine, where each prefill of another replica takes `others_secs`."""
        self.engine, activity = engine, engine.activity
        self.own_secs = activity.backlog_secs(demand.now)
        others_wait_secs = max(activity.other_prefills * others_secs, activity.stuck_secs)
        self.wait_secs = self.own_secs + others_wait_secs
        self.prefill_secs = activity.prefill_times.at(demand.uncached(engine) or 1)
        self.cost = self.wait_secs + demand.fetch_secs(engine) + _MISS_WEIGHT * self.prefill_secs
        self.step_secs = activity.step_times.at(activity.batch + 1)
        self.streams, self.guarded, self.itl_secs = activity.streams_before(demand.priority)
        self.can_prefill = engine.takes(Role.PREFILL)
        # Whether it can take one more stream without using up an engine that is free for prefill.
        self.is_open = self.guarded > len(activity.brief) or not self.can_prefill
        most_secs = STEP_SHARE * min(self.itl_secs, demand.token_gap_secs or self.itl_secs)
        is_full = self.guarded and self.step_secs > most_secs
        self.fits = not is_full or activity.step_times.at(1) > most_secs  # or else none ever would
        self.stalls = False  # the prefill would push its streams over their ITL target
        self.harm = 0  # the guarded streams that would miss their target

    def judge_stall(self, most_tokens: int, leaves_half: bool, now: float) -> None:
        """Set `stalls` and `harm` for a prefill of `most_tokens`, its size on a cache miss."""
        activity = self.engine.activity
        latency = activity.latency
        if self.step_secs + latency.chunk_secs <= _MEASURED_SHARE * self.itl_secs:
            return
        if latency.prefill_times.is_known:
            secs = self._itl_used_secs(activity, now) + activity.prefill_times.at(most_tokens or 1)
            self.stalls = secs > latency.room_secs(self.step_secs, leaves_half, self.itl_secs)
        else:
            queued = sum(prefill.tokens for prefill in activity.prefills.values())
            self.stalls = most_tokens + queued > _UNTIMED_TOKENS
        self.harm = self.guarded if self.stalls else 0

    def _itl_used_secs(self, activity: Activity, now: float) -> float:
        """Return the seconds of the ITL budget that are already used."""
        if not (activity.running or activity.other_streams):
            # A stream has no ITL before its first token.
            prefills = activity.prefills
            first = next((p.secs for seat, p in prefills.items() if seat in activity.streams), 0)
            return sum(prefill.secs for prefill in prefills.values()) - first
        silence_secs = activity.silence_secs(now)
        is_stalled = self.own_secs or silence_secs > self.step_secs
        return self.own_secs + silence_secs if is_stalled else 0.0


def survey(
    engines: Iterable[Engine], demand: Demand, at_worst: Mapping[Engine, int], traffic: Traffic
) -> dict[Engine, EngineEstimate]:
    """Estimate each engine. `at_worst` is `demand.missing` with only the sure cache hits."""
    tokens, now, others_secs = demand.tokens, demand.now, _OTHERS_LEFT * traffic.mean_long_secs
    # Half the ITL budget is left to other replicas, unless prefill engines are short: two replicas
    # seldom prefill between the same two tokens.
    estimates, has_prefill_engines = {}, not traffic.lacks_prefill_engines(now)
    for engine in engines:
        estimate = estimates[engine] = EngineEstimate(engine, demand, others_secs)
        if estimate.streams or not estimate.can_prefill:
            leaves_half = has_prefill_engines and engine.activity.latency.is_shared
            estimate.judge_stall(min(at_worst.get(engine, tokens), tokens), leaves_half, now)
    return estimates

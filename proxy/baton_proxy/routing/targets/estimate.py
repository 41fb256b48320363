"""What would happen on one engine if it were given a request's prompt, or its answer."""

from collections.abc import Iterable, Mapping

from baton_proxy.fleet.activity import Activity
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.routing.policy import Demand
from baton_proxy.routing.targets.traffic import Traffic

# A token that is computed again delays its own request once, and those that queue behind it too.
_MISS_WEIGHT = 4.0
_UNTIMED_TOKENS = 128  # are taken to fit in a gap, until any read has been timed
_OTHERS_LEFT = 0.7  # of a usual long prompt, for each that another replica has on an engine
_MEASURED_SHARE = 0.97  # of the gap target, for a stall that needs no estimate
STEP_SHARE = 0.85  # likewise, for a step without a prompt


class EngineEstimate:
    __slots__ = (
        *("can_prefill", "cost", "engine", "fits", "itl_secs", "guarded", "harm", "is_open"),
        *("own_secs", "prefill_secs", "stalls", "step_secs", "streams", "wait_secs"),
    )

    def __init__(self, engine: Engine, demand: Demand, others_secs: float) -> None:
        """Each prompt of another replica takes `others_secs` first."""
        self.engine, activity = engine, engine.activity
        self.own_secs = activity.backlog_secs(demand.now)
        self.wait_secs = self.own_secs + max(
            activity.other_prefills * others_secs, activity.stuck_secs
        )
        self.prefill_secs = activity.prefill_times.at(demand.uncached(engine) or 1)
        self.cost = self.wait_secs + demand.fetch_secs(engine) + _MISS_WEIGHT * self.prefill_secs
        self.step_secs = activity.step_times.at(activity.batch + 1)
        self.streams, self.guarded, self.itl_secs = activity.streams_before(demand.priority)
        self.can_prefill = engine.takes(Role.PREFILL)
        # Whether one more stream would take nothing from the engines that are free to read.
        self.is_open = self.guarded > len(activity.brief) or not self.can_prefill
        most_secs = STEP_SHARE * min(self.itl_secs, demand.token_gap_secs or self.itl_secs)
        is_full = self.guarded and self.step_secs > most_secs
        self.fits = not is_full or activity.step_times.at(1) > most_secs  # or else none ever would
        self.stalls = False  # the prompt would hold its streams up for too long
        self.harm = 0  # the guarded streams that would miss their target

    def judge_stall(self, most_tokens: int, leaves_half: bool, now: float) -> None:
        """It would compute `most_tokens` if it has lost what it should have cached."""
        activity = self.engine.activity
        latency = activity.latency
        if self.step_secs + latency.chunk_secs <= _MEASURED_SHARE * self.itl_secs:
            return
        if latency.prefill_times.is_known:
            secs = self._spent_secs(activity, now) + activity.prefill_times.at(most_tokens or 1)
            self.stalls = secs > latency.room_secs(self.step_secs, leaves_half, self.itl_secs)
        else:
            queued = sum(prefill.tokens for prefill in activity.prefills.values())
            self.stalls = most_tokens + queued > _UNTIMED_TOKENS
        self.harm = self.guarded if self.stalls else 0

    def _spent_secs(self, activity: Activity, now: float) -> float:
        """Of its streams' next gap."""
        if not (activity.running or activity.other_streams):
            # A stream has no gap before its first token.
            prefills = activity.prefills
            first = next(
                (prefill.secs for seat, prefill in prefills.items() if seat in activity.streams), 0
            )
            return sum(prefill.secs for prefill in prefills.values()) - first
        silence_secs = activity.silence_secs(now)
        is_stalled = self.own_secs or silence_secs > self.step_secs
        return self.own_secs + silence_secs if is_stalled else 0.0


def survey(
    engines: Iterable[Engine], demand: Demand, at_worst: Mapping[Engine, int], traffic: Traffic
) -> dict[Engine, EngineEstimate]:
    """`at_worst` is like `demand.missing`, but trusts only what is surely still cached."""
    tokens, now, others_secs = demand.tokens, demand.now, _OTHERS_LEFT * traffic.mean_long_secs
    # Two replicas seldom pick the same gap. So when readers are short, that risk is the lesser.
    estimates, has_prefill_engines = {}, not traffic.lacks_prefill_engines(now)
    for engine in engines:
        estimate = estimates[engine] = EngineEstimate(engine, demand, others_secs)
        if estimate.streams or not estimate.can_prefill:
            leaves_half = has_prefill_engines and engine.activity.latency.is_shared
            estimate.judge_stall(min(at_worst.get(engine, tokens), tokens), leaves_half, now)
    return estimates

"""Decides which engine prefills a request and which decodes it, where engines can do both.

A prefill runs only where it keeps every stream within its ITL target. So long prompts need engines
without streams, and streams are gathered on as few others as that takes. A request runs unsplit
whenever it can, since a transfer costs both engines time.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

from baton_proxy.fleet.engine import Engine
from baton_proxy.routing.fair_queue import Hold
from baton_proxy.routing.policy import Demand
from baton_proxy.routing.targets.estimate import EngineEstimate
from baton_proxy.routing.targets.reserve import can_spare_prefill_engine, prefill_engines_to_keep
from baton_proxy.routing.targets.traffic import Traffic

# These three are multiples of the TTFT target.
_DEPTH, _MAX_DEPTH_SECS = 0.05, 0.5  # an engine's prefill backlog; the rest wait in the proxy
_NEAR = 0.1  # a TTFT that is so little longer is as good as the shortest
_PATIENCE, _MAX_PATIENCE_SECS = 8.0, 20.0  # for how long a late request gives way

_MISJUDGED = 1.08  # a margin, or prefill time would go to requests that just miss their TTFT
_SLACK_SHARE = 0.75  # of a request's slack, which may go on a guess at other replicas' prefills
_STEP_TOLERANCE = 1.12  # a step that is so much slower is worth it, to keep an engine free
_STEP_WEIGHT = 10.0  # of the step time, in the choice of a decode engine where streams can spread
_LATES_SECS = 6.0  # so far back, late requests count against the streams that block an engine


class Why(str, Enum):
    """Why the planner chose a plan. The values appear in the access log."""

    FREE_ENGINE = "free_engine"  # unsplit, on an engine that had no stream
    WITHIN_GAP = "within_gap"  # unsplit, beside streams that stay within their ITL target
    BRIEF_ANSWER = "brief_answer"  # unsplit, on a free engine, as the decode will be short
    WOULD_STALL = "would_stall"  # split, since the prefill would stall the decode engine's streams
    SOONER = "sooner"  # split, since another engine has the prompt, or more time for it
    LEAST_HARM = "least_harm"  # it could wait no longer, and stalls the fewest streams
    STRAGGLERS = "stragglers"  # it stalls a few streams, which were making more requests late
    TRIAL = "trial"  # to learn whether prefills stall this engine's streams


class Plan(NamedTuple):
    prefill: EngineEstimate
    decode: EngineEstimate  # the same as `prefill` if the request is unsplit
    why: Why

    @property
    def stalls_its_decode(self) -> bool:
        return self.prefill is self.decode and self.decode.harm > 0


class Choices(NamedTuple):
    """The engines that the planner may use for one request."""

    fleet: Sequence[EngineEstimate]
    prefills: Sequence[EngineEstimate]  # those that could take a prefill leg now
    decodes: Sequence[EngineEstimate]  # those with room for the answer
    partners: Callable[[Engine, Sequence[Engine]], Sequence[Engine]]  # prefills for a decode
    is_chosen: bool  # a policy has already chosen the decode engine


class Planning:
    """The planning of one request, against the fleet as it is at this moment."""

    def __init__(self, demand: Demand, traffic: Traffic, choices: Choices) -> None:
        self._demand, self._traffic, self._choices = demand, traffic, choices
        self._everyone = list(dict.fromkeys((*choices.prefills, *choices.decodes)))
        soonest = min(self._everyone, key=lambda each: each.prefill_secs)
        activity = soonest.engine.activity
        latency, step_secs = activity.latency, activity.step_times.at(1)
        self._ttft_secs = ttft_secs = demand.first_token_secs or latency.targets.first_token_secs
        self._prefill_secs = soonest.prefill_secs
        self._handover_secs = latency.handover.at(demand.tokens or 1)
        needed_secs = _MISJUDGED * (self._prefill_secs + self._handover_secs)
        self._slack_secs = ttft_secs * (1 - _DEPTH) - needed_secs
        self._waited_secs = demand.now - demand.since
        self._due_at = demand.since + ttft_secs + min(_PATIENCE * ttft_secs, _MAX_PATIENCE_SECS)
        self._is_due = demand.now >= self._due_at or not demand.may_wait
        self._is_late = demand.is_stream and self._waited_secs > self._slack_secs
        self._is_pressed = self._waited_secs >= self._slack_secs / 2

        self.steps = traffic.answer_steps(demand.tokens, demand.answer_tokens)
        # An engine that is free to it may still be busy with streams of a lower priority.
        free_steps = [each.step_secs for each in choices.fleet if not each.streams]
        self._answer_secs = self.steps * min(free_steps, default=step_secs)
        itl_secs = min(each.itl_secs for each in choices.fleet)
        room_secs = latency.room_secs(step_secs, itl_secs=itl_secs)
        self._mixes = latency.chunk_secs <= room_secs
        # Whether the prompt needs an engine without streams.
        self.is_long = self._prefill_secs > room_secs and not self._mixes
        self._open = [each for each in choices.fleet if each.is_open]
        self._free = sum(each.can_prefill and not each.guarded for each in choices.fleet)
        taken_secs = self._prefill_secs + self._answer_secs
        kept = prefill_engines_to_keep(traffic, ttft_secs, taken_secs, self.is_long, demand.now)
        if not traffic.has_many_longs and any(e.step_secs > itl_secs / 2 for e in self._open):
            kept = 0  # the streams need that engine more
        elif demand.above and not (demand.token_gap_secs or self.is_long):
            kept = 0  # prompts from above may hold its stream up
        self._spare = self._free - kept

    def decide(self) -> Plan | Hold | None:
        """Return a plan, a `Hold` if the prefill must wait, or None if the decode lacks room."""
        demand, traffic = self._demand, self._traffic
        if self._is_late and not demand.is_late and demand.may_wait:
            traffic.lates.fresh += traffic.lacks_prefill_engines(demand.now)
            return self._hold()
        safe = [each for each in self._everyone if not each.harm]
        if any(map(self._takes_prompt, safe)):
            return self._choose(safe)
        # A short prefill may only be waiting for the streams' next token.
        is_moment = not self.is_long and self._waited_secs < _NEAR * self._ttft_secs
        if not (is_moment or (safe and self._is_late)):
            traffic.prefill_waits_at = demand.now
        harmed = (each for each in self._everyone if each.harm)
        victim = min(harmed, key=lambda each: (each.harm, each.cost), default=None)
        if victim is None or (why := self._reason_to_harm(victim, bool(safe))) is None:
            return self._hold()
        plan = self._choose([victim])
        return plan._replace(why=why) if isinstance(plan, Plan) else plan

    def is_unprotected(self, plan: Plan) -> bool:
        """Whether the stream goes unguarded: it is late, and on an engine kept for prefill."""
        return self._is_late and not plan.decode.is_open and self._spare <= 0 < len(self._open)

    def _takes_prompt(self, prefill: EngineEstimate) -> bool:
        if not (self._demand.may_wait and self._demand.is_stream):
            return True
        depth_secs = min(_DEPTH * self._ttft_secs, _MAX_DEPTH_SECS)
        if self._is_due:
            return prefill.own_secs <= depth_secs
        # Other replicas refill an engine as it frees, so a request that is in time queues there.
        left_secs = _SLACK_SHARE * (self._slack_secs - self._waited_secs)
        return prefill.own_secs <= depth_secs and prefill.wait_secs <= max(depth_secs, left_secs)

    def _reason_to_harm(self, victim: EngineEstimate, has_safe_engine: bool) -> Why | None:
        # With no safe engine to wait for, half the patience gathers enough prefills for one stall.
        if not has_safe_engine and (
            self._is_due or self._waited_secs > self._due_at - self._demand.now
        ):
            return Why.LEAST_HARM
        if self._is_pressed and not self._is_late and self._straggles(victim):
            return Why.STRAGGLERS
        activity = victim.engine.activity
        is_overdue = self._waited_secs > self._ttft_secs
        is_stuck = is_overdue and len(self._open) == len(self._choices.fleet)
        would_tell = is_stuck and self.is_long and activity.running
        return Why.TRIAL if would_tell and activity.latency.takes_trial(self._demand.now) else None

    def _straggles(self, victim: EngineEstimate) -> bool:
        """Whether an engine is emptying, and has fewer streams than the requests it makes late."""
        fullest = max((each.guarded for each in self._open if each is not victim), default=0)
        return (
            victim.can_prefill
            and self._demand.now - victim.engine.activity.joined_at > self._ttft_secs
            and victim.harm <= min(_LATES_SECS * self._traffic.lates.now, (fullest + 1) / 2)
        )

    def _choose(self, safe: list[EngineEstimate]) -> Plan | Hold | None:
        demand, decodes = self._demand, self._choices.decodes
        opened = [each for each in decodes if each.is_open and each.fits]
        fresh = [each for each in decodes if not each.is_open]
        if not opened and self._is_brief():
            # Another replica's prompt is likely to be followed by its answer too.
            if unsplit := [e for e in fresh if e in safe and not e.engine.activity.other_prefills]:
                best = min(unsplit, key=self._prefill_order)
                return Plan(best, best, Why.BRIEF_ANSWER)
            if not self._is_due:
                return self._hold()
        if self._spare > 0 or self._choices.is_chosen or not demand.is_stream:
            allowed = opened + fresh
        elif not (allowed := opened):
            self._traffic.slot_waits_at = demand.now
            allowed = fresh if self._may_take_free_engine() else []
        if not (allowed or self._is_due):
            return None
        options = self._options(allowed, safe) or self._options(fresh, safe)
        if not options and self._is_due:
            options = self._options(decodes, [*decodes, *safe])
        return self._best(options) if options else self._hold()

    def _is_brief(self) -> bool:
        """Whether the decode is so short, beside its prefill, that it may run on a free engine."""
        briefs = sum(len(each.engine.activity.brief) for each in self._choices.fleet)
        return self._answer_secs * max(1, briefs - 1) < self._prefill_secs

    def _may_take_free_engine(self) -> bool:
        if self._is_late or self._is_due or not self._open:
            return True
        return self._is_pressed and can_spare_prefill_engine(self._traffic, self._free)

    def _options(
        self, decodes: Sequence[EngineEstimate], safe: list[EngineEstimate]
    ) -> list[tuple[float, Plan]]:
        """List each way to serve the request, with its cost in seconds."""
        options, able = [], set(self._choices.prefills).intersection(safe)
        in_order = sorted((each for each in safe if each in able), key=self._prefill_order)
        prefills = {each.engine: each for each in in_order}
        engines = list(prefills)
        for decode in decodes:
            if decode in safe:
                why = Why.WITHIN_GAP if decode.streams else Why.FREE_ENGINE
                options.append((self._cost(decode), Plan(decode, decode, why)))
            if not (decode.is_open and self._demand.is_split):
                continue
            partners = self._choices.partners(decode.engine, engines)
            if partners and (prefill := prefills[partners[0]]) is not decode:
                cost = self._cost(prefill) + self._handover_secs
                cost += max(0.0, decode.wait_secs - prefill.wait_secs - prefill.prefill_secs)
                why = Why.WOULD_STALL if decode.stalls else Why.SOONER
                options.append((cost, Plan(prefill, decode, why)))
        return options

    def _best(self, options: list[tuple[float, Plan]]) -> Plan:
        if self._mixes or not self._demand.is_stream:
            return min(options, key=_quickness)[1]
        # A new stream there would block prefills just as the engine's other streams are given up.
        options = [each for each in options if not each[1].stalls_its_decode] or options
        near = min(cost for cost, _ in options) + _NEAR * self._ttft_secs
        plans, emptying = [plan for cost, plan in options if cost <= near], None
        if self._spare < 0:
            emptying = min((plan.decode for plan in plans), key=_fullness)
        else:
            plans = self._with_quick_decodes(plans)
        lacks_slots = self._traffic.lacks_slots(self._demand.now)

        def merit(plan: Plan) -> tuple[bool, bool, bool, tuple[int, int]]:
            prefill, decode, _ = plan
            # An idle prefill engine's time is free; a decode engine's is not while slots are short.
            is_idle = prefill is not decode and not (prefill.guarded or prefill.wait_secs)
            relieves = lacks_slots and is_idle and decode.prefill_secs > self._handover_secs
            return decode is not emptying, relieves, prefill is decode, _fullness(decode)

        return max(plans, key=merit)

    def _with_quick_decodes(self, plans: list[Plan]) -> list[Plan]:
        quickest = min((plan.decode for plan in plans), key=lambda e: (e.step_secs, e.streams))
        step_secs, alone_secs = quickest.step_secs, quickest.engine.activity.step_times.at(1)
        if not self._free and step_secs > _STEP_TOLERANCE * alone_secs:  # too late to gather
            plans = [plan for plan in plans if plan.decode.streams <= quickest.streams]
        return [plan for plan in plans if plan.decode.step_secs <= _STEP_TOLERANCE * step_secs]

    def _cost(self, prefill: EngineEstimate) -> float:
        """Return a prefill's cost in seconds, with a penalty if it stalls any streams."""
        return prefill.cost + prefill.stalls * self._ttft_secs / 2

    def _prefill_order(self, prefill: EngineEstimate) -> tuple[float, int, float]:
        """Rank engines for prefill. Equals take turns, unless other replicas use them too."""
        activity = prefill.engine.activity
        turn = -activity.used_at if activity.latency.is_shared else activity.used_at
        return self._cost(prefill), prefill.streams, turn

    def _hold(self) -> Hold:
        return Hold(self._due_at if self._is_late else None)


def _quickness(option: tuple[float, Plan]) -> tuple[float, int, float]:
    cost, (_, decode, _) = option
    engine = decode.engine
    return cost + _STEP_WEIGHT * decode.step_secs, engine.all_load, engine.activity.used_at


def _fullness(decode: EngineEstimate) -> tuple[int, int]:
    """Rank engines by their streams. Replicas break ties alike, and so fill the same engines."""
    return decode.streams, decode.engine.rank

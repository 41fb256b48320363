"""Decides which engine reads a prompt and which writes its answer, where engines can do both.

A prompt is read only where that holds up no stream beyond its target. So long prompts need engines
without streams, and streams are gathered on as few others as that takes. Whatever can run whole
does, since a transfer costs both engines time.
"""

import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.pace import Pace, Targets
from baton_proxy.routing.line import Hold
from baton_proxy.routing.outlook import Outlook
from baton_proxy.routing.policy import Demand
from baton_proxy.routing.traffic import RARE_SHARE, Traffic

_DEPTH_SHARE, _MAX_DEPTH_SECS = (
    0.25,
    0.5,
)  # more prompts wait in the proxy, where clients take turns
_LATE_DEPTH_SHARE = 0.05
_NEAR_SHARE = 0.1  # of the first-token target: so little later is as good as the soonest
_PACE_TOLERANCE = 1.12
_STEP_WEIGHT = 10.0
_PATIENCE, _MAX_PATIENCE_SECS = 4.0, 20.0  # in first-token targets, after that one has passed
_OPEN_SHARE = 0.5
_BUSY = 0.3
_RISK = 0.1


class Why(str, Enum):
    """The values are for the access log."""

    FREE_ENGINE = "free_engine"  # whole, on an engine that had no stream
    WITHIN_GAP = "within_gap"  # whole, beside streams that it does not hold up for too long
    BRIEF_ANSWER = "brief_answer"  # whole, on a reader that will be free again at once
    WOULD_STALL = "would_stall"  # split, since the prompt would hold up the writer's streams
    SOONER = "sooner"  # split, since another engine has the prompt, or is free sooner
    LEAST_HARM = "least_harm"  # it could wait no longer, and holds up the fewest streams
    TRIAL = "trial"  # to learn whether prompts stop this engine's streams


class Plan(NamedTuple):
    reader: Outlook
    writer: Outlook  # the same, if it runs whole
    why: Why


Partners = Callable[[Engine, Sequence[Engine]], Sequence[Engine]]  # of a writer, among readers


class Planning:
    """One look at the fleet, for one request."""

    def __init__(
        self,
        demand: Demand,
        traffic: Traffic,
        readers: Sequence[Outlook],
        writers: Sequence[Outlook],
        fleet: Sequence[Outlook],
        partners: Partners,
        is_chosen: bool = False,
    ) -> None:
        """`readers` and `writers` are those of `fleet` with room. A policy may have chosen one."""
        self._demand, self._traffic = demand, traffic
        self._readers, self._writers, self._fleet = readers, writers, fleet
        self._free = sum(each.can_read and not each.intact for each in fleet)
        self._is_chosen = is_chosen
        self._partners = partners
        self._soonest = soonest = min((*readers, *writers), key=lambda each: each.read_secs)
        activity = soonest.engine.activity
        self._pace: Pace = activity.pace
        self._targets: Targets = activity.pace.targets
        self._step_secs = activity.stepping.at(1)
        self._handover_secs = self._pace.handover.at(demand.tokens or 1)
        first_secs = self._targets.first_token_secs
        self._spare_secs = first_secs - soonest.read_secs - self._handover_secs
        self._waited_secs = demand.now - demand.since
        self._due_at = demand.since + first_secs + min(_PATIENCE * first_secs, _MAX_PATIENCE_SECS)
        self.steps = traffic.answer_steps(demand.tokens, demand.answer_tokens)
        self.is_late = demand.is_stream and self._waited_secs > self._spare_secs

    def decide(self) -> Plan | Hold | None:
        """None if it has to wait for room for its answer."""
        demand = self._demand
        if self.is_late and not demand.is_late and demand.may_wait:
            return self._hold()
        everyone = list(dict.fromkeys((*self._readers, *self._writers)))
        safe, why = [each for each in everyone if not each.harm], None
        if not safe:
            self._traffic.long_waits_at = demand.now
            victim = min(everyone, key=lambda each: (each.harm, each.cost))
            if (why := self._reason_to_harm(victim)) is None:
                return self._hold()
            safe = [victim]
        if demand.may_wait and not any(map(self._takes_prompt, safe)):
            return self._hold()
        plan = self._choose(safe)
        return plan._replace(why=why) if why and isinstance(plan, Plan) else plan

    def _choose(self, safe: list[Outlook]) -> Plan | Hold | None:
        demand, writers = self._demand, self._writers
        opened = [each for each in writers if each.is_open and each.fits]
        fresh = [each for each in writers if not each.is_open]
        if not any(each.is_open for each in self._fleet) and self._is_brief():
            if wholes := [each for each in fresh if each in safe]:
                best = min(wholes, key=self._reading_order)
                return Plan(best, best, Why.BRIEF_ANSWER)
            if demand.may_wait:
                return self._hold()
        spare = self._free - self._readers_to_keep()
        if spare > 0 or self._is_chosen or self.is_late or not demand.is_stream:
            allowed = opened + fresh
        else:
            allowed = opened or (fresh if self._may_open() else [])
        if not allowed:
            if demand.may_wait and (fresh or demand.now < self._due_at):
                return None
            allowed = list(writers)
        options = self._options(allowed, safe) or self._options(fresh, safe)
        if not options and self._is_due():
            options = self._options(writers, [*writers, *safe])
        if not options:
            return self._hold()
        return self._best(options, spare)

    def _options(self, writers: Sequence[Outlook], safe: list[Outlook]) -> list[tuple[float, Plan]]:
        """Each way to serve the request, with its cost in seconds."""
        options = []
        readers = {
            each.engine: each
            for each in sorted(safe, key=self._reading_order)
            if each in self._readers
        }
        engines = list(readers)
        for writer in writers:
            if writer in safe:
                why = Why.WITHIN_GAP if writer.streams else Why.FREE_ENGINE
                options.append((self._cost(writer), Plan(writer, writer, why)))
            if not (writer.is_open and self._demand.is_split):
                continue
            partners = self._partners(writer.engine, engines)
            if partners and (reader := readers[partners[0]]) is not writer:
                cost = self._cost(reader) + self._handover_secs
                cost += max(0.0, writer.wait_secs - reader.wait_secs - reader.read_secs)
                why = Why.WOULD_STALL if writer.stalls else Why.SOONER
                options.append((cost, Plan(reader, writer, why)))
        return options

    def _best(self, options: list[tuple[float, Plan]], spare: int) -> Plan:
        if not self._demand.is_stream or self._mixes():
            return min(
                options,
                key=lambda option: (
                    option[0] + _STEP_WEIGHT * option[1].writer.step_secs,
                    option[1].writer.engine.all_load,
                    option[1].writer.engine.activity.used_at,
                ),
            )[1]
        near = min(cost for cost, _ in options) + _NEAR_SHARE * self._targets.first_token_secs
        plans = [plan for cost, plan in options if cost <= near]
        if spare > 0:
            quick = _PACE_TOLERANCE * min(plan.writer.step_secs for plan in plans)
            plans = [plan for plan in plans if plan.writer.step_secs <= quick]
        last = min((plan.writer for plan in plans), key=_fullness) if spare < 0 else None
        return max(
            plans,
            key=lambda plan: (
                plan.writer is not last,
                plan.reader is plan.writer,
                _fullness(plan.writer),
            ),
        )

    def _mixes(self) -> bool:
        return self._step_secs + self._pace.chunk_secs <= self._pace.budget_secs

    def _cost(self, reader: Outlook) -> float:
        """Streams that have missed a target are still spared, where that costs little."""
        return reader.cost + reader.stalls * self._targets.first_token_secs / 2

    def _reading_order(self, reader: Outlook) -> tuple[float, int, float]:
        return self._cost(reader), reader.streams, reader.engine.activity.used_at

    def _takes_prompt(self, reader: Outlook) -> bool:
        first_secs = self._targets.first_token_secs
        if not self._demand.is_stream or self._is_due():
            return True
        if self.is_late:
            return reader.wait_secs <= _LATE_DEPTH_SHARE * first_secs
        if reader.wait_secs > self._spare_secs - self._waited_secs:
            return False
        is_shallow = reader.wait_secs <= min(_DEPTH_SHARE * first_secs, _MAX_DEPTH_SECS)
        return is_shallow

    def _is_brief(self) -> bool:
        """Whether such answers would hold up the readers less than an engine kept for them."""
        engines = len(self._fleet)
        return self.steps * self._step_secs * (engines - 1) < self._soonest.read_secs

    def _readers_to_keep(self) -> int:
        traffic, now = self._traffic, self._demand.now
        if not (longs := traffic.longs.lately):
            return int(now - traffic.long_waits_at < 1)
        is_busy = traffic.long_secs.now > _BUSY or now - traffic.long_waits_at < 1
        slack_secs = self._targets.first_token_secs - traffic.long_secs.lately / longs
        misses = longs * (self.steps * self._step_secs - max(0.0, slack_secs))
        if not is_busy and misses < _RISK:
            return 0
        load = traffic.peak_long_secs
        return max(1, math.ceil(load + 2 * math.sqrt(load)))

    def _may_open(self) -> bool:
        """Whether a stream may take one of the readers that are being kept."""
        traffic = self._traffic
        if self._is_due() or not any(each.is_open for each in self._fleet):
            return True
        if self._waited_secs < _OPEN_SHARE * self._spare_secs:
            return False
        if traffic.longs.now <= RARE_SHARE * traffic.placed.now:
            return True
        return self._free - 1 >= max(1.0, traffic.long_secs.now)

    def is_long(self, plan: Plan) -> bool:
        """Whether its prompt needs an engine without streams."""
        stall_secs = min(plan.reader.read_secs + self._step_secs, math.inf)
        return not plan.reader.engine.takes(Role.DECODE) or (
            stall_secs > self._pace.budget_secs and not self._mixes()
        )

    def _reason_to_harm(self, victim: Outlook) -> Why | None:
        if self._is_due():
            return Why.LEAST_HARM
        is_long = victim.read_secs + victim.step_secs > self._pace.budget_secs
        if is_long and victim.engine.activity.running and self._pace.takes_trial(self._demand.now):
            return Why.TRIAL
        return None

    def _is_due(self) -> bool:
        return self._demand.now >= self._due_at or not self._demand.may_wait

    def _hold(self) -> Hold:
        return Hold(self._due_at if self.is_late else None)


def _fullness(writer: Outlook) -> tuple[int, int]:
    return writer.streams, writer.engine.rank

"""Keeps the books of the scheduler's unit: one rank, with its own batch and its own KV cache.

Prefills run one after another. A *run* lasts from when the first begins until none is left, and
stalls the rank's streams. A stream is *guarded* while that would cost it its ITL target.

Data-parallel ranks that step together are *mates*. A prefill on one stalls the streams of all, so
each of them guards all their streams, and their prefills make one run.
"""

import math
from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.report import Report
from baton_proxy.scheduler.estimates.latency import Latency
from baton_proxy.scheduler.tuning import FADE_SECS, MEMORY_SAMPLES, MIXED_SHARE, OUTLIER

# A stream's ITL target, and the most urgent priority whose prompts must respect it.
Guard = tuple[float, float]


class Prefill(Struct, eq=False, gc=False):
    secs: float  # an estimate
    sent_at: float
    is_seen: bool  # the scheduler is told when it ends
    lead_secs: float = 0.0  # that decode steps should add
    share: float = 1.0  # that is its own, of the prefills until its end
    took_secs: float | None = None  # if it was seen to end, and that tells its own time


class Clocks(Struct, gc=False):
    """A rank's running totals. Their rise over a period tells how long its steps took."""

    at: float = 0.0
    batch_secs: float = 0.0  # the integral of its batch size
    prefill_secs: float = 0.0


class Answer(Struct, eq=False, gc=False):
    choices: int
    secs: float  # that it is expected to run
    starts_at: float
    guard: Guard | None  # None unless it is a stream with a target
    weight: float  # the misses that stalling it would cause
    left_secs: float = 0.0  # of those for which it should keep the rank from long prefills
    began: Clocks | None = None  # at its first output


class Rank:
    def __init__(self, engine: Engine, latency: Latency) -> None:
        self.engine, self.latency = engine, latency
        self.siblings: Sequence[Rank] = (self,)
        self.mates: Sequence[Rank] = (self,)  # all of those, or itself alone
        self.pace = 1.0  # how many times slower it is than its kind
        self._slowness = 0.0  # the logarithm of that, as measured
        self.used_at = 0.0

        self.prefills: dict[Prefill, None] = {}  # oldest first
        # The timely jobs that wait for it: their places in the queue, and their prefills' seconds.
        self.bookings: dict[object, tuple[tuple[int, float], float]] = {}
        self._queued_secs = 0.0  # the sum of `prefills`
        self._head_since = self._run_since = 0.0  # when the oldest began, and when the run did
        self._peak_secs = 0.0  # the longest stall that was expected in this run
        self._peaks: deque[tuple[float, float]] = deque()  # of runs: ends, and ever lower stalls
        self._stall_sampled_at = 0.0

        self.answers: dict[Answer, None] = {}
        self._others = Answer(0, 0.0, 0.0, None, 0.0)  # other clients', as its reports show them
        self.batch = self.streams = 0  # these and the next count both
        self.guards: dict[Guard, float] = {}  # the summed weights of its mates' streams
        self.weight = self.busy_secs = 0.0  # their sum, and that of their weighted `left_secs`
        self._clocks = Clocks()

        self.room: object = None  # what its last report said of that
        self._stuck_secs = 0.0  # for which it has had others' requests, and generated nothing
        self._reported: tuple[float, float | None] | None = None  # when, and all its output
        self._timed: tuple[Clocks, float] | None = None  # likewise, since steps were last timed

    def join(self, siblings: Sequence["Rank"]) -> None:
        had_mates, self.siblings = len(self.mates) > 1, siblings
        self.mates = siblings if self.latency.spill.value > 0.5 else (self,)
        if had_mates or len(self.mates) > 1:
            self.guards, self.weight, self.busy_secs = {}, 0.0, 0.0
            for answer in self._guarded():
                self._weigh(answer, 1)

    def doing(self) -> str:
        """Name the role that it has at this moment."""
        unsplit = max(0, len(self.prefills) - self.engine.loads[Role.PREFILL])
        roles = ["prefilling"] * bool(self.prefills) + ["decoding"] * (self.batch > unsplit)
        return " and ".join(roles) or "idle"

    def _guarded(self) -> list[Answer]:
        return [answer for mate in self.mates for answer in (*mate.answers, mate._others)]

    # Estimates, which placements are costed with

    def prefill_secs(self, uncached: float, cached: float) -> float:
        return self.pace * self.latency.prefill_secs(uncached, cached)

    def step_secs(self, batch: float) -> float:
        return self.pace * self.latency.step_secs(batch)

    def lead_secs(self) -> float:
        """Estimate what decode steps add to a prefill: the one under way, and a shared one."""
        steps = 0.5 if self.batch else 0.0
        return self.step_secs(self.batch) * (steps + 1 if self.latency.mixes else steps)

    def shared_secs(self) -> float:
        """Return the part of a prefill that stalls nothing, and that those in one step share."""
        return self.latency.prefill.secs[0] if self.latency.mixes else 0.0

    def booked_secs(self, place: tuple[int, float]) -> float:
        """Sum the prefills that wait for the rank, ahead of a place in the queue."""
        return sum(secs for theirs, secs in self.bookings.values() if theirs < place)

    def emptying_secs(self) -> float:
        """Estimate when the last of its guarded streams ends, if each may end at any time."""
        return self.busy_secs / self.weight * (1 + math.log(max(1.0, self.weight)) / 2)

    def least_backlog_secs(self, now: float) -> float:
        """Estimate the backlog of known jobs. If it errs, an engine must not be left idle."""
        secs = self.backlog_secs(now) - self._stuck_secs
        unseen_secs = sum(each.secs for each in self.prefills if not each.is_seen)
        return secs + unseen_secs * math.expm1(-2 * self.latency.prefill.error)

    def backlog_secs(self, now: float) -> float:
        """Estimate the seconds until all the prefills on the rank have ended."""
        while self.prefills:
            head = next(iter(self.prefills))
            if (left := head.secs - (now - self._head_since)) > 0 or head.is_seen:
                # One that is overdue should need half of its overrun more.
                return self._queued_secs - head.secs + max(left, -left / 2) + self._stuck_secs
            self.end_prefill(head, self._head_since + head.secs)
        return self._stuck_secs

    def silent_secs(self, now: float) -> float:
        """Estimate the stall that its streams have from its backlog, with what is past."""
        backlog_secs = self.backlog_secs(now)
        if self.latency.mixes:
            return max(0.0, backlog_secs - max(0.0, self._head_since - now))
        if (since := self._run_began()) is None:
            if not backlog_secs:
                return 0.0
            since = now - backlog_secs
        # A stream has no ITL before its first token.
        first = math.inf
        for answer in () if self._others.choices else (a for m in self.mates for a in m.answers):
            if answer.guard and (first := min(first, answer.starts_at)) <= since:
                break
        if since < first < math.inf:
            since = first
        return max(0.0, now + backlog_secs - since)

    def _run_began(self) -> float | None:
        for mate in self.mates:
            if mate.prefills:
                return mate._run_since
        return None

    def stall_chance(self, secs: float, itl_secs: float) -> float:
        """Return the chance that a run of prefills pushes a stream over its ITL target."""
        return self.latency.stall_chance(secs, itl_secs - self.step_secs(self.batch or 1))

    def harm(self, secs: float, priority: int) -> float:
        """Count the misses that a run of prefills of that priority should cause its streams."""
        return sum(
            weight * self.stall_chance(secs, itl_secs)
            for (itl_secs, most_urgent), weight in self.guards.items()
            if priority >= most_urgent
        )

    # The events of jobs

    def add_prefill(self, prefill: Prefill) -> None:
        now = self.used_at = prefill.sent_at
        prefill.share = prefill.secs / (prefill.secs + self.backlog_secs(now))
        prefill.secs = max(0.0, prefill.secs - self.shared_secs())
        if not self.prefills:
            prefill.lead_secs = self.lead_secs()
            self._head_since = now + prefill.lead_secs + self.shared_secs()
            self._run_since = self._run_began() or self._head_since
            self._queued_secs = self._peak_secs = 0.0
        self.prefills[prefill] = None
        self._queued_secs += prefill.secs
        for mate in self.mates:
            mate._clocks.prefill_secs += prefill.secs
        self._peak_secs = max(self._peak_secs, self.silent_secs(now))
        self.engine.work.is_prefilling = True

    def end_prefill(self, prefill: Prefill, now: float, is_timed: bool = False) -> None:
        if prefill not in self.prefills:
            return
        # Those behind it may have shared its step, and those ahead have errors of their own.
        is_own = self._queued_secs < OUTLIER * prefill.secs and prefill.share * OUTLIER**2 > 1
        if is_timed and prefill.is_seen and is_own and not self._stuck_secs:
            prefill.took_secs = now - prefill.sent_at
        if prefill is next(iter(self.prefills)):
            self._head_since = now
        del self.prefills[prefill]
        self._queued_secs -= prefill.secs
        if not self.prefills:
            self.engine.work.is_prefilling, secs = False, self._peak_secs
            while self._peaks and self._peaks[-1][1] <= secs:
                self._peaks.pop()
            self._peaks.append((now, secs))

    def give_up_streams(self, secs: float) -> None:
        """Stop guarding the streams that a run of prefills will make miss their target anyway."""
        lost = {guard for guard in self.guards if self.stall_chance(secs, guard[0]) > 0.5}
        for answer in [each for mate in self.mates for each in mate.answers] if lost else ():
            if answer.guard in lost:
                for mate in self.mates:
                    mate._weigh(answer, -1)
                answer.weight = 0.0

    def add_answer(self, answer: Answer, now: float) -> None:
        self.answers[answer], answer.left_secs, self.used_at = None, answer.secs, now
        self.engine.work.more_choices += answer.choices - 1
        self._count(answer, 1, now)

    def end_answer(self, answer: Answer, now: float) -> None:
        del self.answers[answer]
        self.engine.work.more_choices -= answer.choices - 1
        self._count(answer, -1, now)

    def _count(self, answer: Answer, sign: int, now: float) -> None:
        self._advance(now)
        self.batch += sign * answer.choices
        self.streams += sign * (answer.choices if answer.guard else 0)
        for mate in self.mates:
            mate._weigh(answer, sign)

    def _weigh(self, answer: Answer, sign: int) -> None:
        if (guard := answer.guard) is None or not answer.weight:
            return
        change = sign * answer.weight
        if (weight := self.guards.pop(guard, 0.0) + change) > 1e-6:
            self.guards[guard] = weight
        self.weight = sum(self.guards.values())
        busy_secs = self.busy_secs + change * answer.left_secs
        self.busy_secs = max(1e-6, busy_secs) if self.guards else 0.0

    def read_clocks(self, now: float) -> Clocks:
        self._advance(now)
        return Clocks(now, self._clocks.batch_secs, self._clocks.prefill_secs)

    def _advance(self, now: float) -> None:
        self._clocks.batch_secs += self.batch * (now - self._clocks.at)
        self._clocks.at = now

    # Learning from those jobs

    def learn_from_prefill(self, prefill: Prefill, tokens: int, cached: int, now: float) -> None:
        if prefill.took_secs is not None and (curve := self.latency.prefill).is_due(now):
            units = self.latency.prefill_units(max(1, tokens - cached), cached)
            self.note_error(curve.note(units, prefill.took_secs * prefill.share, prefill.lead_secs))

    def learn_from_stream(
        self, began: Clocks, steps: float, gap_secs: float, itl_secs: float, now: float
    ) -> None:
        """Learn from a stream that has ended, whose longest ITL was `gap_secs`."""
        self._time_steps(began, steps, now)
        latency, step_secs = self.latency, self.step_secs(self.batch)
        peaks = [secs for end, secs in self._peaks if end > began.at]
        own_secs = min(now - began.at, max([self._peak_secs if self.prefills else 0.0, *peaks]))
        beside = (each._longest_run(began.at, now) for each in self.siblings if each is not self)
        their_secs = max(beside, default=0.0)
        expected_secs = max(own_secs, their_secs) if len(self.mates) > 1 else own_secs
        stall_secs, room_secs = gap_secs - step_secs, itl_secs - step_secs
        latency.note_stream(expected_secs, stall_secs, room_secs)
        if OUTLIER * own_secs < room_secs < their_secs:
            latency.spill.note(stall_secs > MIXED_SHARE * room_secs)
        # Streams that ran together had the same stalls, which must count once.
        if began.at > self._stall_sampled_at and latency.stall.is_due(now):
            self._stall_sampled_at = now
            latency.stall.note((1, min(expected_secs, latency.chunk_secs())), gap_secs, step_secs)

    def _longest_run(self, since: float, now: float) -> float:
        """Return the most that one run of its prefills has taken of a period."""
        runs = [*self._peaks, (now, now - self._run_since if self.prefills else 0.0)]
        return max(min(secs, end - since) for end, secs in runs)

    def _time_steps(self, since: Clocks, steps: float, now: float) -> None:
        """Learn from the number of decode steps that the rank has taken `since` then."""
        clocks, latency = self.read_clocks(now), self.latency
        if steps >= 1 and (secs := now - since.at) > 0 and latency.step.is_due(now):
            units = steps, steps * (clocks.batch_secs - since.batch_secs) / secs
            stalled_secs = clocks.prefill_secs - since.prefill_secs
            self.note_error(latency.step.note(units, secs, stalled_secs, latency.prefill.error))

    def note_error(self, error: float) -> None:
        """Record the logarithm of how much longer some work took here than on its kind."""
        self.latency.bias.note(error)
        error = min(max(error - self.latency.bias.value, -1.0), 1.0)
        self._set_slowness(self._slowness + (error - self._slowness) / MEMORY_SAMPLES)

    def _set_slowness(self, slowness: float) -> None:
        self._slowness = slowness
        # Equal engines must look equal, or an idle fleet would fill only one's cache.
        self.pace = math.exp(slowness) if abs(slowness) * OUTLIER > 1 else 1.0

    # The engine's reports, which show other clients' requests too

    def note_report(self, report: Report, guard: Guard | None, secs: float, now: float) -> None:
        """Take in a scrape. Other clients' streams get `guard`, and are assumed to take `secs`."""
        earlier, output = self._reported, report.output_tokens
        self._reported = now, output
        is_silent = earlier is not None and output is not None and output == earlier[1]
        if earlier is not None:
            self._set_slowness(self._slowness * math.exp((earlier[0] - now) / FADE_SECS))
            if output is not None and not is_silent:
                self._end_overdue(earlier[0])
        self._count_others(is_silent, earlier[0] if earlier else now, guard, secs, now)
        self._time_reported_steps(report, now)
        self.busy_secs = 0.0
        for answer in self._guarded():
            # It may be anywhere in its life, and one that has outlasted its estimate will go on.
            age_secs = max(0.0, now - answer.starts_at)
            answer.left_secs = max(answer.secs - age_secs / 2, age_secs / 2)
            self.busy_secs += answer.weight * answer.left_secs

    def _end_overdue(self, since: float) -> None:
        """End a prefill that was due before the engine was seen to write: its output is hidden."""
        while self.prefills:
            head = next(iter(self.prefills))
            if (due_at := self._head_since + head.secs) + head.secs > since:
                return
            self.end_prefill(head, due_at)

    def _count_others(
        self, is_silent: bool, since: float, guard: Guard | None, secs: float, now: float
    ) -> None:
        """Count others' requests: as streams while the engine writes, and else as prefills."""
        others, old = self.engine.work.others, self._others
        is_stuck = others and is_silent and self._run_began() is None
        self._stuck_secs = self._stuck_secs + now - since if is_stuck else 0.0
        # One that is silent has stalled any streams that it had, or has only prefills.
        streams = others if self._stuck_secs <= 2 * self.step_secs(others) else 0
        if streams or old.choices:
            self._count(old, -1, now)
            self._others = Answer(streams, secs, now, guard, streams if guard else 0.0, secs)
            self._count(self._others, 1, now)

    def _time_reported_steps(self, report: Report, now: float) -> None:
        output, is_stalled = report.output_tokens, self._run_began() is not None
        if output is None or not self.batch or is_stalled or report.running != self.batch:
            self._timed = None
        elif self._timed is None or output < self._timed[1]:
            self._timed = self.read_clocks(now), output
        elif (steps := (output - self._timed[1]) / self.batch) >= MEMORY_SAMPLES:
            since, clocks = self._timed[0], self.read_clocks(now)
            steps *= self.batch * (now - since.at) / max(1e-9, clocks.batch_secs - since.batch_secs)
            self._time_steps(since, steps, now)
            self._timed = clocks, output

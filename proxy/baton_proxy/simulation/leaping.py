"""A simulated engine that takes a run of equal decode steps at once, to save CPU time."""

import math
from typing import NamedTuple

from baton_proxy.simulation.agenda import Timer
from baton_proxy.simulation.engine import Leg, Stepped


class _Leap(NamedTuple):
    since: float
    step_secs: float
    steps: int
    timer: Timer


class Leaping(Stepped):
    """Gives the results of `Stepped`, in virtual time. It cannot tell of each step."""

    _leap: _Leap | None = None

    def generated_tokens(self) -> int:
        if (leap := self._leap) is None:
            return self.output_tokens
        steps = int((self._loop.time() - leap.since) / leap.step_secs)
        return self.output_tokens + self._batch * min(steps, leap.steps - 1)

    def _take(self, secs: float, parts: list[tuple[Leg, int]], decodes: bool) -> None:
        now, costs = self._loop.time(), self.costs
        is_plain = not parts and secs == costs.step + costs.stream * self._batch
        if is_plain and self._token_at == now and not self._fresh:
            self._begin_leap(now, secs, self._turns[0][0] - self._steps)
        else:
            super()._take(secs, parts, decodes)

    def _enqueue(self, leg: Leg) -> None:
        if (leap := self._leap) is not None:  # which now ends with the step that is under way
            leap.timer.cancel()
            steps = math.ceil((self._loop.time() - leap.since) / leap.step_secs)
            self._begin_leap(leap.since, leap.step_secs, min(max(1, steps), leap.steps))
        super()._enqueue(leg)

    def _begin_leap(self, since: float, step_secs: float, steps: int) -> None:
        secs = max(0.0, since + steps * step_secs - self._loop.time())
        timer = self._loop.call_later(secs, self._land, step_secs, steps)
        self._leap = _Leap(since, step_secs, steps, timer)

    def _land(self, step_secs: float, steps: int) -> None:
        self._leap, self._token_at = None, self._loop.time() - step_secs
        self._steps += steps - 1
        self.output_tokens += self._batch * (steps - 1)
        self._end_step([], decodes=True)

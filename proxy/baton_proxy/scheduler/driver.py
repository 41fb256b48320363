"""Runs the scheduler on a clock and a timer, which are an event loop's or a simulation's."""

import math
from collections.abc import Callable
from typing import Any, Protocol

from baton_proxy.scheduler.job import Job, Placement
from baton_proxy.scheduler.scheduler import Scheduler


class Timer(Protocol):
    def cancel(self) -> None: ...


class Driver:
    def __init__(
        self,
        scheduler: Scheduler,
        clock: Callable[[], float],
        call_later: Callable[[float, Callable[[], None]], Timer],
    ) -> None:
        self.scheduler, self.clock, self._call_later = scheduler, clock, call_later
        self._listeners: dict[Job, Callable[[], None]] = {}
        self._timer: Timer | None = None
        self._timer_at = math.inf

    def submit(self, job: Job, advice: Placement | None = None) -> bool:
        """Submit a job, and return whether it has its decision at once."""
        self.scheduler.submit(job, self.clock(), advice)
        return job.decision is not None

    def listen(self, job: Job, on_decided: Callable[[], None]) -> None:
        self._listeners[job] = on_decided
        self._wake_by(0.0)

    def withdraw(self, job: Job) -> None:
        """End a job that has sent no leg."""
        self._listeners.pop(job, None)
        self.tell(Scheduler.note_ended, job, None)

    def tell(self, event: Callable[..., None], *details: Any) -> None:
        """Give the scheduler an event, by the name of its method, without the time."""
        event(self.scheduler, *details, self.clock())
        if self._listeners:  # later, since its caller may be in the middle of a change
            self._wake_by(0.0)

    def _wake_by(self, when: float) -> None:
        if when < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_at = when
            self._timer = self._call_later(max(0.0, when - self.clock()), self._decide)

    def _decide(self) -> None:
        self._timer, self._timer_at = None, math.inf
        try:
            for job in self.scheduler.decide(self.clock()):
                if (listener := self._listeners.pop(job, None)) is not None:
                    listener()
        finally:
            if self.scheduler.waiting.lines:
                self._wake_by(self.scheduler.wake_at)

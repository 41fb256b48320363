"""A request's places on the engines. What its legs do with them goes to the scheduler as events."""

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.routing.policy import Fetch
from baton_proxy.scheduler.driver import Driver
from baton_proxy.scheduler.job import Job, Outcome
from baton_proxy.scheduler.scheduler import Scheduler


class Seat:
    """A place on an engine, which counts as its load until it is left."""

    __slots__ = ("_driver", "_is_held", "engine", "fetch", "job", "outcome", "role")

    def __init__(
        self, driver: Driver, job: Job, engine: Engine, role: Role, fetch: Fetch | None
    ) -> None:
        self._driver, self.job, self.engine, self.role = driver, job, engine, role
        self.fetch = fetch  # that its engine is to make
        self.outcome: Outcome | None = None  # set it before the seat is left
        self._is_held = True


class PrefillSeat(Seat):
    __slots__ = ()

    def leave(self) -> None:
        if self._is_held:
            self._is_held = False
            self._driver.tell(Scheduler.note_prefilled, self.job, self.outcome)


class AnswerSeat(Seat):
    """A seat on the engine that decodes the answer, and prefills too if the request is unsplit."""

    __slots__ = ()

    def send(self, has_ticket: bool) -> None:
        self._driver.tell(Scheduler.note_sent, self.job, has_ticket)

    def note_output(self) -> None:
        self._driver.tell(Scheduler.note_output, self.job)

    def likely_output(self) -> int:
        """Estimate the tokens generated so far, for an answer that is not streamed."""
        driver = self._driver
        return driver.scheduler.likely_output(self.job, driver.clock()) if self._is_held else 0

    def leave(self) -> None:
        if self._is_held:
            self._is_held = False
            self._driver.tell(Scheduler.note_ended, self.job, self.outcome)

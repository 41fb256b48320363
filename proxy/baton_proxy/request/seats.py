"""A request's places on the engines. What its legs do with them goes to the scheduler as events."""

from msgspec import Struct

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.routing.policy import Fetch
from baton_proxy.scheduler.driver import Driver
from baton_proxy.scheduler.job import Job, Outcome
from baton_proxy.scheduler.scheduler import Scheduler


class Seat(Struct, eq=False):
    """A place on an engine, which counts as its load until it is left."""

    driver: Driver
    job: Job
    engine: Engine
    role: Role
    fetch: Fetch | None  # that its engine is to make
    is_prefill_leg: bool = False  # or its engine decodes, and prefills if the request is unsplit
    outcome: Outcome | None = None  # set it before the seat is left
    is_held: bool = True

    def send(self, has_ticket: bool) -> None:
        self.driver.tell(Scheduler.note_sent, self.job, has_ticket)

    def note_output(self) -> None:
        self.driver.tell(Scheduler.note_output, self.job)

    def leave(self) -> None:
        if self.is_held:
            self.is_held = False
            event = Scheduler.note_prefilled if self.is_prefill_leg else Scheduler.note_ended
            self.driver.tell(event, self.job, self.outcome)

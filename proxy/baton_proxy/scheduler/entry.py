"""The scheduler's own record of a job, from its submission to its end."""

from msgspec import Struct

from baton_proxy.routing.policy import Demand
from baton_proxy.scheduler.job import Job
from baton_proxy.scheduler.rank import Rank


class Entry(Struct, eq=False):
    job: Job
    demand: Demand
    model: str | None  # for an adapter, its base
    tokens: int  # of the prompt; an estimate
    steps: float  # of the decode; likewise
    ttft_secs: float  # these two are its targets
    itl_secs: float
    due_at: float  # from then on it waits only for room

    # While it waits
    lane: int = 0  # equal for the jobs that the same engines can decode
    is_counted: bool = False  # in the traffic
    is_long: bool = False  # its prefill needs an engine without streams
    is_displaced: bool = False  # its conversation waits for room in the caches
    is_late: bool = False
    queued_at: float | None = None
    awaited: Rank | None = None  # whose backlog or streams it waits for; None if for room
    look_at: float = 0.0  # when its wait is next worth reconsidering

    @property
    def place(self) -> tuple[int, float]:
        """Its place in the queue: the lowest goes first."""
        return self.demand.priority, self.demand.since

"""The scheduler's own record of a job, from its submission to its end."""

from msgspec import Struct

from baton_proxy.routing.policy import Demand
from baton_proxy.scheduler.job import Job
from baton_proxy.scheduler.prefixes.index import Hit, Visit
from baton_proxy.scheduler.rank import Answer, Prefill, Rank


class Seat(Struct, eq=False):
    """A job's place on one rank."""

    rank: Rank
    hit: Hit | None  # what the rank was expected to have of the prompt
    visit: Visit | None = None  # once the rank is to have the prompt
    prefill: Prefill | None = None  # if it computes the prompt
    fetches: bool = False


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
    is_late: bool = False
    queued_at: float | None = None
    awaited: Rank | None = None  # whose backlog or streams it waits for; None if for room
    look_at: float = 0.0  # when its wait is next worth reconsidering

    # Once it is placed
    prefill: Seat | None = None  # while its prefill leg is open
    decode: Seat | None = None
    answer: Answer | None = None
    held_tokens: int = 0  # of KV memory
    sent_at: float | None = None  # when its decode leg had all that it needs

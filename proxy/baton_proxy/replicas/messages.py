"""All that passes between replicas. None of it is a prompt, a key or a part of an answer.

A message is a line of JSON: an array of its name and its fields. A later release may add fields at
the end, with defaults. Any other change needs a new `PROTOCOL`, and then the two are not linked.
Engines go by URL, and times by age, since replicas share no clock.
"""

from typing import Any

from msgspec import Raw, Struct

from baton_proxy.fleet.adapters import AdapterOrder
from baton_proxy.fleet.engine import Role
from baton_proxy.fleet.membership import Order
from baton_proxy.routing.unsplit import Unsplit
from baton_proxy.scheduler.job import Forecast, Outcome, Party, Refusal, WaitedFor, Why

PROTOCOL = b"baton-peer-1"


class Message(Struct, array_like=True, tag=True):
    pass


class Hello(Message):
    """A link's first message, which is sent again when the replica's standing changes."""

    id: str  # of its process
    name: str
    release: str
    since: float  # by its wall clock, which only has to put all replicas in one order
    is_leaving: bool = False


class Query(Struct, array_like=True, tag=True):
    """What a `Question` asks."""


class Question(Message):
    """Gets an `Answer` with the same `serial`."""

    serial: int
    query: "AnyQuery"


class Answer(Message):
    serial: int
    body: Raw


class Ping(Query):
    """Its answer comes behind all that the peer has had to tell so far."""


# Jobs. `number` is the sender's, and in `Decided` the receiver's.


class PromptForm(Struct, array_like=True):
    """A `Prompt` without its text and its token ids: sizes, and hashes of prefixes."""

    size: int
    tokens: int
    is_counted: bool
    output_tokens: int
    is_plain: bool
    space: bytes
    cuts: list[int]
    keys: list[int]
    lasting_keys: list[int]
    published: dict[str, int]


class JobForm(Struct, array_like=True):
    model: str | None
    session_id: bytes | None
    prompt: PromptForm | None
    is_split: bool
    answer_tokens: int
    is_stream: bool
    age_secs: float
    may_wait: bool
    priority: int
    targets: tuple[float | None, float | None]
    is_retry: bool
    party: Party
    num_bytes: int
    charge: int
    choices: int
    shows_first_token: bool
    roles: tuple[Role, ...]
    request: float
    tried: dict[Role, list[str]]
    shunned: dict[Role, list[str]]
    heeds_rank: bool = True


class PlacementForm(Struct, array_like=True):
    decode: str
    role: Role
    forecast: Forecast
    prefill: str | None
    unsplit: Unsplit | None
    why: Why | None
    fetch: tuple[str, int, float, float, bool] | None


class Submitted(Message):
    """Asks the receiver to decide."""

    number: int
    job: JobForm


class Decided(Message):
    number: int
    placement: PlacementForm | None
    refusal: Refusal | None
    waited_for: WaitedFor | None = None


class Placed(Message):
    number: int
    job: JobForm
    placement: PlacementForm
    is_fresh: bool  # or it began before the link, and its events so far follow at once


class Prefilled(Message):
    number: int
    outcome: Outcome | None


class Sent(Message):
    number: int
    has_ticket: bool


class Output(Message):
    number: int


class Ended(Message):
    number: int
    outcome: Outcome | None


class Takers(Message):
    """The engines that the sender would give a leg now, by role."""

    urls: dict[Role, list[str]]


# Teams. `number` is the sender's.


class Admit(Query):
    """Asks for a charge to be opened, if the team's limits allow it."""

    number: int
    team: str
    tokens: int
    limits: tuple[int | None, int | None]  # as the sender has them
    requests_per_minute: int | None = None  # likewise
    slots: int = 1
    risk_tokens: int = 0


class Admission(Struct, array_like=True):
    is_judged: bool  # not if the receiver has other limits for that team
    obstacle: tuple[str, int] | None = None


class Charged(Message):
    number: int
    team: str
    tokens: int
    age_secs: float | None  # if it began before the link, and is among the `Debts`
    slots: int = 1
    risk_tokens: int = 0


class Settled(Message):
    number: int
    prompt_tokens: int
    output_tokens: int


class Debts(Message):
    tokens: dict[str, float]  # by team
    requests: dict[str, float] = {}


# Engines, and the requests that crash them


class Orders(Message):
    orders: list[Order]
    adapters: list[AdapterOrder] = []


class Recall(Query):
    """Asks for the `Memory` of an engine's cache, or for the part that is of no one engine."""

    url: str | None


class LegLost(Message):
    url: str
    request: float
    had_output: bool


class Quarantined(Message):
    secs: dict[int, float]  # by likeness


# What operators see


class Needs(Message):
    queued: dict[str, int]  # in the sender's queue, by the pool that they wait for and its model
    wanted: dict[str, int]  # servers, by the same, if it decides


class Counted(Message):
    """What the sender has counted for the status page since it last told."""

    counts: list[tuple[tuple[str, ...], int]]


class Look(Query):
    """Asks for a `View`, with the requests that match an id if one is given, even an empty one."""

    request_id: str | None


class View(Struct, array_like=True):
    leaving: list[dict[str, Any]]  # the rows of `/workers` that drain
    settings: int  # a hash of those that replicas should agree on
    open_requests: int
    waiting: dict[str, int]  # by team
    warnings: list[str]
    requests: list[dict[str, Any]]
    running: list[dict[str, Any]] = []  # those that have been open for longest


AnyQuery = Ping | Admit | Recall | Look

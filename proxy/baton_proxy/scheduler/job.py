"""What the scheduler is told of a request, and what it answers."""

from collections.abc import Collection, Mapping
from enum import Enum

from msgspec import Struct

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.routing.policy import Demand, Fetch
from baton_proxy.routing.unsplit import Unsplit


class Party(Struct, frozen=True, array_like=True):
    """Whose request it is."""

    team: str = ""
    client: int | str = 0  # which stands for it, and is not its key
    team_priority: int = 0
    is_shed: bool = True  # under overload; if not, its requests wait


class Why(str, Enum):
    """Why a placement was chosen, where latency targets decide. The values are in the log."""

    FREE_ENGINE = "free_engine"  # unsplit, on an engine that had no stream
    WITHIN_GAP = "within_gap"  # unsplit, beside streams that stay within their ITL target
    BRIEF_ANSWER = "brief_answer"  # unsplit, on a free engine, as the decode will be short
    WOULD_STALL = "would_stall"  # split, since the prefill would stall the decode engine's streams
    SOONER = "sooner"  # split, since another engine has the prompt, or more time for it
    STRAGGLERS = "stragglers"  # it stalls streams that would have made more requests late
    LEAST_HARM = "least_harm"  # it stalls the fewest streams, since waiting would not help


class WaitedFor(str, Enum):
    """What kept a job in the queue. The values are in the log."""

    SLOT = "slot"
    MEMORY = "memory"
    PREFILLS = "prefills"  # of other prompts
    STREAMS = "streams"  # to end, since its prefill would stall them
    PRIORITY = "priority"  # the room that is left is kept for higher ones


class Forecast(Struct, frozen=True, array_like=True):
    """What a placement was expected to take. Whoever keeps its books goes by this."""

    decode_secs: float
    weight: float | None  # the misses that stalling its stream would cause, if that is guarded
    prefill_secs: float | None = None  # None if it has no prompt to compute
    starts_in: float = 0.0  # seconds until its decode
    stalls: bool = False  # its prefill stalls streams


class Placement(Struct, frozen=True):
    decode: Engine
    role: Role  # the pool that `decode` was taken from
    forecast: Forecast
    prefill: Engine | None = None  # None if the request is unsplit
    unsplit: Unsplit | None = None  # why it is, if it could have been split
    why: Why | None = None
    fetch: Fetch | None = None  # for the engine that prefills


class Reason(str, Enum):
    """Why a request was refused. The values are metric labels."""

    FULL = "full"
    OVERLOAD = "overload"
    DEADLINE = "deadline"
    NO_ENGINE = "no_engine"


class Refusal(Struct, frozen=True, array_like=True):
    reason: Reason
    retry_secs: int = 0


class Outcome(Struct, frozen=True, array_like=True):
    """What a leg's engine counted, and what the proxy saw of its stream."""

    prompt_tokens: int = 0  # 0 if the engine did not say
    cached_tokens: int | None = None
    output_tokens: int = 0
    events: int = 0  # of the stream, that had output
    longest_gap_secs: float = 0.0


class Job(Struct, eq=False):
    """One attempt at a request. The scheduler sets the last two fields, and no other."""

    demand: Demand
    party: Party = Party()
    num_bytes: int = 0  # that it holds while it waits
    charge: int = 0  # the tokens that its team is expected to be charged
    choices: int = 1  # each takes a slot
    shows_first_token: bool = True  # which a stream with hidden reasoning does not
    roles: tuple[Role, ...] = (Role.DECODE,)  # the pools that may decode it, the preferred first
    tried: Mapping[Role, Collection[Engine]] = {}  # these must not get it in that role
    shunned: Mapping[Role, Collection[Engine]] = {}  # these only if no others have room
    # If its KV has been computed already: the engine that has it, or the fetch that brings it.
    ticket_of: Engine | None = None
    fetch: Fetch | None = None
    request: float = 0.0  # equal for all the attempts of one request
    is_foreign: bool = False  # another replica sends its legs
    is_timed: bool = True  # its events are told as they happen, so that their times teach
    decision: Placement | Refusal | None = None
    waited_for: WaitedFor | None = None

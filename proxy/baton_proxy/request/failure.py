"""How an attempt can go wrong in a way that another might not."""

from enum import Enum, auto

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.formats.errors import ApiError


class Fault(Enum):
    UNREACHED = auto()  # the engine certainly never saw the request
    STALE = auto()  # a kept connection closed without a byte, as an idle one may at any time
    DROPPED = auto()  # the connection broke, or was cut as the engine had hung
    BUSY = auto()  # a 503
    LOCKED = auto()  # a 401, though the key that it was sent is the proxy's own
    ERRED = auto()  # another 5xx, an error event, or an ending without a finish reason
    QUOTED = auto()  # a 400 that shows what the proxy added to the request
    DIVERGED = auto()  # a replay said something new
    RESTARTED = auto()  # it ignored the ids that a stream was to be continued from


class EngineFailedError(Exception):
    """An engine gave no whole answer."""

    def __init__(
        self,
        engine: Engine,
        role: Role,
        fault: Fault,
        problem: str,
        last_words: ApiError | None = None,
    ) -> None:
        super().__init__(engine.url)
        self.engine = engine
        self.role = role  # of the seat that it failed in
        self.fault = fault
        self.problem = problem
        self.last_words = last_words  # what the client gets if nothing more is tried
        self.in_prefill_leg = False
        self.ticket_of: Engine | None = None  # if the leg had a ticket, and gave no output

"""The access log: one line of JSON a request. It holds no prompt and no key."""

import json
import logging
import time

import msgspec

logger = logging.getLogger("baton.access")


class Leg(msgspec.Struct, omit_defaults=True):
    role: str
    engine: str
    status: int | None = None
    problem: str | None = None


class Phase(msgspec.Struct, omit_defaults=True):
    name: str
    start: float  # in seconds after the request came
    secs: float
    cut: bool = False  # by a failure, a refusal, or the client's leaving


class Record(msgspec.Struct):
    """What became of one request."""

    route: str
    client: str
    time: float = msgspec.field(default_factory=time.time)
    request_id: str = ""
    status: int | None = None
    outcome: str = "server_error"
    secs: float = 0.0
    unsplit: str | None = None
    resumed: str | None = None
    legs: list[Leg] = []
    phases: list[Phase] = []
    first_token_secs: float | None = None
    prompt_tokens: int | None = None  # these two are the prefill engine's counts
    cached_tokens: int | None = None
    trace_id: str | None = None

    def write(self) -> None:
        if logger.isEnabledFor(logging.INFO):
            self.secs = self.secs or round(time.time() - self.time, 6)
            line = msgspec.json.encode(self).decode()
            # Some readers break a line at U+2028 and its kin, which a client's id may hold.
            logger.info(line if line.isascii() else json.dumps(json.loads(line)))

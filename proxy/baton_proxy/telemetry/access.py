"""The access log: one line of JSON a request. It holds no prompt and no key."""

import asyncio
import json
import logging
from typing import TextIO

import msgspec

from baton_proxy.telemetry.log_handler import BackgroundLogHandler

logger = logging.getLogger("baton.access")

RUNNING = "running"  # the outcome of a request that has not ended, which is never logged

_BATCH_SECS = 0.05


class Lines(BackgroundLogHandler):
    """Batches access lines. As the logger's only handler, it is given each line directly.

    Making a `LogRecord` and flushing it took a twentieth of a request's CPU time.
    """

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._lines: list[str] = []

    def add(self, line: str) -> None:
        if not self._lines:
            asyncio.get_running_loop().call_later(_BATCH_SECS, self._put_lines)
        self._lines.append(line)

    def flush(self) -> None:
        self._put_lines()
        super().flush()

    def _put_lines(self) -> None:
        lines, self._lines = self._lines, []
        if lines:
            self.put("\n".join([*lines, ""]))


def flush() -> None:
    """Flush the access log and the root logger."""
    for handler in (*logger.handlers, *logging.getLogger().handlers):
        handler.flush()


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
    is_open: bool = False


class Record(msgspec.Struct):
    """What became of one request."""

    route: str
    client: str
    time: float
    request_id: str = ""
    status: int | None = None
    outcome: str = "server_error"
    secs: float = 0.0
    unsplit: str | None = None
    resumed: str | None = None
    legs: list[Leg] = []
    phases: list[Phase] = []
    first_token_secs: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None  # of those
    trace_id: str | None = None
    why: str | None = None  # the scheduler's reason to split it or not, if the targets decided
    longest_gap_secs: float | None = None
    overlap_secs: float | None = None  # by how much the decode leg began before the prefill's end
    team: str | None = None  # None if its key is wrong
    model: str | None = None  # as its engine names it
    priority: int | None = None
    output_tokens: int | None = None
    estimated: bool = False  # no engine gave its counts of tokens
    refusal: str | None = None  # the reason for a 429
    kv_crossed: bool | None = None  # None if nothing tells
    kv_reason: str | None = None  # why not
    fetched_tokens: int | None = 0  # of `cached_tokens`; None if its engine has not reported it
    fetched_from: str | None = None  # the engine that was asked
    computed_tokens: int | None = None  # the rest of the prompt
    moves: int = 0  # of its stream, from engines that were leaving
    waited_for: str | None = None  # in the queue
    longest_gap_start: float | None = None  # in seconds after the request came
    first_token_target_secs: float | None = None  # these two are a stream's
    token_gap_target_secs: float | None = None

    def write(self) -> None:
        if logger.isEnabledFor(logging.INFO):
            line = msgspec.json.encode(self).decode()
            # Some readers break a line at U+2028 and its kin, which a client's id may hold.
            line = line if line.isascii() else json.dumps(json.loads(line))
            match logger.handlers:
                case [Lines() as lines] if not (logger.propagate or logger.filters):
                    lines.add(line)
                case _:
                    logger.info(line)

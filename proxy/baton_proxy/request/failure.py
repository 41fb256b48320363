"""Classifies the failures of an attempt that another attempt might not have."""

import re
from enum import Enum, auto

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.identity import Model
from baton_proxy.formats.errors import ApiError, is_in_vllms_shape
from baton_proxy.formats.tickets import quotes_the_body, was_aborted

# vLLM's 400s, where they depend on how the engine was started.
_OVER_THE_CONTEXT = re.compile(
    rb"context length|maximum model length|max_model_len|max_total_tokens", re.IGNORECASE
)
_STATED_CONTEXT = re.compile(rb"maximum (?:context length is|model length of) (\d{1,9})")
_OVER_A_FLAG = re.compile(
    rb"--[a-z]+-[a-z]|greater than max allowed|At most \d+ \w+\(s\)|must be at most|not enabled"
    rb"|with speculative decoding|This model does not support|provide a chat template"
)
_MESSAGE_BYTES = 4096


class Fault(Enum):
    UNREACHED = auto()  # the engine certainly never saw the request
    STALE = auto()  # a kept connection closed without a byte, as an idle one may at any time
    DROPPED = auto()  # the connection broke, or was cut as the engine had hung
    BUSY = auto()  # a 503
    LOCKED = auto()  # a 401 or 501, which is the engine's only if a probe gets it too
    REFUSED = auto()  # another status that tells of the server or of a gateway, such as 429 or 307
    UNABLE = auto()  # an error that names a flag or a limit, which another engine may not have
    TOO_LONG = auto()  # the request does not fit its context
    ERRED = auto()  # another 5xx, an error event, or an ending without a finish reason
    QUOTED = auto()  # a 400 that shows what the proxy added to the request
    DIVERGED = auto()  # a replay said something new
    RESTARTED = auto()  # it ignored the ids that a stream was to be continued from


def fault_of(status: int, content_type: bytes, data: bytes) -> Fault | None:
    """Classify a non-streamed response. None means success, or an error any engine would give."""
    if status < 300:
        if content_type.startswith(b"text/html"):  # such as a gateway's page to sign in
            return Fault.REFUSED
        return Fault.ERRED if was_aborted(data) else None
    if status in (401, 501):
        return Fault.LOCKED
    if status >= 500:
        return Fault.BUSY if status == 503 else Fault.ERRED
    if status >= 400 and quotes_the_body(data):  # so any words in it may be the client's
        return None
    if status not in (400, 422) or not is_in_vllms_shape(data):
        return Fault.REFUSED
    if _OVER_THE_CONTEXT.search(data, 0, _MESSAGE_BYTES):
        return Fault.TOO_LONG
    return Fault.UNABLE if _OVER_A_FLAG.search(data, 0, _MESSAGE_BYTES) else None


class EngineFailedError(Exception):
    """An engine failed to give a complete answer to a leg."""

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
        self.model: Model | None = None  # the weights that the engine was chosen for
        self.in_prefill_leg = False
        self.ticket_of: Engine | None = None  # if the leg had a ticket, and gave no output
        self.ticket_at = 0.0

    @property
    def stated_context_tokens(self) -> int | None:
        words = self.last_words.body if self.last_words else b""
        return int(found[1]) if (found := _STATED_CONTEXT.search(words)) else None

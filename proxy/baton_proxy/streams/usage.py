"""Learns a stream's token counts, even if its client has not asked for them."""

import re

from baton_proxy.formats import loose_json
from baton_proxy.formats.events import EVENT_END, Json
from baton_proxy.formats.usage import (
    CacheCounts,
    Usage,
    correct_usage,
    find_usage,
    read_usage,
    with_usage,
)

_FINISH = re.compile(rb'"finish_reason": ?"')
_KEY = b'"system_fingerprint"'


class StreamUsage:
    __slots__ = (
        *("_first", "_leg_events", "carried", "counts", "fingerprint", "is_hidden", "of_leg"),
        *("told", "tokens"),
    )

    def __init__(self, is_hidden: bool) -> None:
        self.is_hidden = is_hidden  # the legs ask for a last event that the client must not get
        self.fingerprint = ""  # of the leg's engine, if choices may end before that event
        self.tokens = 0  # events that had output, for a stream that never comes to its counts
        self.counts: CacheCounts | None = None  # these two are as for `correct_usage`
        self.carried = 0
        self.told: Usage | None = None  # as one engine would count
        self.of_leg: Usage | None = None  # as the last leg's engine counts
        self._first: Usage | None = None
        self._leg_events = 0

    def begin_leg(self, fingerprint: str) -> None:
        self.fingerprint, self.of_leg, self._leg_events = fingerprint, None, 0

    def take(self, event: bytes, fields: Json, held: list[bytes]) -> bytes | None:
        """Return what the client gets for a notable event, or None if it is only for the proxy.

        vLLM puts its fingerprint on the usage if that is asked for, and else on each choice's end.
        """
        holder = fields.get("response") or fields.get("message") or fields
        if not (isinstance(holder, dict) and isinstance(usage := holder.get("usage"), dict)):
            return _signed(event, self.fingerprint) if self.is_hidden else event
        self._note(read_usage(usage))
        # With --enable-force-include-usage, every event has one, whatever the client asks.
        is_extra = self._leg_events == 1 and not fields.get("choices") and event.endswith(EVENT_END)
        if self.is_hidden and is_extra:
            held[:] = [_signed(each, fields.get("system_fingerprint")) for each in held]
            return None
        if (self.counts is not None or self.carried) and (found := find_usage(event)):
            correct_usage(usage, self.counts, self.carried)
            return with_usage(event, found[1], usage)
        return event

    def _note(self, usage: Usage) -> None:
        self.of_leg, told = usage, usage.corrected(self.counts, self.carried)
        self._leg_events += 1
        first = self._first = self._first or told
        # /v1/messages may tell of the prompt only at the start.
        self.told = told if usage.prompt else Usage(first.prompt, first.cached, told.output)


def _signed(event: bytes, fingerprint: object) -> bytes:
    if not (fingerprint and _FINISH.search(event)) or _KEY in event:
        return event
    start, brace, end = event.rpartition(b"}")
    return b"%b,%b:%b%b%b" % (start, _KEY, loose_json.encode(fingerprint), brace, end)

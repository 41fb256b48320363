"""Learns a stream's token counts, even if its client has not asked for them."""

import re
from collections.abc import Sequence

from baton_connector.wire.output import ids_in
from baton_proxy.dialects.dialect import Dialect, Run
from baton_proxy.dialects.turns import BYTES_PER_TOKEN
from baton_proxy.formats import loose_json
from baton_proxy.formats.events import EVENT_END, Json, parse_event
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
_LONG_TOKEN_BYTES = 2 * BYTES_PER_TOKEN  # on average; more shows that events have several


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


def tokens_per_event(events: Sequence[bytes], dialect: Dialect) -> float:
    """Return the mean, going by the events' token ids or, if they have none, by their text."""
    num_ids, num_bytes = len(ids_in(b"".join(events))), 0
    runs = [
        p for each in events for p in dialect.parts(parse_event(each) or {}) if isinstance(p, Run)
    ]
    if not num_ids:
        num_ids = sum(len(run.holder[run.field]) for run in runs if run.name == "token_ids")
    for run in runs:
        if isinstance(text := run.holder[run.field], str):
            num_bytes += len(text.encode(errors="replace"))
    if not num_ids and num_bytes > _LONG_TOKEN_BYTES * len(events):
        num_ids = num_bytes // BYTES_PER_TOKEN
    return num_ids / len(events) if num_ids else 1.0


def _signed(event: bytes, fingerprint: object) -> bytes:
    if not (fingerprint and _FINISH.search(event)) or _KEY in event:
        return event
    start, brace, end = event.rpartition(b"}")
    return b"%b,%b:%b%b%b" % (start, _KEY, loose_json.encode(fingerprint), brace, end)

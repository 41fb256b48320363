"""Learns a stream's token counts, even if its client has not asked for them."""

import re

from baton_proxy.formats import loose_json
from baton_proxy.formats.events import EVENT_END, parse_event
from baton_proxy.formats.usage import Usage, usage_in

_USAGE = re.compile(rb'"usage": ?\{')
_FINISH = re.compile(rb'"finish_reason": ?"')
_KEY = b'"system_fingerprint"'


class StreamUsage:
    """Its events are kept as they are, and parsed once the stream has ended."""

    __slots__ = ("_first", "_last", "_leg_events", "_of_leg", "fingerprint", "is_hidden", "tokens")

    def __init__(self, is_hidden: bool) -> None:
        self.is_hidden = is_hidden  # the legs ask for a last event that the client must not get
        self.fingerprint = ""  # of the leg's engine, if choices may end before that event
        self.tokens = 0  # events that had output, for a stream that never comes to its counts
        self._first = self._last = self._of_leg = b""
        self._leg_events = 0

    @property
    def is_told(self) -> bool:
        return bool(self._last)

    def begin_leg(self, fingerprint: str) -> None:
        self.fingerprint, self._of_leg, self._leg_events = fingerprint, b"", 0

    def take(self, raw: bytes, event: bytes, held: list[bytes]) -> bytes | None:
        """What the client gets for a notable event, which its engine wrote as `raw`.

        vLLM puts its fingerprint on the usage if that is asked for, and else on each choice's end.
        """
        if not _USAGE.search(event):
            return _signed(event, self.fingerprint) if self.is_hidden else event
        self._first, self._last, self._of_leg = self._first or event, event, raw
        self._leg_events += 1
        # With --enable-force-include-usage, every event has one, whatever the client asks.
        if not self.is_hidden or self._leg_events > 1 or not event.endswith(EVENT_END):
            return event
        if (fields := parse_event(event)) is None or fields.get("choices"):
            return event
        held[:] = [_signed(each, fields.get("system_fingerprint")) for each in held]
        return None

    def read(self) -> Usage | None:
        """As one engine would count. /v1/messages may tell of the prompt only at the start."""
        last = usage_in(self._last)
        if last is None or last.prompt or (first := usage_in(self._first)) is None:
            return last
        return first._replace(output=last.output)

    def of_leg(self) -> Usage | None:
        """As the last leg's engine counts."""
        return usage_in(self._of_leg)


def _signed(event: bytes, fingerprint: object) -> bytes:
    if not (fingerprint and _FINISH.search(event)) or _KEY in event:
        return event
    start, brace, end = event.rpartition(b"}")
    return b"%b,%b:%b%b%b" % (start, _KEY, loose_json.encode(fingerprint), brace, end)

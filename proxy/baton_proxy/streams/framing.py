"""Cuts a server-sent event stream at its events' ends, and reads no further into it."""

from baton_proxy.formats.events import EVENT_END, MAX_EVENT_BYTES
from baton_proxy.upstream.connection import LegError


class Framing(bytearray):
    """Holds the start of an event until all of it is in, so that a client never gets half."""

    has_seen_cr = False  # from then on, every piece must pass through here
    _is_after_cr = False

    @property
    def is_idle(self) -> bool:
        """Whether the next piece may bypass this buffer, if it consists of complete events."""
        return not (self or self.has_seen_cr)

    def is_whole_events(self, data: bytes) -> bool:
        """Return whether `whole_events` would return `data` unchanged."""
        return self.is_idle and data.endswith(EVENT_END) and b"\r" not in data

    def whole_events(self, data: bytes) -> bytes:
        """Return the events that `data` completes. Empty `data` ends the stream, and flushes it."""
        searched = max(0, len(self) - 1)
        self += self._with_plain_lines(data) if self.has_seen_cr or b"\r" in data else data
        if data and (last := self.rfind(EVENT_END, searched)) < 0:
            if len(self) > MAX_EVENT_BYTES:
                raise LegError(f"an event of its stream is over {MAX_EVENT_BYTES} bytes")
            return b""
        events = bytes(self[: last + len(EVENT_END)] if data else self)
        del self[: len(events)]
        return events

    def _with_plain_lines(self, data: bytes) -> bytes:
        """Turn CR and CRLF into LF. JSON escapes a CR in its strings, so each one ends a line."""
        rest = data.removeprefix(b"\n") if self._is_after_cr else data
        self.has_seen_cr, self._is_after_cr = True, data.endswith(b"\r")
        return rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

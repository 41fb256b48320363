"""Cuts a server-sent event stream at its events' ends, and reads no further into it."""

from baton_proxy.formats.events import EVENT_END


class Framing(bytearray):
    """Holds the start of an event until all of it is in, so that a client never gets half."""

    __slots__ = ()

    def whole_events(self, data: bytes) -> bytes:
        """Those that `data` completes. Empty `data` ends the stream, and gets all that is held."""
        searched = max(0, len(self) - 1)
        self += data
        if data and (last := self.rfind(EVENT_END, searched)) < 0:
            return b""
        events = bytes(self[: last + len(EVENT_END)] if data else self)
        del self[: len(events)]
        return events

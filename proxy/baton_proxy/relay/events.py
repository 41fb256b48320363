"""Reads a server-sent event stream only as far as its event boundaries."""

from baton_proxy.relay.leg import Answer, Shortcut
from baton_proxy.streams.dialect import EVENT_END


class WholeEvents:
    """Holds back an event until all of it is in, so that a client never gets half of one."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._held = bytearray()

    async def read(self, shortcut: Shortcut | None = None) -> bytes:
        """One or more events that `shortcut` did not take; empty only at the end of the stream."""
        answer, held = self._answer, self._held
        while True:
            answer.shortcut = None if held else shortcut
            if not (data := await answer.read()):
                break
            if not held and data.endswith(EVENT_END):
                return data
            searched = max(0, len(held) - 1)
            held += data
            if (last := held.rfind(EVENT_END, searched)) >= 0:
                events = bytes(held[: last + len(EVENT_END)])
                del held[: len(events)]
                return events
        rest = bytes(held)
        held.clear()
        return rest

"""Reads a server-sent event stream only as far as its event boundaries."""

from baton_proxy.relay.leg import Answer
from baton_proxy.streams.dialect import EVENT_END


class WholeEvents:
    """Holds back an event until all of it is in, so that a client never gets half of one."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._held = bytearray()

    @property
    def is_between_events(self) -> bool:
        return not self._held

    async def read(self) -> bytes:
        """One or more events; empty only at the end of the stream."""
        held = self._held
        while data := await self._answer.read():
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

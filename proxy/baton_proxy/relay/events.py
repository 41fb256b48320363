"""Reads a server-sent event stream only as far as its event boundaries."""

from baton_proxy.api.errors import error_body
from baton_proxy.relay.leg import Answer

_END = b"\n\n"  # vLLM never writes the CRLF form

# What vLLM itself sends when generation fails after the status has gone out.
ENGINE_LOST = b"data: %b\n\ndata: [DONE]\n\n" % error_body(
    502, "The engine failed before the answer was complete."
)


class WholeEvents:
    """Holds back an event until all of it is in, so that a client never gets half of one."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._held = bytearray()

    async def read(self) -> bytes:
        """One or more events; empty only at the end of the stream."""
        held = self._held
        while data := await self._answer.read():
            if not held and data.endswith(_END):
                return data
            searched = max(0, len(held) - 1)
            held += data
            if (last := held.rfind(_END, searched)) >= 0:
                events = bytes(held[: last + len(_END)])
                del held[: len(events)]
                return events
        rest = bytes(held)
        held.clear()
        return rest

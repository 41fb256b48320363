"""Relays ordinary events from the socket's callback, without waking the request's task."""

from baton_proxy.fleet.engine import Engine
from baton_proxy.relay.caller import Caller
from baton_proxy.relay.leg import Shortcut
from baton_proxy.streams.stream import Stream


def shortcut(engine: Engine, stream: Stream, caller: Caller) -> Shortcut | None:
    """For a plain stream that is between events. It runs for every token, so it does little."""
    if (outlet := caller.outlet()) is None:
        return None

    def take(data: bytes) -> bool:
        if data.startswith(b":") or not (stream.is_ordinary(data) and outlet.is_open):
            return False
        engine.note_progress()
        caller.has_written = True
        outlet.write(stream.pass_on(data))
        return True

    return take

"""Relays ordinary events from the socket's callback, without waking the request's task."""

from time import monotonic

from baton_proxy.fleet.engine import Engine
from baton_proxy.relay.caller import Caller
from baton_proxy.relay.leg import Shortcut
from baton_proxy.streams.stream import Stream
from baton_proxy.telemetry.histogram import Histogram
from baton_proxy.telemetry.timeline import Timeline


def shortcut(
    engine: Engine,
    stream: Stream,
    caller: Caller,
    timeline: Timeline | None = None,
    gaps: Histogram | None = None,
) -> Shortcut | None:
    """For a plain stream that is between events. It runs for every token, so it does little."""
    if (outlet := caller.outlet()) is None:
        return None

    def take(data: bytes) -> bool:
        if data.startswith(b":") or not (stream.is_ordinary(data) and outlet.is_open):
            return False
        engine.progress_at = now = monotonic()
        if timeline is not None and gaps is not None:
            gaps.observe(now - timeline.output_at)
            timeline.output_at = now
        caller.has_written = True
        outlet.write(stream.pass_on(data))
        return True

    return take

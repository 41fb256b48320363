"""Relays ordinary events from the socket's callback, without waking the request's task."""

from time import monotonic

from baton_proxy.fleet.engine import Engine
from baton_proxy.relay.caller import Caller
from baton_proxy.relay.leg import Shortcut
from baton_proxy.relay.outlet import Outlet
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
    """For a plain stream that is between events."""
    if (outlet := caller.outlet()) is None:
        return None
    return _Shortcut(engine, stream, caller, outlet, timeline, gaps).take


class _Shortcut:
    """It runs for every token, when all of its stream has left the CPU's caches. So it touches
    few objects: slots, where a closure has a cell for each name."""

    __slots__ = ("_caller", "_engine", "_flow", "_gaps", "_stream", "_timeline", "_transport")

    def __init__(
        self,
        engine: Engine,
        stream: Stream,
        caller: Caller,
        outlet: Outlet,
        timeline: Timeline | None,
        gaps: Histogram | None,
    ) -> None:
        self._engine, self._stream, self._caller = engine, stream, caller
        self._flow, self._transport = outlet.flow, outlet.transport
        self._timeline, self._gaps = timeline, gaps

    def take(self, data: bytes) -> bool:
        transport = self._transport
        if self._flow.write_paused or transport.is_closing():
            return False  # the task must wait for a client that lags, and so slow the engine
        if not (passed := self._stream.pass_token(data)):
            return False
        transport.write(b"%x\r\n%b\r\n" % (len(passed), passed))
        self._caller.has_written = True
        self._engine.progress_at = now = monotonic()
        if (timeline := self._timeline) is not None and self._gaps is not None:
            self._gaps.observe(now - timeline.output_at)
            timeline.output_at = now
        return True

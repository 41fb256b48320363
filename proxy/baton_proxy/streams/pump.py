"""A token's way, from the bytes of one leg to the bytes of its client."""

import contextlib
from collections.abc import Callable
from time import monotonic

from baton_proxy.formats.events import EVENT_END
from baton_proxy.server.caller import Caller
from baton_proxy.streams.framing import Framing
from baton_proxy.streams.stream import Stream
from baton_proxy.telemetry.histogram import Histogram
from baton_proxy.telemetry.timeline import Timeline
from baton_proxy.upstream.connection import Answer, LegError, read_all
from baton_proxy.upstream.endpoint import Endpoint

_COMMENT = ord(":")


class Pump:
    """Every byte of a streamed answer goes through `feed`.

    That is called from the engine's socket while the client keeps up, and the request's task
    sleeps. The task calls it for what came before, for the last bytes, and while the client lags.
    """

    __slots__ = (
        *("_caller", "_engine", "_framing", "_gaps", "_has_output", "_on_output", "_outlet"),
        *("_stream", "_timeline", "is_done"),
    )

    def __init__(
        self,
        engine: Endpoint,
        stream: Stream,
        caller: Caller,
        timeline: Timeline,
        gaps: Histogram,
        on_output: Callable[[], None],
    ) -> None:
        """`on_output` is called once, when the model has begun to answer."""
        self.is_done = False  # the leg has no more to give, for whichever reason
        self._engine, self._stream, self._caller = engine, stream, caller
        self._timeline, self._gaps, self._on_output = timeline, gaps, on_output
        self._framing = Framing()
        self._has_output = False

    def feed(self, data: bytes) -> bytes:
        """Take any piece of the leg's body, or nothing at its end. Return what the client gets."""
        stream = self._stream
        if self._framing or data[-2:] != EVENT_END:
            self.is_done = not data
            if not (data := self._framing.whole_events(data)) and not self.is_done:
                return b""
        is_work = bool(data) and data[0] != _COMMENT  # a hung engine still sends its comments
        if self._has_output and is_work and not self.is_done and stream.is_ordinary(data):
            passed, has_tokens = stream.pass_on(data), True
        else:
            passed, has_tokens = self._look_into(data)
        if self._has_output and is_work:
            self._engine.progress_at = monotonic()
        if has_tokens:
            timeline, now = self._timeline, monotonic()
            self._gaps.observe(now - timeline.output_at)
            timeline.output_at = now
        return passed

    def _look_into(self, data: bytes) -> tuple[bytes, bool]:
        """Also tells whether the client gets tokens that are not its first."""
        stream, had_tokens = self._stream, bool(self._timeline.output_at)
        has_tokens = stream.dialect.output.search(data) is not None
        if has_tokens and not self._has_output:
            self._has_output = True
            self._on_output()
        passed = stream.feed(data)
        self.is_done = self.is_done or stream.is_over or stream.fault is not None
        # A replay's tokens are not the client's, who waits until it has caught up.
        return passed, has_tokens and had_tokens and bool(passed)

    async def run(self, answer: Answer) -> None:
        """Until the client has all of its stream, or `Stream.fault` is set. Raises `LegError`."""
        caller, stream = self._caller, self._stream
        while not self.is_done:
            passed = self.feed(await answer.read())
            if stream.is_over and answer.has_ended:
                await caller.end_stream(passed)  # in one write
                return
            if passed or not caller.has_body:  # the head goes with the first
                await caller.write(passed, more=True)
            del passed  # the first holds the prompt's ids
            if not self.is_done and (outlet := caller.outlet()) is not None:
                self._outlet = outlet
                await answer.pour(self._write)
        if stream.fault is None:
            with contextlib.suppress(LegError):
                await read_all(answer)  # its last bytes, so that the connection can be kept
            await caller.end_stream()

    def _write(self, data: bytes) -> bool:
        passed = self.feed(data)
        if passed:
            self._caller.has_written = True
            return self._outlet.write(passed) and not self.is_done
        return not self.is_done

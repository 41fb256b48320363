"""The hot path of a stream, which takes each token from the engine's socket to the client's."""

import contextlib
from collections.abc import Callable
from time import monotonic

from baton_proxy.formats.events import EVENT_END, split_events
from baton_proxy.loop.pacing import Steps, paced
from baton_proxy.server.caller import Caller
from baton_proxy.streams.framing import Framing
from baton_proxy.streams.stream import Stream
from baton_proxy.streams.template import ID_BYTES, NO_TEMPLATE, template_of
from baton_proxy.telemetry.histogram import Histogram
from baton_proxy.telemetry.timeline import Timeline
from baton_proxy.upstream.connection import Answer, LegError, read_all
from baton_proxy.upstream.endpoint import Endpoint

_COMMENT = ord(":")
# Many events at once, as from an engine that catches up, are left to the request's task. It takes
# them a piece at a time, since every stream of that engine may bring as many in the same turn.
_PIECE_BYTES, _RESUMED_PIECE_BYTES = 16 << 10, 2 << 10  # a resumed stream's events are parsed
_FLOOD_EVENTS = 8


class Pump:
    """Relays one leg's stream to the client through `feed`, and measures its ITL.

    The engine's socket calls `feed` while the client keeps up, and the request's task sleeps. The
    task calls it for what came before, for the last bytes, and while the client lags.
    """

    __slots__ = (
        *("_engine", "_flood", "_framing", "_gaps", "_has_output", "_template", "_on_output"),
        *("_piece_bytes", "_stream", "_timeline", "_token_at", "_transcript", "_wake"),
        *("_longest_gap", "_longest_gap_end", "tokens", "has_written", "is_done", "is_paused"),
    )

    def __init__(
        self,
        engine: Endpoint,
        stream: Stream,
        timeline: Timeline,
        gaps: Histogram,
        on_output: Callable[[], None],
    ) -> None:
        """Set up the relay. `on_output` is called once, at the leg's first output."""
        self.is_done = False  # the leg has no more to give, for whichever reason
        self.is_paused = False
        self.has_written = False  # since the caller last looked
        self._engine, self._stream = engine, stream
        self._timeline, self._gaps, self._on_output = timeline, gaps, on_output
        self._wake: Callable[[], None] = lambda: None
        self._transcript = stream.transcript
        self._framing, self._flood = Framing(), b""
        self._piece_bytes = _RESUMED_PIECE_BYTES if stream.is_resumed else _PIECE_BYTES
        self._token_at, self._longest_gap, self._longest_gap_end = timeline.output_at, 0.0, 0.0
        self._has_output, self.tokens = False, 0
        self._template = NO_TEMPLATE  # of the last piece, if that was one ordinary event

    def feed(self, data: bytes) -> bytes:
        """Take any piece of the leg's body, or nothing at its end. Return what the client gets.

        By the time of its next token a stream has left the CPU's caches, so each object and call
        that an ordinary event meets here shows in `bench.proxy_cpu`.
        """
        head, middle, tail, after_text = self._template
        start, _, rest = data.rpartition(middle)
        if start.rpartition(b'"')[0] == head and rest.lstrip(ID_BYTES) == tail:
            passed = data if after_text is None else start + after_text
            if self._transcript is not None:
                self._transcript.add(data)
        else:
            passed, has_tokens = self._look_into(data)
            if not has_tokens:
                return passed
        self._engine.token_at = self._engine.progress_at = now = monotonic()
        self._gaps.observe(gap := now - self._token_at)
        if gap > self._longest_gap:
            self._longest_gap, self._longest_gap_end = gap, now
        self._token_at, self.has_written = now, True
        self.tokens += 1
        return passed

    def gaps(self) -> tuple[float, float, float]:
        return self._token_at, self._longest_gap, self._longest_gap_end

    def pause(self) -> None:
        """Make `run` return by the next token at the latest. `run` can then be called again."""
        self.is_paused = True
        self._wake()

    async def run(self, answer: Answer, caller: Caller) -> bool:
        """Relay until the stream ends, faults or (returning true) pauses. Raises `LegError`."""
        stream, self._wake, self._timeline.relay = self._stream, answer.wake, self
        caller.follow(self)
        try:
            while not self.is_done:
                if self.is_paused and self._has_output and stream.is_midway:
                    return True
                passed = b"" if self._flood else self.feed(await answer.read())
                if self._flood:
                    passed = await paced(self._feed_flood())
                if stream.is_over and answer.has_ended:
                    await caller.end_stream(passed)  # in one write
                    return False
                if passed or not caller.has_body:  # the head goes with the first
                    self._engine.held_legs += 1
                    try:
                        await caller.write(passed, more=True)
                    finally:
                        self._engine.held_legs -= 1
                del passed  # the first is large
                if not (self.is_done or self.is_paused) and (outlet := caller.outlet()) is not None:
                    await answer.pour(self, outlet)
        finally:
            caller.stop_following()
            stream.usage.tokens, self.tokens = stream.usage.tokens + self.tokens, 0
            self._timeline.end_relay()
        if stream.fault is None:
            with contextlib.suppress(LegError):
                await read_all(answer)  # its last bytes, so that the connection can be kept
            await caller.end_stream()
        return False

    def _feed_flood(self) -> Steps[bytes]:
        flood, self._flood, passed = self._flood, b"", []
        for at in range(0, len(flood), self._piece_bytes):
            passed.append(self.feed(flood[at : at + self._piece_bytes]))
            if self.is_done:
                break
            yield
        return b"".join(passed)

    def _look_into(self, data: bytes) -> tuple[bytes, bool]:
        """Handle a piece that fits no template. Return its bytes, and whether to record an ITL."""
        is_end, self._template, framing = not data, NO_TEMPLATE, self._framing
        if len(data) > self._piece_bytes and data.count(b"data:") > _FLOOD_EVENTS:
            self._flood = data
            self._wake()
            return b"", False
        if not framing.is_whole_events(data):
            data = framing.whole_events(data)
            if not (data or is_end):
                return b"", False
        # A hung engine still sends its comments.
        if self._has_output and not is_end and data[0] != _COMMENT:
            if self._stream.is_ordinary(data):
                return self._pass_ordinary(data), True
            self._engine.note_progress()
        passed, has_tokens = self._pass_notable(data)
        if is_end or self._stream.is_over or self._stream.fault is not None:
            self.is_done = True
            self._wake()
        return passed, has_tokens

    def _pass_ordinary(self, events: bytes) -> bytes:
        passed = self._stream.pass_on(events)
        if self._framing.is_idle:
            self._template = template_of(events, passed)
        self.tokens += events.count(EVENT_END) - 1
        return passed

    def _pass_notable(self, events: bytes) -> tuple[bytes, bool]:
        """Handle the events at a leg's start and end, and any that the stream has to parse."""
        stream, output = self._stream, self._stream.dialect.output
        has_tokens, had_tokens = output.search(events), self._token_at > 0
        if has_tokens and not self._has_output:
            self._has_output = True
            self._on_output()
            self._token_at = self._timeline.output_at
        # A replay's tokens are not the client's, who waits until it has caught up.
        if not (passed := stream.feed(events)):
            return b"", False
        self.has_written = True
        if has_tokens and not (stream.is_over and stream.usage.told):
            # `feed` counts one of them, unless they are the first.
            self.tokens += sum(map(bool, map(output.search, split_events(passed)))) - had_tokens
        return passed, had_tokens and has_tokens is not None

"""Times one request's phases once, for the metrics, the log, the status page and its trace."""

import time
from collections.abc import Sequence
from time import monotonic
from typing import Protocol

from baton_proxy.telemetry.access import Leg, Phase, Record
from baton_proxy.telemetry.metrics import Metrics


class Trace(Protocol):
    """The spans of one request."""

    id: str | None  # None unless it is recorded

    def begin(self, phase: str) -> None: ...

    def header_lines(self) -> bytes:
        """Return the headers that make an engine's span a child of the latest phase."""

    def end(self, phase: Phase, legs: Sequence[Leg]) -> None: ...

    def close(self, record: Record) -> None: ...


class Relay(Protocol):
    def gaps(self) -> tuple[float, float, float]:
        """Return the time of its stream's last output, its longest ITL, and when that ended."""


class Timeline:
    __slots__ = (
        *("_metrics", "_open", "began", "began_on", "legs", "longest_gap_secs", "output_at"),
        *("longest_gap_start", "overlap_secs", "phases", "relay", "trace", "ttft_secs"),
    )

    def __init__(self, metrics: Metrics, trace: Trace | None) -> None:
        self.trace = trace
        self.began, self.began_on = monotonic(), time.time()
        self.output_at = 0.0  # when the client's stream last got output
        self.legs: list[Leg] = []
        self.phases: list[Phase] = []  # those that have ended
        self.ttft_secs: float | None = None
        self.longest_gap_secs: float | None = None
        self.longest_gap_start: float | None = None
        self.overlap_secs: float | None = None
        self.relay: Relay | None = None  # while a stream is being relayed
        self._metrics = metrics
        self._open: dict[str, float] = {}  # when each began. The two legs can be open at once

    def begin(self, phase: str) -> None:
        self._open[phase] = monotonic()
        if self.trace is not None:
            self.trace.begin(phase)

    def end(self, phase: str, is_cut: bool = False) -> None:
        """End a phase, if it is open. One that was cut short is left out of the metrics."""
        if (began := self._open.pop(phase, None)) is None:
            return
        now = monotonic()
        if not is_cut:
            self._metrics.phases[phase].observe(now - began)
        if phase == "prefill_leg":
            self.overlap_secs = None
            if not is_cut and "decode_leg" in self._open:
                self.overlap_secs = _tidy(now - self._open["decode_leg"])
                self._metrics.overlap.observe(self.overlap_secs)
        self.phases.append(Phase(phase, _tidy(began - self.began), _tidy(now - began), is_cut))
        if self.trace is not None:
            self.trace.end(self.phases[-1], self.legs)

    def end_all(self, is_cut: bool) -> None:
        while self._open:
            self.end(next(iter(self._open)), is_cut)

    def note_first_token(self, ticket_at: float) -> None:
        """Record the TTFT. `ticket_at` is when the prefill ended, or 0 for an unsplit stream."""
        self.output_at = now = monotonic()
        self.ttft_secs = _tidy(now - self.began)
        self._metrics.first_token.observe(self.ttft_secs)
        if ticket_at:
            self._metrics.handover.observe(now - ticket_at)

    def end_relay(self) -> None:
        """Record the last output and the longest ITL of one leg's part of the stream."""
        if (relay := self.relay) is not None:
            self.relay, (self.output_at, secs, ended_at) = None, relay.gaps()
            if secs > (self.longest_gap_secs or 0):
                self.longest_gap_secs, self.longest_gap_start = self._gap(secs, ended_at)

    def add_what_is_open(self, record: Record) -> None:
        """Add the phases and the ITL that have not ended to the record of a running request."""
        now = monotonic()
        record.phases = self.phases + [
            Phase(name, _tidy(at - self.began), _tidy(now - at), is_open=True)
            for name, at in self._open.items()
        ]
        output_at, *longest = self.relay.gaps() if self.relay else (self.output_at, 0.0, 0.0)
        for secs, ended_at in (longest, (now - output_at, now)) if output_at else ():
            if secs > (record.longest_gap_secs or 0):
                record.longest_gap_secs, record.longest_gap_start = self._gap(secs, ended_at)

    def _gap(self, secs: float, ended_at: float) -> tuple[float, float]:
        return _tidy(secs), _tidy(ended_at - secs - self.began)

    def secs_so_far(self) -> float:
        return _tidy(monotonic() - self.began)


def _tidy(secs: float) -> float:
    """Round to the microsecond. `round(secs, 6)` goes through a decimal string, and is slow."""
    return int(secs * 1e6) / 1e6

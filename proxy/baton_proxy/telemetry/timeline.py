"""Times one request's phases, for the access log, the status page and its trace."""

import time
from typing import Protocol

from baton_proxy.telemetry.access import Phase, Record


class Trace(Protocol):
    """The spans of one request."""

    def begin(self, phase: str) -> None: ...

    def header_lines(self) -> bytes:
        """What makes an engine's span a child of the open phase's."""

    def end(self, phase: Phase, record: Record) -> None: ...

    def close(self, record: Record) -> None: ...


class Timeline:
    __slots__ = ("_phase", "_phase_began", "_record", "began", "output_at", "trace")

    def __init__(self, record: Record, trace: Trace | None = None) -> None:
        self.trace = trace
        self.output_at = 0.0  # when the client's stream last got output
        self._record = record
        self.began = self._phase_began = time.monotonic()
        self._phase = ""

    def begin(self, phase: str) -> None:
        self._phase, self._phase_began = phase, time.monotonic()
        if self.trace is not None:
            self.trace.begin(phase)

    def end(self, is_cut: bool = False) -> float:
        """End the open phase, if there is one, and return its length in seconds."""
        if not self._phase:
            return 0.0
        began = self._phase_began
        secs = time.monotonic() - began
        phase = Phase(self._phase, _tidy(began - self.began), _tidy(secs), is_cut)
        self._record.phases.append(phase)
        self._phase = ""
        if self.trace is not None:
            self.trace.end(phase, self._record)
        return secs

    def note_first_token(self, now: float) -> float:
        """Return how long the client has waited for it."""
        self.output_at = now
        self._record.first_token_secs = secs = _tidy(now - self.began)
        return secs

    def note_stream(self, output_at: float, longest_gap_secs: float) -> None:
        """One leg's part of it has ended."""
        self.output_at = output_at
        if longest_gap_secs > (self._record.longest_gap_secs or 0):
            self._record.longest_gap_secs = _tidy(longest_gap_secs)

    def close(self) -> float:
        """Return the request's length in seconds."""
        self.end(is_cut=True)
        self._record.secs = secs = _tidy(time.monotonic() - self.began)
        if self.trace is not None:
            self.trace.close(self._record)
        return secs


def _tidy(secs: float) -> float:
    """To the microsecond. `round(secs, 6)` goes through a decimal string, and is slow."""
    return int(secs * 1e6) / 1e6

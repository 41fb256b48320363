"""Times one request's phases, for the access log, the status page and its trace."""

import time
from typing import Protocol

from baton_proxy.telemetry.access import Phase, Record


class Trace(Protocol):
    """The spans of one request."""

    def begin(self, phase: str) -> None: ...

    def header_lines(self) -> bytes:
        """What makes an engine's span a child of the phase's that began last."""

    def end(self, phase: Phase, record: Record) -> None: ...

    def close(self, record: Record) -> None: ...


class Timeline:
    __slots__ = ("_open", "_record", "began", "output_at", "trace")

    def __init__(self, record: Record, trace: Trace | None = None) -> None:
        self.trace = trace
        self.output_at = 0.0  # when the client's stream last got output
        self._record = record
        self.began = time.monotonic()
        self._open: dict[str, float] = {}  # when each began. The two legs can be open at once

    def begin(self, phase: str) -> None:
        self._open[phase] = time.monotonic()
        if self.trace is not None:
            self.trace.begin(phase)

    def end(self, is_cut: bool = False, phase: str = "") -> float:
        """End that phase or else all, if they are open. Return the last one's length in seconds."""
        secs = 0.0
        for name in [phase] if phase else list(self._open):
            if (began := self._open.pop(name, None)) is None:
                continue
            now = time.monotonic()
            secs = now - began
            if name == "prefill_leg":
                beside = None if is_cut else self._open.get("decode_leg")
                self._record.overlap_secs = None if beside is None else _tidy(now - beside)
            ended = Phase(name, _tidy(began - self.began), _tidy(secs), is_cut)
            self._record.phases.append(ended)
            if self.trace is not None:
                self.trace.end(ended, self._record)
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

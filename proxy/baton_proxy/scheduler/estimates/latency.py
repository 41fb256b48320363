"""Learns one kind of engine's latencies, and how its prefills stall its streams.

vLLM on a GPU or CPU runs a prefill chunk in the same step as its decodes, so an ITL includes one
chunk at most. vllm-rbln runs all waiting prefills first. An engine is assumed to be of the second
kind, unless its traits or its streams show otherwise.
"""

import math
from collections import deque

from baton_connector.wire.traits import Traits, is_rbln
from baton_proxy.scheduler.estimates.curve import Curve, Mean
from baton_proxy.scheduler.tuning import MEMORY_SAMPLES, MISCOUNT, MIXED_SHARE


class Latency:
    """The estimates that all engines with the same model and kernel share."""

    def __init__(self) -> None:
        self._stops_streams, self._chunk_tokens = False, 0
        # The first guesses are those of a mid-sized model on an accelerator.
        self.prefill = Curve(0.002, 1e-4, 1e-10)  # fixed; a token; a token's attention to another
        self.step = Curve(0.02, 7e-4)  # fixed; a request in the batch
        self.handover = Curve(0.03, 1e-5)  # from a ticket to the first token: fixed; a token
        # A stream's longest stall: what no prefill explains, such as copies of KV or other
        # callers; and for each second of the prefills that were expected.
        self.stall = Curve(0.002, 1.0)
        self.bias = Mean(0.0)  # the error that all engines have in common
        self._stalls: deque[tuple[float, float]] = deque(maxlen=MEMORY_SAMPLES)  # prefill, stall
        self._chunk_secs: float | None = None  # the longest stall, if chunks have bounded them
        self._mixing = Mean(0.0)  # the share of streams that had tokens during long prefills
        self.mixes = False
        # The share of streams that a long prefill on another data-parallel rank has stalled.
        self.spill, self._steps_together = Mean(0.0, count=1), False

    def note_stepping_together(self) -> None:
        if not self._steps_together:
            self.spill, self._steps_together = Mean(1.0, count=MEMORY_SAMPLES), True

    def note_traits(self, traits: Traits) -> None:
        if is_rbln(traits.fingerprint) and not self._stops_streams:
            self._stops_streams, self.step = True, Curve(0.02, 1e-4)  # it pads its decode steps
        self._chunk_tokens = traits.chunk_tokens
        if not self._mixing.count:
            self.mixes = bool(self._chunk_tokens) and not self._stops_streams

    def chunk_secs(self) -> float:
        """Return the most that any backlog of prefills adds to an ITL."""
        if not self.mixes:
            return math.inf
        if self._chunk_secs is not None:
            return self._chunk_secs
        return self.prefill_secs(self._chunk_tokens, 0) if self._chunk_tokens else math.inf

    def likely_chunk_tokens(self) -> int | None:
        """Return the size of a chunk, if the engines have told it or their stalls have shown it."""
        if self.mixes and not self._chunk_tokens and (secs := self.chunk_secs()) < math.inf:
            return max(1, round(secs / self.prefill.secs[1]))
        return self._chunk_tokens or None if self.mixes or self._stops_streams else None

    def stall_chance(self, secs: float, room_secs: float) -> float:
        """Return the chance that prefills of `secs` add more than `room_secs` to an ITL."""
        if self.mixes:
            if self._chunk_secs is not None and self._chunk_secs < room_secs:
                return 0.0
            secs = min(secs, self.chunk_secs())
        unexplained_secs, factor = self.stall.secs
        room_secs -= min(unexplained_secs, room_secs / 2)  # which need not come in the same gap
        curve = self.stall if self.stall.error < self.prefill.error else self.prefill
        return curve.chance_over(secs * max(1.0, factor), room_secs)

    def prefill_units(self, uncached: float, cached: float) -> tuple[float, float, float]:
        if self._stops_streams and self._chunk_tokens:  # it pads each chunk
            uncached += -uncached % self._chunk_tokens
        return 1.0, uncached, uncached * (cached + uncached / 2)

    def prefill_secs(self, uncached: float, cached: float) -> float:
        """Estimate a prefill from estimated tokens, a few more of which may need another chunk."""
        fixed, token, attention = self.prefill.secs
        if self._stops_streams and (chunk := self._chunk_tokens):
            fewer, more = uncached * MISCOUNT**-0.5, uncached * MISCOUNT**0.5
            uncached += (-fewer % chunk + -uncached % chunk + -more % chunk) / 3
        return fixed + token * uncached + attention * uncached * (cached + uncached / 2)

    def step_secs(self, batch: float) -> float:
        fixed, each = self.step.secs
        return fixed + each * batch

    def handover_secs(self, tokens: int) -> float:
        fixed, token = self.handover.secs
        return fixed + token * tokens

    def note_stream(self, prefill_secs: float, stall_secs: float, room_secs: float) -> None:
        """Learn whether steps are mixed, from a stream's longest stall and the longest expected.

        `room_secs` is the stall that its ITL target allowed.
        """
        if self._stops_streams or not 0 < room_secs < max(prefill_secs, stall_secs):
            return
        # With mixed steps, only a backlog is expected to stall it, and not a whole run of prefills.
        most_secs = prefill_secs * MIXED_SHARE
        if self.mixes:
            most_secs = max(prefill_secs, self.prefill_secs(self._chunk_tokens, 0)) / MIXED_SHARE
        self._mixing.note(stall_secs < most_secs)
        self.mixes = self._mixing.value > 0.5
        self._stalls.append((prefill_secs, stall_secs))
        longest, worst = map(max, zip(*self._stalls, strict=True))
        if worst < MIXED_SHARE * longest:
            self._chunk_secs = max(worst, 0.0)
        elif worst > self.chunk_secs():
            self._chunk_secs = math.inf

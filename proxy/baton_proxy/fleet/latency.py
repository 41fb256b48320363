"""Learns one kind of engine's prefill and decode latencies, and how prefills stall its streams.

vLLM on a GPU or CPU runs a prefill chunk in the same step as its decodes, so an ITL includes one
chunk at most. vllm-rbln runs all waiting prefills first. An engine is assumed to be of the second
kind until its streams have had tokens in the middle of a long prefill.
"""

import math
from collections import deque
from typing import NamedTuple

from baton_proxy.fleet.latency_table import LatencyTable
from baton_proxy.settings import FIRST_TOKEN_TARGET_MS, TOKEN_GAP_TARGET_MS, Settings

_FIRST_SECS_PER_TOKEN = 1e-4
_FIRST_STEP_SECS, _FIRST_STEP_GROWTH = 0.02, 0.1
_FIRST_HANDOVER_SECS_PER_TOKEN = 1e-5
_STALL_SAMPLES = 8
_MIXED_SHARE = 0.65  # of a prefill's time; a shorter stall shows that it was chunked
_FIRST_TRIAL_SECS, _MAX_TRIAL_SECS = 30.0, 3600.0  # from one trial to the next
# Prefills get this share of what a step leaves of the ITL target. The rest is for wrong estimates.
_ITL_SHARE, _LEAST_ITL_SHARE = 0.8, 0.4
_SHARED_SECS = 10.0
_BACK_OFF, _RECOVERY = 0.92, 1.0003  # a miss fails all the streams, so one in 300 may


class Targets(NamedTuple):
    first_token_secs: float = FIRST_TOKEN_TARGET_MS / 1000
    token_gap_secs: float = TOKEN_GAP_TARGET_MS / 1000  # the limit on a stream's longest ITL

    @classmethod
    def given_in(cls, settings: Settings) -> "Targets | None":
        given = (settings.first_token_target_ms, settings.token_gap_target_ms)
        secs = (ms / 1000 if ms else default for ms, default in zip(given, cls(), strict=True))
        teams = (t.first_token_target_ms or t.token_gap_target_ms for t in settings.teams)
        return cls(*secs) if any(given) or any(teams) else None


class LatencyModel:
    """The learnt latencies that all engines with the same model and kernel share."""

    def __init__(self, targets: Targets, stops_streams: bool = False) -> None:
        """Start from guesses. `stops_streams` says that prefills are known to pause all decodes."""
        self.targets = targets
        self.prefill_times = LatencyTable(_FIRST_SECS_PER_TOKEN)  # by a prompt's uncached tokens
        growth = 0.0 if stops_streams else _FIRST_STEP_GROWTH  # vllm-rbln pads its steps
        self.step_times = LatencyTable(_FIRST_STEP_SECS, growth)  # by decode batch size
        # From a ticket to the first token. A short prompt's is nearly all fixed cost.
        self.handover = LatencyTable(_FIRST_HANDOVER_SECS_PER_TOKEN, reach=2)
        self.chunk_secs = math.inf  # the most that any backlog of prefills adds to an ITL
        self.is_shared = False  # other replicas have lately used these engines
        self._others_at = -math.inf
        self._stops_streams = stops_streams
        self._share = _ITL_SHARE
        self._stalls: deque[tuple[float, float]] = deque(maxlen=_STALL_SAMPLES)  # prefill, stall
        self._trial_at = math.inf if stops_streams else 0.0
        self._trial_secs = _FIRST_TRIAL_SECS

    def room_secs(self, step_secs: float, leaves_half: bool = False, itl_secs: float = 0) -> float:
        """Return the seconds of the ITL budget that prefills may use, given the step time."""
        share = min(self._share, 0.5) if leaves_half else self._share
        return share * ((itl_secs or self.targets.token_gap_secs) - step_secs)

    def note_others(self, are_seen: bool, now: float) -> None:
        self._others_at = now if are_seen else self._others_at
        self.is_shared = now - self._others_at < _SHARED_SECS

    def note_stall(self, prefill_secs: float, stall_secs: float, step_secs: float) -> None:
        """Record that a prefill delayed the streams' tokens by `stall_secs` beyond their step."""
        itl_secs = self.targets.token_gap_secs
        if min(prefill_secs, self.chunk_secs) <= self.room_secs(step_secs):
            change = _BACK_OFF if step_secs + stall_secs > itl_secs else _RECOVERY
            self._share = min(max(self._share * change, _LEAST_ITL_SHARE), _ITL_SHARE)
        is_long = prefill_secs > max(4 * step_secs, 0.6 * itl_secs)
        if (is_long or stall_secs > self.chunk_secs) and not self._stops_streams:
            self._stalls.append((prefill_secs, stall_secs))
            prefills, stalls = zip(*self._stalls, strict=True)
            if step_secs + max(stalls) < _MIXED_SHARE * max(prefills):
                self.chunk_secs = max(stalls)
            elif stall_secs > self.chunk_secs:
                self.chunk_secs = math.inf

    def takes_trial(self, now: float) -> bool:
        """Start a trial if one is due: a long prefill beside streams, to see if it stalls them."""
        if now < self._trial_at:
            return False
        self._stalls.clear()
        self._trial_at = now + self._trial_secs
        self._trial_secs = min(4 * self._trial_secs, _MAX_TRIAL_SECS)
        return True

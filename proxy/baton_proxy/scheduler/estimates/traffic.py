"""Tracks the load that one model's recent requests put on the engines."""

import math
from collections import deque

from msgspec import Struct

from baton_proxy.scheduler.estimates.curve import Fading, Mean
from baton_proxy.scheduler.tuning import ANSWER_TOKENS, QUICK_SECS, SLOW_SECS

_FOLD_SECS = 0.1  # saves CPU time
_MAX_LIMIT_BITS = 20
_RECENT_SECS, _RECENT_PROMPTS = 30.0, 50


class Flow(Struct, gc=False):
    """A rate per second, averaged over a short time and over a long one."""

    fresh: float = 0.0  # since the last fold
    quick: float = 0.0
    slow: float = 0.0

    @property
    def peak(self) -> float:
        return max(self.quick + self.fresh / QUICK_SECS, self.slow)

    @property
    def total(self) -> float:
        return self.slow * SLOW_SECS + self.fresh


class Traffic:
    def __init__(self, now: float) -> None:
        self.requests, self.tokens, self.cached_tokens = Flow(), Flow(), Flow()
        self.prefill_secs, self.steps = Flow(), Flow()
        self.longs, self.long_secs = Flow(), Flow()  # the prefills that need an engine of their own
        self._flows = list(vars(self).values())
        self.queued = 0.0  # the mean length of the queue, over the long time
        # For sizing: the latest streams' uncached and cached prompt tokens, and recent counts.
        self.prompts: deque[tuple[int, int]] = deque(maxlen=_RECENT_PROMPTS)
        self.arrivals, self.streams, self.misses = (Fading(_RECENT_SECS) for _ in range(3))
        self._began = self._folded_at = now
        self._answers: dict[tuple[int, int], Mean] = {}

    def per_request(self, flow: Flow) -> float:
        return flow.total / (self.requests.total or 1.0)

    def fold(self, queued: int, now: float) -> None:
        if (secs := now - self._folded_at) < _FOLD_SECS:
            return
        self._folded_at = now
        quick, slow = -math.expm1(-secs / QUICK_SECS), -math.expm1(-secs / SLOW_SECS)
        self.queued += slow * (queued - self.queued)
        slow /= -math.expm1(-max(now - self._began, secs, QUICK_SECS) / SLOW_SECS)  # a short past
        faded = math.exp(min(0.0, 1 - secs / SLOW_SECS))  # what is fresh came before the lull
        self.arrivals.add(faded * self.requests.fresh, now)
        for flow in self._flows:
            rate, flow.fresh = faded * flow.fresh / secs, 0.0
            flow.quick += quick * (rate - flow.quick)
            flow.slow += slow * (rate - flow.slow)

    def note_request(
        self, tokens: int, cached_tokens: int, prefill_secs: float, steps: float, is_long: bool
    ) -> None:
        self.requests.fresh += 1
        self.tokens.fresh += tokens
        self.cached_tokens.fresh += cached_tokens
        self.prefill_secs.fresh += prefill_secs
        self.steps.fresh += steps
        if is_long:
            self.longs.fresh += 1
            self.long_secs.fresh += prefill_secs

    def note_stream(self, has_missed: bool, now: float) -> None:
        self.streams.add(1, now)
        if has_missed:
            self.misses.add(1, now)

    def note_answer(self, tokens: int, limit: int, steps: float) -> None:
        self._answers.setdefault(_likeness(tokens, limit), Mean(steps)).note(steps)

    def answer_steps(self, tokens: int, limit: int) -> float:
        """Estimate an answer's decode steps, from requests of about the same size and limit."""
        known = self._answers.get(_likeness(tokens, limit))
        return min(known.value if known else ANSWER_TOKENS, limit)


def shortfall(load: float, servers: float, patience: float) -> float:
    """Estimate how much of a queue's load waits too long. Both are in busy servers.

    `patience` is how long a request may wait, as a multiple of its service time. This is the
    excess load, rounded off by its chance swings, which patience evens out.
    """
    if load < 1e-9:
        return 0.0
    width = 1 / (patience + 1 / math.sqrt(load))
    excess = (load - servers) / width
    return min(load, width * (max(0.0, excess) + math.log1p(math.exp(-abs(excess)))))


def _likeness(tokens: int, limit: int) -> tuple[int, int]:
    return tokens.bit_length() // 2, min(limit.bit_length(), _MAX_LIMIT_BITS) // 2

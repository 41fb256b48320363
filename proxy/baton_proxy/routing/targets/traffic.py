"""Tracks the load that one model's recent requests have put on the engines."""

import math

RARE_SHARE = 0.04  # of requests. So few may be late, to leave all the engines to the rest.
_FOLD_SECS = 0.1
_NOW_SECS, _LATELY_SECS = 2.0, 20.0  # how long the two averages remember
_PEAK_SECS = 90.0
_PREFILL_WAIT_SECS, _SLOT_WAIT_SECS = 1.0, 5.0  # for which a wait counts as a lack
_ANSWER_WEIGHT = 0.1
_FIRST_ANSWER_STEPS = 256
_MAX_LIMIT_BITS = 20


class Flow:
    """A rate per second, averaged over a short time (`now`) and a longer one (`lately`)."""

    __slots__ = ("fresh", "lately", "now")

    def __init__(self) -> None:
        self.fresh = 0.0  # since the last fold
        self.now = self.lately = 0.0


class Traffic:
    def __init__(self, now: float) -> None:
        self.arrivals, self.placed = Flow(), Flow()
        self.tokens, self.prefill_secs, self.steps = Flow(), Flow(), Flow()  # of those placed
        # The prompts that are too long to prefill beside streams.
        self.longs, self.long_secs = Flow(), Flow()
        self.yielding = Flow()  # of those placed, the ones that have a higher priority above them
        self.lates = Flow()  # requests that missed their TTFT target for lack of a prefill engine
        self.peak_long_secs = 0.0
        self.prefill_waits_at = self.slot_waits_at = -math.inf  # when one last lacked either
        self._flows = [each for each in vars(self).values() if isinstance(each, Flow)]
        self._began = self._folded_at = now
        self._answers: dict[tuple[int, int] | None, tuple[float, int]] = {}  # mean and count

    @property
    def has_many_longs(self) -> bool:
        return self.longs.lately > RARE_SHARE * (self.placed.lately - self.yielding.lately)

    @property
    def mean_long_secs(self) -> float:
        return self.long_secs.lately / (self.longs.lately or 1)

    def lacks_prefill_engines(self, now: float) -> bool:
        return now - self.prefill_waits_at < _PREFILL_WAIT_SECS

    def lacks_slots(self, now: float) -> bool:
        return now - self.slot_waits_at < _SLOT_WAIT_SECS

    def fold(self, now: float) -> None:
        if (secs := now - self._folded_at) < _FOLD_SECS:
            return
        self._folded_at = now
        quick, slow = -math.expm1(-secs / _NOW_SECS), -math.expm1(-secs / _LATELY_SECS)
        slow /= -math.expm1(-max(now - self._began, secs, _NOW_SECS) / _LATELY_SECS)  # a short past
        faded = math.exp(min(0.0, 1 - secs / _LATELY_SECS))  # what is fresh came before the lull
        for flow in self._flows:
            rate, flow.fresh = faded * flow.fresh / secs, 0.0
            flow.now += quick * (rate - flow.now)
            flow.lately += slow * (rate - flow.lately)
        peak = self.peak_long_secs * math.exp(-secs / _PEAK_SECS)
        self.peak_long_secs = max(peak, self.long_secs.now)

    def note_placed(self, tokens: int, prefill_secs: float, steps: float, is_long: bool) -> None:
        self.placed.fresh += 1
        self.tokens.fresh += tokens
        self.prefill_secs.fresh += prefill_secs
        self.steps.fresh += steps
        if is_long:
            self.longs.fresh += 1
            self.long_secs.fresh += prefill_secs

    def note_answer(self, tokens: int, limit: int, steps: float) -> None:
        for key in (_likeness(tokens, limit), None):
            mean, count = self._answers.get(key, (0.0, 0))
            weight = max(_ANSWER_WEIGHT, 1 / (count + 1))
            self._answers[key] = (mean + weight * (steps - mean), count + 1)

    def answer_steps(self, tokens: int, limit: int) -> float:
        """Estimate an answer's decode steps, from requests of about the same size and limit."""
        known = self._answers.get(_likeness(tokens, limit))
        return min(known[0] if known else _FIRST_ANSWER_STEPS, limit)


def _likeness(tokens: int, limit: int) -> tuple[int, int]:
    return tokens.bit_length() // 2, min(limit.bit_length(), _MAX_LIMIT_BITS) // 2

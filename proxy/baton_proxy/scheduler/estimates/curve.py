"""Learns how long some work takes, and how far off that estimate usually is."""

import math
from collections.abc import Sequence
from operator import mul

from baton_proxy.scheduler.tuning import LEAST_ERROR, MEMORY_SAMPLES, OUTLIER

# A logistic distribution's mean absolute deviation, over its scale.
_LOGISTIC = 2 * math.log(2)


class Mean:
    """The mean of the first few samples, and then of the last few."""

    __slots__ = ("count", "value")

    def __init__(self, guess: float) -> None:
        self.value, self.count = guess, 0.0

    def note(self, sample: float, weight: float = 1.0) -> None:
        self.count = min(self.count + weight, MEMORY_SAMPLES)
        self.value += (sample - self.value) * weight / max(1.0, self.count)


class Curve:
    """Time as a sum of terms, such as a fixed cost and a cost for each token.

    A sample moves each term by its share of the error. Errors are ratios, and are clipped, so one
    odd timing does little, while a run of them widens the clip and is followed.
    """

    def __init__(self, *guesses: float) -> None:
        self.secs = list(guesses)  # for one unit of each term
        self._counts = [0.0] * len(guesses)
        self._error = Mean(1.0)  # the usual size of log(actual / estimated)
        self._error.count = 1
        self.error = self._error.value

    def note(self, units: Sequence[float], secs: float, known_secs: float = 0.0) -> float:
        """Learn from work that took `secs`, `known_secs` of them for other causes.

        Return the logarithm of how many times longer that was than estimated.
        """
        parts = list(map(mul, self.secs, units))
        own_secs = sum(parts)
        estimate, most = own_secs + known_secs, OUTLIER * self.error
        error = min(max(math.log(max(secs, 1e-6) / estimate), -most), most)
        for at, part in enumerate(parts):
            share = part / estimate
            count = self._counts[at] = min(self._counts[at] + share, MEMORY_SAMPLES)
            self.secs[at] = max(self.secs[at] * math.exp(error * share / max(1.0, count)), 1e-15)
        self._error.note(abs(error), own_secs / estimate)
        self.error = max(LEAST_ERROR, self._error.value)
        return error

    def chance_over(self, secs: float, limit_secs: float) -> float:
        """Return the chance that what is estimated at `secs` takes longer than `limit_secs`."""
        if limit_secs <= 0 or secs <= 0:
            return float(secs > limit_secs)
        exponent = math.log(limit_secs / secs) * _LOGISTIC / self.error
        return 0.0 if exponent > 20 else 1 / (1 + math.exp(exponent))

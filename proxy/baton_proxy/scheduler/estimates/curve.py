"""Learns how long some work takes, and how far off that estimate usually is."""

import math
from collections.abc import Sequence
from operator import mul

from msgspec import Struct

from baton_proxy.scheduler.tuning import LEAST_ERROR, MEMORY_SAMPLES, OUTLIER

_SAMPLE_SECS, _LEAST_SAMPLES = 0.02, 3
_FIRST_DOUBT = OUTLIER**2  # an engine may be 20 times off the guess, in all terms alike


class Mean(Struct, gc=False):
    """The mean of the first few samples, and then of the last few."""

    value: float  # a guess, until it has a sample
    count: float = 0.0

    def note(self, sample: float, weight: float = 1.0) -> None:
        self.count = min(self.count + weight, MEMORY_SAMPLES)
        self.value += (sample - self.value) * weight / max(1.0, self.count)


class Curve:
    """Time as a sum of terms, such as a fixed cost and a cost for each token.

    It is a Kalman filter on the terms' logarithms, so a sample moves most the terms that are least
    known. Errors are ratios, and are clipped: one odd timing does little, while a run of them
    widens the clip and is followed.
    """

    def __init__(self, *guesses: float) -> None:
        self.secs = list(guesses)  # for one unit of each term
        self.error = 1.0  # the usual size of log(actual / estimated)
        self._errors = Mean(self.error, count=1)
        self._samples, self._due_at = 0, 0.0
        terms = range(len(guesses))
        self._doubts = [[_FIRST_DOUBT + (i == j) for j in terms] for i in terms]  # covariances

    @property
    def is_measured(self) -> bool:
        """Whether it says more about the engines than about its first guesses."""
        return self._samples >= _LEAST_SAMPLES

    def is_due(self, now: float) -> bool:
        """Whether to take a sample now. A busy proxy has more than are worth their CPU time."""
        if is_due := now >= self._due_at or self._errors.count < MEMORY_SAMPLES:
            self._due_at = now + _SAMPLE_SECS
        return is_due

    def note(
        self, units: Sequence[float], secs: float, known_secs: float = 0.0, known_error: float = 0.0
    ) -> float:
        """Learn from work that took `secs`, about `known_secs` of them for other causes.

        Return the logarithm of how many times longer that was than estimated.
        """
        self._samples += 1
        parts = list(map(mul, self.secs, units))
        estimate = sum(parts) + known_secs
        shares = [part / estimate for part in parts]
        pulls = [sum(map(mul, row, shares)) for row in self._doubts]
        variance = sum(map(mul, pulls, shares)) + self.error**2
        variance += (known_error * known_secs / estimate) ** 2
        most = OUTLIER * math.sqrt(variance)
        error = min(max(math.log(max(secs, 1e-6) / estimate), -most), most)
        drift, limit = (self.error / MEMORY_SAMPLES) ** 2, max(1.0, abs(error))
        for at, (row, pull) in enumerate(zip(self._doubts, pulls, strict=True)):
            gain = pull / variance
            change = math.exp(min(max(gain * error, -limit), limit))
            self.secs[at] = max(1e-15, self.secs[at] * change)
            row[:] = [doubt - gain * other for doubt, other in zip(row, pulls, strict=True)]
            row[at] += drift if row[at] < _FIRST_DOUBT else 0.0
        self._errors.note(abs(error) * self.error / math.sqrt(variance), 1 - known_secs / estimate)
        self.error = max(LEAST_ERROR, self._errors.value)
        return error

    def chance_over(self, secs: float, limit_secs: float) -> float:
        """Return the chance that what is estimated at `secs` takes longer than `limit_secs`."""
        if limit_secs <= 0 or secs <= 0:
            return float(secs > limit_secs)
        # The errors are taken to be normal, with `error` as their mean size.
        return math.erfc(math.log(limit_secs / secs) / self.error / math.sqrt(math.pi)) / 2


class Fading(Struct, gc=False):
    """A sum whose terms fade away."""

    secs: float
    _total: float = 0.0
    _at: float = 0.0

    def total(self, now: float) -> float:
        return self._total * math.exp((self._at - now) / self.secs) if self._total else 0.0

    def add(self, term: float, now: float) -> None:
        self._total, self._at = max(0.0, self.total(now) + term), now

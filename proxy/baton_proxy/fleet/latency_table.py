"""Learns how long an engine takes for an amount of work, whatever the shape of that relation.

Chunks are padded, attention is quadratic and every call has a fixed cost, so no formula fits every
engine. Instead each band of sizes keeps its last few timings, and lines join their medians.
"""

import math
from bisect import bisect_left
from collections import deque
from itertools import accumulate

_BANDS_PER_DOUBLING = 3
_SAMPLES = 7
_STALE_SECS = 120.0  # older timings serve only until their band has a new one
_FACTOR_WEIGHT = 0.15
_FACTOR_PULL = 0.98  # towards 1, or the table and all the factors could drift together
_FACTOR_NOISE = 1.15


class LatencyTable:
    def __init__(self, unit_secs: float, growth: float | None = None, reach: float = 0) -> None:
        """Start a table that assumes `unit_secs` for a size of 1 until anything is timed.

        Beyond the sizes that were timed, time is taken to grow in proportion or, with `growth`,
        by about that share for each unit. With `reach`, it grows to that many times at most.
        """
        self.is_known = False
        self._growth, self._reach = growth, reach
        self._samples: dict[int, deque[tuple[float, float, float]]] = {}  # rate, size and secs
        self._points: dict[int, tuple[float, float, float]] = {}  # size, secs and when
        self._sizes, self._secs = [1.0], [unit_secs]
        self._rebuild_at = 0.0

    def note(self, size: float, secs: float, now: float) -> None:
        band = int(math.log2(size) * _BANDS_PER_DOUBLING)
        if band not in self._points or now - self._points[band][2] > _STALE_SECS:
            self._samples[band] = deque(maxlen=_SAMPLES)
        samples = self._samples[band]
        samples.append((secs / size, size, secs))
        if len(samples) < _SAMPLES or now >= self._rebuild_at:
            self._rebuild(band, now)

    def at(self, size: float) -> float:
        sizes, secs = self._sizes, self._secs
        if (above := bisect_left(sizes, size)) == len(sizes):
            if self._growth is None:
                most = self._reach if self._reach and self.is_known else math.inf
                return secs[-1] * min(size / sizes[-1], most)
            rise = max(0.0, secs[-1] - secs[0] * (1 - self._growth))
            return secs[-1] + (size - sizes[-1]) * rise / (sizes[-1] - sizes[0] + 1)
        if not above and self._growth is not None:
            return secs[0] / (1 + self._growth * (sizes[0] - size))
        if not above:  # between a fixed cost and none
            return secs[0] * math.sqrt(size / sizes[0])
        share = (size - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
        return secs[above - 1] + share * (secs[above] - secs[above - 1])

    def _rebuild(self, band: int, now: float) -> None:
        samples = sorted(self._samples[band])
        self._points[band] = (*samples[(len(samples) - 1) // 2][1:], now)
        points = sorted(self._points.values())
        self._sizes, secs = [point[0] for point in points], [point[1] for point in points]
        # More work is never quicker. Noise only adds time, so the lesser timing is believed.
        self._secs = list(accumulate(reversed(secs), min))[::-1]
        self.is_known, self._rebuild_at = True, now + 0.02


class ScaledTable:
    """Scales a table that like engines share, so that all learn at once, to one engine's speed."""

    __slots__ = ("_factor", "_measured", "table")

    def __init__(self, table: LatencyTable) -> None:
        self.table = table
        self._factor = self._measured = 1.0

    def note(self, size: float, secs: float, now: float) -> None:
        if self.table.is_known:
            error = min(max(secs / (self.table.at(size) * self._measured), 0.5), 2.0)
            self._measured = measured = self._measured**_FACTOR_PULL * error**_FACTOR_WEIGHT
            # Equal engines must look equal, or an idle fleet would fill only one's cache.
            self._factor = 1.0 if 1 / _FACTOR_NOISE < measured < _FACTOR_NOISE else measured
        self.table.note(size, max(secs, 1e-6) / self._factor, now)

    def at(self, size: float) -> float:
        return self.table.at(size) * self._factor

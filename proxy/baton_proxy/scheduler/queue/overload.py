"""Tells overload from a queue that is merely long, and picks the requests to refuse.

A burst, or a fixed number of clients, makes a queue that stops growing, and waiting in it works.
Overload makes one that never stops: it would delay every answer more and more, and serve no more of
them. While clients are still starting, the two look alike, so only steady growth for a long time
counts. Even then requests are refused in batches, with pauses in between. Fixed clients all come
back early in a pause and then the queue stands still, so a mistake costs each of them one 429.
"""

import math
from collections import deque
from collections.abc import Mapping
from itertools import pairwise

from baton_proxy.scheduler.entry import Entry
from baton_proxy.scheduler.queue.order import Owner
from baton_proxy.scheduler.tuning import KEPT_SHARE, RISE_SECS, RISES

MARK_SECS = min(RISE_SECS) / 2
RETRY_SECS = int(MARK_SECS / 2)  # refused clients that come back must do so before the next mark
_STRIDES = [round(secs / MARK_SECS) for secs in RISE_SECS]


class Overload:
    """Watches the waiting requests of one team, which is refused only if its own queue grows."""

    def __init__(self) -> None:
        self.flooders: set[Owner] = set()  # empty unless there is overload
        self._marks: deque[dict[Owner, int]] = deque([{}], maxlen=RISES * max(_STRIDES) + 1)
        self._usual: dict[Owner, int] = {}  # what each owner had waiting before the queue grew
        self._length: int | None = None  # once the clients that were last refused are back
        self._calm_marks = 0

    def mark(self, waiting: Mapping[Owner, list[Entry]], running: int) -> list[Entry]:
        """Sample the team's queue, every `MARK_SECS`. Return the requests to refuse."""
        counts = {owner: len(entries) for owner, entries in waiting.items()}
        length = sum(counts.values())
        if not self.flooders:
            self._marks.append(counts)
            stride = next(filter(self._has_risen, _STRIDES), None)
            if stride is None or length <= running:
                return []
            self._usual = self._marks[-1 - (RISES - 1) * stride]
        elif self._length is None:
            self._length = length
            return []
        elif not _is_growth(self._length, length):
            self._calm_marks += 1
            if self._calm_marks == RISES:
                self.flooders.clear()
                self._marks.clear()
            return []
        self._length, self._calm_marks = None, 0
        refused = [entry for owner in self._blame(counts) for entry in waiting[owner]]
        return refused[: max(0, length - max(1, int(running * KEPT_SHARE)))]

    def _has_risen(self, stride: int) -> bool:
        """Whether the queue grew in every period, and never by less than a part of the mean."""
        if len(self._marks) <= RISES * stride:
            return False
        lengths = [sum(self._marks[-1 - n * stride].values()) for n in range(RISES + 1)]
        rises = [later - earlier for later, earlier in pairwise(lengths)]
        return 0 < sum(rises) / RISES / (RISES - 1) <= min(rises)

    def _blame(self, counts: Mapping[Owner, int]) -> list[Owner]:
        """Pick the owners whose queues grew, lowest priority and largest first, for half of it."""
        usual = {owner: self._usual.get(owner, 0) for owner in counts.keys() - self.flooders}
        growths = {
            owner: count - usual.get(owner, 0)
            for owner, count in counts.items()
            if not usual.get(owner) or _is_growth(usual[owner], count)
        }
        blamed, left = [], sum(growths.values()) / 2
        for owner in sorted(growths, key=lambda each: (each[2], growths[each]), reverse=True):
            if left > 0:
                blamed.append(owner)
                left -= growths[owner]
        self.flooders = (self.flooders & counts.keys()).union(blamed)
        return blamed


def _is_growth(earlier: int, later: int) -> bool:
    """Whether a count has risen by more than chance would make it, in either sample."""
    return later > earlier + math.sqrt(earlier + later) + 1

"""Tells overload from a queue that is merely long, and picks the requests to refuse.

A burst, or a fixed number of clients, makes a queue that stops growing, and waiting in it works.
Overload makes one that never stops: it would delay every answer more and more, and serve no more of
them. While clients are still starting, the two look alike, so only steady growth for a long time
counts. Even then requests are refused in batches, with pauses in between. Fixed clients all come
back early in a pause and then the queue stands still, so a mistake costs each of them one 429.
"""

from collections import deque
from collections.abc import Hashable
from itertools import pairwise

from baton_proxy.routing.fair_queue import FairQueue, Waiter

RETRY_SECS = 1  # refused clients that come back must do so before the next mark

_MARK_SECS = 2.0
_RISES = 5  # in a row, which make overload
_MARKS_PER_RISE = (2, 15)  # slow growth needs longer to stand out from chance
_EVENNESS = 4  # no rise is less than their mean over this
_MIN_WAIT_SECS = 5.0
_MIN_GROWTH_SHARE, _MIN_GROWTH = 0.1, 2  # after a batch; anything less is chance
_CALM_MARKS = 5  # without growth, which end overload
_KEPT_SHARE = 0.25  # of the requests that run. So many stay, so that no slot is left idle.
_BLAME_PARTS = 4  # a client is spared if another's requests have grown so many times more


class Overload:
    def __init__(self, queue: FairQueue, now: float) -> None:
        self.flooders: set[Hashable] = set()  # empty unless there is overload
        self.mark_at = now + _MARK_SECS
        self._queue = queue
        self._lengths = deque([0], maxlen=_RISES * max(_MARKS_PER_RISE) + 1)
        self._base: dict[Hashable, int] | None = {}  # by client; None just after a batch
        self._calm_marks = 0

    def mark(self, now: float, running: int) -> list[Waiter]:
        """Sample the queue's length, once `mark_at` has come. Return the requests to refuse."""
        self.mark_at = now + _MARK_SECS
        counts = {client: len(waiters) for client, waiters in self._queue.by_client.items()}
        length, base = sum(counts.values()), self._base
        if base is None:
            self._base = counts
        elif self.flooders:
            if length > sum(base.values()) * (1 + _MIN_GROWTH_SHARE) + _MIN_GROWTH:
                return self._batch(counts, base, running)
            self._calm_marks += 1
            if self._calm_marks == _CALM_MARKS:
                self.flooders.clear()
                self._lengths.clear()
        else:
            self._base = counts
            self._lengths.append(length)
            oldest = self._queue.oldest
            is_long = oldest and now - oldest.since >= _MIN_WAIT_SECS and length > running
            if is_long and any(map(self._has_risen, _MARKS_PER_RISE)):
                return self._batch(counts, base, running)
        return []

    def _has_risen(self, marks: int) -> bool:
        lengths = list(self._lengths)[::-marks][: _RISES + 1]
        rises = [later - earlier for later, earlier in pairwise(lengths)]
        return len(rises) == _RISES and 0 < sum(rises) / _RISES / _EVENNESS <= min(rises)

    def _batch(
        self, counts: dict[Hashable, int], base: dict[Hashable, int], running: int
    ) -> list[Waiter]:
        """Pick the requests of the clients that grew the queue, largest first, until half go."""
        growths = {client: count - base.get(client, 0) for client, count in counts.items()}
        least = max(growths.values()) // _BLAME_PARTS
        blamed = [client for client, growth in growths.items() if growth >= least]
        length, refused = sum(counts.values()), list[Waiter]()
        self._base, self._calm_marks = None, 0
        for client in sorted(blamed, key=counts.__getitem__, reverse=True):
            refused += self._queue.by_client[client]
            self.flooders.add(client)
            if 2 * len(refused) >= length:
                break
        self.flooders &= counts.keys()
        return refused[: max(0, length - max(1, int(running * _KEPT_SHARE)))]

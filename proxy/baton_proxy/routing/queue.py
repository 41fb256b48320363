"""Holds the requests that wait for room on the engines, in one queue for each model."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from enum import Enum
from itertools import islice

from baton_proxy.routing.fair_queue import (
    NO_SHARE,
    RETRY_PRIORITY,
    FairQueue,
    Hold,
    Place,
    Share,
    Waiter,
)
from baton_proxy.routing.overload import RETRY_SECS, Overload

_MAX_BYTES = 256 << 20  # that the waiting requests hold
_REQUEST_BYTES = 16 << 10  # what one holds besides its body: its task, its connection, its records
_LOOK_SECS = 0.1  # for deadlines, and for room that comes without a request ending
_HELD_LOOK_SECS = 0.02  # a prompt may fit beside streams as soon as they have had a token
_SHORTER_SHARE, _MAX_PASSED = 0.7, 128  # which requests are tried behind one that is held
_PLACES_PER_TURN = 128  # of the event loop
_MAX_RETRY_SECS = 60


class Refusal(str, Enum):
    """Why the queue refused a request. The values are metric labels."""

    FULL = "full"
    OVERLOAD = "overload"
    DEADLINE = "deadline"


class RefusedError(Exception):
    def __init__(self, reason: Refusal, retry_secs: int) -> None:
        super().__init__(reason.value)
        self.reason = reason
        self.retry_secs = retry_secs


class Queue:
    def __init__(
        self,
        size: int | None,
        timeout_secs: float | None,
        running: Callable[[Hashable], int],
        sheds: bool = True,
        clock: Callable[[], float] | None = None,
    ) -> None:
        """Start an empty queue. `running` counts a model's requests that are on engines."""
        self.set_bounds(size, timeout_secs, sheds)
        self._running = running
        self._clock = clock or time.monotonic
        self._look_secs = _LOOK_SECS
        self._queues: dict[Hashable, FairQueue] = {}  # by model, while in use
        self._overloads: dict[FairQueue, Overload] = {}
        self._length = 0
        self._newcomers = self._bytes = 0  # retries are not bounded: they are in memory already
        self._alarm: asyncio.Handle | None = None
        self._is_woken = False

    def __len__(self) -> int:
        return self._length

    def set_bounds(self, size: int | None, timeout_secs: float | None, sheds: bool) -> None:
        self._size = math.inf if size is None else size
        self._timeout_secs = math.inf if timeout_secs is None else timeout_secs
        self._sheds = sheds

    def charge(self, model: Hashable, priority: int, team: str, tokens: int) -> None:
        """Correct a team's charge by the `tokens` that a request used beyond its `Share`."""
        if (queue := self._queues.get(model)) is not None:
            queue.charge(priority, team, tokens)

    def by_team(self) -> Counter[str]:
        return Counter(w.share.team for queue in self._queues.values() for w in queue.newcomers)

    def is_clear(self, model: Hashable) -> bool:
        """Whether a new request would pass nobody by going straight to the engines."""
        return (queue := self._queues.get(model)) is None or not queue.length

    async def wait(
        self,
        model: Hashable,
        client: Hashable | None,
        num_bytes: int,
        place: Place,
        priority: int = 0,
        share: Share = NO_SHARE,
    ) -> None:
        """Return once `place` has returned true, or raise what it raised, or `RefusedError`.

        Without a `client` the request is a retry, which goes first and is never refused.
        """
        now = self._clock()
        if (queue := self._queues.get(model)) is None:
            queue = self._queues[model] = FairQueue()
            self._overloads[queue] = Overload(queue, now)
        rank = RETRY_PRIORITY if client is None else priority
        waiter = Waiter(place, client, rank, num_bytes + _REQUEST_BYTES, now, share)
        queue.add(waiter)
        self._count(waiter, 1)
        self._serve(queue)
        self._keep_bounds()
        self._shed(model, queue, now)
        self._alarm = self._alarm or self._next_look()
        try:
            await waiter.done
        finally:
            if waiter in queue:  # its client has left
                self._take(queue, waiter)
            del waiter  # it holds the refusal, which holds this frame, and so the request's body

    def wake(self) -> None:
        """Schedule a pass over the waiters. It is deferred, since the caller is mid-change."""
        if self._length and not self._is_woken:
            self._is_woken = True
            asyncio.get_running_loop().call_soon(self._serve_all)

    def _serve_all(self) -> None:
        self._is_woken = False
        for model, queue in list(self._queues.items()):
            if self._serve(queue):  # models can share an engine, so they take turns too
                self._queues[model] = self._queues.pop(model)

    def _serve(self, queue: FairQueue) -> int:
        """Place waiters in order. None passes one that lacks room, or long prompts would starve."""
        served, most_bytes, least_urgent, now = 0, math.inf, math.inf, self._clock()
        for _ in range(_PLACES_PER_TURN):
            waiters = islice(queue.in_order(self._overloads[queue].flooders, now), _MAX_PASSED)
            waiter = next((each for each in waiters if each.num_bytes < most_bytes), None)
            if waiter is None or waiter.priority > least_urgent or not (verdict := _try(waiter)):
                return served
            if not isinstance(verdict, Hold):
                self._take(queue, waiter, ends_turn=True)
                served += 1
            elif verdict.due_at is not None and waiter.due_at is None:
                queue.set_back(waiter, verdict.due_at)
            else:
                most_bytes = _REQUEST_BYTES + _SHORTER_SHARE * (waiter.num_bytes - _REQUEST_BYTES)
                least_urgent = least_urgent if waiter.client is None else waiter.priority
                self._look_secs = _HELD_LOOK_SECS
        self.wake()
        return served

    def _keep_bounds(self) -> None:
        """Refuse what exceeds the bounds, from the least urgent team's largest client first."""
        while self._newcomers > self._size or (self._bytes > _MAX_BYTES and self._newcomers > 1):
            lasts = [pair for queue in self._queues.values() for pair in _newest_of_each(queue)]
            queue, waiter = max(lasts, key=_refusal_order)
            self._refuse(queue, waiter, Refusal.FULL)

    def _shed(self, model: Hashable, queue: FairQueue, now: float) -> None:
        if self._sheds and now >= (overload := self._overloads[queue]).mark_at:
            for waiter in overload.mark(now, self._running(model)):
                self._refuse(queue, waiter, Refusal.OVERLOAD)

    def _look(self) -> None:
        self._serve_all()
        now = self._clock()
        for model, queue in list(self._queues.items()):
            while (oldest := queue.oldest) and oldest.since + self._timeout_secs <= now:
                self._refuse(queue, oldest, Refusal.DEADLINE)
            self._shed(model, queue, now)
            if not (queue.length or self._overloads[queue].flooders):
                del self._queues[model], self._overloads[queue]
        self._alarm = self._next_look() if self._queues else None

    def _next_look(self) -> asyncio.Handle:
        secs, self._look_secs = self._look_secs, _LOOK_SECS
        return asyncio.get_running_loop().call_later(secs, self._look)

    def _refuse(self, queue: FairQueue, waiter: Waiter, reason: Refusal) -> None:
        # The longest wait in the queue is about how long it takes to clear.
        secs = math.ceil(self._clock() - (queue.oldest or waiter).since)
        secs = RETRY_SECS if reason is Refusal.OVERLOAD else min(max(1, secs), _MAX_RETRY_SECS)
        self._take(queue, waiter)
        if not waiter.done.cancelled():
            waiter.done.set_exception(RefusedError(reason, secs))

    def _take(self, queue: FairQueue, waiter: Waiter, ends_turn: bool = False) -> None:
        queue.remove(waiter, ends_turn)
        self._count(waiter, -1)

    def _count(self, waiter: Waiter, sign: int) -> None:
        self._length += sign
        if waiter.client is not None:
            self._newcomers += sign
            self._bytes += sign * waiter.num_bytes


def _try(waiter: Waiter) -> bool | Hold:
    """Try to place a waiter. Return true if its wait is over, whether or not it was placed."""
    if not waiter.done.cancelled():
        try:
            if isinstance(verdict := waiter.place(), Hold) or not verdict:
                return verdict
            waiter.done.set_result(None)
        except Exception as error:
            waiter.done.set_exception(error)
    return True


def _newest_of_each(queue: FairQueue) -> Iterator[tuple[FairQueue, Waiter]]:
    """Yield each client's newest waiter, beginning with the client that came last."""
    return ((queue, next(reversed(waiters))) for waiters in reversed(queue.by_client.values()))


def _refusal_order(last: tuple[FairQueue, Waiter]) -> tuple[int, int]:
    queue, waiter = last
    return waiter.share.team_priority, queue.bytes_by_client[waiter.client]

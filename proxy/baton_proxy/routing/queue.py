"""Where requests wait for room on the engines. Clients take turns, and each model has its own line.

A burst, or a fixed number of busy clients, makes a queue that does not go on growing, and it waits
as it would at one vLLM server. A queue that does go on growing is overload: waiting in it would add
its deadline to every answer and serve no more of them. It is then kept short, and the rest refused.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum

_MAX_BYTES = 256 << 20  # of the waiting requests' bodies
_LOOK_SECS = 0.1  # for deadlines, and for room that comes without a request ending
_MARK_SECS = 1.0
_GROWING_MARKS = 3  # in a row, which make overload
_GROWTH = 1.25  # arrivals over departures, between two marks
_MIN_OVERLOAD_LENGTH = 4
_OVERLOAD_SHARE = 0.25  # of the requests that run, which is about what it adds to their time
_CALM_SECS = 5.0  # without a refusal, which end overload
_MAX_RETRY_SECS = 60


class Refusal(str, Enum):
    """The values are metric labels."""

    FULL = "full"
    OVERLOAD = "overload"
    DEADLINE = "deadline"


class RefusedError(Exception):
    def __init__(self, reason: Refusal, retry_secs: int) -> None:
        super().__init__(reason.value)
        self.reason = reason
        self.retry_secs = retry_secs


@dataclass(eq=False)
class _Waiter:
    place: Callable[[], bool]
    num_bytes: int
    lane: Hashable
    since: float
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)


_RETRIES = object()  # the lane of requests that had been admitted, and lost their engine


class _Line:
    def __init__(self) -> None:
        self.lanes: dict[Hashable, deque[_Waiter]] = {}  # by client; whose turn it is comes first
        self.length = 0
        self.mark_at = time.monotonic()
        self.arrivals = self.departures = 0  # since the mark
        self.growing_marks = 0
        self.overloaded_until = 0.0

    def note_arrival(self, running: int) -> None:
        if (now := time.monotonic()) >= self.mark_at + _MARK_SECS:
            is_growing = self.length > 0 and self.arrivals > _GROWTH * self.departures
            self.growing_marks = self.growing_marks + 1 if is_growing else 0
            self.mark_at, self.arrivals, self.departures = now, 0, 0
            is_long = self.length > max(running, _MIN_OVERLOAD_LENGTH)
            if self.growing_marks >= _GROWING_MARKS and is_long:
                self.overloaded_until = now + _CALM_SECS
        self.arrivals += 1

    def greediest(self) -> deque[_Waiter]:
        lanes = (lane for client, lane in self.lanes.items() if client is not _RETRIES)
        return max(lanes, key=len, default=deque())


class Queue:
    def __init__(
        self, size: int, timeout_secs: float, running: Callable[[Hashable], int], sheds: bool = True
    ) -> None:
        """`running` counts the requests of a model that are on engines."""
        self._size = size
        self._timeout_secs = timeout_secs
        self._running = running
        self._sheds = sheds
        self._lines: dict[Hashable, _Line] = {}  # by model, while in use
        self._length = 0
        self._newcomers = self._bytes = 0  # retries are not bounded: they are in memory already
        self._alarm: asyncio.Handle | None = None
        self._is_woken = False

    def __len__(self) -> int:
        return self._length

    def is_clear(self, model: Hashable) -> bool:
        """Whether a new request would pass nobody by going straight to the engines."""
        return (line := self._lines.get(model)) is None or not line.length

    async def wait(
        self, model: Hashable, client: Hashable | None, num_bytes: int, place: Callable[[], bool]
    ) -> None:
        """Return once `place` has returned true, or raise what it raised, or `RefusedError`.

        Without a `client` the request is a retry, which goes first and is never refused.
        """
        line = self._lines.get(model) or self._lines.setdefault(model, _Line())
        waiter = _Waiter(place, num_bytes, _RETRIES if client is None else client, time.monotonic())
        running = self._running(model)
        if self._sheds and client is not None:
            line.note_arrival(running)
        line.lanes.setdefault(waiter.lane, deque()).append(waiter)
        self._count(line, waiter, 1)
        self._serve(line)
        self._shed(line, running)
        self._alarm = self._alarm or asyncio.get_running_loop().call_later(_LOOK_SECS, self._look)
        try:
            await waiter.done
        finally:
            if waiter in line.lanes.get(waiter.lane, ()):  # its client has left
                self._take(line, waiter)
            del waiter  # it holds the refusal, which holds this frame, and so the request's body

    def wake(self) -> None:
        """There may be room now. Never calls `place` at once, since its caller is mid-change."""
        if self._length and not self._is_woken:
            self._is_woken = True
            asyncio.get_running_loop().call_soon(self._serve_all)

    def _serve_all(self) -> None:
        self._is_woken = False
        for model, line in list(self._lines.items()):
            if self._serve(line):  # models can share an engine, so they take turns too
                self._lines[model] = self._lines.pop(model)

    def _serve(self, line: _Line) -> bool:
        """Nobody passes a request that does not fit, or a long prompt might never get its turn."""
        length = line.length
        while line.length:
            waiter = (line.lanes.get(_RETRIES) or next(iter(line.lanes.values())))[0]
            if not waiter.done.cancelled():
                try:
                    if not waiter.place():
                        break
                    waiter.done.set_result(None)
                except Exception as error:
                    waiter.done.set_exception(error)
            self._take(line, waiter)
            line.departures += 1
            if waiter.lane in line.lanes:
                line.lanes[waiter.lane] = line.lanes.pop(waiter.lane)
        return line.length < length

    def _shed(self, line: _Line, running: int) -> None:
        """Always from the client that has the most waiting, so that a flood costs only its own."""
        if (now := time.monotonic()) < line.overloaded_until:
            while line.length > max(1, running * _OVERLOAD_SHARE) and (lane := line.greediest()):
                line.overloaded_until = now + _CALM_SECS
                self._refuse(line, lane[0], Refusal.OVERLOAD)  # the one that is late already
        while self._newcomers > self._size or (self._bytes > _MAX_BYTES and self._newcomers > 1):
            line = max(self._lines.values(), key=lambda each: len(each.greediest()))
            lane = line.greediest()
            lanes = (each for client, each in line.lanes.items() if client is not _RETRIES)
            lasts = (each[-1] for each in lanes if len(each) == len(lane))
            self._refuse(line, max(lasts, key=lambda waiter: waiter.since), Refusal.FULL)

    def _look(self) -> None:
        self._serve_all()
        now = time.monotonic()
        for model, line in list(self._lines.items()):
            for client, lane in list(line.lanes.items()):
                while client is not _RETRIES and lane and lane[0].since + self._timeout_secs <= now:
                    self._refuse(line, lane[0], Refusal.DEADLINE)
            if not line.length and line.overloaded_until <= now:
                del self._lines[model]
        loop = asyncio.get_running_loop()
        self._alarm = loop.call_later(_LOOK_SECS, self._look) if self._lines else None

    def _refuse(self, line: _Line, waiter: _Waiter, reason: Refusal) -> None:
        # The longest wait in the line is about how long it takes to clear.
        secs = time.monotonic() - min(lane[0].since for lane in line.lanes.values())
        self._take(line, waiter)
        if not waiter.done.cancelled():
            retry_secs = min(max(1, math.ceil(secs)), _MAX_RETRY_SECS)
            waiter.done.set_exception(RefusedError(reason, retry_secs))

    def _take(self, line: _Line, waiter: _Waiter) -> None:
        lane = line.lanes[waiter.lane]
        lane.remove(waiter)
        if not lane:
            del line.lanes[waiter.lane]
        self._count(line, waiter, -1)

    def _count(self, line: _Line, waiter: _Waiter, sign: int) -> None:
        line.length += sign
        self._length += sign
        if waiter.lane is not _RETRIES:
            self._newcomers += sign
            self._bytes += sign * waiter.num_bytes

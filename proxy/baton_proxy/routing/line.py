"""The order in which one model's requests wait: retries, then by priority, then clients in turn.

Within its client's turn, a request that can no longer meet its target goes behind those that can,
until it is due.
"""

import asyncio
import bisect
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

RETRY_PRIORITY = -math.inf
_SHOWN = 32  # of one client's, so that a long line hides no other client


class Hold(NamedTuple):
    """A request has no place yet, but one with a shorter prompt might."""

    due_at: float | None = None  # if it is late: when it goes first again


Place = Callable[[], bool | Hold]  # false if nobody behind it may have a place either


@dataclass(eq=False)
class Waiter:
    place: Place
    client: Hashable | None  # None for a retry
    priority: float  # the lowest goes first, as in vLLM
    num_bytes: int
    since: float
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)
    due_at: float | None = None  # once it is late


Waiters = OrderedDict[Waiter, None]  # oldest first


class _Turn(NamedTuple):
    """One client's requests of one priority."""

    timely: Waiters
    late: Waiters


class Line:
    def __init__(self) -> None:
        self.length = 0
        self.newcomers = Waiters()  # all but the retries
        self.by_client: dict[Hashable, Waiters] = {}  # likewise
        self.bytes_by_client: Counter[Hashable] = Counter()
        self._priorities: list[float] = []  # sorted
        self._turns: dict[float, OrderedDict[Hashable, _Turn]] = {}  # the next client first

    def __contains__(self, waiter: Waiter) -> bool:
        turn = self._turns.get(waiter.priority, OrderedDict()).get(waiter.client)
        return turn is not None and waiter in turn[waiter.due_at is not None]

    @property
    def oldest(self) -> Waiter | None:
        return next(iter(self.newcomers), None)

    def in_order(self, flooders: Container[Hashable], now: float) -> Iterator[Waiter]:
        """Of a client that floods, its newest first: the older ones are late already."""
        for priority in self._priorities:
            for client, (timely, late) in self._turns[priority].items():
                if client in flooders:
                    parts = [reversed(timely), reversed(late)]
                elif late and (next(iter(late)).due_at or 0) <= now:
                    parts = [iter(late), iter(timely)]
                else:
                    parts = [iter(timely), iter(late)]
                for part in parts:
                    yield from islice(part, _SHOWN)

    def set_back(self, waiter: Waiter, due_at: float) -> None:
        turn = self._turns[waiter.priority][waiter.client]
        del turn.timely[waiter]
        turn.late[waiter], waiter.due_at = None, due_at

    def add(self, waiter: Waiter) -> None:
        if waiter.priority not in self._turns:
            bisect.insort(self._priorities, waiter.priority)
            self._turns[waiter.priority] = OrderedDict()
        self._turns[waiter.priority].setdefault(waiter.client, _Turn(Waiters(), Waiters()))
        self._turns[waiter.priority][waiter.client].timely[waiter] = None
        self.length += 1
        if waiter.client is not None:
            self.newcomers[waiter] = None
            self.by_client.setdefault(waiter.client, Waiters())[waiter] = None
            self.bytes_by_client[waiter.client] += waiter.num_bytes

    def remove(self, waiter: Waiter, ends_turn: bool = False) -> None:
        client, turns = waiter.client, self._turns[waiter.priority]
        del turns[client][waiter.due_at is not None][waiter]
        if not any(turns[client]):
            del turns[client]
        elif ends_turn:
            turns.move_to_end(client)
        if not turns:
            del self._turns[waiter.priority]
            del self._priorities[bisect.bisect_left(self._priorities, waiter.priority)]
        self.length -= 1
        if client is not None:
            del self.newcomers[waiter], self.by_client[client][waiter]
            self.bytes_by_client[client] -= waiter.num_bytes
            if not self.by_client[client]:
                del self.by_client[client], self.bytes_by_client[client]

"""The order in which one model's requests wait: retries, then by priority, then clients in turn."""

import asyncio
import bisect
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field

RETRY_PRIORITY = -math.inf


@dataclass(eq=False)
class Waiter:
    place: Callable[[], bool]
    client: Hashable | None  # None for a retry
    priority: float  # the lowest goes first, as in vLLM
    num_bytes: int
    since: float
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)


Waiters = OrderedDict[Waiter, None]  # oldest first


class Line:
    def __init__(self) -> None:
        self.length = 0
        self.newcomers = Waiters()  # all but the retries
        self.by_client: dict[Hashable, Waiters] = {}  # likewise
        self.bytes_by_client: Counter[Hashable] = Counter()
        self._priorities: list[float] = []  # sorted
        self._turns: dict[float, OrderedDict[Hashable, Waiters]] = {}  # the next client first

    def __contains__(self, waiter: Waiter) -> bool:
        return waiter in self._turns.get(waiter.priority, OrderedDict()).get(waiter.client, ())

    @property
    def oldest(self) -> Waiter | None:
        return next(iter(self.newcomers), None)

    def first(self, flooders: Container[Hashable]) -> Waiter:
        """Of a client that floods, its newest: the older ones are late already."""
        client, waiters = next(iter(self._turns[self._priorities[0]].items()))
        return next(reversed(waiters) if client in flooders else iter(waiters))

    def add(self, waiter: Waiter) -> None:
        if waiter.priority not in self._turns:
            bisect.insort(self._priorities, waiter.priority)
            self._turns[waiter.priority] = OrderedDict()
        self._turns[waiter.priority].setdefault(waiter.client, Waiters())[waiter] = None
        self.length += 1
        if waiter.client is not None:
            self.newcomers[waiter] = None
            self.by_client.setdefault(waiter.client, Waiters())[waiter] = None
            self.bytes_by_client[waiter.client] += waiter.num_bytes

    def remove(self, waiter: Waiter, ends_turn: bool = False) -> None:
        client, turns = waiter.client, self._turns[waiter.priority]
        del turns[client][waiter]
        if not turns[client]:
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

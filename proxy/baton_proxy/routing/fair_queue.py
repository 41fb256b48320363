"""Orders one model's waiting requests: retries first, then by priority.

Within a priority, the team that has been served the fewest tokens goes first, and its clients take
turns. Within its client's turn, a request that can no longer meet its target goes behind those
that can, until it is due.
"""

import asyncio
import bisect
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

RETRY_PRIORITY = -math.inf
_SHOWN = 32  # requests tried of each client, so that a long backlog hides no other client


class Hold(NamedTuple):
    """A request has no place yet, but one with a shorter prompt might."""

    due_at: float | None = None  # if it is late: when it goes to the front again


Place = Callable[[], bool | Hold]  # false if no request behind it may be placed either


class Share(NamedTuple):
    """A request's team, and the tokens that the team is expected to be charged for it."""

    team: str = ""
    team_priority: int = 0
    tokens: int = 0


NO_SHARE = Share()


@dataclass(eq=False)
class Waiter:
    place: Place
    client: Hashable | None  # None for a retry
    priority: float  # the lowest goes first, as in vLLM
    num_bytes: int
    since: float
    share: Share = NO_SHARE
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)
    due_at: float | None = None  # once it is late


Waiters = OrderedDict[Waiter, None]  # oldest first


class _Turn(NamedTuple):
    """One client's requests of one priority."""

    timely: Waiters
    late: Waiters


class _Level:
    """The requests of one priority."""

    def __init__(self) -> None:
        self.turns: OrderedDict[tuple[str, Hashable], _Turn] = OrderedDict()  # the next first
        self.served: dict[str, float] = {}  # tokens by team, for as long as anyone waits here

    def join(self, team: str, client: Hashable) -> _Turn:
        if (turn := self.turns.get((team, client))) is None:
            # A team that was idle gets no credit for that time.
            waiting = {name for name, _ in self.turns} if self.served.keys() - {team} else ()
            least = min(map(self.served.__getitem__, waiting), default=0.0)
            self.served[team] = max(self.served.get(team, least), least)
            turn = self.turns[team, client] = _Turn(Waiters(), Waiters())
        return turn

    def in_order(self) -> Iterable[tuple[tuple[str, Hashable], _Turn]]:
        if len(self.served) == 1:
            return self.turns.items()
        return sorted(self.turns.items(), key=lambda item: self.served[item[0][0]])


class FairQueue:
    def __init__(self) -> None:
        self.length = 0
        self.newcomers = Waiters()  # all but the retries
        self.by_client: dict[Hashable, Waiters] = {}  # likewise
        self.bytes_by_client: Counter[Hashable] = Counter()
        self._priorities: list[float] = []  # sorted
        self._levels: dict[float, _Level] = {}

    def __contains__(self, waiter: Waiter) -> bool:
        level = self._levels.get(waiter.priority)
        turn = level.turns.get((waiter.share.team, waiter.client)) if level else None
        return turn is not None and waiter in turn[waiter.due_at is not None]

    @property
    def oldest(self) -> Waiter | None:
        return next(iter(self.newcomers), None)

    def in_order(self, flooders: Container[Hashable], now: float) -> Iterator[Waiter]:
        """Yield waiters in serving order. A flooder's newest go first, as its older are late."""
        for priority in self._priorities:
            for (_, client), (timely, late) in self._levels[priority].in_order():
                if client in flooders:
                    parts = [reversed(timely), reversed(late)]
                elif late and (next(iter(late)).due_at or 0) <= now:
                    parts = [iter(late), iter(timely)]
                else:
                    parts = [iter(timely), iter(late)]
                for part in parts:
                    yield from islice(part, _SHOWN)

    def set_back(self, waiter: Waiter, due_at: float) -> None:
        turn = self._levels[waiter.priority].turns[waiter.share.team, waiter.client]
        del turn.timely[waiter]
        turn.late[waiter], waiter.due_at = None, due_at

    def charge(self, priority: float, team: str, tokens: int) -> None:
        if (level := self._levels.get(priority)) is not None and team in level.served:
            level.served[team] += tokens

    def add(self, waiter: Waiter) -> None:
        if waiter.priority not in self._levels:
            bisect.insort(self._priorities, waiter.priority)
            self._levels[waiter.priority] = _Level()
        self._levels[waiter.priority].join(waiter.share.team, waiter.client).timely[waiter] = None
        self.length += 1
        if waiter.client is not None:
            self.newcomers[waiter] = None
            self.by_client.setdefault(waiter.client, Waiters())[waiter] = None
            self.bytes_by_client[waiter.client] += waiter.num_bytes

    def remove(self, waiter: Waiter, ends_turn: bool = False) -> None:
        client, turns = waiter.client, self._levels[waiter.priority].turns
        owner = (waiter.share.team, client)
        del turns[owner][waiter.due_at is not None][waiter]
        if ends_turn:
            turns.move_to_end(owner)
            self.charge(waiter.priority, waiter.share.team, waiter.share.tokens)
        if not any(turns[owner]):
            del turns[owner]
        if not turns:
            del self._levels[waiter.priority]
            del self._priorities[bisect.bisect_left(self._priorities, waiter.priority)]
        self.length -= 1
        if client is not None:
            del self.newcomers[waiter], self.by_client[client][waiter]
            self.bytes_by_client[client] -= waiter.num_bytes
            if not self.by_client[client]:
                del self.by_client[client], self.bytes_by_client[client]

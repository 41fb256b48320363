"""Orders one model's waiting requests: retries first, then by priority.

Within a priority, the team that has been served the fewest tokens goes first, and its clients take
turns. Within its client's turn, a request that can no longer meet its target goes behind those
that can, until it is due.
"""

import bisect
import math
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from baton_proxy.scheduler.entry import Entry

_SHOWN = 32  # requests tried of each lane, so that a long backlog hides no other

Entries = OrderedDict[Entry, None]  # oldest first
Owner = tuple[str, Hashable, float]  # a team, its client, and their priority
_Lane = tuple[str, Hashable, int]  # a team, its client, and the engines that they can use


class _Turn(NamedTuple):
    timely: Entries
    late: Entries


class _Level:
    """The requests of one priority."""

    def __init__(self) -> None:
        self.turns: OrderedDict[_Lane, _Turn] = OrderedDict()  # the next first
        self.served: dict[str, float] = {}  # tokens by team, for as long as anyone waits here

    def join(self, lane: _Lane) -> _Turn:
        if (turn := self.turns.get(lane)) is None:
            # A team that was idle gets no credit for that time.
            team = lane[0]
            waiting = {each[0] for each in self.turns} if self.served.keys() - {team} else ()
            least = min(map(self.served.__getitem__, waiting), default=0.0)
            self.served[team] = max(self.served.get(team, least), least)
            turn = self.turns[lane] = _Turn(Entries(), Entries())
        return turn

    def in_order(self) -> Iterable[tuple[_Lane, _Turn]]:
        if len(self.served) == 1:
            return self.turns.items()
        return sorted(self.turns.items(), key=lambda item: self.served[item[0][0]])


class Order:
    def __init__(self) -> None:
        self.length = self.num_bytes = 0  # the bytes are the newcomers'
        self.flooders: set[Owner] = set()  # whose newest go first, as their older are late
        self.newcomers = Entries()  # all but the retries
        self.by_owner: dict[Owner, Entries] = {}  # likewise
        self.bytes_by_owner: Counter[Owner] = Counter()
        self._priorities: list[float] = []  # sorted
        self._levels: dict[float, _Level] = {}

    @property
    def oldest(self) -> Entry | None:
        return next(iter(self.newcomers), None)

    def in_order(self, now: float) -> Iterator[Entry]:
        for priority in self._priorities:
            for (team, client, _), (timely, late) in self._levels[priority].in_order():
                if (team, client, priority) in self.flooders:
                    parts = [reversed(timely), reversed(late)]
                elif late and next(iter(late)).due_at <= now:
                    parts = [iter(late), iter(timely)]
                else:
                    parts = [iter(timely), iter(late)]
                for part in parts:
                    yield from islice(part, _SHOWN)

    def set_back(self, entry: Entry) -> None:
        turn = self._levels[_priority(entry)].turns[_lane(entry)]
        turn.late[entry] = turn.timely.pop(entry)

    def charge(self, priority: float, team: str, tokens: int) -> None:
        if (level := self._levels.get(priority)) is not None and team in level.served:
            level.served[team] += tokens

    def add(self, entry: Entry) -> None:
        if (priority := _priority(entry)) not in self._levels:
            bisect.insort(self._priorities, priority)
            self._levels[priority] = _Level()
        turn = self._levels[priority].join(_lane(entry))
        (turn.late if entry.is_late else turn.timely)[entry] = None
        self.length += 1
        if not entry.demand.is_retry:
            self.newcomers[entry] = None
            self.by_owner.setdefault(owner := _owner(entry), Entries())[entry] = None
            self.bytes_by_owner[owner] += entry.job.num_bytes
            self.num_bytes += entry.job.num_bytes

    def remove(self, entry: Entry, ends_turn: bool) -> None:
        priority, lane = _priority(entry), _lane(entry)
        turns = self._levels[priority].turns
        for part in turns[lane]:
            part.pop(entry, None)
        if ends_turn:
            turns.move_to_end(lane)
            self.charge(priority, lane[0], entry.job.charge)
        if not any(turns[lane]):
            del turns[lane]
        if not turns:
            del self._levels[priority]
            del self._priorities[bisect.bisect_left(self._priorities, priority)]
        self.length -= 1
        if not entry.demand.is_retry:
            del self.newcomers[entry], self.by_owner[owner := _owner(entry)][entry]
            self.bytes_by_owner[owner] -= entry.job.num_bytes
            self.num_bytes -= entry.job.num_bytes
            if not self.by_owner[owner]:
                del self.by_owner[owner], self.bytes_by_owner[owner]


def _priority(entry: Entry) -> float:
    return -math.inf if entry.demand.is_retry else entry.demand.priority


def _owner(entry: Entry) -> Owner:
    return entry.job.party.team, entry.job.party.client, entry.demand.priority


def _lane(entry: Entry) -> _Lane:
    return entry.job.party.team, entry.job.party.client, entry.lane

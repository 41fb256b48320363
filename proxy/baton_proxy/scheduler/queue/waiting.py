"""Holds the requests that wait, in one queue for each model, and keeps them within bounds."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from baton_proxy.scheduler.entry import Entry
from baton_proxy.scheduler.job import Reason, Refusal
from baton_proxy.scheduler.queue.order import Entries, Order, Owner
from baton_proxy.scheduler.queue.overload import MARK_SECS, RETRY_SECS, Overload

_MAX_BYTES = 256 << 20  # that the waiting requests hold
REQUEST_BYTES = 16 << 10  # what one holds besides its body: its task, its connection, its records
_MAX_RETRY_SECS = 60
_MAX_SHOWN = 256


class Bounds(NamedTuple):
    size: int | None = None
    timeout_secs: float | None = None
    sheds: bool = True


class _Line:
    """One model's queue. Its adapters' requests are in it too, as they use the same engines."""

    def __init__(self, now: float) -> None:
        self.order, self.mark_at = Order(), now + MARK_SECS
        self.overloads: defaultdict[str, Overload] = defaultdict(Overload)  # by team
        self.flooders: set[Owner] = set()


class Waiting:
    def __init__(self, refuse: Callable[[Entry, Refusal], None]) -> None:
        self.bounds = Bounds()
        self.lines: dict[str | None, _Line] = {}  # by model, while in use
        self._refuse = refuse  # which must `remove` the request
        self._length = 0
        self._newcomers = self._bytes = 0  # retries are not bounded: they are in memory already

    def __len__(self) -> int:
        return self._length

    def length(self, model: str | None) -> int:
        return self.lines[model].order.length if model in self.lines else 0

    def by_team(self) -> Counter[str]:
        orders = (line.order for line in self.lines.values())
        return Counter(entry.job.party.team for order in orders for entry in order.newcomers)

    def in_order(self, model: str | None, now: float) -> Iterator[Entry]:
        line = self.lines[model]
        return islice(line.order.in_order(line.flooders, now), _MAX_SHOWN)

    def charge(self, entry: Entry, tokens: int) -> None:
        if (line := self.lines.get(entry.model)) is not None:
            line.order.charge(entry.demand.priority, entry.job.party.team, tokens)

    def add(self, entry: Entry, now: float) -> None:
        if entry.model not in self.lines:
            self.lines[entry.model] = _Line(now)
        self.lines[entry.model].order.add(entry)
        entry.queued_at = now
        self._count(entry, 1)

    def remove(self, entry: Entry, ends_turn: bool = False) -> None:
        self.lines[entry.model].order.remove(entry, ends_turn)
        entry.queued_at = None
        self._count(entry, -1)

    def keep_bounds(self, running: Callable[[str | None], int], now: float) -> float:
        """Refuse what exceeds the bounds, has timed out or is overload. Return when to call again.

        `running` counts a model's requests that are on engines.
        """
        size, timeout_secs, sheds = self.bounds
        while self._newcomers > (math.inf if size is None else size) or (
            self._bytes > _MAX_BYTES and self._newcomers > 1
        ):
            self._turn_away(self._least_deserving(), Reason.FULL, now)
        next_at = math.inf
        for model, line in list(self.lines.items()):
            while timeout_secs is not None and (oldest := line.order.oldest):
                if (expires_at := (oldest.queued_at or 0.0) + timeout_secs) > now:
                    next_at = min(next_at, expires_at)
                    break
                self._turn_away(oldest, Reason.DEADLINE, now)
            if now >= line.mark_at:
                line.mark_at = now + MARK_SECS
                for entry in self._mark(line, running(model)) if sheds else ():
                    self._turn_away(entry, Reason.OVERLOAD, now)
                if not (line.order.length or (sheds and line.flooders)):
                    del self.lines[model]
                    continue
            next_at = min(next_at, line.mark_at)
        return next_at

    def _mark(self, line: _Line, running: int) -> list[Entry]:
        teams: dict[str, dict[Owner, Entries]] = {team: {} for team in line.overloads}
        for owner, entries in line.order.by_owner.items():
            if next(iter(entries)).job.party.is_shed:
                teams.setdefault(owner[0], {})[owner] = entries
        refused = []
        for team, waiting in teams.items():
            refused += line.overloads[team].mark(waiting, running)
            if not (waiting or line.overloads[team].flooders):
                del line.overloads[team]
        line.flooders = {owner for each in line.overloads.values() for owner in each.flooders}
        return refused

    def _least_deserving(self) -> Entry:
        """Return the newest request of the least urgent team's client that has the most queued."""
        lasts = (
            (next(reversed(entries)), line.order.bytes_by_owner[owner])
            for line in self.lines.values()
            for owner, entries in reversed(line.order.by_owner.items())
        )
        return max(lasts, key=lambda last: (last[0].job.party.team_priority, last[1]))[0]

    def _turn_away(self, entry: Entry, reason: Reason, now: float) -> None:
        # The longest wait in the queue is about how long it takes to clear.
        oldest = self.lines[entry.model].order.oldest or entry
        secs = min(max(1, math.ceil(now - (oldest.queued_at or now))), _MAX_RETRY_SECS)
        self._refuse(entry, Refusal(reason, RETRY_SECS if reason is Reason.OVERLOAD else secs))

    def _count(self, entry: Entry, sign: int) -> None:
        self._length += sign
        if not entry.demand.is_retry:
            self._newcomers += sign
            self._bytes += sign * entry.job.num_bytes

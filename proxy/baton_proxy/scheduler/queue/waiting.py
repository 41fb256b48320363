"""Holds the requests that wait, in one queue for each model, and keeps them within bounds."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from baton_proxy.scheduler.entry import Entry
from baton_proxy.scheduler.job import Reason, Refusal
from baton_proxy.scheduler.queue.order import Order, Owner
from baton_proxy.scheduler.queue.overload import MARK_SECS, RETRY_SECS, Overload

_MAX_BYTES = 256 << 20  # that the waiting requests hold
REQUEST_BYTES = 16 << 10  # what one holds besides its body: its task, its connection, its records
_MAX_RETRY_SECS = 60


class Bounds(NamedTuple):
    size: int | None = None
    timeout_secs: float | None = None
    sheds: bool = True


class _Line(Order):
    """One model's queue. Its adapters' requests are in it too, as they use the same engines."""

    def __init__(self, now: float) -> None:
        super().__init__()
        self.mark_at = now + MARK_SECS
        self._overloads: defaultdict[str, Overload] = defaultdict(Overload)  # by team

    def mark(self, running: int) -> list[Entry]:
        """Sample each team's part of the queue. Return the requests that are overload."""
        teams: dict[str, dict[Owner, list[Entry]]] = {team: {} for team in self._overloads}
        for owner, entries in self.by_owner.items():
            # A displaced conversation is no new demand, and waits because the scheduler chose so.
            new = [each for each in entries if not each.is_displaced]
            if new and new[0].job.party.is_shed:
                teams.setdefault(owner[0], {})[owner] = new
        refused = []
        for team, waiting in teams.items():
            refused += self._overloads[team].mark(waiting, running)
            if not (waiting or self._overloads[team].flooders):
                del self._overloads[team]
        self.flooders = {owner for each in self._overloads.values() for owner in each.flooders}
        return refused


class Waiting:
    def __init__(self, refuse: Callable[[Entry, Refusal], None]) -> None:
        self.bounds = Bounds()
        self.lines: dict[str | None, _Line] = {}  # by model, while in use
        self._refuse = refuse  # which must `remove` the request

    def __len__(self) -> int:
        return sum(line.length for line in self.lines.values())

    def length(self, model: str | None) -> int:
        return self.lines[model].length if model in self.lines else 0

    def by_team(self) -> Counter[str]:
        lines = self.lines.values()
        return Counter(entry.job.party.team for line in lines for entry in line.newcomers)

    def add(self, entry: Entry, now: float) -> None:
        if entry.model not in self.lines:
            self.lines[entry.model] = _Line(now)
        self.lines[entry.model].add(entry)
        entry.queued_at = now

    def remove(self, entry: Entry, ends_turn: bool = False) -> None:
        self.lines[entry.model].remove(entry, ends_turn)
        entry.queued_at = None

    def keep_bounds(self, running: Callable[[str | None], int], now: float) -> float:
        """Refuse what exceeds the bounds, has timed out or is overload. Return when to call again.

        `running` counts a model's requests that are on engines.
        """
        timeout_secs, sheds = self.bounds.timeout_secs, self.bounds.sheds
        while self._is_over_bounds():
            self._turn_away(self._least_deserving(), Reason.FULL, now)
        next_at = math.inf
        for model, line in list(self.lines.items()):
            while timeout_secs is not None and (oldest := line.oldest):
                if (expires_at := (oldest.queued_at or 0.0) + timeout_secs) > now:
                    next_at = min(next_at, expires_at)
                    break
                self._turn_away(oldest, Reason.DEADLINE, now)
            if now >= line.mark_at:
                line.mark_at = now + MARK_SECS
                for entry in line.mark(running(model)) if sheds else ():
                    self._turn_away(entry, Reason.OVERLOAD, now)
                if not (line.length or (sheds and line.flooders)):
                    del self.lines[model]
                    continue
            next_at = min(next_at, line.mark_at)
        return next_at

    def _is_over_bounds(self) -> bool:
        """Retries do not count, as they are in memory already."""
        count = sum(len(line.newcomers) for line in self.lines.values())
        if self.bounds.size is not None and count > self.bounds.size:
            return True
        return count > 1 and sum(line.num_bytes for line in self.lines.values()) > _MAX_BYTES

    def _least_deserving(self) -> Entry:
        """Return the newest request of the least urgent team's client that has the most queued."""
        lasts = (
            (next(reversed(entries)), line.bytes_by_owner[owner])
            for line in self.lines.values()
            for owner, entries in reversed(line.by_owner.items())
        )
        return max(lasts, key=lambda last: (last[0].job.party.team_priority, last[1]))[0]

    def _turn_away(self, entry: Entry, reason: Reason, now: float) -> None:
        # The longest wait in the queue is about how long it takes to clear.
        oldest = self.lines[entry.model].oldest or entry
        secs = min(max(1, math.ceil(now - (oldest.queued_at or now))), _MAX_RETRY_SECS)
        self._refuse(entry, Refusal(reason, RETRY_SECS if reason is Reason.OVERLOAD else secs))

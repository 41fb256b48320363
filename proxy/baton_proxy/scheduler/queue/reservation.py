"""Reserves room on one model's engines for the recent demand of higher priorities.

Whatever ends gives its slot to the highest priority that wants one. So the room that is needed is
not all that those have used, but the most by which their arrivals have lately outrun the ends of
anyone's requests. That is little beside brief requests, and their whole swing beside long ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from baton_proxy.fleet.engine import Engine
from baton_proxy.scheduler.tuning import FADE_SECS, MEMORY_SAMPLES, MOST_RESERVED

_WINDOW_SECS = FADE_SECS / 2  # peaks are of this window and the last
_MAX_LEVELS = 8  # clients choose priorities. Further ones count with the next that is less urgent


class Need(NamedTuple):
    """The room that a request must leave free for higher priorities."""

    slots: int
    tokens: float  # of a usual prompt

    def is_met_with(self, tokens: int, engines: Sequence[Engine]) -> bool:
        """Whether this room stays free if the engines take one more request of `tokens`."""
        if not any(engine.all_load for engine in engines):
            return True
        if all(slots := [engine.work.slots or 0 for engine in engines]):
            free = sum(max(0, most - e.all_load) for most, e in zip(slots, engines, strict=True))
            if free <= min(self.slots, int(MOST_RESERVED * sum(slots))):
                return False
        works = [engine.work for engine in engines]
        if not all(work.report and work.report.cache_tokens for work in works):
            return True
        memory = sum(work.cache_tokens for work in works)
        kept = min(self.slots * self.tokens, MOST_RESERVED * memory)
        return memory - sum(w.tokens + w.surplus_tokens for w in works) >= kept + min(tokens, kept)


class _Level(Struct):
    """The requests of one priority and of all above it."""

    running: int
    tokens: float
    peaks: list[int]  # of `lead` and `running`, in this window and in the last
    lead: int = 0  # by how many their arrivals have outrun all requests' ends
    seen_at: float = 0.0


class PriorityReservation:
    def __init__(self) -> None:
        self._levels: dict[int, _Level] = {}  # the most urgent first
        self._running: dict[int, int] = {}  # by priority, with those that wait
        self._window_ends_at = 0.0

    def note_arrival(self, priority: int, tokens: int, now: float) -> None:
        self._roll_window(now)
        if priority not in self._levels and len(self._levels) < _MAX_LEVELS:
            running = sum(count for each, count in self._running.items() if each <= priority)
            self._levels[priority] = _Level(running, tokens, peaks=[0, 0, 0, 0])
            self._levels = dict(sorted(self._levels.items()))
        self._running[priority] = self._running.get(priority, 0) + 1
        for least, level in self._levels.items():
            if priority <= least:
                level.lead, level.running, level.seen_at = level.lead + 1, level.running + 1, now
                level.tokens += (tokens - level.tokens) / MEMORY_SAMPLES
                peaks = level.peaks
                peaks[0], peaks[1] = max(peaks[0], level.lead), max(peaks[1], level.running)

    def note_end(self, priority: int) -> None:
        if left := self._running.pop(priority) - 1:
            self._running[priority] = left
        for least, level in self._levels.items():
            level.lead = max(0, level.lead - 1)
            level.running -= 1 if priority <= least else 0

    def above(self, priority: int, now: float) -> Need | None:
        """Return the room that priorities above this one need, or None if they have been idle."""
        self._roll_window(now)
        for least, level in reversed(self._levels.items()):
            if least < priority:
                lead, running = max(level.peaks[::2]), max(level.peaks[1::2])
                return Need(max(1, min(lead, running - level.running + 1)), level.tokens)
        return None

    def _roll_window(self, now: float) -> None:
        if now < self._window_ends_at:
            return
        self._window_ends_at = now + _WINDOW_SECS
        for least, level in list(self._levels.items()):
            level.peaks = [0, level.running, *level.peaks[:2]]
            if now - level.seen_at > _WINDOW_SECS:
                del self._levels[least]

"""Which of a prefill rank's addresses a load uses, and how much of it each one carries."""

import random
import threading
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import cycle, islice

from baton_connector.wire.address import Address

RETRY_SECS = 10.0

_HISTORY_WEIGHT = 0.25  # that earlier loads keep in a link's speed


class Links:
    """The relative speed of each address, and which are down. Times are passed in."""

    def __init__(self, addresses: Sequence[Address]) -> None:
        self._lock = threading.Lock()
        self._speeds = dict.fromkeys(addresses, 1.0)
        self._down: dict[Address, float] = {}  # and when each is to be tried again

    def usable(self) -> list[Address]:
        """Return those that are up, or all if none is. A faster one is likelier to come first."""
        with self._lock:
            up = [each for each in self._speeds if each not in self._down] or self._speeds
            return sorted(up, key=lambda each: random.expovariate(self._speeds[each]))

    def share_out(self, count: int) -> list[tuple[Address, float]]:
        """Return the address and the share of so many connections, the smallest share first."""
        chosen = list(islice(cycle(self.usable()), count))
        counts = Counter(chosen)
        shares = [(each, self._speeds[each] / counts[each]) for each in chosen]
        return sorted(shares, key=lambda share: share[1])

    def note_speeds(self, measured: Mapping[Address, float]) -> None:
        """Learn from one load. Only its ratios count, as other loads may have slowed them all."""
        with self._lock:
            scale = sum(self._speeds[each] for each in measured) / sum(measured.values())
            for address, speed in measured.items():
                kept = _HISTORY_WEIGHT * self._speeds[address]
                self._speeds[address] = kept + (1 - _HISTORY_WEIGHT) * speed * scale

    def note_down(self, address: Address, now: float) -> bool:
        """Keep loads off an address, if there is another. Return whether that is news."""
        with self._lock:
            if is_news := len(self._speeds) > 1 and address not in self._down:
                self._down[address] = now + RETRY_SECS
            return is_news

    def note_up(self, address: Address) -> bool:
        with self._lock:
            return self._down.pop(address, None) is not None

    def take_due(self, now: float) -> Collection[Address]:
        """Return the addresses that are down, and are to be tried again now."""
        with self._lock:
            due = {each: now + RETRY_SECS for each, at in self._down.items() if at <= now}
            self._down |= due
            return due

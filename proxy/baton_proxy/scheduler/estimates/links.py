"""Tracks the speed of KV transfers between engines, as their connectors measure it."""

import math

from baton_proxy.fleet.engine import Engine
from baton_proxy.scheduler.tuning import FADE_SECS

# The bytes and seconds of a transfer that every link is assumed to have had. It is fast, as only a
# transfer can show a link to be slower.
_FIRST_GUESS = 5e6, 0.001


class _Link:
    def __init__(self) -> None:
        self._bytes = self._secs = self._at = 0.0

    def note(self, num_bytes: float, secs: float, now: float) -> None:
        # Each sample also halves the past, so that a link which has just slowed shows it at once.
        weight = math.exp((self._at - now) / FADE_SECS) / 2
        self._bytes, self._secs = self._bytes * weight + num_bytes, self._secs * weight + secs
        self._at = now

    def bytes_per_sec(self, now: float) -> float:
        weight, (num_bytes, secs) = math.exp((self._at - now) / FADE_SECS), _FIRST_GUESS
        return (self._bytes * weight + num_bytes) / (self._secs * weight + secs)


class Links:
    """The speed between each two engines, taken as symmetric, from all transfers and fetches."""

    def __init__(self) -> None:
        self._links: dict[Engine, dict[Engine, _Link]] = {}
        self._latest: dict[Engine, _Link] = {}

    def secs(self, holder: Engine, engine: Engine, tokens: float, now: float) -> float:
        """Estimate a transfer. An unused link is as slow as the latest one of either engine."""
        if (link := self._links.get(holder, {}).get(engine)) is not None:
            speed = link.bytes_per_sec(now)
        else:
            latest = [self._latest[each] for each in (holder, engine) if each in self._latest]
            speed = min(each.bytes_per_sec(now) for each in latest or [_Link()])
        return tokens * (engine.traits.token_bytes if engine.traits else 0) / speed

    def note(self, one: Engine, other: Engine, num_bytes: float, secs: float, now: float) -> None:
        link = self._links.setdefault(one, {}).setdefault(other, _Link())
        self._links.setdefault(other, {})[one] = self._latest[one] = self._latest[other] = link
        link.note(num_bytes, secs, now)

    def forget(self, engine: Engine) -> None:
        self._latest.pop(engine, None)
        for peer in self._links.pop(engine, {}):
            self._links.get(peer, {}).pop(engine, None)

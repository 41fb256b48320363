"""Tracks the speed of KV transfers between engines, as their connectors measure it."""

from baton_proxy.fleet.engine import Engine

# Assumed before the first transfer. It is high, as only a transfer can show a link to be slower.
_FIRST_BYTES_PER_SEC = 5e9
_FIRST_SECS = 0.001  # what that assumption weighs, against the time of the transfers
_HALF_LIFE_SECS = 60.0  # so a link that was slow is tried again after some minutes


class _Link:
    def __init__(self) -> None:
        self._bytes = self._secs = self._at = 0.0

    def note(self, num_bytes: float, secs: float, now: float) -> None:
        # Each sample also halves the past, so that a link which has just slowed shows it at once.
        weight = self._weight(now) / 2
        self._bytes, self._secs = self._bytes * weight + num_bytes, self._secs * weight + secs
        self._at = now

    def bytes_per_sec(self, now: float) -> float:
        weight = self._weight(now)
        num_bytes = self._bytes * weight + _FIRST_BYTES_PER_SEC * _FIRST_SECS
        return num_bytes / (self._secs * weight + _FIRST_SECS)

    def _weight(self, now: float) -> float:
        return float(0.5 ** ((now - self._at) / _HALF_LIFE_SECS))


class Links:
    """The speed between each two engines, taken as symmetric, from all transfers and fetches."""

    def __init__(self) -> None:
        self._links: dict[Engine, dict[Engine, _Link]] = {}
        self._latest: dict[Engine, _Link] = {}

    def bytes_per_sec(self, one: Engine, other: Engine, now: float) -> float:
        """Estimate a link's speed. An unused one gets the slower of its engines' latest links."""
        if (link := self._links.get(one, {}).get(other)) is not None:
            return link.bytes_per_sec(now)
        latest = (self._latest[each] for each in (one, other) if each in self._latest)
        return min((link.bytes_per_sec(now) for link in latest), default=_FIRST_BYTES_PER_SEC)

    def note(self, one: Engine, other: Engine, num_bytes: float, secs: float, now: float) -> None:
        link = self._links.setdefault(one, {}).setdefault(other, _Link())
        self._links.setdefault(other, {})[one] = self._latest[one] = self._latest[other] = link
        link.note(num_bytes, secs, now)

    def forget(self, engine: Engine) -> None:
        self._latest.pop(engine, None)
        for peer in self._links.pop(engine, {}):
            self._links.get(peer, {}).pop(engine, None)

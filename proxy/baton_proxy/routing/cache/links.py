"""How fast KV crosses between two engines, as their connectors have measured it."""

from collections.abc import Mapping

from baton_proxy.fleet.engine import Engine

# Assumed until anything has crossed. It is high, as only a transfer can show a link to be slower.
_FIRST_BYTES_PER_SEC = 5e9
_FIRST_SECS = 0.001  # what that assumption weighs, against the time of the transfers
_HALF_LIFE_SECS = 60.0  # so a link that was slow is tried again after some minutes


class _Link:
    def __init__(self) -> None:
        self._bytes = self._secs = self._at = 0.0

    def note(self, num_bytes: float, secs: float, now: float) -> None:
        # Halved by each reading too, so that a link which has just slowed shows it at once.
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
    """Hand-overs count as well as fetches, and those of all replicas. A link is alike both ways."""

    def __init__(self) -> None:
        self._engines: dict[str, Engine] = {}  # by control address
        self._counts: dict[Engine, Mapping[str, tuple[float, float]]] = {}
        self._links: dict[Engine, dict[Engine, _Link]] = {}
        self._latest: dict[Engine, _Link] = {}

    def bytes_per_sec(self, one: Engine, other: Engine, now: float) -> float:
        """Two engines that have not met are taken to be as slow as either was last."""
        if (link := self._links.get(one, {}).get(other)) is not None:
            return link.bytes_per_sec(now)
        latest = (self._latest[each] for each in (one, other) if each in self._latest)
        return min((link.bytes_per_sec(now) for link in latest), default=_FIRST_BYTES_PER_SEC)

    def note_report(self, engine: Engine, now: float) -> None:
        if (report := engine.work.report) is None:
            return
        self._engines.update((str(address), engine) for address in report.controls)
        earlier, self._counts[engine] = self._counts.get(engine, report.links), report.links
        for address, (num_bytes, secs) in report.links.items() if earlier != report.links else ():
            old_bytes, old_secs = earlier.get(address, (0.0, 0.0))
            if num_bytes > old_bytes and secs > old_secs and (peer := self._engines.get(address)):
                link = self._links.setdefault(engine, {}).setdefault(peer, _Link())
                self._links.setdefault(peer, {})[engine] = link
                self._latest[engine] = self._latest[peer] = link
                link.note(num_bytes - old_bytes, secs - old_secs, now)

    def forget(self, engine: Engine) -> None:
        self._engines = {key: each for key, each in self._engines.items() if each is not engine}
        self._counts.pop(engine, None)
        self._latest.pop(engine, None)
        for peer in self._links.pop(engine, {}):
            self._links.get(peer, {}).pop(engine, None)

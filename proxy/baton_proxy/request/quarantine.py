"""Remembers, for a while, the requests that were found to crash engines."""

import time
from collections.abc import Callable

from baton_proxy.replicas.messages import Quarantined
from baton_proxy.replicas.peers import Peer, Peers

_MAX_ENTRIES = 4096


class Quarantine:
    def __init__(self, secs: float, peers: Peers) -> None:
        self._secs, self._peers = secs, peers
        self._until: dict[int, float] = {}  # by likeness, soonest first
        peers.on_linked.append(self._introduce)
        peers.handle(Quarantined, lambda peer, told: self._hold(told.secs))

    def add(self, likeness: int) -> None:
        self._hold(secs := {likeness: self._secs})
        for peer in self._peers.linked.values():
            peer.send(Quarantined(secs))

    def secs_left(self, likeness: Callable[[], int]) -> float:
        """Return how long a request stays refused. `likeness` is called only if any is held."""
        while self._until:
            now, (first, until) = time.monotonic(), next(iter(self._until.items()))
            if until > now:
                return self._until.get(likeness(), now) - now
            del self._until[first]
        return 0.0

    def _hold(self, secs: dict[int, float]) -> None:
        now, until = time.monotonic(), self._until
        until |= {
            key: max(now + min(each, self._secs), until.get(key, 0)) for key, each in secs.items()
        }
        self._until = dict(sorted(until.items(), key=lambda item: item[1])[-_MAX_ENTRIES:])

    def _introduce(self, peer: Peer) -> None:
        now = time.monotonic()
        peer.send(Quarantined({key: until - now for key, until in self._until.items()}))

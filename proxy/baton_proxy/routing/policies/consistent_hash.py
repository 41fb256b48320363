"""Picks the same engine for a session's id on every replica, or else the least loaded."""

from collections.abc import Sequence

import xxhash

from baton_proxy.fleet.engine import Engine
from baton_proxy.routing.policy import Demand


class Policy:
    def choose(self, engines: Sequence[Engine], demand: Demand) -> Engine:
        session_id = demand.session_id
        if not session_id:
            return min(engines, key=lambda engine: engine.all_load)
        # Rendezvous hashing: when an engine comes or goes, only its own sessions move.
        return max(engines, key=lambda e: xxhash.xxh3_64_intdigest(e.name + b" " + session_id))

"""The long-lived parts that every request uses. `app.py` builds them."""

import asyncio
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

from baton_connector.wire.watching import Watches
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.health import Health
from baton_proxy.fleet.readings import Readings
from baton_proxy.formats.headers import Headers
from baton_proxy.request.crashes import Crashes
from baton_proxy.routing.budget import RetryBudget
from baton_proxy.routing.policy import Demand
from baton_proxy.routing.quarantine import Quarantine
from baton_proxy.routing.queue import Queue
from baton_proxy.routing.router import Router
from baton_proxy.server.drain import Drain
from baton_proxy.server.keys import Keys
from baton_proxy.server.uploads import BodyMemory
from baton_proxy.settings import Settings
from baton_proxy.teams.team import Teams
from baton_proxy.telemetry.access import Record
from baton_proxy.telemetry.metrics import Metrics
from baton_proxy.telemetry.timeline import Trace
from baton_proxy.upstream.calls import Calls
from baton_proxy.upstream.connection_pool import PooledClient
from baton_proxy.upstream.releases import Releases


@dataclass(frozen=True, kw_only=True)
class Services:
    settings: Settings
    keys: Keys
    teams: Teams
    drain: Drain
    router: Router
    queue: Queue
    answering_roles: tuple[Role, ...]  # the pools that may write an answer, the preferred first
    legs: PooledClient
    calls: Calls
    leases: Releases
    watches: Watches
    health: Health
    readings: Readings
    bodies: BodyMemory
    # Held while a broken stream's transcript is read. One at a time, the first go on soonest.
    resuming: asyncio.Lock
    budget: RetryBudget
    crashes: Crashes
    quarantine: Quarantine
    metrics: Metrics
    start_trace: Callable[[str, str, Headers], Trace] | None  # by method and route
    on_record: Callable[[Record], None]
    on_verdict: Callable[[Record, bool], None]  # on its KV, and whether it had a ticket

    def answering_pool(
        self, demand: Demand, tried: Mapping[Role, Container[Engine]]
    ) -> tuple[Role, list[Engine]]:
        """The engines that might answer a request now, and the pool that they are taken from."""
        for role in self.answering_roles:
            if engines := self.router.candidates(role, demand, tried.get(role, ())):
                break
        return role, engines

    def answerers(self, demand: Demand) -> list[Engine]:
        return self.answering_pool(demand, {})[1]

"""The long-lived parts that every request uses. `app.py` builds them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from baton_proxy.fleet.engine import Role
from baton_proxy.fleet.health import Health
from baton_proxy.fleet.registry import Fleet
from baton_proxy.fleet.scraper import Scraper
from baton_proxy.formats.headers import Headers
from baton_proxy.replicas.accounts import Accounts
from baton_proxy.request.budget import RetryBudget
from baton_proxy.request.crashes import Crashes
from baton_proxy.request.quarantine import Quarantine
from baton_proxy.request.transfers import TransferOutcomes
from baton_proxy.scheduler.driver import Driver
from baton_proxy.scheduler.scheduler import Scheduler
from baton_proxy.server.drain import Drain
from baton_proxy.server.keys import Keys
from baton_proxy.server.uploads import BodyMemory
from baton_proxy.settings import Settings
from baton_proxy.teams.team import Teams
from baton_proxy.telemetry.metrics import Metrics
from baton_proxy.telemetry.status import Status
from baton_proxy.telemetry.timeline import Trace
from baton_proxy.upstream.calls import Calls
from baton_proxy.upstream.connection_pool import PooledClient
from baton_proxy.upstream.control import ControlClient


@dataclass(frozen=True, kw_only=True)
class Services:
    settings: Settings
    keys: Keys
    teams: Teams
    accounts: Accounts
    drain: Drain
    fleet: Fleet
    scheduler: Scheduler
    driver: Driver  # through which the scheduler gets its events
    transfers: TransferOutcomes
    answering_roles: tuple[Role, ...]  # the pools that may decode, the preferred first
    legs: PooledClient
    calls: Calls
    controls: ControlClient
    health: Health
    scraper: Scraper
    bodies: BodyMemory
    # Held while a broken stream's transcript is parsed. One at a time, the first resume soonest.
    resuming: asyncio.Lock
    budget: RetryBudget
    crashes: Crashes
    quarantine: Quarantine
    metrics: Metrics
    start_trace: Callable[[str, str, Headers], Trace] | None  # by method and route
    status: Status

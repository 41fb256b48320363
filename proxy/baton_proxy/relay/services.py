"""The long-lived parts that every request uses."""

from dataclasses import dataclass

from baton_connector.wire.client import LeaseClient
from baton_proxy.api.keys import Keys
from baton_proxy.fleet.engine import Role
from baton_proxy.fleet.health import Health
from baton_proxy.relay.drain import Drain
from baton_proxy.relay.leg import LegClient
from baton_proxy.routing.budget import RetryBudget
from baton_proxy.routing.quarantine import Quarantine
from baton_proxy.routing.router import Router
from baton_proxy.settings import Settings
from baton_proxy.telemetry.metrics import Metrics


@dataclass(frozen=True)
class Services:
    settings: Settings
    keys: Keys
    router: Router
    legs: LegClient
    leases: LeaseClient
    metrics: Metrics
    health: Health
    budget: RetryBudget
    quarantine: Quarantine
    drain: Drain

    @property
    def answering_roles(self) -> tuple[Role, ...]:
        """The pools that may write an answer, in order of preference."""
        return (Role.DECODE,) if self.settings.no_prefill_fallback else (Role.DECODE, Role.PREFILL)

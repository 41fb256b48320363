"""The long-lived parts that every request uses."""

from dataclasses import dataclass

from baton_connector.wire.client import LeaseClient
from baton_proxy.api.keys import Keys
from baton_proxy.relay.leg import LegClient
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

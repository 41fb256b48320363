"""The long-lived parts that every request uses."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import cached_property

from baton_connector.wire.client import LeaseClient
from baton_proxy.api.keys import Keys
from baton_proxy.fleet.calls import Calls
from baton_proxy.fleet.engine import Engine, Role, tls_context
from baton_proxy.fleet.health import Health
from baton_proxy.fleet.readings import Readings
from baton_proxy.relay.asking import Asking
from baton_proxy.relay.client import PooledClient
from baton_proxy.relay.drain import Drain
from baton_proxy.relay.leg import Headers, LegClient
from baton_proxy.routing.budget import RetryBudget
from baton_proxy.routing.policy import Demand
from baton_proxy.routing.quarantine import Quarantine
from baton_proxy.routing.queue import Queue
from baton_proxy.routing.router import Router
from baton_proxy.settings import Settings
from baton_proxy.telemetry.access import Record
from baton_proxy.telemetry.metrics import Metrics
from baton_proxy.telemetry.timeline import Trace


@dataclass(frozen=True)
class Services:
    settings: Settings
    keys: Keys
    router: Router
    legs: LegClient
    leases: LeaseClient
    metrics: Metrics
    drain: Drain = field(default_factory=Drain)
    budget: RetryBudget = field(default_factory=RetryBudget)
    # Apart from the legs', so that those are never sent on a connection that a call has spoilt.
    asking_client: LegClient = field(default_factory=PooledClient)
    start_trace: Callable[[str, str, Headers], Trace] | None = None  # by method and route
    on_record: Callable[[Record], None] = lambda record: None

    @cached_property
    def calls(self) -> Calls:
        tls = tls_context(self.settings.engine_ca_file)
        return Calls(self.keys.for_engines, tls, self.asking.probe)

    @cached_property
    def health(self) -> Health:
        interval_secs = self.settings.health_check_interval_secs
        stall_secs = self.settings.stall_secs
        return Health(self.calls, interval_secs, stall_secs, self.legs.cut, self.readings.read)

    @cached_property
    def asking(self) -> Asking:
        return Asking(self.asking_client, self.keys.for_engines)

    @cached_property
    def readings(self) -> Readings:
        return Readings(self.router.fleet, self.calls, self.asking.metrics, self.router.note_report)

    @cached_property
    def queue(self) -> Queue:
        settings, running = self.settings, self.router.running
        sheds = not settings.no_load_shedding
        queue = Queue(settings.queue_size, settings.queue_timeout_secs, running, sheds)
        self.router.on_room = queue.wake
        self.metrics.queued.set_function(queue.__len__)
        self.metrics.queued_for = lambda role: len(queue) * (role is self.router.lacks_room)
        return queue

    @cached_property
    def quarantine(self) -> Quarantine:
        return Quarantine(self.settings.quarantine_secs)

    @cached_property
    def answering_roles(self) -> tuple[Role, ...]:
        """The pools that may write an answer, in order of preference."""
        return (Role.DECODE,) if self.settings.no_prefill_fallback else (Role.DECODE, Role.PREFILL)

    def answerers(self, demand: Demand, tried: Container[Engine] = ()) -> list[Engine]:
        """The engines that might answer a request now."""
        for role in self.answering_roles:
            if engines := self.router.candidates(role, demand, tried):
                return engines
        return []

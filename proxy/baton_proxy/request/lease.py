"""Tracks the lease on one attempt's KV, and releases it if the decode engine does not."""

import time
from itertools import product

from msgspec import Raw

from baton_connector.wire.address import Address
from baton_connector.wire.ticket import LeaseOf, lease_of, new_lease_id
from baton_proxy.fleet.engine import Engine
from baton_proxy.formats.tickets import Prefilled
from baton_proxy.formats.usage import CacheCounts, cache_counts
from baton_proxy.request.services import Services
from baton_proxy.upstream.control import ControlClient


class Lease:
    """A prefill engine's hold on the KV blocks behind a ticket.

    The proxy chooses the id, so it can release a lease whose ticket never came. An early lease has
    another id: if it is withdrawn, the decode engine's release of it must not end the next.
    """

    def __init__(self, engine: Engine, is_early: bool) -> None:
        self.id = new_lease_id()
        self.early_id = new_lease_id() if is_early else None
        self._ids = [self.id, self.early_id] if self.early_id else [self.id]  # that may be held
        self.engine = engine
        self.ticket: Prefilled | None = None
        self.ticket_at = 0.0
        self.counts: CacheCounts | None = None  # the prefill engine's, which the client is told
        self.is_lent = False  # a decode engine may still load its KV
        self._is_taken = False
        self._is_seen_through = False
        self._addresses: list[Address] | None = None  # once its ticket has come

    def see_through(self) -> bool:
        """Return whether the leg should outlive its client, to learn the engine's control port."""
        control = self.engine.control
        if not (control.is_known or control.is_being_learnt):
            control.is_being_learnt = self._is_seen_through = True
        return self._is_seen_through

    def note_no_ticket(self) -> None:
        self.engine.note_ticket(has_ticket=False)
        self._addresses = []

    def lend_early(self, kv_transfer_params: bytes) -> None:
        if ticket := lease_of(kv_transfer_params):
            self.counts = CacheCounts(ticket.cached_tokens)  # until the prefill leg is answered
        self._lend(Prefilled(Raw(kv_transfer_params)))

    def keeps_early_ticket(self, ticket: LeaseOf | None) -> bool:
        """Return whether the early ticket still holds. A released lease has no final `ticket`."""
        return ticket is None or ticket.lease_id == self.early_id

    def lend(self, answer: Prefilled, ticket: LeaseOf | None) -> None:
        """Take the ticket from the prefill leg's answer. An early one that is lent stays in use."""
        self.counts, self.ticket_at = cache_counts(answer.usage or {}), time.monotonic()
        if not answer.has_ticket:
            return
        address = Address(ticket.host, ticket.port) if ticket else None
        self.engine.note_ticket(True, address)
        # Another connector's ticket has no address of ours; its lease has to expire.
        self._addresses = [address] if address else []
        self._ids = [ticket.lease_id if ticket and ticket.lease_id == self.early_id else self.id]
        if not self.is_lent:
            self._lend(answer)

    def end_loan(self) -> None:
        if self.is_lent:
            self.is_lent = False
            self.engine.leases -= 1

    def note_taken(self, services: Services) -> None:
        """Record that the decode engine has given output, and so is done with the KV.

        It has released the lease too, unless it could not read the ticket or trust its address.
        """
        self._is_taken = True
        self.end_loan()
        for address, lease_id in product(self._addresses or (), self._ids):
            services.controls.release_soon(address, lease_id)

    def close(self, services: Services) -> None:
        self.end_loan()
        control = self.engine.control
        if self._is_seen_through:
            control.is_being_learnt = False
        if control.orphans and control.is_known:
            release_orphans(self.engine, services.controls)
        if self._is_taken:
            return
        if self._addresses is None and not control.is_known:
            control.orphans.extend(self._ids)
        addresses = self._addresses
        if addresses is None:
            addresses = _controls_behind(self.engine)
        for address, lease_id in product(addresses, self._ids):
            services.controls.release(address, lease_id)
        if addresses:
            services.metrics.releases.inc()

    def _lend(self, ticket: Prefilled) -> None:
        self.ticket, self.ticket_at, self.is_lent = ticket, time.monotonic(), True
        self.engine.leases += 1


def release_orphans(engine: Engine, controls: ControlClient) -> None:
    control = engine.control
    while control.is_known and control.orphans:
        lease_id = control.orphans.pop()
        for address in _controls_behind(engine):
            controls.release_soon(address, lease_id)


def _controls_behind(engine: Engine) -> list[Address]:
    """Return where a lease without a ticket may be. Some routes ignore the choice of a rank."""
    return [*{address for each in engine.port_mates for address in each.control.addresses}]

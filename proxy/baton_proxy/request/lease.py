"""A prefill engine's hold on one attempt's KV, as far as the proxy answers for it."""

import time

from baton_connector.wire.address import Address
from baton_connector.wire.ticket import control_address, new_lease_id
from baton_proxy.fleet.engine import Engine
from baton_proxy.formats import loose_json
from baton_proxy.formats.tickets import Prefilled
from baton_proxy.formats.usage import CacheCounts
from baton_proxy.request.services import Services
from baton_proxy.upstream.releases import Releases


class Lease:
    """The proxy makes up its id, so it can release one whose ticket never came."""

    def __init__(self, engine: Engine) -> None:
        self.id = new_lease_id()
        self.engine = engine
        self.ticket: Prefilled | None = None
        self.ticket_at = 0.0
        self.counts: CacheCounts | None = None  # the prefill engine's, which the client is told
        self.is_lent = False  # KV may still be read under it
        self._is_taken = False
        self._is_seen_through = False
        self._addresses: list[Address] | None = None  # once its ticket has come

    def see_through(self) -> bool:
        """Whether its leg goes on without its client, to learn where leases are released."""
        control = self.engine.control
        if not (control.is_known or control.is_being_learnt):
            control.is_being_learnt = self._is_seen_through = True
        return self._is_seen_through

    def note_no_ticket(self) -> None:
        self.engine.note_ticket(b"", None)
        self._addresses = []

    def lend(self, ticket: Prefilled, counts: CacheCounts) -> None:
        address = control_address(loose_json.decode(ticket.kv_transfer_params))
        self.engine.note_ticket(bytes(ticket.kv_transfer_params), address)
        self.ticket, self.ticket_at, self.counts = ticket, time.monotonic(), counts
        # Another connector's ticket has no address of ours; its lease has to expire.
        self._addresses = [address] if address else []
        self.is_lent = True
        self.engine.leases += 1

    def note_taken(self, services: Services) -> None:
        """The decode engine has given output, so it is done with the KV.

        It has released the lease too, unless it could not read the ticket or trust its address.
        """
        self._is_taken = True
        self._end_loan()
        for address in self._addresses or ():
            services.leases.release_soon(address, self.id)

    def settle(self, services: Services) -> None:
        self._end_loan()
        control = self.engine.control
        if self._is_seen_through:
            control.is_being_learnt = False
        if control.orphans and control.is_known:
            release_orphans(self.engine, services.leases)
        if self._is_taken:
            return
        if self._addresses is None and not control.is_known:
            control.orphans.append(self.id)
        addresses = self._addresses
        if addresses is None:  # any of the engine's data-parallel ranks may hold it
            addresses = list(control.addresses)
        for address in addresses:
            services.leases.release(address, self.id)
        if addresses:
            services.metrics.releases.inc()

    def _end_loan(self) -> None:
        if self.is_lent:
            self.is_lent = False
            self.engine.leases -= 1


def release_orphans(engine: Engine, leases: Releases) -> None:
    control = engine.control
    while control.is_known and control.orphans:
        lease_id = control.orphans.pop()
        for address in control.addresses:
            leases.release_soon(address, lease_id)

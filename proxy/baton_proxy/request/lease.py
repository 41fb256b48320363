"""A prefill engine's hold on one attempt's KV, as far as the proxy answers for it."""

import time

from baton_connector.wire.address import Address
from baton_connector.wire.ticket import control_address, new_lease_id
from baton_proxy.fleet.engine import Engine
from baton_proxy.formats import loose_json
from baton_proxy.formats.tickets import Prefilled
from baton_proxy.formats.usage import CacheCounts
from baton_proxy.request.services import Services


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
        self._addresses: list[Address] | None = None  # once its ticket has come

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
        if self._is_taken:
            return
        addresses = self._addresses
        if addresses is None:  # any of the engine's data-parallel ranks may hold it
            addresses = list(self.engine.control_addresses)
        for address in addresses:
            services.leases.release(address, self.id)
        if addresses:
            services.metrics.releases.inc()

    def _end_loan(self) -> None:
        if self.is_lent:
            self.is_lent = False
            self.engine.leases -= 1

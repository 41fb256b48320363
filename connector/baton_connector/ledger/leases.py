"""The leases of a prefill engine, as their one owner sees them: the scheduler side.

    (unknown) --open--> live --release or expiry--> ended
        |               ^  |                          ^
        |               renew                         |
        +------------------release--------------------+

Every `Open` is followed by exactly one `Close`. The ranks learn of both through the step metadata.
"""

from collections import OrderedDict
from dataclasses import dataclass

from baton_connector.ledger.recent import RecentIds


@dataclass(frozen=True)
class Open:
    lease_id: str
    request_id: str
    digest: str
    block_ids: tuple[tuple[int, ...], ...]  # for each cache group, in prompt order
    num_tokens: int = 0  # of the prompt, whose KV those blocks hold


@dataclass(frozen=True)
class Close:
    lease_id: str
    expired: bool


class Leases:
    def __init__(self, lease_secs: float) -> None:
        self._lease_secs = lease_secs
        # Every lease lasts equally long, so the order of last renewal is the order of expiry.
        self._expiry: OrderedDict[str, float] = OrderedDict()
        self._ended = RecentIds()
        self._orders: list[Open | Close] = []

    def __len__(self) -> int:
        return len(self._expiry)

    def open(self, lease: Open, now: float) -> bool:
        """Start a lease, unless its id is in use or was released before the prefill ended."""
        if lease.lease_id in self._expiry or lease.lease_id in self._ended:
            return False
        self._expiry[lease.lease_id] = now + self._lease_secs
        self._orders.append(lease)
        return True

    def renew(self, lease_id: str, now: float) -> None:
        if lease_id in self._expiry:
            self._expiry[lease_id] = now + self._lease_secs
            self._expiry.move_to_end(lease_id)

    def release(self, lease_id: str) -> None:
        self._end(lease_id, expired=False)

    def take_orders(self, now: float) -> list[Open | Close]:
        """Expire what is due, and return what the ranks have not been told yet, in order."""
        while self._expiry:
            lease_id, expiry = next(iter(self._expiry.items()))
            if expiry > now:
                break
            self._end(lease_id, expired=True)
        orders, self._orders = self._orders, []
        return orders

    def _end(self, lease_id: str, expired: bool) -> None:
        self._ended.add(lease_id)
        if self._expiry.pop(lease_id, None) is not None:
            self._orders.append(Close(lease_id, expired))

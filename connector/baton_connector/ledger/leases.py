"""The leases of a prefill engine, as their one owner sees them: the scheduler side.

    (unknown) --begin--> early --open--> live --release or expiry--> ended
        |                  |              ^                            ^
        +------------------|-----open-----+                            |
        |                  +-----------release or withdraw-------------+
        +-----------------------------release--------------------------+

An early lease pins nothing and does not expire: its blocks are those of a request that still runs.
Every lease that the ranks have heard of ends with exactly one `Close`. They hear through the step
metadata.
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
    is_of_cache: bool = False  # a cached prefix: vLLM has no request, so the connector frees it


@dataclass(frozen=True)
class Grow:
    """Extends an early lease: `final_tokens` have final KV once this order's step has run."""

    lease: Open  # with the blocks that it has so far
    final_tokens: int


@dataclass(frozen=True)
class Close:
    lease_id: str
    expired: bool


Order = Open | Grow | Close


class Leases:
    def __init__(self, lease_secs: float) -> None:
        self._lease_secs = lease_secs
        # Every lease lasts equally long, so the order of last renewal is the order of expiry.
        self._expiry: OrderedDict[str, float] = OrderedDict()
        self._early: dict[str, str] = {}  # the request's id, by lease id
        self._ended = RecentIds()
        self._orders: list[Order] = []

    def __len__(self) -> int:
        return len(self._expiry)

    def begin(self, lease: Open) -> bool:
        """Start an early lease, unless its id is in use or was released."""
        if not self._is_free(lease.lease_id):
            return False
        self._early[lease.lease_id] = lease.request_id
        self._orders.append(Grow(lease, 0))
        return True

    def grow(self, lease: Open, final_tokens: int) -> None:
        if lease.lease_id in self._early:
            self._orders.append(Grow(lease, final_tokens))

    def withdraw(self, lease_id: str) -> bool:
        """End a lease if it is still early, as its request is about to lose its blocks."""
        if is_early := lease_id in self._early:
            self._end(lease_id, expired=False)
        return is_early

    def open(self, lease: Open, now: float) -> bool:
        """Start a lease, unless its id is another's or was released before the prefill ended."""
        if self._early.get(lease.lease_id) == lease.request_id:
            del self._early[lease.lease_id]
        if not self._is_free(lease.lease_id):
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

    def take_orders(self, now: float) -> list[Order]:
        """Expire what is due, and return what the ranks have not been told yet, in order."""
        while self._expiry:
            lease_id, expiry = next(iter(self._expiry.items()))
            if expiry > now:
                break
            self._end(lease_id, expired=True)
        orders, self._orders = self._orders, []
        return orders

    def _is_free(self, lease_id: str) -> bool:
        return not (lease_id in self._expiry or lease_id in self._early or lease_id in self._ended)

    def _end(self, lease_id: str, expired: bool) -> None:
        self._ended.add(lease_id)
        was_early = self._early.pop(lease_id, None) is not None
        if self._expiry.pop(lease_id, None) is not None or was_early:
            self._orders.append(Close(lease_id, expired))

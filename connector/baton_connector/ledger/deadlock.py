"""Ends the deadlock of engines that both lend and load KV.

Two of them can each be full of leases whose tickets queue on the other, and both would renew for
ever. A ticket that merely waits behind other work is no deadlock, however long that takes. So an
engine gives its tickets up only after its own leases have kept its queue from moving for a whole
lease time: it has had nothing to compute, or its next request would not fit beside them.
"""

from collections.abc import Iterable, Sequence

from baton_connector.layout.groups import NULL_BLOCK, Group
from baton_connector.ledger.leases import Close, Open, Order


class LeaseDeadlock:
    def __init__(self, groups: Sequence[Group], num_blocks: int, limit_secs: float) -> None:
        self._groups, self._limit_secs = groups, limit_secs
        self._room = num_blocks - 1  # one is the null block
        self._leased: dict[str, set[int]] = {}
        self._most_tokens = 0  # of the requests that the scheduler has looked at in this step
        self._since: float | None = None

    def note_lookup(self, num_tokens: int) -> None:
        self._most_tokens = max(self._most_tokens, num_tokens)

    def is_over_limit(
        self, orders: Iterable[Order], has_tickets: bool, is_working: bool, now: float
    ) -> bool:
        """Whether to give up tickets now. Call it each step; `is_working` includes loading."""
        for order in orders:
            if isinstance(order, Open):
                blocks = {block for table in order.block_ids for block in table}
                self._leased[order.lease_id] = blocks - {NULL_BLOCK}
            elif isinstance(order, Close) and order.lease_id in self._leased:
                del self._leased[order.lease_id]
                self._since = None
        tokens, self._most_tokens = self._most_tokens, 0
        if not (has_tickets and self._leased) or (is_working and self._fits(tokens)):
            self._since = None
            return False
        self._since = now if self._since is None else self._since
        return now - self._since >= self._limit_secs

    def _fits(self, num_tokens: int) -> bool:
        needed = sum(group.num_blocks(num_tokens) for group in self._groups)
        if needed + sum(map(len, self._leased.values())) <= self._room:
            return True
        return needed + len(set[int]().union(*self._leased.values())) <= self._room  # some share

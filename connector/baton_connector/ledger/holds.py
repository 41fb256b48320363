"""The leases of a prefill engine, as one rank sees them.

    (unknown) --open--> open --close--> draining --last read ends--> reported
        |                ^
        +--grow--> early-+--close--> (gone)

Reporting a request makes vLLM free its blocks, so it happens exactly once, and never during a read.
An early lease's blocks are freed unasked, so its reads must have ended before the step goes on.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from baton_connector.ledger.leases import Grow, Open
from baton_connector.ledger.recent import RecentIds

Connection = TypeVar("Connection", bound=Hashable)


@dataclass
class _Hold(Generic[Connection]):
    lease: Open
    connections: set[Connection] = field(default_factory=set)
    draining: bool = False
    is_early: bool = False
    final_tokens: int = 0


class Holds(Generic[Connection]):
    def __init__(self) -> None:
        self._open: dict[str, _Hold[Connection]] = {}
        self._reading: dict[Connection, _Hold[Connection]] = {}
        self._computing: list[Grow] = []  # in the step that runs now
        self._closed = RecentIds()
        self._finished: set[str] = set()

    @property
    def has_reads(self) -> bool:
        return bool(self._reading)

    @property
    def is_computing(self) -> bool:
        return bool(self._computing)

    @property
    def has_cut_early_reads(self) -> bool:
        """Whether a read is still in progress under an early lease that has closed."""
        return any(hold.is_early and hold.draining for hold in self._reading.values())

    def knows(self, lease_id: str, may_be_early: bool) -> bool:
        """Whether the lease can be read or refused now. If not, its order may be on its way."""
        hold = self._open.get(lease_id)
        return (may_be_early or not hold.is_early) if hold else lease_id in self._closed

    def grow(self, order: Grow) -> None:
        self._open.setdefault(order.lease.lease_id, _Hold(order.lease, is_early=True))
        self._computing.append(order)

    def end_step(self) -> None:
        """Mark the KV that the last step has computed as final."""
        for order in self._computing:
            if (hold := self._open.get(order.lease.lease_id)) and hold.is_early:
                hold.lease, hold.final_tokens = order.lease, order.final_tokens
        self._computing.clear()

    def open(self, lease: Open) -> None:
        hold = self._open.setdefault(lease.lease_id, _Hold(lease))
        hold.lease, hold.is_early, hold.final_tokens = lease, False, lease.num_tokens

    def close(self, lease_id: str) -> list[Connection]:
        """Admit no more reads, and return the connections that must be cut."""
        hold = self._open.pop(lease_id, None)
        if hold is None:
            return []
        self._closed.add(lease_id)
        hold.draining = True
        self._finish_if_drained(hold)
        return list(hold.connections)

    def begin_read(self, lease_id: str, connection: Connection, may_be_early: bool) -> Open | None:
        """Return the lease if it is open. Its blocks then stay put until `end_read`."""
        hold = self._open.get(lease_id)
        if hold is None or (hold.is_early and not may_be_early):
            return None
        hold.connections.add(connection)
        self._reading[connection] = hold
        return hold.lease

    def progress(self, connection: Connection) -> tuple[Open, int]:
        """Return the lease that a connection reads, and how many of its tokens have final KV."""
        hold = self._reading[connection]
        return hold.lease, hold.final_tokens

    def end_read(self, connection: Connection) -> None:
        hold = self._reading.pop(connection)
        hold.connections.remove(connection)
        self._finish_if_drained(hold)

    def take_finished(self) -> set[str]:
        """Return the ids of the requests whose blocks this rank is done with."""
        finished, self._finished = self._finished, set()
        return finished

    def _finish_if_drained(self, hold: _Hold[Connection]) -> None:
        if hold.draining and not (hold.connections or hold.is_early):
            self._finished.add(hold.lease.request_id)

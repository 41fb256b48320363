"""The leases of a prefill engine, as one rank sees them.

    (unknown) --open--> open --close--> draining --last reader leaves--> reported

Reporting a request makes vLLM free its blocks, so it happens exactly once, and never during a read.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from baton_connector.ledger.leases import Open
from baton_connector.ledger.recent import RecentIds

Reader = TypeVar("Reader", bound=Hashable)


@dataclass
class _Hold(Generic[Reader]):
    lease: Open
    readers: set[Reader] = field(default_factory=set)
    draining: bool = False


class Holds(Generic[Reader]):
    def __init__(self) -> None:
        self._open: dict[str, _Hold[Reader]] = {}
        self._reading: dict[Reader, _Hold[Reader]] = {}
        self._closed = RecentIds()
        self._finished: set[str] = set()

    @property
    def has_readers(self) -> bool:
        return bool(self._reading)

    def knows(self, lease_id: str) -> bool:
        """False while a lease's `Open` may still be on its way from the scheduler."""
        return lease_id in self._open or lease_id in self._closed

    def open(self, lease: Open) -> None:
        self._open[lease.lease_id] = _Hold(lease)

    def close(self, lease_id: str) -> list[Reader]:
        """Admit no more readers, and return those that must be cut."""
        hold = self._open.pop(lease_id, None)
        if hold is None:
            return []
        self._closed.add(lease_id)
        hold.draining = True
        self._finish_if_drained(hold)
        return list(hold.readers)

    def begin_read(self, lease_id: str, reader: Reader) -> Open | None:
        """Return the lease if it is open. Its blocks then stay put until `end_read`."""
        hold = self._open.get(lease_id)
        if hold is None:
            return None
        hold.readers.add(reader)
        self._reading[reader] = hold
        return hold.lease

    def end_read(self, reader: Reader) -> None:
        hold = self._reading.pop(reader)
        hold.readers.remove(reader)
        self._finish_if_drained(hold)

    def take_finished(self) -> set[str]:
        """The ids of the requests whose blocks this rank is done with."""
        finished, self._finished = self._finished, set()
        return finished

    def _finish_if_drained(self, hold: _Hold[Reader]) -> None:
        if hold.draining and not hold.readers:
            self._finished.add(hold.lease.request_id)

"""Holds the control addresses at which a prefill engine's leases are released."""

from collections import deque
from collections.abc import Iterable

from baton_connector.wire.address import Address

_MAX_ADDRESSES = 64
_MAX_ORPHANS = 1024


class Control:
    def __init__(self) -> None:
        self.addresses: dict[Address, None] = {}  # oldest first
        self.is_known = False  # for the current process, which may have no control port
        self.is_being_learnt = False  # from a leg whose client has left
        self.orphans: deque[str] = deque(maxlen=_MAX_ORPHANS)  # leases abandoned meanwhile

    def learn(self, addresses: Iterable[Address]) -> None:
        self.is_known = True
        for address in addresses:
            self.addresses.pop(address, None)
            self.addresses[address] = None
            if len(self.addresses) > _MAX_ADDRESSES:
                del self.addresses[next(iter(self.addresses))]

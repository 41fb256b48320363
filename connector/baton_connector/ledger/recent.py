"""A bounded set of ids."""

from collections import OrderedDict


class RecentIds:
    """Holds the last `capacity` ids added. It is bounded because peers choose what goes in."""

    def __init__(self, capacity: int = 1 << 16) -> None:
        self._capacity = capacity
        self._ids: OrderedDict[str, None] = OrderedDict()

    def __contains__(self, lease_id: str) -> bool:
        return lease_id in self._ids

    def add(self, lease_id: str) -> None:
        self._ids[lease_id] = None
        if len(self._ids) > self._capacity:
            self._ids.popitem(last=False)

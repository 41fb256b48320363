"""A simulated engine's KV memory, which keeps blocks as vLLM's does."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence


class BlockCache:
    """Running requests hold their blocks. The others are evicted, least recently used first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.held: Counter[Hashable] = Counter()
        self._free: OrderedDict[Hashable, None] = OrderedDict()

    def prefix(self, blocks: Sequence[Hashable]) -> int:
        """Count the leading blocks that are cached."""
        held, free = self.held, self._free
        misses = (at for at, block in enumerate(blocks) if block not in free and block not in held)
        return next(misses, len(blocks))

    def has_room(self, blocks: Sequence[Hashable]) -> bool:
        if not self.held or len(self.held) + len(blocks) <= self.capacity:
            return True
        return len(self.held.keys() | blocks) <= self.capacity

    def touch(self, blocks: Sequence[Hashable]) -> None:
        self.hold(blocks)
        self.release(blocks)

    def hold(self, blocks: Sequence[Hashable]) -> None:
        self.held.update(blocks)
        for block in blocks:
            self._free.pop(block, None)
        while self._free and len(self._free) + len(self.held) > self.capacity:
            self._free.popitem(last=False)

    def release(self, blocks: Sequence[Hashable]) -> None:
        for block in reversed(blocks):  # so that a prompt's end is evicted first
            if users := self.held.pop(block) - 1:
                self.held[block] = users
            else:
                self._free[block] = None

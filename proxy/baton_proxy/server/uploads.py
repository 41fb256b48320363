"""Bounds the memory that all request bodies take together, by making uploads wait.

An upload is charged for what has arrived, so one that trickles holds little. It may take more only
while all the rest of it would fit too. The last to have taken any can therefore always finish, and
half-read bodies never block each other for good.
"""

import asyncio
from collections import Counter
from collections.abc import Hashable

from baton_proxy.formats import errors

FREE_BYTES = 64 << 10  # the server reads this much of any body without being asked
_MAX_WAITING = 1024  # each holds up to a read of its socket meanwhile
_LOOK_SECS = 0.1
# Of what a client has or wants, one part in so many stays free, for others and for smaller bodies.
_SPARE_PARTS = 4


class BodyMemory:
    def __init__(self, total_bytes: int) -> None:
        self.total_bytes = self.free_bytes = total_bytes
        self.waiting = 0
        self.by_client: Counter[Hashable] = Counter()


class Upload:
    """One body's part of the memory, until its request ends."""

    def __init__(self, memory: BodyMemory, client: Hashable, most_bytes: int) -> None:
        self._memory, self._client, self._most_bytes = memory, client, most_bytes
        self._held_bytes = 0

    @property
    def fits(self) -> bool:
        memory, rest = self._memory, self._most_bytes - self._held_bytes
        return rest + (memory.by_client[self._client] + rest) // _SPARE_PARTS <= memory.free_bytes

    async def wait(self) -> None:
        memory = self._memory
        if memory.waiting >= _MAX_WAITING and not self._held_bytes:
            raise errors.overloaded(1, "uploads")
        memory.waiting += 1
        try:
            while not self.fits:  # noqa: ASYNC110
                await asyncio.sleep(_LOOK_SECS)
        finally:
            memory.waiting -= 1

    def hold(self, num_bytes: int) -> None:
        """Set the total number of bytes that this upload holds."""
        memory, more = self._memory, num_bytes - self._held_bytes
        self._held_bytes = num_bytes
        memory.free_bytes -= more
        memory.by_client[self._client] += more
        if not memory.by_client[self._client]:
            del memory.by_client[self._client]

"""What a prefill rank may send for a read: all of its lease, or the parts that are final."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from baton_connector.layout.groups import Group
from baton_connector.layout.pages import Selection
from baton_connector.layout.parts import Positions, grain_tokens, part_of
from baton_connector.ledger.leases import Open
from baton_connector.memory.base import KVMemory, Reading
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import Read


class Part(NamedTuple):
    selection: Selection
    num_bytes: int
    is_last: bool


class Parts:
    """Queues the parts of one read that are ready to be sent. Not thread-safe."""

    def __init__(
        self, read: Read, groups: Sequence[Group], memory: KVMemory, reading: Reading
    ) -> None:
        self.reading = reading
        self._read, self._groups, self._memory = read, groups, memory
        self._ready: deque[Part | TransferError] = deque()
        self._num_tokens = 0  # that the parts so far cover
        self._is_over = False

    @property
    def has_next(self) -> bool:
        return bool(self._ready)

    def advance(self, lease: Open, final_tokens: int) -> None:
        """Queue what has become final. The engine's thread calls it before its next copy."""
        try:
            if not self._is_over and (part := self._next(lease, final_tokens)):
                self.reading.add(part.selection)
                self._ready.append(part)
                self._num_tokens, self._is_over = part.selection.num_tokens, part.is_last
        except TransferError as error:
            self._ready.append(error)
            self._is_over = True

    def take(self) -> Part | TransferError | None:
        return self._ready.popleft() if self._ready else None

    def _next(self, lease: Open, final_tokens: int) -> Part | None:
        read = self._read
        _check(read, lease)
        if not read.follows:
            whole = Selection(read.pieces, _blocks(read.positions, lease), read.num_tokens)
            return Part(whole, self._memory.measure(whole), is_last=True)
        if len(self._groups) != len(read.positions) or not read.num_tokens:
            raise TransferError(Reason.MALFORMED, "this read cannot be cut into parts")
        if not (is_last := final_tokens == read.num_tokens):
            final_tokens -= final_tokens % grain_tokens(self._groups, self._memory.pages.values())
        if not (tokens := range(self._num_tokens, final_tokens)):
            return None
        positions, skipped = part_of(read.positions, self._groups, tokens, read.num_tokens)
        part = Selection(read.pieces, _blocks(positions, lease), final_tokens, skipped)
        num_bytes = self._memory.measure(part)
        return Part(part, num_bytes, is_last) if num_bytes or is_last else None


def _check(read: Read, lease: Open) -> None:
    if read.digest != lease.digest:
        raise TransferError(Reason.OTHER_PROMPT, "the lease holds the KV of another prompt")
    if read.num_tokens != lease.num_tokens:  # or it could ask for the rest of the last block
        raise TransferError(
            Reason.OTHER_PROMPT,
            f"the lease holds the cache after {lease.num_tokens} tokens, not {read.num_tokens}; "
            "ask the prefill engine for one token, and end the prompt with text",
        )
    if len(read.positions) != len(lease.block_ids):
        raise TransferError(Reason.MALFORMED, "the read and the lease differ in cache groups")


def _blocks(positions: Positions, lease: Open) -> list[Sequence[int]]:
    """Map prompt positions to block ids. A peer names no ids, so it cannot leave its lease."""
    block_ids: list[Sequence[int]] = []
    for (start, stop), held in zip(positions, lease.block_ids, strict=True):
        if not start <= stop <= len(held):
            raise TransferError(
                Reason.MALFORMED, f"blocks {start} to {stop} lie outside a lease of {len(held)}"
            )
        block_ids.append(held[start:stop])
    return block_ids

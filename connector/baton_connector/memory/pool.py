"""The host memory that KV passes through on its way to or from a device."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from baton_connector.layout.groups import Group, Kind
from baton_connector.layout.pages import Pages
from baton_connector.transport.chunks import Chunk

PAGE_BYTES = mmap.PAGESIZE
# Between two steps the network can fill or empty the pool once, and no more. These keep up with
# 25 Gbit/s over a decode step of 50 ms, and over a GPU's forward pass of 170 ms.
_MIN_POOL_BYTES, _MAX_POOL_BYTES = 160 << 20, 512 << 20


@dataclass(frozen=True)
class Run:
    """Adjacent bytes of one layer's buffer, within one block. It can be sliced like a buffer."""

    layer: str
    span: range

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, part: slice) -> "Run":
        return Run(self.layer, self.span[part])


class Move(NamedTuple):
    run: Run
    host: memoryview


class Slot(NamedTuple):
    """The pool's pages that hold one chunk."""

    pages: range
    moves: list[Move]
    chunk: Chunk  # the moves' host ends, as one buffer if there is no gap between them
    num_bytes: int

    @property
    def runs(self) -> list[Run]:
        return [move.run for move in self.moves]


class Pool:
    """Hands out host memory for chunks. Not thread-safe.

    Each run starts on a page, and all pages are faulted in up front, because RBLN's runtime copies
    through a bounce buffer to any other address.
    """

    def __init__(self, num_bytes: int) -> None:
        self._is_taken = bytearray(num_bytes // PAGE_BYTES)
        self.num_bytes = len(self._is_taken) * PAGE_BYTES
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
        self.memory = memoryview(mmap.mmap(-1, self.num_bytes, flags))

    @property
    def taken_bytes(self) -> int:
        return self._is_taken.count(1) * PAGE_BYTES

    def take(self, runs: Sequence[Run]) -> Slot | None:
        """Reserve a slot, or return None if there is no room now. The runs must fit the pool."""
        sizes = [_num_pages(len(run)) * PAGE_BYTES for run in runs]
        if sum(sizes) > self.num_bytes:  # many short runs, in a pool of a few MiB
            sizes = [len(run) for run in runs]
        count = _num_pages(sum(sizes))
        first = self._is_taken.find(bytes(count))
        if first < 0:
            return None
        self._is_taken[first : first + count] = b"\1" * count
        starts = accumulate(sizes[:-1], initial=first * PAGE_BYTES)
        moves = [
            Move(run, self.memory[start : start + len(run)])
            for run, start in zip(runs, starts, strict=True)
        ]
        num_bytes = sum(map(len, runs))
        # A network thread waits for the GIL after each buffer, and a GPU's chunk has many runs.
        if sum(sizes[:-1]) + len(runs[-1]) == num_bytes:
            chunk = [self.memory[first * PAGE_BYTES :][:num_bytes]]
        else:
            chunk = [move.host for move in moves]
        return Slot(range(first, first + count), moves, chunk, num_bytes)

    def give_back(self, slot: Slot) -> None:
        self._is_taken[slot.pages.start : slot.pages.stop] = bytes(len(slot.pages))


def pool_bytes(chunk_tokens: int, groups: Sequence[Group], layers: Sequence[Pages]) -> int:
    """Return the pool's default size: the KV of two forward passes, within limits."""
    made_bytes = 0
    for pages in layers:
        group, page_bytes = groups[pages.info.group], pages.info.num_heads * pages.info.head_bytes
        is_state = group.kind is Kind.STATE
        made_bytes += page_bytes if is_state else page_bytes * chunk_tokens // group.block_size
    # A quarter more, for what page alignment leaves unused.
    return min(max(2 * made_bytes * 5 // 4, _MIN_POOL_BYTES), _MAX_POOL_BYTES)


def _num_pages(num_bytes: int) -> int:
    return -(-num_bytes // PAGE_BYTES)

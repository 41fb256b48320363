"""The host memory that KV passes through on its way to or from a device."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from baton_connector.transport.chunks import Chunk

PAGE_BYTES = mmap.PAGESIZE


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
    num_bytes: int

    @property
    def runs(self) -> list[Run]:
        return [move.run for move in self.moves]

    @property
    def chunk(self) -> Chunk:
        return [move.host for move in self.moves]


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
        return Slot(range(first, first + count), moves, sum(map(len, runs)))

    def give_back(self, slot: Slot) -> None:
        self._is_taken[slot.pages.start : slot.pages.stop] = bytes(len(slot.pages))


def _num_pages(num_bytes: int) -> int:
    return -(-num_bytes // PAGE_BYTES)

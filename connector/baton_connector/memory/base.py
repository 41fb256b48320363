"""What the sender and the receiver need from a KV cache, wherever it lives."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator

from baton_connector.layout.pages import Pages, Selection, measure
from baton_connector.transport.chunks import Chunk

Chunks = Generator[Chunk, None, None]


class Reading:
    """One read of several selections, its parts, which become final one after another."""

    def __init__(self, memory: "KVMemory", chunk_bytes: int) -> None:
        self._memory, self._chunk_bytes = memory, chunk_bytes

    def add(self, part: Selection) -> None:
        """From now on, the part may be read ahead."""

    def chunks(self, part: Selection) -> Chunks:
        """As `KVMemory.read`, for each part in the order of their adding."""
        return self._memory.read(part, self._chunk_bytes)

    def stop(self) -> None:
        """Read no more ahead, and fail whoever waits for that."""


class KVMemory(ABC):
    """Network threads, several at once, read and write it. The engine's thread `pump`s it."""

    needs_pumping = True

    def __init__(self, layers: Iterable[Pages]) -> None:
        self.pages = {pages.info.name: pages for pages in layers}
        self.layers = tuple(pages.info for pages in self.pages.values())

    def measure(self, selection: Selection) -> int:
        """The selection's size in bytes. Raises `TransferError` unless this rank holds it all."""
        return measure(selection, self.pages)

    @abstractmethod
    def read(self, selection: Selection, chunk_bytes: int) -> Chunks:
        """Yield the selection's bytes. A chunk is valid until the next is asked for.

        Once the generator has ended or is closed, the cache is no longer touched.
        """

    @abstractmethod
    def write(self, selection: Selection, chunk_bytes: int) -> Chunks:
        """Yield buffers to fill. Asking for the next chunk says that the last one is right.

        Once the generator ends, all the bytes are in the cache. Once it is closed, no more follow.
        """

    @contextlib.contextmanager
    def read_parts(self, chunk_bytes: int) -> Iterator[Reading]:
        yield Reading(self, chunk_bytes)

    def write_parts(self, parts: Iterable[Selection], chunk_bytes: int) -> Chunks:
        """As `write`, for each part in turn. A part is asked for once the last one is right."""
        for part in parts:
            yield from self.write(part, chunk_bytes)

    @abstractmethod
    def erase_unchecked(self, selection: Selection) -> None:
        """After a failed `write`, leave no byte in the cache whose checksum has not passed.

        A recompute rewrites only the prompt's own slots, while attention kernels also read the
        next few and weigh them by 0. A NaN there would spoil every later user of the block.
        """

    def erase(self, selection: Selection) -> None:
        """Zero whole blocks, on the engine's thread. A memory that is staged must replace this."""
        self.erase_unchecked(selection)

    def limit_stall(self, secs: float) -> None:  # noqa: B027
        """From now on, one step's copies may hold the engine's thread for so long."""

    def pump(self, ends_step: bool) -> None:  # noqa: B027
        """Do the copies that only the engine's own thread may do."""

    def close(self) -> None:  # noqa: B027
        """Fail the reads and writes that wait for a `pump`."""

    def _ranges(self, selection: Selection) -> Iterator[tuple[str, int, int]]:
        for piece in selection.pieces:
            pages = self.pages[piece.layer]
            block_ids = selection.block_ids[pages.info.group]
            skipped = selection.skipped_in(pages.info.group)
            for start, stop in pages.ranges(piece, block_ids, selection.num_tokens, skipped):
                yield piece.layer, start, stop

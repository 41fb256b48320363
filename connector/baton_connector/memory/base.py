"""What the sender and the receiver need from a KV cache, wherever it lives."""

import contextlib
import sys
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
        """Add a part, which may be read ahead from now on."""

    def chunks(self, part: Selection) -> Chunks:
        """Yield a part's bytes as `KVMemory.read` does. Ask for parts in the order of `add`."""
        return self._memory.read(part, self._chunk_bytes)

    def stop(self) -> None:
        """Stop reading ahead, and fail any call that waits for it."""


class KVMemory(ABC):
    """A rank's KV cache. Network threads read and write it, and the engine's thread `pump`s it."""

    needs_pumping = True
    room_bytes = sys.maxsize  # for the chunks that are on their way

    def __init__(self, layers: Iterable[Pages]) -> None:
        self.pages = {pages.info.name: pages for pages in layers}
        self.layers = tuple(pages.info for pages in self.pages.values())

    def measure(self, selection: Selection) -> int:
        """Return the selection's size in bytes. Raises `TransferError` if the rank lacks any."""
        return measure(selection, self.pages)

    @abstractmethod
    def read(self, selection: Selection, chunk_bytes: int) -> Chunks:
        """Yield the selection's bytes. A chunk is valid until the next is asked for.

        Once the generator has ended or is closed, the cache is no longer touched.
        """

    @abstractmethod
    def write(self, selection: Selection, chunk_bytes: int) -> Chunks:
        """Yield buffers to fill. Asking for the next chunk says the last one is verified.

        Once the generator ends, all the bytes are in the cache. Once it is closed, no more follow.
        """

    @contextlib.contextmanager
    def read_parts(self, chunk_bytes: int) -> Iterator[Reading]:
        yield Reading(self, chunk_bytes)

    def write_parts(self, parts: Iterable[Selection], chunk_bytes: int) -> Chunks:
        """`write` each part in turn. The next part is asked for once the last is verified."""
        for part in parts:
            yield from self.write(part, chunk_bytes)

    @abstractmethod
    def erase_unchecked(self, selection: Selection) -> None:
        """After a failed `write`, leave no byte in the cache that has not passed its check.

        A recompute rewrites only the prompt's own slots, while attention kernels also read the
        next few and weigh them by 0. A NaN there would spoil every later user of the block.
        """

    def erase(self, selection: Selection) -> None:
        """Zero whole blocks, on the engine's thread. A memory that is staged must replace this."""
        self.erase_unchecked(selection)

    def note_load_ended(self) -> None:  # noqa: B027
        """Hear that all the writes of one load have ended, so that a request can now go on."""

    def limit_stall(self, secs: float) -> None:  # noqa: B027
        """Limit how long one step's copies may hold the engine's thread."""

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

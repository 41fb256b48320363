"""A cache in host memory, which sockets read and write in place."""

from collections.abc import Iterator, Sequence

from baton_connector.layout.pages import Pages, Selection
from baton_connector.memory.base import Chunks, KVMemory
from baton_connector.transport.chunks import cut_into_chunks


class HostMemory(KVMemory):
    needs_pumping = False

    def __init__(self, layers: Sequence[tuple[Pages, memoryview]]) -> None:
        """Each layer comes with the flat byte buffer that its offsets count from."""
        super().__init__(pages for pages, _ in layers)
        self._buffers = {pages.info.name: buffer for pages, buffer in layers}

    def read(self, selection: Selection, chunk_bytes: int) -> Chunks:
        return cut_into_chunks(self._views(selection), chunk_bytes)

    def write(self, selection: Selection, chunk_bytes: int) -> Chunks:
        return cut_into_chunks(self._views(selection), chunk_bytes)

    def erase_unchecked(self, selection: Selection) -> None:
        for view in self._views(selection):
            view[:] = bytes(len(view))

    def _views(self, selection: Selection) -> Iterator[memoryview]:
        for layer, start, stop in self._ranges(selection):
            yield self._buffers[layer][start:stop]

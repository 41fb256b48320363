"""A cache in host memory, which sockets read and write in place."""

from collections.abc import Iterator, Sequence

from baton_connector.layout.pages import Pages, Selection, measure
from baton_connector.transport.chunks import Chunk, cut_into_chunks


class HostMemory:
    def __init__(self, layers: Sequence[tuple[Pages, memoryview]]) -> None:
        """Each layer comes with the flat byte buffer that its offsets count from."""
        self.layers = tuple(pages.info for pages, _ in layers)
        self._pages = {pages.info.name: pages for pages, _ in layers}
        self._buffers = {pages.info.name: buffer for pages, buffer in layers}

    def measure(self, selection: Selection) -> int:
        return measure(selection, self._pages)

    def read(self, selection: Selection, chunk_bytes: int) -> Iterator[Chunk]:
        return cut_into_chunks(self._views(selection), chunk_bytes)

    def write(self, selection: Selection, chunk_bytes: int) -> Iterator[Chunk]:
        return cut_into_chunks(self._views(selection), chunk_bytes)

    def _views(self, selection: Selection) -> Iterator[memoryview]:
        for piece in selection.pieces:
            pages, buffer = self._pages[piece.layer], self._buffers[piece.layer]
            for start, stop in pages.ranges(piece, selection.block_ids[pages.info.group]):
                yield buffer[start:stop]

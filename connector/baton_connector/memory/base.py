"""What the sender and the receiver need from a KV cache, wherever it lives."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from baton_connector.layout.pages import Selection
from baton_connector.transport.chunks import Chunk
from baton_connector.wire.messages import LayerInfo


class KVMemory(Protocol):
    """Called from network threads, several at once."""

    @property
    def layers(self) -> Sequence[LayerInfo]: ...

    def measure(self, selection: Selection) -> int:
        """The selection's size in bytes. Raises `TransferError` unless this rank holds it all."""

    def read(self, selection: Selection, chunk_bytes: int) -> Iterator[Chunk]:
        """Yield the selection's bytes. A chunk is valid until the next is asked for."""

    def write(self, selection: Selection, chunk_bytes: int) -> Iterator[Chunk]:
        """Yield buffers to fill. Asking for the next chunk says that the last one is right.

        Once the iterator ends, all the bytes are in the cache.
        """

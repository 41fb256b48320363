"""A byte stream cut into chunks, each of which is checked before the next is taken.

A `Session` encrypts them. In a ring, and on TCP without encryption, each has a checksum instead:

    | chunk 0 | xxh3-64 | chunk 1 | xxh3-64 | ... | last chunk, maybe shorter | xxh3-64 |

A tag or a checksum also covers the read's nonce and the chunk's number, so intact bytes from
another read, or from another place in this one, fail too.
"""

from collections.abc import Generator, Iterable, Sequence
from typing import Protocol, TypeVar

import xxhash

from baton_connector.wire.failure import Reason, TransferError

# Small enough to be still in the processor's cache when it is checked.
CHUNK_BYTES = 1 << 20

Chunk = list[memoryview]

_Bytes = TypeVar("_Bytes", bound="_Sliceable")


class _Sliceable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self: _Bytes, part: slice, /) -> _Bytes: ...


class Link(Protocol):
    """A TCP connection, or a ring beside one. Each `send` meets one `receive_into` of its size."""

    def send(self, buffers: Sequence[memoryview]) -> None: ...

    def receive_into(self, buffers: Sequence[memoryview]) -> None: ...


class Carrier(Protocol):
    """Takes the chunks of the read that `nonce` names from one end to the other."""

    def send_chunks(self, chunks: Iterable[Chunk], nonce: bytes) -> None: ...

    def receive_chunks(self, chunks: Iterable[Chunk], nonce: bytes) -> None:
        """Fill each chunk, and check it where it lies before asking for the next."""


def cut_into_chunks(
    buffers: Iterable[_Bytes], chunk_bytes: int
) -> Generator[list[_Bytes], None, None]:
    """Regroup buffers into chunks of `chunk_bytes`, so that both ends cut at the same places."""
    chunk: list[_Bytes] = []
    room = chunk_bytes
    for buffer in buffers:
        while len(buffer) >= room:
            yield [*chunk, buffer[:room]]
            buffer, chunk, room = buffer[room:], [], chunk_bytes
        if len(buffer):
            chunk.append(buffer)
            room -= len(buffer)
    if chunk:
        yield chunk


def place_of(nonce: bytes, number: int) -> bytes:
    return nonce + number.to_bytes(8, "big")


def damaged(number: int) -> TransferError:
    return TransferError(Reason.CHECKSUM, f"chunk {number} was damaged or changed on its way")


class Checksummed:
    """Carries chunks as they are, and finds accidental damage."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def send_chunks(self, chunks: Iterable[Chunk], nonce: bytes) -> None:
        for number, chunk in enumerate(chunks):
            self._link.send([*chunk, memoryview(_checksum(chunk, nonce, number))])

    def receive_chunks(self, chunks: Iterable[Chunk], nonce: bytes) -> None:
        expected = bytearray(8)
        for number, chunk in enumerate(chunks):
            self._link.receive_into([*chunk, memoryview(expected)])
            if _checksum(chunk, nonce, number) != expected:
                raise damaged(number)


def _checksum(chunk: Chunk, nonce: bytes, number: int) -> bytes:
    state = xxhash.xxh3_64(place_of(nonce, number))
    for buffer in chunk:
        state.update(buffer)
    return state.digest()

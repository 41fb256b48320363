"""Keeps what a client has been sent. Almost no stream needs it, so it is not parsed until then."""

import zlib
from collections.abc import Iterator

from baton_proxy.formats.events import split_events

# Packing costs CPU time, so it is done in larger lots, or never, while memory is cheap.
_LEAST_LOOSE_BYTES, _MOST_LOOSE_BYTES = 8 << 10, 32 << 10
_ALL_LOOSE_BYTES = 32 << 20  # shared among the process's streams, within those bounds
_MAX_PACKED_BYTES = 4 << 20  # events repeat themselves, so this is some 300,000 tokens
_LAST_EVENTS = 64


class Transcript(list[bytes]):
    """A list of the latest pieces sent; older ones are compressed. A buffer would be recopied."""

    __slots__ = ("_loose_bytes", "_packed", "_packed_bytes", "is_whole")
    _alive = 0

    def __init__(self) -> None:
        Transcript._alive += 1
        self.is_whole = True
        self._loose_bytes = 0
        self._packed: list[bytes] = []
        self._packed_bytes = 0

    def __del__(self) -> None:
        Transcript._alive -= 1

    def add(self, events: bytes) -> None:
        self.append(events)
        self._loose_bytes = size = self._loose_bytes + len(events)
        if size > _LEAST_LOOSE_BYTES and (
            size > _MOST_LOOSE_BYTES or size * Transcript._alive > _ALL_LOOSE_BYTES
        ):
            self._pack()

    def take(self) -> Iterator[bytes]:
        """Yield the events added since the last call, and forget them."""
        while self._packed:
            yield from split_events(zlib.decompress(self._packed.pop(0)))
        yield from split_events(self._take_loose())

    def last_events(self) -> list[bytes]:
        """Return the last few events that `take` would yield, without consuming them."""
        newest = b"".join(self[-_LAST_EVENTS:])
        if len(self) < _LAST_EVENTS and self._packed:
            newest = zlib.decompress(self._packed[-1]) + newest
        return split_events(newest)[-_LAST_EVENTS:]

    def _pack(self) -> None:
        if events := self._take_loose():
            self._packed.append(zlib.compress(events, 1))
            self._packed_bytes += len(self._packed[-1])
        if self._packed_bytes > _MAX_PACKED_BYTES:
            self.is_whole = False
            self._packed.clear()

    def _take_loose(self) -> bytes:
        events = b"".join(self) if self.is_whole else b""
        self.clear()
        self._loose_bytes = 0
        return events

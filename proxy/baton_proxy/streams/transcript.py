"""Keeps what a client has been sent. Almost no stream needs it, so it is not parsed until then."""

import zlib
from collections.abc import Iterator

from baton_proxy.streams.dialect import split_events

_LOOSE_BYTES = 32 << 10
_MAX_PACKED_BYTES = 4 << 20  # events repeat themselves, so this is some 300,000 tokens


class Transcript:
    def __init__(self) -> None:
        self.is_whole = True
        self._loose: list[bytes] = []
        self._loose_bytes = 0
        self._packed: list[bytes] = []
        self._packed_bytes = 0

    def add(self, events: bytes) -> None:
        if not self.is_whole:
            return
        self._loose.append(events)
        self._loose_bytes += len(events)
        if self._loose_bytes > _LOOSE_BYTES:
            self._packed.append(zlib.compress(self._take_loose(), 1))
            self._packed_bytes += len(self._packed[-1])
            if self._packed_bytes > _MAX_PACKED_BYTES:
                self.is_whole = False
                self._packed.clear()

    def take(self) -> Iterator[bytes]:
        """The events added since the last call."""
        while self._packed:
            yield from split_events(zlib.decompress(self._packed.pop(0)))
        yield from split_events(self._take_loose())

    def _take_loose(self) -> bytes:
        events, self._loose, self._loose_bytes = b"".join(self._loose), [], 0
        return events

"""Undoes the compression of an answer, piece by piece. Its errors are `ValueError`."""

import zlib

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_MAX_PIECE_BYTES = 64 << 20


class Inflater:
    def __init__(self, encodings: list[str]) -> None:
        if encodings not in (["gzip"], ["x-gzip"], ["deflate"]):
            raise ValueError(f"it is encoded with {', '.join(encodings)}")
        self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._has_begun = False

    def feed(self, data: bytes) -> bytes:
        plain = b""
        while data:
            if self._stream.eof:  # gzip allows one member after another
                self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                plain += self._stream.decompress(data, _MAX_PIECE_BYTES)
            except zlib.error as error:
                raise ValueError(str(error)) from None
            if len(plain) >= _MAX_PIECE_BYTES:
                raise ValueError(f"one piece of it inflates to over {_MAX_PIECE_BYTES} bytes")
            self._has_begun, data = True, self._stream.unused_data
        return plain

    def finish(self) -> None:
        if self._has_begun and not self._stream.eof:
            raise ValueError("its compressed body is cut short")

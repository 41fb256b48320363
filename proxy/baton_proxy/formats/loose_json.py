"""Reads and writes JSON as Python and vLLM do: with NaN, Infinity and lone surrogates.

msgspec refuses those, but it is several times faster, so it gets the first try at reading.
"""

import json
from typing import Any

import msgspec

NOT_STRICT = (msgspec.DecodeError, UnicodeError)


def decode(data: bytes | msgspec.Raw, default: Any = None) -> Any:
    """Parse `data`, or return `default` if it is not JSON at all."""
    try:
        return msgspec.json.decode(data)
    except NOT_STRICT:
        pass
    try:
        return json.loads(bytes(data))
    except ValueError:
        return default


def encode(value: object) -> bytes:
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="backslashreplace")  # which writes a surrogate as JSON would

"""Splits and parses server-sent events."""

import re
from typing import Any

from baton_proxy.formats import loose_json

Json = dict[str, Any]

EVENT_END = b"\n\n"  # as vLLM writes it, and as `streams/framing.py` makes it
ANY_EVENT_END = re.compile(rb"\n[\r\n]|\r\r")  # a gateway may end lines with CRLF or CR
MAX_EVENT_BYTES = 64 << 20
DONE = b"data: [DONE]\n\n"
_DATA = re.compile(rb"^data: ?(.*)", re.MULTILINE)


def split_events(data: bytes) -> list[bytes]:
    *events, rest = data.split(EVENT_END)
    return [event + EVENT_END for event in events] + ([rest] if rest else [])


def parse_event(event: bytes) -> Json | None:
    """Return an event's JSON object, or None for a comment, `[DONE]` or any other data."""
    data = _DATA.search(event)
    value = loose_json.decode(data[1]) if data and data[1].startswith(b"{") else None
    return value if isinstance(value, dict) else None

"""Recognises an event that differs from the one before only in its text and token ids.

Comparing the rest takes a fraction of the time that searching the event does.
"""

import re

from baton_connector.wire.output import MARK
from baton_proxy.formats.events import EVENT_END

ID_BYTES = b"0123456789,"
_TEXT = re.compile(rb'("(?:content|text|reasoning\w*|thinking)": ?)"[^"\\]*(?=")')
_IDS = re.compile(rb'"token_ids": ?\[|' + MARK)

# A head, a middle and a tail. They fit: the head, a quote, any text without quotes, the middle, any
# `ID_BYTES`, and the tail. Last comes what the client gets after the text, or None if it gets all
# as it came. A plain tuple is the quickest to unpack.
EventTemplate = tuple[bytes | None, bytes, bytes, bytes | None]
NO_TEMPLATE: EventTemplate = None, EVENT_END, b"", None  # which nothing fits


def template_of(event: bytes, passed: bytes) -> EventTemplate:
    """Build the template of one ordinary event, given what its client got for it."""
    text = _TEXT.search(event) if event.count(EVENT_END) == 1 else None
    if text is None or not passed.startswith(event[: text.end()]):
        return NO_TEMPLATE
    ids = _IDS.search(event, text.end())
    ids_at = ids.end() if ids else -len(EVENT_END)
    head, middle, tail = event[: text.end(1)], event[text.end() : ids_at], event[ids_at:]
    return head, middle, tail.lstrip(ID_BYTES), None if passed == event else passed[text.end() :]

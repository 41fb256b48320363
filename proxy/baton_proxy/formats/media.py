"""Finds the media in a request's messages, without parsing a body that has none of interest."""

import re
from collections.abc import Iterator
from typing import Any

from baton_proxy.formats import errors, loose_json
from baton_proxy.formats.body import Body, first_byte
from baton_proxy.formats.shape import FEW_VALUES
from baton_proxy.loop.pacing import Steps

EMBEDS = ("image_embeds", "audio_embeds", "video_embeds")

_MEDIA = re.compile("image|audio|video")
_NO_MESSAGES = ("tools", "prompt", "response_format", "structured_outputs", "output_config")
_HOLDERS = ("content", "output")  # of parts
_PIECE_BYTES, _OVERLAP_BYTES = 64 << 10, 128
_ESCAPED_LETTER = re.compile(rb"\\u00([4-7][0-9a-fA-F])")


def fields_naming(body: Body, word: bytes) -> Steps[dict[str, Any]]:
    """Parse and return the fields that may hold media and have a string that ends with `word`."""
    found = {}
    for key, raw in body.fields.items():
        if key in _NO_MESSAGES or first_byte(raw) not in (b"[", b"{"):
            continue
        data = memoryview(raw)
        if (yield from _spells(data, word + b'"')) and (yield from _may_hold_media(data)):
            if body.is_vast(key):
                raise errors.too_many(FEW_VALUES, f"values beside media with `{word.decode()}`")
            found[key] = loose_json.decode(raw)
            yield
    return found


def parts_in(value: object, is_part: bool = False) -> Iterator[dict[str, Any]]:
    """Yield the media parts of messages in any route's shape. Tool arguments are skipped."""
    if isinstance(value, list):
        for item in value:
            yield from parts_in(item, is_part)
    elif isinstance(value, dict):
        if is_part and _MEDIA.search(" ".join([str(value.get("type")), *value])):
            yield value
        for holder in _HOLDERS:
            yield from parts_in(value.get(holder), is_part=True)


def _may_hold_media(data: memoryview) -> Steps[bool]:
    for word in (b'"image', b'"audio', b'"video', b'"input_image', b'"input_audio'):
        if (yield from _spells(data, word)):
            return True
    return False


def _spells(data: memoryview, word: bytes) -> Steps[bool]:
    """Return whether `data` contains `word`, even with its letters written as JSON escapes."""
    for at in range(0, len(data), _PIECE_BYTES):
        if at:
            yield
        piece = bytes(data[at : at + _PIECE_BYTES + _OVERLAP_BYTES])
        if b"\\u00" in piece:
            piece = _ESCAPED_LETTER.sub(lambda found: bytes.fromhex(found[1].decode()), piece)
        if word in piece:
            return True
    return False

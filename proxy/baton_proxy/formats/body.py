"""Holds a request body as its top-level keys and their raw JSON.

No schema of ours stands between a client and vLLM: values are never parsed unless a decision needs
one, and they reach the engine byte for byte, in the client's order.
"""

import codecs
import copy
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from baton_proxy.formats import errors, loose_json, shape
from baton_proxy.formats.shape import FEW_VALUES, MAX_NESTING
from baton_proxy.loop.pacing import Steps, at_once

TICKET_KEY = "kv_transfer_params"

# The key in every spelling: any letter case, and each character plain or as a JSON escape.
_TICKET_SPELLING = re.compile(
    "".join(rf"(?:{c}|\\u00(?:{ord(c):x}|{ord(c.upper()):x}))" for c in TICKET_KEY).encode(),
    re.IGNORECASE,
)
_SPELLING_BYTES = len(TICKET_KEY) * len(r"\u0000")
_QUICK_BYTES, _PIECE_BYTES = 1 << 10, 64 << 10
# What the model reads or must follow. A tool's schema may well have a property of that name.
PROMPT_KEYS = ("messages", "input", "prompt", "system", "instructions", "documents", "tools")
_CONTENT_KEYS = {*PROMPT_KEYS, "response_format", "structured_outputs", "text", "output_config"}
_ANY_SIZE_KEYS = {*PROMPT_KEYS, TICKET_KEY}
_ESCAPES_PER_VALUE = 24  # take about as long to parse
_SETTING_BYTES = 16 << 10  # any other field is left unparsed beyond this

_FORM_MODEL_START = b'; name="model"\r\n'
_FORM_MODEL = re.compile(rb"(?:[^\r\n]+\r\n)*\r\n([^\r\n]*)\r\n")
_OTHER_CHARSET = re.compile(rb'charset\*?\s*=(?!\s*"?utf-8)', re.IGNORECASE)
_TRUE_WORDS = ("1", "on", "t", "true", "y", "yes")

_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode


def first_byte(value: Raw) -> bytes:
    """Return a JSON value's first byte, which tells its type without parsing it."""
    return bytes(memoryview(value)[:1])


class Body:
    __slots__ = ("_has_many_values", "_vast_keys", "fields", "is_large", "num_bytes")
    SMALL_BYTES = 16 << 10  # a larger body lets streams pass between the steps that handle it

    fields: dict[str, Raw]
    is_large: bool
    num_bytes: int
    _vast_keys: tuple[str, ...]  # of the prompt's fields, those with too many values to parse

    def __init__(self, data: bytes) -> None:
        at_once(self._read(data))

    @staticmethod
    def in_steps(data: bytes) -> Steps["Body"]:
        return Body.__new__(Body)._read(data)

    def value(self, key: str) -> Any:
        """Parse and return one field, or None if it is absent.

        It stays `Raw` if it cannot be read, as only the engine can judge that, or if parsing it
        would hold up every stream.
        """
        if (raw := self.fields.get(key)) is None:
            return None
        if len(raw) > _SETTING_BYTES and (key not in _ANY_SIZE_KEYS or key in self._vast_keys):
            return raw
        return loose_json.decode(raw, default=raw)

    def is_vast(self, key: str) -> bool:
        """Return whether parsing a field would hold up every stream."""
        return key in self._vast_keys or (self._has_many_values and key not in PROMPT_KEYS)

    def is_true(self, key: str) -> bool:
        """Return whether a field is true. Like vLLM, it accepts 1 and "yes"."""
        value = self.value(key)
        return value.lower() in _TRUE_WORDS if isinstance(value, str) else bool(value == 1)

    def model(self) -> str | None:
        model = self.value("model")
        return model if isinstance(model, str) else None

    def changed(self, changes: Mapping[str, object], drop: Iterable[str] = ()) -> "Body":
        body = self.only(key for key in self.fields if key not in drop)
        body.fields.update((key, _raw(value)) for key, value in changes.items())
        return body

    def only(self, keys: Iterable[str]) -> "Body":
        body = copy.copy(self)
        body.fields = {key: self.fields[key] for key in keys}
        return body

    def splice(self, changes: Mapping[str, object], drop: Iterable[str] = ()) -> bytes:
        fields = {**self.fields, **changes}
        for key in drop:
            fields.pop(key, None)
        return msgspec.json.encode(fields)

    def _read(self, data: bytes) -> Steps["Body"]:
        self.num_bytes, self._vast_keys, values = len(data), (), 0
        self.is_large = len(data) > self.SMALL_BYTES
        if not data.startswith(b'{"') or data[2:3] == b"\0":
            data = _as_utf8(data)
        if is_measured := not shape.is_plainly_small(data):
            values = yield from shape.count_values(data)
        self._has_many_values = values > FEW_VALUES
        try:
            self.fields = _decode_object(data)
        except loose_json.NOT_STRICT as error:
            self.fields = yield from _read_as_vllm_does(data, values, str(error))
        if len(self.fields) > shape.MAX_FIELDS:
            raise shape.too_many_fields()
        if is_measured:
            yield
        for key, raw in list(self.fields.items()):
            # A client's ticket could pin memory, or name an address for an engine to dial.
            if key.lower() == TICKET_KEY:
                del self.fields[key]
            elif key not in _CONTENT_KEYS and memoryview(raw)[0] in b"[{":
                yield from self._screen(key, raw)
        if is_measured:
            yield from self._find_vast_keys(values > FEW_VALUES)
        return self

    def _screen(self, key: str, raw: Raw) -> Steps[None]:
        """Remove the tickets inside a field.

        Keys are compared decoded, and what holds one is written anew, so neither an escape nor a
        repeated key gets through.
        """
        if (yield from _spells_ticket(memoryview(raw))):
            if len(raw) > _PIECE_BYTES:
                raise errors.bad_request(f"A field over 64 KiB may not hold {TICKET_KEY}.")
            self.fields[key] = _raw(_loads(bytes(raw), object_hook=_without_ticket))

    def _find_vast_keys(self, has_many_values: bool) -> Steps[None]:
        work, keys = 0, self.fields.keys() & PROMPT_KEYS
        for key in sorted(keys, key=lambda key: len(self.fields[key])):
            if len(raw := self.fields[key]) <= _SETTING_BYTES:
                continue
            if work <= FEW_VALUES and has_many_values:
                work += yield from shape.count_values(bytes(raw), is_body=False)
            if work <= FEW_VALUES and len(raw) > FEW_VALUES * _ESCAPES_PER_VALUE:
                yield
                work += bytes(raw).count(b"\\") // _ESCAPES_PER_VALUE
            if work > FEW_VALUES:
                self._vast_keys += (key,)


class Form(Body):
    """A multipart upload, or no body at all. It passes as it is, and shows no fields."""

    __slots__ = ("_data",)

    def __init__(self, data: bytes, content_type: bytes) -> None:
        at_once(self._take(data, content_type))

    @staticmethod
    def checked_in_steps(data: bytes, content_type: bytes) -> Steps[Body]:
        return Form.__new__(Form)._take(data, content_type)

    def model(self) -> str | None:
        at = self._data.find(_FORM_MODEL_START)
        start = at + len(_FORM_MODEL_START)
        found = _FORM_MODEL.match(self._data, start, start + _SETTING_BYTES) if at >= 0 else None
        return found[1].decode(errors="replace") if found else None

    def splice(self, changes: Mapping[str, object], drop: Iterable[str] = ()) -> bytes:
        return self._data

    def _take(self, data: bytes, content_type: bytes) -> Steps[Body]:
        is_multipart = content_type.lower().startswith(b"multipart/form-data")
        if data and (not is_multipart or _OTHER_CHARSET.search(content_type)):
            raise errors.bad_request("This route takes multipart/form-data, in UTF-8.")
        # Anywhere: vLLM reads `vllm_xargs` as JSON, and a part's name has spellings of its own.
        if (yield from _spells_ticket(memoryview(data))):
            raise errors.bad_request(f"A form may not hold {TICKET_KEY}.")
        self.fields, self._data, self.num_bytes, self._vast_keys = {}, data, len(data), ()
        self.is_large = len(data) > self.SMALL_BYTES
        return self


def _as_utf8(data: bytes) -> bytes:
    """Convert a body to plain UTF-8. vLLM also accepts a byte-order mark, UTF-16 and UTF-32."""
    if (encoding := json.detect_encoding(data)).startswith("utf-8"):
        return data.removeprefix(codecs.BOM_UTF8)
    try:
        return data.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
    except UnicodeError as error:
        raise _unreadable(error) from None


def _read_as_vllm_does(data: bytes, values: int, flaw: str) -> Steps[dict[str, Raw]]:
    """Parse a body with Python's parser, which accepts NaN, Infinity and unpaired surrogates."""
    if values > FEW_VALUES:
        raise errors.too_many(FEW_VALUES, f"values, and is not strict JSON ({flaw})") from None
    yield
    value = _loads(data) if data else None
    if not isinstance(value, dict):
        raise errors.not_an_object(value)
    if len(value) > shape.MAX_FIELDS:
        raise shape.too_many_fields()
    fields = {}
    for key, item in value.items():
        yield
        fields[key.encode(errors="replace").decode()] = _raw(item)
    return fields


def _loads(data: bytes, **options: Any) -> Any:
    try:
        return json.loads(data.decode(errors="surrogatepass"), **options)
    except json.JSONDecodeError as error:
        raise errors.broken_json(error) from None
    except RecursionError:
        raise errors.too_deep(MAX_NESTING) from None
    except ValueError as error:  # not Unicode, or a number of thousands of digits
        raise _unreadable(error) from None


def _unreadable(error: ValueError) -> errors.ApiError:
    return errors.bad_request(f"The request body cannot be read as JSON: {error}")


def _raw(value: object) -> Raw:
    try:
        return Raw(loose_json.encode(value))
    except RecursionError:
        raise errors.too_deep(MAX_NESTING) from None


def _spells_ticket(data: memoryview) -> Steps[bool]:
    for at in range(0, len(data), _PIECE_BYTES):
        if len(data) > _QUICK_BYTES:
            yield
        piece = bytes(data[at : at + _PIECE_BYTES + _SPELLING_BYTES])
        if b"\\u00" in piece:  # without an escape, an upload is spared the slow search
            if _TICKET_SPELLING.search(piece):
                return True
        elif TICKET_KEY.encode() in piece.lower():
            return True
    return False


def _without_ticket(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key.lower() != TICKET_KEY}

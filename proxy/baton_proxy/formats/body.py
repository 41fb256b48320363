"""A request body as its top-level keys and their raw JSON.

No schema of ours stands between a client and vLLM: values are never parsed unless a decision needs
one, and they reach the engine byte for byte, in the client's order.
"""

import codecs
import copy
import json
import re
from array import array
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Raw

from baton_proxy.formats import errors, loose_json

TICKET_KEY = "kv_transfer_params"
MAX_NESTING = 256

# The key in every spelling: any letter case, and each character plain or as a JSON escape.
_TICKET_SPELLING = re.compile(
    "".join(rf"(?:{c}|\\u00(?:{ord(c):x}|{ord(c.upper()):x}))" for c in TICKET_KEY).encode(),
    re.IGNORECASE,
)
# What the model reads or must follow. A tool's schema may well have a property of that name.
PROMPT_KEYS = ("messages", "input", "prompt", "system", "instructions", "documents", "tools")
_CONTENT_KEYS = {*PROMPT_KEYS, "response_format", "structured_outputs", "text", "output_config"}

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes
_FORM_MODEL = re.compile(rb'; name="model"\r\n(?:[^\r\n]+\r\n)*\r\n([^\r\n]*)\r\n')
_OTHER_CHARSET = re.compile(rb'charset\*?\s*=(?!\s*"?utf-8)', re.IGNORECASE)

_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode


def first_byte(value: Raw) -> bytes:
    """Tells a JSON value's type without parsing it."""
    return bytes(memoryview(value)[:1])


class Body:
    __slots__ = ("fields", "num_bytes")

    def __init__(self, data: bytes) -> None:
        self.num_bytes = len(data)
        try:
            self.fields = _decode_object(data.removeprefix(codecs.BOM_UTF8))
        except loose_json.NOT_STRICT:
            self.fields = _read_as_vllm_does(data)
        except RecursionError:
            raise errors.too_deep(MAX_NESTING) from None
        for key, raw in list(self.fields.items()):
            if memoryview(raw)[0] in b"[{" or key.lower() == TICKET_KEY:
                self._screen(key, raw)

    def value(self, key: str) -> Any:
        """One field, parsed. None if it is absent."""
        raw = self.fields.get(key)
        # What cannot be read stays raw: only the engine can judge it.
        return None if raw is None else loose_json.decode(raw, default=raw)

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

    def _screen(self, key: str, raw: Raw) -> None:
        """Apply the nesting limit, and remove a client's tickets.

        One could pin memory, or name an address for an engine to dial. Keys are compared decoded,
        and what holds one is written anew, so neither an escape nor a repeated key gets through.
        """
        if key.lower() == TICKET_KEY:
            del self.fields[key]
        elif _nests_too_deep(data := bytes(raw)):
            raise errors.too_deep(MAX_NESTING)
        elif key not in _CONTENT_KEYS and _spells_ticket(data):
            self.fields[key] = _raw(_loads(data, object_hook=_without_ticket))


class Form(Body):
    """A multipart upload, or no body at all. It passes as it is, and shows no fields."""

    __slots__ = ("_data",)

    def __init__(self, data: bytes, content_type: bytes) -> None:
        is_multipart = content_type.lower().startswith(b"multipart/form-data")
        if data and (not is_multipart or _OTHER_CHARSET.search(content_type)):
            raise errors.bad_request("This route takes multipart/form-data, in UTF-8.")
        # Anywhere: vLLM reads `vllm_xargs` as JSON, and a part's name has spellings of its own.
        if _spells_ticket(data):
            raise errors.bad_request(f"A form may not hold {TICKET_KEY}.")
        self.fields, self._data, self.num_bytes = {}, data, len(data)

    def model(self) -> str | None:
        found = _FORM_MODEL.search(self._data)
        return found[1].decode(errors="replace") if found else None

    def splice(self, changes: Mapping[str, object], drop: Iterable[str] = ()) -> bytes:
        return self._data


def _read_as_vllm_does(data: bytes) -> dict[str, Raw]:
    """Python's own parser also takes NaN, Infinity, unpaired surrogates and UTF-16."""
    value = _loads(data) if data else None
    if not isinstance(value, dict):
        raise errors.not_an_object(value)
    return {key.encode(errors="replace").decode(): _raw(item) for key, item in value.items()}


def _loads(data: bytes, **options: Any) -> Any:
    try:
        return json.loads(data, **options)
    except json.JSONDecodeError as error:
        raise errors.broken_json(error) from None
    except RecursionError:
        raise errors.too_deep(MAX_NESTING) from None
    except ValueError as error:  # not Unicode, or a number of thousands of digits
        raise errors.bad_request(f"The request body cannot be read as JSON: {error}") from None


def _raw(value: object) -> Raw:
    try:
        return Raw(loose_json.encode(value))
    except RecursionError:
        raise errors.too_deep(MAX_NESTING) from None


def _spells_ticket(data: bytes) -> bool:
    if b"\\u00" in data:  # without an escape, an upload is spared the slow search
        return _TICKET_SPELLING.search(data) is not None
    return TICKET_KEY.encode() in data.lower()


def _without_ticket(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key.lower() != TICKET_KEY}


def _nests_too_deep(value: bytes) -> bool:
    """Of a field, which is one level down already. Every pass over the bytes runs in C."""
    # `replace` finds a rare byte many times faster than `count`.
    rest = value.replace(b"[", b"", MAX_NESTING).replace(b"{", b"", MAX_NESTING)
    if len(value) - len(rest) < MAX_NESTING:
        return False
    marks = value.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = b"".join(marks.replace(b'""', b"").split(b'"')[::2])  # those outside strings
    return max(accumulate(array("b", brackets.translate(_DEPTH_STEPS)))) >= MAX_NESTING

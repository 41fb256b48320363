"""A request body as its top-level keys and their raw JSON.

No schema of ours stands between a client and vLLM: values are never parsed unless a decision needs
one, and they reach the engine byte for byte, in the client's order.
"""

import codecs
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from baton_proxy.api import errors

TICKET_KEY = "kv_transfer_params"

_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


def first_byte(value: Raw) -> bytes:
    """Tells a JSON value's type without parsing it."""
    return bytes(memoryview(value)[:1])


class Body:
    __slots__ = ("fields",)

    def __init__(self, data: bytes) -> None:
        try:
            self.fields = _decode_object(data.removeprefix(codecs.BOM_UTF8))
            self._remove_client_tickets()
        except _UNREADABLE as error:
            raise errors.bad_request(f"The request body is not a JSON object: {error}") from None

    def value(self, key: str) -> Any:
        """One field, parsed. None if it is absent; its raw form if only the engine can judge it."""
        raw = self.fields.get(key)
        if raw is None:
            return None
        try:
            return msgspec.json.decode(raw)
        except _UNREADABLE:
            return raw

    def splice(self, changes: Mapping[str, object], drop: Iterable[str] = ()) -> bytes:
        fields = {**self.fields, **changes}
        for key in drop:
            fields.pop(key, None)
        return msgspec.json.encode(fields)

    def _remove_client_tickets(self) -> None:
        """A client's ticket could pin memory or name an address for an engine to dial.

        Keys are compared decoded, and every leg is written anew from them, so neither an escape in
        a key nor a repeated key gets one through.
        """
        self.fields.pop(TICKET_KEY, None)
        extra = self.fields.get("vllm_xargs")
        if extra is not None and first_byte(extra) == b"{":
            inner = _decode_object(extra)
            if inner.pop(TICKET_KEY, None) is not None:
                self.fields["vllm_xargs"] = Raw(msgspec.json.encode(inner))

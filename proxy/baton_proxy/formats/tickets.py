"""Carries a ticket from the prefill leg's answer to the decode leg, and hides it from clients."""

import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from baton_connector.wire.fetching import HINT_KEY
from baton_connector.wire.output import OUTPUT_KEY
from baton_proxy.formats import loose_json
from baton_proxy.formats.body import TICKET_KEY, Body, first_byte

_TICKET = re.compile(rb'"kv_transfer_params": ?(?=\{)')
_QUOTES = (b"<dict of ", b"do_remote_prefill", HINT_KEY.encode(), OUTPUT_KEY.encode())
# How vLLM answers, with status 200, the requests that it drops when it is told to stop.
_ABORTED, _CANCELLED = b'"finish_reason":"abort"', b'"status":"cancelled","text"'


class Prefilled(msgspec.Struct):
    """A prefill engine's answer, less its one token. The ticket stays raw: it may be NIXL's."""

    kv_transfer_params: Raw = Raw(b"null")
    usage: dict[str, Any] | None = None

    @property
    def has_ticket(self) -> bool:
        return first_byte(self.kv_transfer_params) == b"{"


_decode_prefilled = msgspec.json.Decoder(Prefilled).decode


def read_prefilled(answer: bytes) -> Prefilled:
    """Parse a prefill leg's answer. One that cannot be parsed counts as having no ticket."""
    try:
        return _decode_prefilled(answer)
    except loose_json.NOT_STRICT:
        pass
    match loose_json.decode(answer):
        case {"kv_transfer_params": ticket, **rest}:
            usage = rest.get("usage")
            raw = Raw(loose_json.encode(ticket))
            return Prefilled(raw, usage if isinstance(usage, dict) else None)
    return Prefilled()


def with_params(body: Body, params: Mapping[str, object]) -> Body:
    """Add fields to a body's `kv_transfer_params`."""
    return body.changed({TICKET_KEY: {**(body.value(TICKET_KEY) or {}), **params}})


def decode_body(body: Body, prefilled: Prefilled | None, additions: Mapping[str, object]) -> bytes:
    if prefilled is None:
        return body.splice(additions)
    ticket: object = prefilled.kv_transfer_params
    if own := body.value(TICKET_KEY):
        ticket = Raw(loose_json.encode(loose_json.decode(prefilled.kv_transfer_params) | own))
    return body.splice({**additions, TICKET_KEY: ticket})


def was_aborted(answer: bytes) -> bool:
    if _ABORTED not in answer and _CANCELLED not in answer:
        return False
    # The sign may be in what an answer repeats of its request, such as `metadata`.
    match loose_json.decode(answer):
        case {"choices": [*choices]}:
            return any(choice.get("finish_reason") == "abort" for choice in choices)
        case {"status": "cancelled"}:
            return True
    return False


def quotes_the_body(error: bytes) -> bool:
    """Return whether an engine's error shows, or counts, the fields that it was sent."""
    return any(quote in error for quote in _QUOTES)


def without_ticket(answer: bytes) -> bytes:
    """Remove the ticket from a JSON answer or event. Some connectors give one on decode too."""
    if (at := answer.rfind(b'"kv_transfer_params"')) < 0 or not (key := _TICKET.match(answer, at)):
        return answer
    try:
        _, size = json.JSONDecoder().raw_decode(answer[key.end() :].decode("latin-1"))
    except ValueError:
        return answer
    return answer[: key.end()] + b"null" + answer[key.end() + size :]

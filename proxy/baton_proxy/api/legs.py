"""How each leg's body is written, and what is kept of the prefill leg's answer."""

import re

import msgspec
from msgspec import Raw

from baton_connector.wire.ticket import ask_for_ticket
from baton_proxy.api.body import TICKET_KEY, Body, first_byte
from baton_proxy.api.routes import Route

# vLLM rejects the first without streaming, and the second above the token limit.
_NOT_FOR_PREFILL = ("stream_options", "min_tokens")

# Quotes are escaped inside JSON strings, so generated text cannot match these.
_DETAILS_KEY = b'"prompt_tokens_details"'
_DETAILS = re.compile(_DETAILS_KEY + rb":\s*\{(?:[^{}]|\{[^{}]*\})*\}")
_CACHE_COUNT = re.compile(rb'("(cached_tokens|created_cache_tokens)":\s*)\d+')


class _CacheCounts(msgspec.Struct):
    cached_tokens: int | None = None
    created_cache_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _CacheCounts | None = None


class Prefilled(msgspec.Struct):
    """A prefill engine's answer, less its one token. The ticket stays raw: it may be NIXL's."""

    kv_transfer_params: Raw = Raw(b"null")
    usage: _Usage | None = None

    @property
    def has_ticket(self) -> bool:
        return first_byte(self.kv_transfer_params) == b"{"

    def correct_usage(self, answer: bytes) -> bytes:
        """Put this engine's cache counts into whole JSON objects or events from the decode engine.

        That engine counts every token that it loaded as cached, which would bill a cold prompt as
        a cache hit.
        """
        if _DETAILS_KEY not in answer:
            return answer
        counts = (self.usage and self.usage.prompt_tokens_details) or _CacheCounts()

        def count(match: re.Match[bytes]) -> bytes:
            return b"%b%d" % (match[1], getattr(counts, match[2].decode()) or 0)

        return _DETAILS.sub(lambda details: _CACHE_COUNT.sub(count, details[0]), answer)


_decode_prefilled = msgspec.json.Decoder(Prefilled).decode


def prefill_body(route: Route, body: Body, lease_id: str) -> bytes:
    changes: dict[str, object] = dict.fromkeys(route.limit_keys, 1)
    changes["stream"] = False
    changes[TICKET_KEY] = ask_for_ticket(lease_id)
    return body.splice(changes, drop=_NOT_FOR_PREFILL)


def read_prefilled(answer: bytes) -> Prefilled:
    """An answer that cannot be read is one without a ticket."""
    try:
        return _decode_prefilled(answer)
    except (msgspec.DecodeError, UnicodeError):
        return Prefilled()


def decode_body(body: Body, prefilled: Prefilled | None) -> bytes:
    return body.splice({TICKET_KEY: prefilled.kv_transfer_params} if prefilled else {})

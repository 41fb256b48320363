"""Reads and corrects token counts, in the three shapes that vLLM's routes give them."""

import json
from typing import Any

import msgspec

_KEY = b'"usage":'  # quotes are escaped inside JSON strings, so generated text cannot match it
_DETAILS_KEYS = ("prompt_tokens_details", "input_tokens_details")
_READ, _CREATED = "cache_read_input_tokens", "cache_creation_input_tokens"  # /v1/messages
_CREATED_KEYS = ("created_cache_tokens", "cache_write_tokens")  # the second on /v1/responses
_OUTPUT_KEYS = ("completion_tokens", "output_tokens")
_decode_prefix = json.JSONDecoder().raw_decode


class CacheCounts(msgspec.Struct, frozen=True):
    """The prompt tokens that an engine found in its cache, and those that it added to it."""

    cached: int = 0
    created: int = 0


class Usage(msgspec.Struct, frozen=True):
    prompt: int  # 0 if the engine does not tell
    cached: int | None  # of those; None without --enable-prompt-tokens-details
    output: int

    def corrected(self, counts: CacheCounts | None, carried: int = 0) -> "Usage":
        """Return these counts as `correct_usage` would change them."""
        prompt, cached = self.prompt - carried, self.cached
        if cached is not None:
            cached = cached if counts is None else counts.cached
            cached = min(cached, prompt) if carried else cached
        return Usage(prompt, cached, self.output + carried)


def read_usage(fields: dict[str, Any]) -> Usage:
    prompt, output = fields.get("prompt_tokens"), fields.get("completion_tokens")
    if not (isinstance(prompt, int) and isinstance(output, int)):
        if isinstance(inner := fields.get("tokens"), dict):  # /cohere/v2/chat
            fields = inner
        prompt, output = prompt_count(fields), _count(fields, *_OUTPUT_KEYS)
    cached = _details(fields).get("cached_tokens", fields.get(_READ))
    return Usage(prompt, cached if isinstance(cached, int) else None, output)


def cache_counts(usage: dict[str, Any]) -> CacheCounts:
    if details := _details(usage):
        cached = details.get("cached_tokens")
        created = next((details[key] for key in _CREATED_KEYS if key in details), None)
    else:
        cached, created = usage.get(_READ), usage.get(_CREATED)
    return CacheCounts(
        cached if isinstance(cached, int) else 0, created if isinstance(created, int) else 0
    )


def prompt_count(usage: dict[str, Any]) -> int:
    """Return the prompt's tokens, with the cached ones that /v1/messages counts separately."""
    return _count(usage, "prompt_tokens", "input_tokens", _READ, _CREATED)


def find_usage(answer: bytes) -> tuple[dict[str, Any], slice] | None:
    """Return the last usage object in one JSON answer or event, and its position."""
    if (at := answer.rfind(_KEY)) < 0:
        return None
    at += len(_KEY)
    rest = answer[at:].decode("latin-1").lstrip()  # one character a byte, so that offsets agree
    try:
        usage, end = _decode_prefix(rest)
    except ValueError:
        return None
    return (usage, slice(at, len(answer) - len(rest) + end)) if isinstance(usage, dict) else None


def with_usage(answer: bytes, place: slice, usage: dict[str, Any]) -> bytes:
    return answer[: place.start] + msgspec.json.encode(usage) + answer[place.stop :]


def correct_usage(usage: dict[str, Any], counts: CacheCounts | None, carried: int = 0) -> None:
    """Make a leg's usage count as a single engine would have.

    A decode engine counts every token that it loaded as cached, which would bill a cold prompt as
    a cache hit: `counts` are the prefill engine's. A continued stream has `carried` tokens of its
    answer in its prompt.
    """
    counts = counts or cache_counts(usage)
    prompt, cached, created = prompt_count(usage) - carried, counts.cached, counts.created
    if carried:
        cached = min(cached, prompt)
        created = min(created, prompt - cached)
    details = _details(usage)
    _replace(details, {"cached_tokens": cached, **dict.fromkeys(_CREATED_KEYS, created)})
    if details.get("cached_tokens_per_turn"):
        details["cached_tokens_per_turn"][0] = cached
    if carried or _READ in usage or _CREATED in usage:  # or the other counts are right as they are
        _replace(usage, {_READ: cached, _CREATED: created})
        output = _count(usage, *_OUTPUT_KEYS) + carried
        uncached = max(0, prompt - _count(usage, _READ, _CREATED))
        _replace(usage, {"prompt_tokens": prompt, "input_tokens": uncached})
        _replace(usage, {"completion_tokens": output, "output_tokens": output})


def _details(usage: dict[str, Any]) -> dict[str, Any]:
    for key in _DETAILS_KEYS:
        if isinstance(details := usage.get(key), dict):
            return details
    return {}


def _count(fields: dict[str, Any], *keys: str) -> int:
    total = 0
    for key in keys:
        if key in fields and isinstance(value := fields[key], int):
            total += value
    return total


def _replace(fields: dict[str, Any], counts: dict[str, int]) -> None:
    """Overwrite only the counts that the engine gave, since its flags decide which it gives."""
    for key, count in counts.items():
        if isinstance(fields.get(key), int):
            fields[key] = count

"""Token counts, in the three shapes that vLLM's routes give them."""

import json
from typing import Any, NamedTuple

import msgspec

_KEY = b'"usage":'  # quotes are escaped inside JSON strings, so generated text cannot match it
_DETAILS_KEYS = ("prompt_tokens_details", "input_tokens_details")
_READ, _CREATED = "cache_read_input_tokens", "cache_creation_input_tokens"  # /v1/messages
_OUTPUT_KEYS = ("completion_tokens", "output_tokens")
_decode_prefix = json.JSONDecoder().raw_decode


class CacheCounts(NamedTuple):
    cached: int = 0
    created: int = 0


class PromptUsage(NamedTuple):
    """A prefill engine's counts."""

    tokens: int  # 0 if it does not tell
    cached: int | None
    counts: CacheCounts  # what the client is to be told


class Usage(NamedTuple):
    prompt: int
    cached: int | None  # of those; None if the engine does not tell
    output: int


def usage_in(answer: bytes) -> Usage | None:
    """That of one JSON answer or event, if it counts tokens."""
    if (found := _find(answer)) is None:
        return None
    fields = found[0]
    if isinstance(inner := fields.get("tokens"), dict):  # /cohere/v2/chat
        fields = inner
    usage = Usage(prompt_count(fields), cached_count(fields), _count(fields, *_OUTPUT_KEYS))
    return usage if usage.prompt or usage.output else None


def read_usage(usage: dict[str, Any]) -> PromptUsage:
    return PromptUsage(prompt_count(usage), cached_count(usage), cache_counts(usage))


def cache_counts(usage: dict[str, Any]) -> CacheCounts:
    details = _details(usage)
    if details:
        return CacheCounts(
            _count(details, "cached_tokens"), _count(details, "created_cache_tokens")
        )
    return CacheCounts(_count(usage, _READ), _count(usage, _CREATED))


def cached_count(usage: dict[str, Any]) -> int | None:
    """None if the engine does not tell, as without --enable-prompt-tokens-details."""
    count = _details(usage).get("cached_tokens", usage.get(_READ))
    return count if isinstance(count, int) else None


def prompt_count(usage: dict[str, Any]) -> int:
    """/v1/messages leaves what is cached out of `input_tokens`; the other routes do not."""
    return _count(usage, "prompt_tokens", "input_tokens", _READ, _CREATED)


def correct_usage(answer: bytes, counts: CacheCounts | None, carried: int = 0) -> bytes:
    """Mend the usage in one JSON answer or event, and leave its other bytes alone.

    A decode engine counts every token that it loaded as cached, which would bill a cold prompt as
    a cache hit: `counts` are the prefill engine's. A continued stream has `carried` tokens of its
    answer in its prompt.
    """
    if (counts is None and not carried) or (found := _find(answer)) is None:
        return answer
    usage, start, end = found
    _mend(usage, counts or cache_counts(usage), carried)
    return answer[:start] + msgspec.json.encode(usage) + answer[end:]


def _find(answer: bytes) -> tuple[dict[str, Any], int, int] | None:
    """The last usage, and where it starts and ends."""
    if (at := answer.rfind(_KEY)) < 0:
        return None
    at += len(_KEY)
    rest = answer[at:].decode("latin-1").lstrip()  # one character a byte, so that offsets agree
    try:
        usage, end = _decode_prefix(rest)
    except ValueError:
        return None
    return (usage, at, len(answer) - len(rest) + end) if isinstance(usage, dict) else None


def _mend(usage: dict[str, Any], counts: CacheCounts, carried: int) -> None:
    prompt = prompt_count(usage) - carried
    cached, created = counts
    if carried:
        cached = min(cached, prompt)
        created = min(created, prompt - cached)
    details = _details(usage)
    _replace(details, {"cached_tokens": cached, "created_cache_tokens": created})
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
    """Only counts that the engine gave: it adds or omits them according to its own flags."""
    for key, count in counts.items():
        if isinstance(fields.get(key), int):
            fields[key] = count

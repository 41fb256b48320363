"""Reads a request's prompt, alike on every route and however its JSON is spelt."""

import re
from typing import Any

import msgspec
import xxhash
from msgspec import Raw

from baton_proxy.formats import loose_json
from baton_proxy.formats.body import PROMPT_KEYS, Body, first_byte
from baton_proxy.routing.cache.prompt import Prompt

BYTES_PER_TOKEN = 4
# The fields that `/tokenize` needs to come to a request's own tokens.
RENDERING_KEYS = {
    *("model", "prompt", "messages", "tools", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
}
_TOKEN_IDS = re.compile(rb"\[\s*\d")
_TEXT_PARTS = ("text", "input_text", "output_text")
# vLLM leaves this block of a system prompt out.
_BILLING_BLOCK = "x-anthropic-billing-header"
# With another value of any of these, an engine can reuse nothing. An adapter goes by `model`.
_SPACE_KEYS = ("model", "cache_salt", "chat_template", "chat_template_kwargs")
_KEYS = {*_SPACE_KEYS, *PROMPT_KEYS}
# An image's tokens have nothing to do with its bytes, so it counts as about 500 of them.
_MEDIA_REPEATS = 128
_MEDIA_KINDS = ("image", "audio", "video", "file", "document")
# Each value of JSON needs a comma. To parse millions of them would hold up every stream.
_MAX_COMMAS = 100_000
_encode = msgspec.json.Encoder(order="sorted", enc_hook=repr).encode
_decode_list = msgspec.json.Decoder(list[Raw]).decode


def prompts(body: Body) -> list[Raw]:
    """Those of a completion request."""
    if body.fields.keys().isdisjoint(("prompt", "prompt_embeds")):
        return []
    return _prompts(body.fields.get("prompt")) + _prompts(body.fields.get("prompt_embeds"))


def is_token_ids(prompt: Raw) -> bool:
    return _TOKEN_IDS.match(prompt) is not None


def prompt_tokens(body: Body) -> int:
    """A rough count, from the prompt's size alone."""
    size = 0
    for key in body.fields.keys() & PROMPT_KEYS:
        size += len(body.fields[key])
    return size // BYTES_PER_TOKEN


def rendering(body: Body) -> Body:
    return body.only(body.fields.keys() & RENDERING_KEYS)


def is_text_only(body: Body) -> bool:
    turns = body.value("messages") or body.value("input")
    return not isinstance(turns, list) or all(
        isinstance(turn, dict) and _texts(turn.get("content")) is not None for turn in turns
    )


def as_chat(body: Body) -> dict[str, Any] | None:
    """A text-only /v1/messages or /v1/responses request as `/tokenize` takes it."""
    given = body.value("messages") or body.value("input")
    turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
    # A last turn of the assistant's, tools and a reasoning effort are each rendered in their way.
    if (
        not isinstance(turns, list)
        or not turns
        or turns[-1].get("role") != "user"
        or body.value("tools")
    ):
        return None
    if body.value("reasoning") or not all("role" in turn for turn in turns):
        return None
    blocks = _texts(body.value("system") or body.value("instructions")) or []
    system = "".join(text for text in blocks if not text.startswith(_BILLING_BLOCK))
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    for turn in turns:
        parts = [{"type": "text", "text": text} for text in _texts(turn.get("content")) or ()]
        content = parts[0]["text"] if len(parts) == 1 else parts
        messages.append({"role": turn["role"], "content": content})
    return {"messages": messages, "chat_template_kwargs": body.value("chat_template_kwargs")}


def read_prompt(body: Body) -> Prompt:
    """For routing."""
    fields = {key: raw for key, raw in body.fields.items() if key in _KEYS}
    if body.num_bytes > _MAX_COMMAS and any(map(_is_vast, fields.values())):
        return Prompt(b"".join(fields.values()))
    given = prompts(body) if "prompt" in fields else []
    has_ids = len(given) == 1 and is_token_ids(given[0])
    value = {key: body.value(key) for key in fields if not (has_ids and key == "prompt")}.get
    space = _spell([value(key) or None for key in _SPACE_KEYS]).encode()
    if has_ids:
        ids = bytes(given[0]).translate(None, b" \t\r\n")
        return Prompt(ids, space, tokens=ids.count(b",") + 1)
    parts = [_spell(each) for each in (value("tools"), value("documents")) if each]
    if system := value("system") or value("instructions"):
        _add_turn(parts, {"role": "system", "content": system})
    turns = value("messages") or value("input")
    if isinstance(turns, list):
        for turn in turns:
            _add_turn(parts, turn)
    elif turns:
        _add_turn(parts, {"role": "user", "content": turns})
    else:
        _add_content(parts, value("prompt"))
    return Prompt("".join(parts).encode(errors="replace"), space)


def _prompts(field: Raw | None) -> list[Raw]:
    """A field holds one prompt (text, or a flat list of token ids) or a list of them."""
    if field is None or first_byte(field) == b"n":
        return []
    if first_byte(field) == b"[" and not is_token_ids(field):
        try:
            return _decode_list(field)
        except loose_json.NOT_STRICT:  # it is not strict JSON, so it may hold any number
            return [field, field]
    return [field]


def _texts(content: object) -> list[str] | None:
    """None if any of a turn's content is not text."""
    if not isinstance(content, list):
        return [content] if isinstance(content, str) else []
    texts = []
    for part in content:
        if isinstance(part, dict) and part.get("type") in _TEXT_PARTS:
            part = part.get("text")
        if not isinstance(part, str):
            return None
        texts.append(part)
    return texts


def _is_vast(value: Raw) -> bool:
    return len(value) > 2 * _MAX_COMMAS and bytes(value).count(b",") > _MAX_COMMAS


def _add_turn(parts: list[str], turn: object) -> None:
    if not isinstance(turn, dict) or "role" not in turn:  # such as a tool's output
        parts.append(_spell(turn))
        return
    parts.append(f"\n<{turn['role']}>\n")
    _add_content(parts, turn.get("content"))
    if calls := turn.get("tool_calls"):
        parts.append(_spell(calls))


def _add_content(parts: list[str], content: object) -> None:
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"text": str(text)}:
                parts.append(text)
            case {"type": str(kind)} if any(word in kind for word in _MEDIA_KINDS):
                parts.append(xxhash.xxh3_64_hexdigest(_spell(part).encode()) * _MEDIA_REPEATS)
            case None:
                pass
            case _:
                parts.append(_spell(part))


def _spell(value: object) -> str:
    try:
        return _encode(value).decode()
    except UnicodeError:  # a lone surrogate
        return ascii(value)

"""Reads a request's prompt for routing, alike on every route and however its JSON is spelt."""

import msgspec
import xxhash

from baton_proxy.api.body import PROMPT_KEYS, Body
from baton_proxy.api.plan import is_token_ids, prompts
from baton_proxy.routing.prompt import Prompt

# With another value of any of these, an engine can reuse nothing. An adapter goes by `model`.
_SPACE_KEYS = ("model", "cache_salt", "chat_template", "chat_template_kwargs")
_KEYS = {*_SPACE_KEYS, *PROMPT_KEYS}
# An image's tokens have nothing to do with its bytes, so it counts as about 500 of them.
_MEDIA_REPEATS = 128
_MEDIA_KINDS = ("image", "audio", "video", "file", "document")
# Each value of JSON needs a comma. To parse millions of them would hold up every stream.
_MAX_COMMAS = 100_000
_encode = msgspec.json.Encoder(order="sorted", enc_hook=repr).encode


def read_prompt(body: Body) -> Prompt:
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


def _is_vast(value: msgspec.Raw) -> bool:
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

"""Reads a request's prompt, alike on every route and however its JSON is spelt."""

import json
import re
from collections.abc import Container, Iterable, Iterator
from typing import Any

import msgspec
import xxhash
from msgspec import Raw

from baton_proxy.formats import loose_json
from baton_proxy.formats.body import PROMPT_KEYS, Body, first_byte
from baton_proxy.routing.prompt import Prompt

BYTES_PER_TOKEN = 4
# The fields that `/tokenize` needs to come to a request's own tokens.
RENDERING_KEYS = {
    *("model", "prompt", "messages", "tools", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
}
_TOKEN_IDS = re.compile(rb"\[\s{0,256}\d")
_LIST_OF_IDS = re.compile(rb"\[\s{0,256}\[\s{0,256}\d")
_NOTHING = re.compile(rb"null|\[\s{0,256}\]")
_TEXT_PARTS = ("text", "input_text", "output_text")
# Claude Code opens its system prompt with this block, which differs in every request.
_BILLING_BLOCK = "x-anthropic-billing-header"
# With another value of any of these, an engine can reuse nothing. An adapter goes by `model`.
_SPACE_KEYS = (
    *("model", "cache_salt", "chat_template", "chat_template_kwargs"),
    *("reasoning_effort", "reasoning"),
)
# An image's tokens have nothing to do with its bytes, so it counts as about 500 of them.
_MEDIA_REPEATS = 128
_MEDIA_KIND = re.compile("image|audio|video|file|document")
_MAX_KIND_CHARS = 64
_HOLDERS = ("content", "output")  # of parts
_encode = msgspec.json.Encoder(order="sorted", enc_hook=repr).encode
_decode_one = msgspec.json.Decoder(tuple[Raw]).decode


def prompts(body: Body) -> list[Raw]:
    """Return the prompts of a completion request."""
    if body.fields.keys().isdisjoint(("prompt", "prompt_embeds")):
        return []
    return _prompts(body.fields.get("prompt")) + _prompts(body.fields.get("prompt_embeds"))


def count_prompts(body: Body, keys: Iterable[str] = ("prompt", "prompt_embeds")) -> int:
    """Count the prompts in a body, or bound their number if there are too many to parse."""
    count = 0
    for key in keys:
        if len(found := _prompts(body.fields.get(key))) < 2:
            count += len(found)
        elif _LIST_OF_IDS.match(found[0]):
            count += bytes(found[0]).count(b"[") - 1
        elif isinstance(items := body.value(key), list):
            count += len(items)
        else:
            count += bytes(found[0]).count(b",") + 1
    return count


def is_token_ids(prompt: Raw) -> bool:
    return _TOKEN_IDS.match(prompt) is not None


def prompt_tokens(body: Body) -> int:
    """Estimate the prompt's tokens from its size alone."""
    size = 0
    for key in body.fields.keys() & PROMPT_KEYS:
        size += len(body.fields[key])
    return size // BYTES_PER_TOKEN


def rendering(body: Body) -> Body:
    return body.only(body.fields.keys() & RENDERING_KEYS)


def is_text_only(body: Body) -> bool:
    if isinstance(turns := body.value("messages") or body.value("input"), Raw):
        return False
    return not isinstance(turns, list) or all(
        isinstance(turn, dict) and _texts(turn.get("content")) is not None for turn in turns
    )


def as_chat(body: Body) -> dict[str, Any] | None:
    """Convert a text-only /v1/messages or /v1/responses request to a chat for `/tokenize`."""
    given = body.value("messages") or body.value("input")
    turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
    # A last turn of the assistant's, tools and a reasoning effort are each rendered in their way.
    if (
        not isinstance(turns, list)
        or not turns
        or not all(isinstance(turn, dict) and "role" in turn for turn in turns)
        or turns[-1]["role"] != "user"
        or body.value("tools")
        or body.value("reasoning")
    ):
        return None
    blocks = _texts(_without_billing(body.value("system") or body.value("instructions")))
    if blocks is None or isinstance(options := body.value("chat_template_kwargs"), Raw):
        return None
    system = "".join(blocks)
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    for turn in _without_billing_turns(turns) if "messages" in body.fields else turns:
        parts = [{"type": "text", "text": text} for text in _texts(turn.get("content")) or ()]
        content = parts[0]["text"] if len(parts) == 1 else parts
        messages.append({"role": turn["role"], "content": content})
    return {"messages": messages, "chat_template_kwargs": options}


def read_prompt(
    body: Body, keys: Container[str] = PROMPT_KEYS, drops_billing: bool = False
) -> Prompt:
    """Build the `Prompt` that routing matches with caches, from the fields in `keys`."""
    given = prompts(body) if "prompt" in keys else []
    has_ids = len(given) == 1 and is_token_ids(given[0])
    space = _spell(
        {key: each for key in body.fields.keys() & _SPACE_KEYS if (each := body.value(key))}
    )
    if has_ids:
        ids = bytes(given[0]).translate(None, b" \t\r\n")
        # With a comma at its end, it is a prefix of the lists that go on from it.
        return Prompt(ids[:-1] + b",", space, ids.count(b",") + 1)
    value = {key: body.value(key) for key in body.fields if key in keys}.get
    parts = [_spell(_unmarked(tools))] if (tools := value("tools")) else []
    if documents := value("documents"):
        parts.append(_spell(_without_media(_unmarked(documents))))
    if system := value("system") or value("instructions"):
        # vLLM leaves the block out of a list of blocks, but not out of a plain string.
        _add_turn(parts, {"role": "system", "content": _without_billing(system)})
    turns = value("messages") or value("input")
    answer_part, was_answer = 0, False
    if isinstance(turns, list):
        for turn in _without_billing_turns(turns) if drops_billing else turns:
            if (is_answer := _is_answer(turn)) and not was_answer:
                answer_part = len(parts)
            was_answer = is_answer
            _add_turn(parts, turn)
    elif turns:
        _add_turn(parts, {"role": "user", "content": turns})
    else:
        _add_content(parts, value("prompt"))
        return Prompt(b"".join(parts), space)
    return Prompt(b"".join(parts), space, answer_at=sum(map(len, parts[:answer_part])))


def _is_answer(turn: object) -> bool:
    """Return whether a turn is the assistant's. /v1/responses gives its parts as separate items."""
    return isinstance(turn, dict) and (
        turn.get("role") == "assistant" or turn.get("type") in ("reasoning", "function_call")
    )


def _prompts(field: Raw | None) -> list[Raw]:
    """Return the prompts in a field. Several come back as just two, since there may be millions."""
    if field is None or _NOTHING.match(field):
        return []
    if first_byte(field) != b"[" or is_token_ids(field):
        return [field]
    if _LIST_OF_IDS.match(field):  # as evaluation harnesses send it, and too long to parse often
        ids, _, rest = bytes(field)[1:].lstrip().partition(b"]")
        return [Raw(ids + b"]")] if rest.strip() == b"]" else [field, field]
    try:
        return list(_decode_one(field))
    except loose_json.NOT_STRICT:  # more than one or, if it is not strict JSON, any number
        return [field, field]


def _without_billing(blocks: object) -> object:
    if not isinstance(blocks, list):
        return blocks
    return [b for b in blocks if not (isinstance(b, dict) and _is_billing(b.get("text")))]


def _without_billing_turns(turns: list[Any]) -> Iterator[Any]:
    for turn in turns:
        if not isinstance(turn, dict) or turn.get("role") != "system":
            yield turn
        elif (content := _without_billing(turn.get("content"))) and not _is_billing(content):
            yield {"role": "system", "content": content}


def _is_billing(text: object) -> bool:
    return isinstance(text, str) and text.startswith(_BILLING_BLOCK)


def _unmarked(value: object) -> object:
    """Remove Anthropic's `cache_control`, which clients move between turns and vLLM ignores."""
    if isinstance(value, list):
        return [_unmarked(each) if isinstance(each, dict) else each for each in value]
    if isinstance(value, dict):
        value.pop("cache_control", None)
    return value


def _texts(content: object) -> list[str] | None:
    """Return the texts in a turn's content, or None if any of it is not text."""
    if isinstance(content, Raw):
        return None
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


def _add_turn(parts: list[bytes], turn: object) -> None:
    if not isinstance(turn, dict) or "role" not in turn:  # such as a tool's output
        parts.append(_spell(_without_media(turn)))
        return
    parts.append(f"\n<{turn['role']}>\n".encode(errors="replace"))
    _add_content(parts, turn.get("content"))
    if calls := turn.get("tool_calls"):
        parts.append(_spell(calls))


def _add_content(parts: list[bytes], content: object) -> None:
    for part in content if isinstance(content, list) else [content]:
        text = part.get("text") if isinstance(part, dict) else part
        if isinstance(text, str):
            parts.append(text.encode(errors="replace"))
        elif part is not None:
            parts.append(_spell(_without_media(_unmarked(part))))


def _without_media(value: object) -> object:
    """Put a stand-in for each medium, also within a tool's result, but not in its input."""
    if isinstance(value, list):
        return [_without_media(each) for each in value]
    if not isinstance(value, dict):
        return value
    kind = value.get("type") or next(iter(value), "")  # vLLM also knows a part by its only key
    if isinstance(kind, str) and _MEDIA_KIND.search(kind, 0, _MAX_KIND_CHARS):
        return xxhash.xxh3_64_hexdigest(_spell(value)) * _MEDIA_REPEATS
    inner = {key: _without_media(value[key]) for key in _HOLDERS if key in value}
    return {**value, **inner} if inner else value


def _spell(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeError:  # a lone surrogate
        return json.dumps(value, ensure_ascii=False, default=repr).encode(errors="replace")

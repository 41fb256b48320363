"""Which requests can be replayed or continued, and the request that continues one."""

from typing import Any

from baton_proxy.api.body import TICKET_KEY, Body
from baton_proxy.api.plan import prompts
from baton_proxy.api.routes import COMPLETIONS, Route

# Each of these makes the next token, or the text shown for it, depend on more than the tokens so
# far: on which of them are output, or on the state of a matcher. Their idle values are listed.
_STATEFUL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("stop", "stop_sequences", "bad_words", "include"), ([], "")),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (0,)),
    **dict.fromkeys(("n", "repetition_penalty"), (1,)),
    **dict.fromkeys(("echo", "use_beam_search"), (False,)),
    **dict.fromkeys(("structured_outputs", "repetition_detection", "thinking_token_budget"), ()),
    "response_format": ({"type": "text"},),
    "text": ({}, {"format": {"type": "text"}}),
    "output_config": ({},),
    "truncation": ("disabled",),
    "prompt_embeds": (),
    "prompt_logprobs": (),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
# vLLM leaves this block of a system prompt out.
_BILLING_BLOCK = "x-anthropic-billing-header"


def can_replay(body: Body) -> bool:
    """Whether a second run should give the same tokens."""
    temperature = body.value("temperature")
    is_greedy = isinstance(temperature, int | float) and temperature < 1e-5
    return is_greedy or body.value("top_k") == 1 or body.value("seed") not in (None, -1)


def holds_no_state(body: Body) -> bool:
    """Cheap enough for every request: it does not look into the prompt."""
    for key in body.fields.keys() & _STATEFUL.keys():
        if body.value(key) not in (None, *_STATEFUL[key]):
            return False
    has_tools = len(body.fields.get("tools", b"")) > len("null")
    uses_tools = has_tools and body.value("tool_choice") not in ("none", {"type": "none"})
    return not uses_tools and len(prompts(body)) <= 1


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


def token_limit(route: Route, body: Body) -> int | None:
    limits = (_number(body, key) for key in reversed(route.limit_keys))
    return next((limit for limit in limits if limit is not None), None)


def continue_from(route: Route, body: Body, ids: list[int], carried: int, left: int | None) -> Body:
    """`ids` are the prompt's and then `carried` tokens of the answer, which has `left` to go."""
    changes: dict[str, object] = {} if left is None else dict.fromkeys(route.limit_keys, left)
    if min_tokens := _number(body, "min_tokens"):
        changes["min_tokens"] = max(0, min_tokens - carried)
    if route is COMPLETIONS:
        changes["prompt"] = ids
    else:
        changes[TICKET_KEY] = {"prompt_token_ids": ids}  # vLLM takes these for the messages
    return body.changed(changes, drop=("truncate_prompt_tokens",))


def _number(body: Body, key: str) -> int | None:
    """vLLM also takes 3.0 and "3"."""
    try:
        return int(float(body.value(key)))
    except (TypeError, ValueError, OverflowError):
        return None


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

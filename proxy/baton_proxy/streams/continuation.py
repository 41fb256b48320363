"""Decides which requests can be replayed or continued.

A continuation has only the tokens so far. All else that vLLM keeps for a request must be carried
over, or the stream cannot go on. `tests/proxy/streams/test_state.py` accounts for every field.
"""

import re

from baton_connector.wire.traits import Generation
from baton_proxy.dialects.turns import prompts
from baton_proxy.formats.body import Body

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
    "thinking": ({"type": "disabled"},),
    "routed_experts_prompt_start": (0,),
    # Hidden reasoning is output that no event shows, and spaces depend on the token before.
    **dict.fromkeys(("include_reasoning", "spaces_between_special_tokens"), (True,)),
    **dict.fromkeys(("enable_response_messages", "return_weight_versions"), (False,)),
    **dict.fromkeys(("logits_processors", "previous_input_messages"), ([],)),
    **dict.fromkeys(("prompt_embeds", "prompt_logprobs", "mm_payload"), ()),
}
# A repetition penalty counts the prompt's tokens like the answer's, so it carries over.
_OUTPUT_PENALTIES = ("presence_penalty", "frequency_penalty")
# Streams leave special tokens out, and tokenizers differ in the spaces that they write.
_UNSEEN = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,20}\]|\s")


def can_replay(body: Body, honours_seeds: bool) -> bool:
    """Return whether a second run of the request should give the same tokens."""
    return is_greedy(body) or (honours_seeds and body.value("seed") not in (None, -1))


def is_greedy(body: Body) -> bool:
    temperature = body.value("temperature")
    return (isinstance(temperature, int | float) and temperature < 1e-5) or body.value("top_k") == 1


def holds_no_state(body: Body) -> bool:
    """Return whether the next token depends only on the tokens so far. It skips the prompt."""
    for key in body.fields.keys() & _STATEFUL.keys():
        if body.value(key) not in (None, *_STATEFUL[key]):
            return False
    extras = body.value("vllm_xargs") or {}  # for the engine's own logits processors
    if not isinstance(extras, dict) or extras.keys() - {"session_id"}:
        return False
    has_tools = len(body.fields.get("tools", b"")) > len("null")
    uses_tools = has_tools and body.value("tool_choice") not in ("none", {"type": "none"})
    return not uses_tools and len(prompts(body)) <= 1


def adds_no_state(generation: Generation | None, body: Body, shows_ids: bool) -> bool:
    """Return whether an engine's own settings add no state. Only ids reveal hidden reasoning."""
    if generation is None:
        return True
    if generation.keeps_state or (generation.parses_reasoning and not shows_ids):
        return False
    return not any(generation.defaults.get(k) and body.value(k) is None for k in _OUTPUT_PENALTIES)


def token_limit_on(generation: Generation | None, asked: int | None) -> int | None:
    """Return an answer's token limit, after the engine's own default and maximum."""
    if generation is None:
        return asked
    limits = (asked or generation.defaults.get("max_tokens"), generation.most_tokens)
    return min((int(limit) for limit in limits if limit), default=None)


def shows_all(sent: str, written: str) -> bool:
    """Return whether the client has the text of all the tokens, with none held by a parser."""
    return _UNSEEN.sub("", sent) == _UNSEEN.sub("", written) and _end(sent) == _end(written)


def _end(text: str) -> str:
    """Return the last visible character of `text`, and the white space after it."""
    return text[len(seen) - 1 :] if (seen := text.rstrip()) else text[-1:]

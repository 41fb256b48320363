"""Which requests can be replayed or continued."""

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
    "prompt_embeds": (),
    "prompt_logprobs": (),
}


def can_replay(body: Body, honours_seeds: bool = True) -> bool:
    """Whether a second run should give the same tokens."""
    return is_greedy(body) or (honours_seeds and body.value("seed") not in (None, -1))


def is_greedy(body: Body) -> bool:
    temperature = body.value("temperature")
    return (isinstance(temperature, int | float) and temperature < 1e-5) or body.value("top_k") == 1


def holds_no_state(body: Body) -> bool:
    """Cheap enough for every request: it does not look into the prompt."""
    for key in body.fields.keys() & _STATEFUL.keys():
        if body.value(key) not in (None, *_STATEFUL[key]):
            return False
    has_tools = len(body.fields.get("tools", b"")) > len("null")
    uses_tools = has_tools and body.value("tool_choice") not in ("none", {"type": "none"})
    return not uses_tools and len(prompts(body)) <= 1

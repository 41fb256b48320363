"""Whether a request is split, or runs whole on one engine.

vLLM coerces types ("3" is a valid `n`), so a field counts as harmless only in its plainest form.
"""

import re
from enum import Enum

import msgspec
from msgspec import Raw

from baton_proxy.api import errors, loose_json
from baton_proxy.api.body import PROMPT_KEYS, Body, first_byte

# The fields that `/tokenize` needs to come to a request's own tokens.
RENDERING_KEYS = {
    *("model", "prompt", "messages", "tools", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
}
_BYTES_PER_TOKEN = 4
_TOKEN_IDS = re.compile(rb"\[\s*\d")
_OWN_TOOLS = ("function", "custom", "namespace")  # the client runs these; the engine, all others
_decode_list = msgspec.json.Decoder(list[Raw]).decode


class Unsplit(str, Enum):
    """Why a request ran whole. The values are metric labels."""

    SEVERAL_CHOICES = "several_choices"  # one ticket cannot serve `n` sequences
    SEVERAL_PROMPTS = "several_prompts"  # vLLM would apply the first prompt's ticket to all
    BEAM_SEARCH = "beam_search"  # vLLM drops the ticket
    PROMPT_LOGPROBS = "prompt_logprobs"  # KV holds no logits
    TRUNCATION = "truncation"  # the cut would depend on the token limit, which the legs differ in
    BUILT_IN_TOOLS = "built_in_tools"  # each turn that the engine takes would reuse the ticket
    PASS_THROUGH = "pass_through"  # a route that is never split
    SHORT_PROMPT = "short_prompt"
    CACHED_ON_DECODE = "cached_on_decode"
    NO_MATCHING_ENGINE = "no_matching_engine"  # the decode engine is paired with no prefill engine
    NO_PREFILL_ENGINE = "no_prefill_engine"
    NO_DECODE_ENGINE = "no_decode_engine"
    PREFILL_REJECTED = "prefill_rejected"
    NO_TICKET = "no_ticket"
    KV_LOAD_FAILED = "kv_load_failed"  # under kv_load_failure_policy "fail"
    DECODE_REJECTED = "decode_rejected"  # with an error that quotes what the proxy added


def plan_chat(body: Body, min_tokens: int) -> Unsplit | None:
    # Chat's `echo` always asks for the prompt's log-probabilities: `top_logprobs` defaults to 0.
    if body.value("echo"):
        return Unsplit.PROMPT_LOGPROBS
    return _plan_sampling(body) or _plan_length(prompt_tokens(body), min_tokens)


def plan_completion(body: Body, min_tokens: int) -> Unsplit | None:
    if body.value("echo") and body.value("logprobs") is not None:
        return Unsplit.PROMPT_LOGPROBS
    given = prompts(body)
    if len(given) > 1:
        return Unsplit.SEVERAL_PROMPTS
    num_tokens = sum(map(_estimate_tokens, given)) if min_tokens else 0
    return _plan_sampling(body) or _plan_length(num_tokens, min_tokens)


def plan_messages(body: Body, min_tokens: int) -> Unsplit | None:
    return _plan_length(prompt_tokens(body), min_tokens)


def plan_response(body: Body, min_tokens: int) -> Unsplit | None:
    if body.value("previous_response_id") is not None:
        raise errors.not_stored(404, "response_id")
    if body.value("background"):
        raise errors.not_stored(400, "background")
    if body.value("truncation") not in (None, "disabled"):
        return Unsplit.TRUNCATION
    tools = body.value("tools")
    if isinstance(tools, list) and any(
        isinstance(tool, dict) and tool.get("type") not in _OWN_TOOLS for tool in tools
    ):
        return Unsplit.BUILT_IN_TOOLS
    return _plan_length(prompt_tokens(body), min_tokens)


def plan_pass_through(body: Body, min_tokens: int) -> Unsplit | None:
    return Unsplit.PASS_THROUGH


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
    return size // _BYTES_PER_TOKEN


def _plan_sampling(body: Body) -> Unsplit | None:
    if body.value("use_beam_search"):
        return Unsplit.BEAM_SEARCH
    if body.value("n") not in (None, 1):
        return Unsplit.SEVERAL_CHOICES
    if body.value("prompt_logprobs") is not None:
        return Unsplit.PROMPT_LOGPROBS
    keep = body.value("truncate_prompt_tokens")
    if keep is not None and not (isinstance(keep, int) and keep > 0):
        return Unsplit.TRUNCATION
    return None


def _plan_length(num_tokens: int, min_tokens: int) -> Unsplit | None:
    return Unsplit.SHORT_PROMPT if num_tokens < min_tokens else None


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


def _estimate_tokens(prompt: Raw) -> int:
    if is_token_ids(prompt):
        return bytes(prompt).count(b",") + 1
    return len(prompt) // _BYTES_PER_TOKEN

"""Lists why a request may run unsplit, with the rules that several routes share.

vLLM coerces types ("3" is a valid `n`), so a field counts as harmless only in its plainest form.
"""

from enum import Enum

from baton_proxy.formats.body import Body

_SAMPLING_KEYS = ("use_beam_search", "n", "prompt_logprobs", "truncate_prompt_tokens")


class Unsplit(str, Enum):
    """The reason why a request ran unsplit, on one engine. The values are metric labels."""

    SEVERAL_CHOICES = "several_choices"  # one ticket cannot serve `n` sequences
    SEVERAL_PROMPTS = "several_prompts"  # vLLM would apply the first prompt's ticket to all
    BEAM_SEARCH = "beam_search"  # vLLM drops the ticket
    PROMPT_LOGPROBS = "prompt_logprobs"  # KV holds no logits
    TRUNCATION = "truncation"  # the cut would depend on the token limit, which the legs differ in
    BUILT_IN_TOOLS = "built_in_tools"  # each turn that the engine takes would reuse the ticket
    PASS_THROUGH = "pass_through"  # a route that is never split
    SHORT_PROMPT = "short_prompt"
    PLANNED = "planned"  # the TTFT and ITL targets allow it
    CACHED_ON_DECODE = "cached_on_decode"
    NO_MATCHING_ENGINE = "no_matching_engine"  # the decode engine is paired with no prefill engine
    NO_PREFILL_ENGINE = "no_prefill_engine"
    NO_DECODE_ENGINE = "no_decode_engine"
    PREFILL_REJECTED = "prefill_rejected"
    NO_TICKET = "no_ticket"
    KV_LOAD_FAILED = "kv_load_failed"  # under kv_load_failure_policy "fail"
    DECODE_REJECTED = "decode_rejected"  # with an error that quotes what the proxy added


def plan_sampling(body: Body) -> Unsplit | None:
    if body.fields.keys().isdisjoint(_SAMPLING_KEYS):
        return None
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

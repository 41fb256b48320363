"""Lists why a request may run unsplit, by its route or by the scheduler's choice."""

from enum import Enum


class Unsplit(str, Enum):
    """The reason why a request ran unsplit, on one engine. The values are metric labels."""

    SEVERAL_CHOICES = "several_choices"  # one ticket cannot serve `n` sequences
    SEVERAL_PROMPTS = "several_prompts"  # vLLM would apply the first prompt's ticket to all
    BEAM_SEARCH = "beam_search"  # vLLM drops the ticket
    PROMPT_LOGPROBS = "prompt_logprobs"  # KV holds no logits
    TRUNCATION = "truncation"  # the cut would depend on the token limit, which the legs differ in
    BUILT_IN_TOOLS = "built_in_tools"  # each turn that the engine takes would reuse the ticket
    PREVIOUS_RESPONSE = "previous_response"  # only one engine has the rest of its prompt
    BACKGROUND = "background"  # it is answered before it runs, so nothing tells when KV is loaded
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

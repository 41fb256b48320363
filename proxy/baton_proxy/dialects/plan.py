"""Holds the rules that several routes share for which requests must run unsplit.

vLLM coerces types ("3" is a valid `n`), so a field counts as harmless only in its plainest form.
"""

from baton_proxy.formats.body import Body
from baton_proxy.routing.unsplit import Unsplit

_SAMPLING_KEYS = ("use_beam_search", "n", "prompt_logprobs", "truncate_prompt_tokens")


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

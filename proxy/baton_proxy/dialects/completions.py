"""/v1/completions."""

import msgspec

from baton_proxy.dialects.choices import Choices
from baton_proxy.dialects.plan import Unsplit, plan_length, plan_sampling
from baton_proxy.dialects.route import MAX_TOKENIZED_BYTES, Route
from baton_proxy.dialects.turns import BYTES_PER_TOKEN, is_token_ids, prompts, rendering
from baton_proxy.formats.body import Body


class CompletionsRoute(Route):
    limit_keys = ("max_tokens",)
    default_limit = 16
    prompt_keys = ("prompt",)
    takes_media = False

    def plan(self, body: Body, min_tokens: int) -> Unsplit | None:
        if body.value("echo") and body.value("logprobs") is not None:
            return Unsplit.PROMPT_LOGPROBS
        given = prompts(body)
        if len(given) > 1:
            return Unsplit.SEVERAL_PROMPTS
        num_tokens = sum(map(_estimate_tokens, given)) if min_tokens else 0
        return plan_sampling(body) or plan_length(num_tokens, min_tokens)

    def prompt_of_ids(self, ids: list[int]) -> dict[str, object]:
        return {"prompt": ids}

    def for_tokenizing(self, body: Body) -> bytes | list[int] | None:
        if len(given := prompts(body)) != 1:
            return None
        if not is_token_ids(given[0]):
            return rendering(body).splice({"prompt": given[0]})
        if len(given[0]) > MAX_TOKENIZED_BYTES:
            return None
        try:
            return msgspec.json.decode(given[0], type=list[int])
        except msgspec.DecodeError:
            return None


def _estimate_tokens(prompt: msgspec.Raw) -> int:
    if is_token_ids(prompt):
        return bytes(prompt).count(b",") + 1
    return len(prompt) // BYTES_PER_TOKEN


ROUTES = [CompletionsRoute("/v1/completions", Choices)]

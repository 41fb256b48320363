"""Describes the route /v1/completions."""

import msgspec

from baton_proxy.dialects.choices import Choices
from baton_proxy.dialects.plan import plan_sampling
from baton_proxy.dialects.route import ALWAYS, MAX_TOKENIZED_BYTES, Route
from baton_proxy.dialects.turns import (
    BYTES_PER_TOKEN,
    count_prompts,
    is_token_ids,
    prompts,
    rendering,
)
from baton_proxy.formats.body import Body
from baton_proxy.routing.unsplit import Unsplit


class CompletionsRoute(Route):
    limit_keys = ("max_tokens",)
    default_limit = 16
    prompt_keys = ("prompt",)
    takes_media = False
    continues_from = ALWAYS

    def plan(self, body: Body) -> Unsplit | None:
        if body.value("echo") and body.value("logprobs") is not None:
            return Unsplit.PROMPT_LOGPROBS
        return Unsplit.SEVERAL_PROMPTS if len(prompts(body)) > 1 else plan_sampling(body)

    def choices(self, body: Body) -> int:
        return super().choices(body) * max(1, count_prompts(body))

    def prompt_tokens(self, body: Body) -> int:
        if len(given := prompts(body)) != 1:
            return super().prompt_tokens(body)
        if is_token_ids(given[0]):
            return bytes(given[0]).count(b",") + 1
        return len(given[0]) // BYTES_PER_TOKEN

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


ROUTES = [CompletionsRoute("/v1/completions", Choices)]

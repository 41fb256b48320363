"""Describes the route /v1/chat/completions."""

from baton_proxy.dialects.choices import Choices
from baton_proxy.dialects.plan import plan_sampling
from baton_proxy.dialects.route import Route
from baton_proxy.dialects.turns import rendering
from baton_proxy.formats.body import Body
from baton_proxy.routing.unsplit import Unsplit


class ChatRoute(Route):
    limit_keys = ("max_tokens", "max_completion_tokens")
    prompt_keys = ("messages", "tools", "documents")

    def plan(self, body: Body) -> Unsplit | None:
        # `echo` always asks for the prompt's log-probabilities here: `top_logprobs` defaults to 0.
        if body.value("echo"):
            return Unsplit.PROMPT_LOGPROBS
        return plan_sampling(body)

    def for_tokenizing(self, body: Body) -> bytes:
        return rendering(body).splice({})


ROUTES = [ChatRoute("/v1/chat/completions", Choices)]

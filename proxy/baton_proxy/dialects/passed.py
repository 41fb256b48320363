"""The routes that are never split, and go to one engine as they are."""

from baton_proxy.dialects.choices import Choices
from baton_proxy.dialects.messages import AnthropicRoute
from baton_proxy.dialects.route import NEVER, Route, answers_of, number
from baton_proxy.dialects.turns import count_prompts
from baton_proxy.formats.body import Body, first_byte
from baton_proxy.teams.team import Answers

_SCORING = (
    *("/v1/embeddings", "/pooling", "/classify"),
    *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
)
_OF_THE_FRONT_END = (
    *("/tokenize", "/detokenize", "/cohere/v2/chat/render"),
    *(
        f"/v1/{name}/render"
        for name in ("chat/completions", "completions", "messages", "responses")
    ),
    *(f"/v1/{name}/derender" for name in ("chat/completions", "completions")),
)


class PassedChoices(Choices):
    """Checks that a pass-through stream finishes. The proxy cannot rewrite or resume its leg."""

    can_resume = False
    gives_token_ids = False
    counts_on_request = False


class Generating(Route):
    """A route that generates, and so counts against a team's limits as the main ones do."""

    def answers(self, body: Body) -> Answers:
        sampling, inner = body, body.fields.get("sampling_params")
        if inner is not None and first_byte(inner) == b"{":
            sampling = Body(bytes(inner))
        elif body.fields.keys().isdisjoint(("messages", "prompt", "prompt_embeds")):
            return super().answers(body)  # such as embeddings, through /invocations
        limit = number(sampling, "max_completion_tokens") or number(sampling, "max_tokens")
        return answers_of(sampling, max(1, number(sampling, "n") or 1) * self._count(body), limit)

    def choices(self, body: Body) -> int:
        return self.answers(body).number

    def _count(self, body: Body) -> int:
        return max(1, count_prompts(body))


class Batch(Generating):
    def _count(self, body: Body) -> int:
        return max(1, count_prompts(body, ["messages"]))


class Decisions(Route):
    takes_priority = False  # it refuses a field that it does not know


ROUTES = [
    *map(Route, _SCORING),
    *(Route(path, needs_core=False) for path in _OF_THE_FRONT_END),
    AnthropicRoute("/v1/messages/count_tokens", needs_core=False),
    Batch("/v1/chat/completions/batch"),
    Decisions("/v1/decisions"),
    Route("/v1/systemone"),
    Route("/generative_scoring", keeps_salt_from=(0, 32)),
    Route("/v2/embed", keeps_salt_from=NEVER),
    Generating("/cohere/v2/chat", keeps_salt_from=NEVER),
    Generating("/inference/v1/generate", PassedChoices),
    Generating("/invocations", PassedChoices),
    Route("/v1/audio/transcriptions", takes_json=False, keeps_salt_from=NEVER),
    Route("/v1/audio/translations", takes_json=False, keeps_salt_from=NEVER),
    Route("/version", method="GET", takes_json=False, needs_core=False),
    Route("/inference/v1/render_fingerprint", method="GET", takes_json=False, needs_core=False),
    Route("/tokenizer_info", method="GET", takes_json=False, needs_core=False),
]

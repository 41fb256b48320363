"""The routes that are never split, and go to one engine as they are."""

from baton_proxy.dialects.choices import Choices
from baton_proxy.dialects.route import NEVER, Route

_SCORING = (
    *("/v1/embeddings", "/pooling", "/classify"),
    *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
)
_OF_THE_FRONT_END = (
    *("/tokenize", "/detokenize", "/v1/messages/count_tokens"),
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


ROUTES = [
    *map(Route, _SCORING),
    *(Route(path, needs_core=False) for path in _OF_THE_FRONT_END),
    Route("/v1/chat/completions/batch"),
    Route("/generative_scoring", keeps_salt_from=(0, 32)),
    Route("/v2/embed", keeps_salt_from=NEVER),
    Route("/cohere/v2/chat", keeps_salt_from=NEVER),
    Route("/inference/v1/generate", PassedChoices),
    Route("/invocations", PassedChoices),
    Route("/v1/audio/transcriptions", takes_json=False, keeps_salt_from=NEVER),
    Route("/v1/audio/translations", takes_json=False, keeps_salt_from=NEVER),
    Route("/version", method="GET", takes_json=False, needs_core=False),
    Route("/tokenizer_info", method="GET", takes_json=False, needs_core=False),
]

"""The allow-list of inference routes. No other path reaches an engine."""

import re
from collections.abc import Callable
from typing import NamedTuple

from baton_proxy.api import errors
from baton_proxy.api.body import Body
from baton_proxy.api.plan import (
    Unsplit,
    plan_chat,
    plan_completion,
    plan_messages,
    plan_pass_through,
    plan_response,
)


class Route(NamedTuple):
    path: str
    limit_keys: tuple[str, ...] = ()  # the fields that bound the answer's length; the last wins
    plan: Callable[[Body, int], Unsplit | None] = plan_pass_through
    method: str | None = "POST"  # None takes any
    takes_json: bool = True

    @property
    def needs_core(self) -> bool:
        """Whether an answer proves that the engine's core works; its front end tokenises alone."""
        return not ("token" in self.path or "render" in self.path or "version" in self.path)


def _refuse_stored(body: Body, min_tokens: int) -> Unsplit | None:
    raise errors.not_stored(404, "response_id")


CHAT = Route("/v1/chat/completions", ("max_tokens", "max_completion_tokens"), plan_chat)
COMPLETIONS = Route("/v1/completions", ("max_tokens",), plan_completion)
MESSAGES = Route("/v1/messages", ("max_tokens",), plan_messages)
RESPONSES = Route("/v1/responses", ("max_output_tokens",), plan_response)

_PASS_THROUGH = (
    *("/v1/embeddings", "/v2/embed", "/pooling", "/classify"),
    *("/score", "/v1/score", "/generative_scoring", "/rerank", "/v1/rerank", "/v2/rerank"),
    *("/tokenize", "/detokenize", "/v1/messages/count_tokens"),
    *("/v1/chat/completions/batch", "/cohere/v2/chat", "/inference/v1/generate", "/invocations"),
    *(f"{route.path}/render" for route in (CHAT, COMPLETIONS, MESSAGES, RESPONSES)),
    *(f"{route.path}/derender" for route in (CHAT, COMPLETIONS)),
)

ROUTES = {
    route.path: route
    for route in (
        *(CHAT, COMPLETIONS, MESSAGES, RESPONSES),
        *(Route(path) for path in _PASS_THROUGH),
        Route("/v1/audio/transcriptions", takes_json=False),
        Route("/v1/audio/translations", takes_json=False),
        Route("/version", method="GET", takes_json=False),
        Route("/tokenizer_info", method="GET", takes_json=False),
    )
}

_STORED = Route("/v1/responses/{id}", plan=_refuse_stored, method=None, takes_json=False)
_STORED_PATH = re.compile(r"/v1/responses/[^/]+(/cancel|/input_items)?")


def find_route(path: str) -> Route | None:
    return ROUTES.get(path) or (_STORED if _STORED_PATH.fullmatch(path) else None)

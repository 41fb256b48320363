"""The allow-list of inference routes. No other path reaches an engine."""

from collections.abc import Callable
from typing import NamedTuple

from baton_proxy.api.body import Body
from baton_proxy.api.plan import Unsplit, plan_chat, plan_completion


class Route(NamedTuple):
    path: str
    limit_keys: tuple[str, ...]  # the fields that bound the answer's length
    plan: Callable[[Body, int], Unsplit | None]


ROUTES = {
    route.path: route
    for route in (
        Route("/v1/chat/completions", ("max_tokens", "max_completion_tokens"), plan_chat),
        Route("/v1/completions", ("max_tokens",), plan_completion),
    )
}

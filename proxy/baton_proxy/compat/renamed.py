"""Released names whose work something else does now.

Those of a request's inner parts stand for their successors, whose arguments may differ.
"""

from collections.abc import Callable

from baton_proxy.dialects.choices import Choices
from baton_proxy.dialects.passed import PassedChoices
from baton_proxy.dialects.route import Route
from baton_proxy.dialects.table import ROUTES
from baton_proxy.formats.body import Body
from baton_proxy.request.request import Request
from baton_proxy.server.uvicorn_parts import outlet
from baton_proxy.streams.framing import Framing
from baton_proxy.streams.pump import Pump
from baton_proxy.upstream.calls import CallError, Calls
from baton_proxy.upstream.connection import Answer
from baton_proxy.upstream.connection_pool import PooledClient

__all__ = ["PassedChoices"]

CHAT = ROUTES["/v1/chat/completions"]
COMPLETIONS = ROUTES["/v1/completions"]
MESSAGES = ROUTES["/v1/messages"]
RESPONSES = ROUTES["/v1/responses"]

plan_chat = CHAT.plan
plan_completion = COMPLETIONS.plan
plan_messages = MESSAGES.plan
plan_response = RESPONSES.plan
plan_pass_through = ROUTES["/tokenize"].plan

Asking = Calls
HttpAnswer = Answer
LegClient = PooledClient
Outlet = outlet
Shortcut = Callable[[bytes], bool]
WholeEvents = Framing
shortcut = Pump


class Completions(Choices):
    default_limit = COMPLETIONS.default_limit


def prefill_body(route: Route, body: Body, lease_id: str) -> bytes:
    return route.prefill_body(body, lease_id)


def token_limit(route: Route, body: Body) -> int | None:
    return route.token_limit(body)


def continue_from(route: Route, body: Body, ids: list[int], carried: int, left: int | None) -> Body:
    return route.continue_from(body, ids, carried, left)


def for_tokenizing(request: Request) -> bytes | list[int]:
    if (prompt := request.route.for_tokenizing(request.body)) is None:
        raise CallError("the prompt cannot be rendered")
    return prompt

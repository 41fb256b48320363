"""Foresees the refusal of a request whose prompt and token limit overflow the context.

Only the decode leg meets it, as the prefill leg has a limit of its own. By then a long prefill's
keep-alive comments would have sent status 200, and clients act on this error by its status.
"""

import random

from baton_proxy.api import routes
from baton_proxy.api.body import PROMPT_KEYS
from baton_proxy.fleet.calls import CallError
from baton_proxy.fleet.engine import Engine
from baton_proxy.relay.asking import for_tokenizing
from baton_proxy.relay.request import Request
from baton_proxy.relay.services import Services
from baton_proxy.streams.continuation import token_limit

_TEMPLATE_TOKENS = 256
_COUNT_SECS = 2.0  # the first comment waits for it


async def expects_refusal(services: Services, request: Request) -> bool:
    """No, when in doubt. It asks an engine only if the prompt's size leaves the question open."""
    body, engines = request.body, services.answerers(request.demand)
    limit = token_limit(request.route, body)
    if not engines or limit is None or body.value("truncate_prompt_tokens") is not None:
        return False
    engine = random.choice(engines)
    size = sum(len(body.fields.get(key, b"")) for key in PROMPT_KEYS)  # a token is a byte or more
    if (context := engine.context_tokens) is None or limit + size + _TEMPLATE_TOKENS <= context:
        return False
    try:
        return limit + await _count(services, engine, request) > context
    except CallError:
        return False


async def _count(services: Services, engine: Engine, request: Request) -> int:
    if request.route is routes.MESSAGES:
        path, key, data = "/v1/messages/count_tokens", "input_tokens", request.body.splice({})
    elif isinstance(prompt := for_tokenizing(request), list):
        return len(prompt)
    else:
        path, key, data = "/tokenize", "count", prompt
    return int(await services.calls.ask(engine, path, key, data, _COUNT_SECS))

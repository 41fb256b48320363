"""Foresees the refusal of a request whose prompt and token limit overflow the context.

Only the decode leg meets it, as the prefill leg has a limit of its own. By then a long prefill's
keep-alive comments would have sent status 200, and clients act on this error by its status.
"""

import random

from baton_proxy.api import loose_json, routes
from baton_proxy.api.body import PROMPT_KEYS
from baton_proxy.api.plan import RENDERING_KEYS, prompts
from baton_proxy.fleet.calls import CallError
from baton_proxy.fleet.engine import Engine
from baton_proxy.relay.request import Request
from baton_proxy.relay.services import Services
from baton_proxy.streams.continuation import as_chat, is_text_only, token_limit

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
    route, body, path, key = request.route, request.body, "/tokenize", "count"
    data = body.only(body.fields.keys() & RENDERING_KEYS).splice({})
    if route is routes.MESSAGES:
        path, key, data = "/v1/messages/count_tokens", "input_tokens", body.splice({})
    elif route is routes.RESPONSES:
        if not is_text_only(body) or (chat := as_chat(body)) is None:
            raise CallError("the prompt cannot be rendered")
        data = loose_json.encode({"model": request.demand.model, **chat})
    elif len(given := prompts(body)) == 1:
        if isinstance(prompt := loose_json.decode(given[0]), list):
            return len(prompt)
        data = body.only(body.fields.keys() & RENDERING_KEYS).splice({"prompt": given[0]})
    return int(await services.calls.ask(engine, path, key, data, _COUNT_SECS))

"""Asks engines for what only they know, such as a prompt's tokens."""

import contextlib
import math
import random
import time

from baton_proxy.dialects.route import Question
from baton_proxy.dialects.turns import is_text_only
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.formats.body import PROMPT_KEYS
from baton_proxy.request.request import Request
from baton_proxy.request.services import Services
from baton_proxy.upstream.calls import CallError

_TEMPLATE_TOKENS = 256
_COUNT_SECS = 2.0  # the first comment waits for it


async def token_ids(services: Services, request: Request) -> list[int] | None:
    """To match KV events. None for media, or if no engine can tell at once."""
    router, demand = services.router, request.demand
    engines = router.candidates(Role.PREFILL, demand) or services.answerers(demand)
    willing = [engine for engine in engines if engine.shunned_until <= time.monotonic()]
    is_followed = any(map(router.caches.blocks.follows, router.fleet))
    if not (willing and is_followed and is_text_only(request.body)):
        return None
    if not isinstance(prompt := request.route.for_tokenizing(request.body), bytes):
        return prompt
    try:
        return await services.calls.tokenize(random.choice(willing), prompt)
    except CallError:
        return None


async def learn_fingerprint(services: Services, engine: Engine) -> None:
    """For a stream whose choices may end before the event that would tell it."""
    if engine.system_fingerprint is None:
        engine.system_fingerprint = ""  # only one request waits for it
        with contextlib.suppress(CallError):
            model = next(iter(engine.models), None)
            engine.system_fingerprint = await services.calls.system_fingerprint(engine, model)


async def expects_refusal(services: Services, request: Request) -> bool:
    """Whether the prompt and the token limit overflow the context. No, when in doubt.

    Only the decode leg meets that error, as the prefill leg has a limit of its own. By then a long
    prefill's keep-alive comments would have sent status 200, and clients act on it by its status.
    """
    body, engines = request.body, services.answerers(request.demand)
    limit = request.route.token_limit(body)
    if not engines or limit is None or body.value("truncate_prompt_tokens") is not None:
        return False
    engine = max(engines, key=lambda each: (each.context_tokens or math.inf, random.random()))
    size = sum(len(body.fields.get(key, b"")) for key in PROMPT_KEYS)  # a token is a byte or more
    if (context := engine.context_tokens) is None or limit + size + _TEMPLATE_TOKENS <= context:
        return False
    if isinstance(count := request.route.for_counting(body), Question):
        try:
            count = int(await services.calls.ask(engine, *count, _COUNT_SECS))
        except CallError:
            return False
    return count is not None and limit + count > context

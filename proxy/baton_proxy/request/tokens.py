"""Asks engines for what only they know, such as a prompt's tokens."""

import contextlib
import math
import random
import time

from baton_proxy.dialects.dialect import counts
from baton_proxy.dialects.route import Question
from baton_proxy.dialects.turns import is_text_only
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.formats.body import PROMPT_KEYS
from baton_proxy.request.request import Request
from baton_proxy.request.services import Services
from baton_proxy.routing.prompt import Prompt
from baton_proxy.upstream.calls import CallError

_TEMPLATE_TOKENS = 256
_COUNT_SECS = 2.0  # the first keep-alive comment waits for the count


async def learn_token_ids(request: Request, prompt: Prompt) -> None:
    """Tokenize a text prompt to match it with KV events. A slow engine is not waited for."""
    services, body = request.services, request.body
    engines = request.candidates(Role.PREFILL) or request.answerers()
    willing = [engine for engine in engines if engine.backed_off_until <= time.monotonic()]
    followed = services.scheduler.world.caches.blocks.followed
    is_followed = any(engine in followed for engine in services.fleet)
    if not (willing and is_followed and is_text_only(body)):
        return
    if isinstance(ids := request.route.for_tokenizing(body), bytes):
        try:
            ids = await request.services.calls.tokenize(random.choice(willing), ids)
        except CallError:
            return
    if ids:
        salt = body.value("cache_salt")
        prompt.take_ids(ids, salt if isinstance(salt, str) else None)


async def takes_ids(request: Request, engine: Engine) -> bool | None:
    """Ask whether an engine would go on from a stream's token ids. None if it does not say."""
    try:
        usage = await request.services.calls.ask(engine, *request.route.trial_of_ids(request.body))
    except CallError:
        return None
    return counts(usage, [0])


async def learn_fingerprint(services: Services, engine: Engine) -> None:
    """Ask once for an engine's `system_fingerprint`, which a stream may need before it comes."""
    if engine.system_fingerprint is None:
        engine.system_fingerprint = ""  # only one request waits for it
        with contextlib.suppress(CallError):
            model = engine.first_model
            engine.system_fingerprint = await services.calls.system_fingerprint(engine, model)


async def expects_refusal(request: Request) -> bool:
    """Return whether the prompt and the token limit overflow the context; false when in doubt.

    Only the decode leg meets that error, as the prefill leg has a limit of its own. By then a long
    prefill's keep-alive comments would have sent status 200, and clients act on it by its status.
    """
    body, engines = request.body, request.answerers()
    limit = request.route.token_limit(body)
    if not engines or limit is None or body.value("truncate_prompt_tokens") is not None:
        return False
    engine = max(engines, key=lambda each: (each.context_tokens or math.inf, random.random()))
    size = sum(len(body.fields.get(key, b"")) for key in PROMPT_KEYS)  # a token is a byte or more
    if (context := engine.context_tokens) is None or limit + size + _TEMPLATE_TOKENS <= context:
        return False
    if isinstance(count := request.route.for_counting(body), Question):
        try:
            count = int(await request.services.calls.ask(engine, *count, _COUNT_SECS))
        except CallError:
            return False
    return count is not None and limit + count > context

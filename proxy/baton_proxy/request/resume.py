"""Readies a stream that has lost its engine for another."""

import asyncio
import contextlib
import random
from typing import Any

from baton_proxy.dialects.dialect import Emitted
from baton_proxy.dialects.turns import as_chat
from baton_proxy.formats import errors, loose_json
from baton_proxy.request.request import Request
from baton_proxy.request.services import Services
from baton_proxy.upstream.calls import CallError

_MAX_CHARACTER_TOKENS = 4
# vLLM 0.22 and 0.24 ignore a chat's prompt ids without a word, and would begin the answer again.
_TAKES_PROMPT_IDS = (0, 30)


async def resume(services: Services, request: Request) -> None:
    """Raises `ApiError` if the stream cannot go on as if unbroken."""
    stream, how = request.stream, "failed"
    try:
        if stream.replay():
            how = "replayed"
        elif (emitted := stream.emitted()) is not None and await _takes_ids(services, request):
            stream.carry_on(*await _Tokens(services, request).of(emitted))
            how = "continued"
    except CallError:
        pass
    request.record.resumed = how
    services.metrics.resumes.labels(how).inc()
    if how == "failed":
        raise errors.engine_lost()


async def _takes_ids(services: Services, request: Request) -> bool:
    if not request.route.may_ignore_ids:
        return True
    engines = services.answerers(request.demand)
    versions = await asyncio.gather(*map(services.health.version, engines))
    return all(version is None or version >= _TAKES_PROMPT_IDS for version in versions)


class _Tokens:
    """Asks live engines what a dead one can no longer tell."""

    def __init__(self, services: Services, request: Request) -> None:
        self._services = services
        self._request = request

    async def of(self, emitted: Emitted) -> tuple[list[int], list[int]]:
        """The ids of the prompt, and of what has been sent of the answer."""
        if emitted.prompt_ids is not None and emitted.token_ids is not None:
            return emitted.prompt_ids, await self._whole_characters(emitted)
        if (chat := as_chat(self._request.body)) is None:
            raise CallError("the prompt cannot be rendered")
        prompt_ids = await self._ask("/tokenize", chat, "tokens")
        if emitted.prompt_count not in (None, 0, len(prompt_ids)):
            raise CallError("the prompt was rendered differently")
        text = {"prompt": emitted.text, "add_special_tokens": False}
        return prompt_ids, await self._ask("/tokenize", text, "tokens")

    async def _whole_characters(self, emitted: Emitted) -> list[int]:
        """An event of several tokens can end with part of a character, which its text lacks."""
        ids = list(emitted.token_ids or ())
        with contextlib.suppress(CallError):
            for _ in range(min(emitted.last_event_tokens, _MAX_CHARACTER_TOKENS) - 1):
                tail = {"tokens": ids[-_MAX_CHARACTER_TOKENS:]}
                if not (await self._ask("/detokenize", tail, "prompt")).endswith("\ufffd"):
                    break
                ids.pop()
        return ids

    async def _ask(self, path: str, body: dict[str, Any], key: str) -> Any:
        demand = self._request.demand
        if not (engines := self._services.answerers(demand)):
            raise CallError("no engine is ready")
        data = loose_json.encode({"model": demand.model, **body})
        return await self._services.calls.ask(random.choice(engines), path, key, data)

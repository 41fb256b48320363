"""Readies a stream that has lost its engine for another."""

import contextlib
import random
from typing import Any

from baton_proxy.dialects.dialect import Emitted, counts
from baton_proxy.dialects.turns import as_chat
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.formats import errors, loose_json
from baton_proxy.loop.pacing import paced
from baton_proxy.request.request import Request
from baton_proxy.request.services import Services
from baton_proxy.streams.continuation import is_greedy, shows_all
from baton_proxy.upstream.calls import CallError

_MAX_CHARACTER_TOKENS = 4


async def resume(services: Services, request: Request) -> None:
    """Raises `ApiError` if the stream cannot go on as if unbroken."""
    stream = request.stream
    if stream.needs_proof:  # so the last leg gave the client nothing, and the next is the same
        return
    async with services.resuming:
        await paced(stream.catch_up())
    engines = services.answerers(request.demand)
    if request.demand.written_by and not engines:
        raise give_up(services, request)
    unseeded = [engine for engine in engines if not engine.honours_seeds]
    if stream.replay(honours_seeds=not unseeded or len(unseeded) < len(engines)):
        if not is_greedy(request.body) and stream.has_output:
            request.tried[Role.DECODE].update(unseeded)
        _note(services, request, "replayed")
        return
    if (emitted := stream.emitted()) is None:
        raise give_up(services, request)
    try:
        prompt_ids, token_ids = await ids_to_go_on_from(services, request, emitted)
    except CallError:
        raise give_up(services, request) from None
    stream.carry_on(prompt_ids, token_ids, lambda: _note(services, request, "continued"))


async def ids_to_go_on_from(
    services: Services, request: Request, emitted: Emitted
) -> tuple[list[int], list[int]]:
    """Those of the prompt, and of what has been sent of the answer. Raises `CallError`."""
    return await _Tokens(services, request).of(emitted)


def give_up(services: Services, request: Request) -> errors.ApiError:
    _note(services, request, "failed")
    return errors.engine_lost()


async def takes_ids(services: Services, request: Request, engine: Engine) -> bool | None:
    """Ask an engine, for a route whose own stream would tell too late. None if it does not say."""
    try:
        usage = await services.calls.ask(engine, *request.route.trial_of_ids(request.body))
    except CallError:
        return None
    return counts(usage, [0])


def _note(services: Services, request: Request, how: str) -> None:
    request.record.resumed = how
    services.metrics.resumes.labels(how).inc()


class _Tokens:
    """Asks live engines what a dead one can no longer tell."""

    def __init__(self, services: Services, request: Request) -> None:
        self._services = services
        self._request = request

    async def of(self, emitted: Emitted) -> tuple[list[int], list[int]]:
        if emitted.prompt_ids is not None and emitted.token_ids is not None:
            token_ids = await self._whole_characters(emitted)
            if emitted.may_lag and token_ids:
                await self._check_nothing_is_held(emitted.text, token_ids)
            return emitted.prompt_ids, token_ids
        if (chat := as_chat(self._request.body)) is None:
            raise CallError("the prompt cannot be rendered")
        prompt_ids = await self._ask("/tokenize", chat, "tokens")
        if emitted.prompt_count not in (None, 0, len(prompt_ids)):
            raise CallError("the prompt was rendered differently")
        text = {"prompt": emitted.text, "add_special_tokens": False}
        return prompt_ids, await self._ask("/tokenize", text, "tokens")

    async def _check_nothing_is_held(self, sent: str, token_ids: list[int]) -> None:
        try:
            written = await self._ask("/detokenize", {"tokens": token_ids}, "prompt")
        except CallError as error:
            if error.lacks_route:
                return
            raise
        if not shows_all(sent, written):
            raise CallError("the engine's parser has held back some of the text")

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

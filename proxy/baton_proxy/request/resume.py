"""Builds the payload that continues a stream on another engine, after a death or for a move."""

import contextlib
import random
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from baton_connector.wire.output import OUTPUT_KEY
from baton_proxy.dialects.dialect import Emitted
from baton_proxy.dialects.turns import as_chat
from baton_proxy.fleet.engine import Engine
from baton_proxy.formats import errors, loose_json
from baton_proxy.formats.body import Body
from baton_proxy.formats.tickets import with_params
from baton_proxy.loop.pacing import paced
from baton_proxy.request.request import Payload, Request
from baton_proxy.routing.unsplit import Unsplit
from baton_proxy.streams.continuation import is_greedy, shows_all
from baton_proxy.upstream.calls import CallError

_MAX_CHARACTER_TOKENS = 4


async def resume(request: Request, avoid: Callable[[Iterable[Engine]], None]) -> Payload:
    """Return the payload that replays or continues a stream whose engine has failed.

    `avoid` is given the engines that must not decode it. Raises `ApiError` if it cannot go on.
    """
    stream = request.stream
    await catch_up(request)
    engines = request.answerers()
    if request.served.model and not engines:
        raise give_up(request)
    unseeded = [engine for engine in engines if not engine.honours_seeds]
    if stream.replay(honours_seeds=not unseeded or len(unseeded) < len(engines)):
        if not is_greedy(request.body) and stream.has_output:
            avoid(unseeded)
        note_resumed(request, "replayed")
        return request.payload
    if any(engine.readmits for engine in engines) and (rest := readmission(request)):
        avoid(engine for engine in engines if not engine.readmits)
        return rest
    if (emitted := stream.emitted()) is None:
        raise give_up(request)
    try:
        return await continuation(request, emitted)
    except CallError:
        raise give_up(request) from None


async def catch_up(request: Request) -> None:
    """Parse what the client has been sent."""
    async with request.services.resuming:
        await paced(request.stream.catch_up())


def readmission(request: Request) -> Payload | None:
    """Return the client's own request with the answer so far, if its tokens have been told."""
    if not (ids := request.stream.told_ids()):
        return None
    first = request.payload
    tokens = (first.prompt and first.prompt.tokens) or first.rough_tokens
    rest = _rest(request, with_params(first.body, {OUTPUT_KEY: ids}), tokens, ids)
    return replace(rest, answer_tokens=max(1, first.answer_tokens - len(ids)), earlier=ids)


async def continuation(request: Request, emitted: Emitted) -> Payload:
    """Return a request whose prompt ends with the answer so far. Raises `CallError`."""
    prompt_ids, token_ids = await _Tokens(request).of(emitted)
    body = request.stream.continuation(prompt_ids, token_ids)
    rest = _rest(request, body, len(prompt_ids), token_ids)
    return replace(rest, continues=(prompt_ids, token_ids))


def _rest(request: Request, body: Body, prompt_tokens: int, token_ids: list[int]) -> Payload:
    route, first, scheduler = request.route, request.payload, request.services.scheduler
    tokens, unsplit = prompt_tokens + len(token_ids), first.unsplit
    if unsplit is Unsplit.SHORT_PROMPT and tokens >= scheduler.min_prefill_tokens(request.model):
        unsplit = None
    prompt = (first.prompt or route.read_prompt(first.body)).followed_by(len(token_ids))
    return Payload(body, prompt, tokens, route.answer_tokens(body), unsplit)


def give_up(request: Request) -> errors.ApiError:
    note_resumed(request, "failed")
    return errors.engine_lost()


def note_resumed(request: Request, how: str) -> None:
    request.continuity.resumed = how
    request.services.metrics.resumes.labels(how).inc()


class _Tokens:
    """Recovers a stream's token ids, and asks live engines for what its events did not show."""

    def __init__(self, request: Request) -> None:
        self._request = request

    async def of(self, emitted: Emitted) -> tuple[list[int], list[int]]:
        """Return the token ids of the prompt, and of the output that the client has."""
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
        """Return the output's ids, less any last ones that hold only part of a character."""
        ids = list(emitted.token_ids or ())
        with contextlib.suppress(CallError):
            for _ in range(min(emitted.last_event_tokens, _MAX_CHARACTER_TOKENS) - 1):
                tail = {"tokens": ids[-_MAX_CHARACTER_TOKENS:]}
                if not (await self._ask("/detokenize", tail, "prompt")).endswith("\ufffd"):
                    break
                ids.pop()
        return ids

    async def _ask(self, path: str, body: dict[str, Any], key: str) -> Any:
        request = self._request
        if not (engines := request.answerers()):
            raise CallError("no engine is ready")
        data = loose_json.encode({"model": request.model, **body})
        return await request.services.calls.ask(random.choice(engines), path, key, data)

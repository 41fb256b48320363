"""Moves a stream, with its KV, from an engine that is leaving to one that stays.

The old leg is left unread, but open, until the new one has shown that it goes on from the tokens
that the client has. So a move that fails costs the client a pause, and nothing else.
"""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.formats.errors import ApiError
from baton_proxy.formats.events import parse_event, split_events
from baton_proxy.formats.usage import CacheCounts
from baton_proxy.loop.pacing import paced
from baton_proxy.request.failure import EngineFailedError
from baton_proxy.request.fetch import Fetch
from baton_proxy.request.leg import Leg
from baton_proxy.request.resume import ids_to_go_on_from
from baton_proxy.request.services import Services
from baton_proxy.routing.seats import AnswerSeat
from baton_proxy.streams.framing import Framing
from baton_proxy.upstream.calls import CallError
from baton_proxy.upstream.connection import LegError

_LOOK_SECS = 0.1
_AT_ONCE = 8  # from one engine. The others go on streaming until it is their turn.
_MAX_FAILURES = 3
_RETRY_SECS = 0.5
_LINK_SECS = 3.0  # a stream whose KV should take longer stays
_PATIENCE_SECS = 5.0  # for the holder's answer, and again for the KV
_PAUSE_SECS = 15.0  # at most, for the client
_FREE_BLOCKS = 2  # a stream with no more than these may move without its KV
_HAS_KV = ("loaded", "unneeded")


async def follow_leavers(get_services: Callable[[], Services]) -> None:
    """Pause the streams that should move now. Their own requests' tasks do the rest."""
    while True:
        await asyncio.sleep(_LOOK_SECS)
        _look(get_services())


def _look(services: Services) -> None:
    """Apart from the loop, whose variable would keep an engine that has left."""
    for engine in services.router.fleet:
        if engine.waits and (engine.draining or engine.writes_while_out):
            _pause_some(services, engine)


def _pause_some(services: Services, engine: Engine) -> None:
    now = time.monotonic()
    legs = [(leg, leg.pump) for leg in engine.waits if isinstance(leg, Leg) and leg.pump]
    # A stream whose client does not read may take long to come to its pause, and loses its turn.
    room = _AT_ONCE - sum(pump.is_paused and now < leg.request.moves_from for leg, pump in legs)
    for leg, pump in legs:
        request = leg.request
        if room <= 0:
            return
        if pump.is_paused or engine.takes(leg.seat.role) or now < request.moves_from:
            continue
        if not request.stream.can_move or len(request.failed_moves) >= _MAX_FAILURES:
            request.moves_from = math.inf
            continue
        request.moves_from = now + _RETRY_SECS
        if _takers(services, leg)[1]:
            pump.pause()
            room -= 1


def _takers(services: Services, old: Leg[AnswerSeat]) -> tuple[Role, list[Engine]]:
    """The engines that its stream could go to now, and their pool."""
    request, demand = old.request, old.seat.demand
    tokens = demand.tokens + request.stream.usage.tokens + (old.pump.tokens if old.pump else 0)
    role, engines = services.answering_pool(request.demand, {})
    found = services.router.fetches.takers(
        engines, old.engine, tokens, _LINK_SECS, time.monotonic()
    )
    return role, [engine for engine in found if engine not in request.failed_moves] or found


async def move(services: Services, old: Leg[AnswerSeat]) -> Leg[AnswerSeat] | None:
    """Return the leg that the stream goes on with, or None if it stays with the old one."""
    request, retry_secs = old.request, _RETRY_SECS
    request.moves_from = math.inf
    old.engine.held_legs += 1
    try:
        async with services.resuming:
            await paced(request.stream.catch_up())
        if (emitted := request.stream.emitted()) is None:  # such as one with reasoning
            retry_secs = math.inf if request.stream.has_output else 0.0
            return None
        prompt_ids, token_ids = await ids_to_go_on_from(services, request, emitted)
        is_mid_character = emitted.has_loose_tokens or token_ids != emitted.token_ids
        if is_mid_character and request.stream.shows_tokens:  # its last tokens would come twice
            retry_secs = 0.0
            return None
        return await _Move(services, old, prompt_ids, token_ids).run()
    except CallError:
        return None
    finally:
        request.moves_from = time.monotonic() + retry_secs
        old.engine.held_legs -= 1


class _Move:
    def __init__(
        self, services: Services, old: Leg[AnswerSeat], prompt_ids: list[int], token_ids: list[int]
    ) -> None:
        self._services, self._old, self._request = services, old, old.request
        self._prompt_ids, self._token_ids = prompt_ids, token_ids

    async def run(self) -> Leg[AnswerSeat] | None:
        services, old, request = self._services, self._old, self._request
        role, takers = _takers(services, old)
        if not takers:
            return None
        new = Leg(request, services.router.move(role, takers, old.seat.demand, self._num_tokens))
        new.hint = hint = Fetch(
            services.watches, new.engine, old.engine.cards, _PATIENCE_SECS, True
        )
        opening = asyncio.create_task(self._open(new, hint))
        problem = "its request has ended"
        try:
            problem = await self._problem(new, opening, hint)
        finally:
            opening.cancel()
            if problem:
                new.close(problem)
        services.metrics.moves.labels("stayed" if problem else "moved").inc()
        if problem:
            request.failed_moves.append(new.engine)
            return None
        old.close("its stream has moved")
        request.record.moves += 1
        request.stream.carry_on(self._prompt_ids, self._token_ids)
        # Only the old engine knows what it had found cached, and the new one finds it all.
        new.counts = CacheCounts(*((hint.fetched and hint.fetched.first_counts) or ()))
        return new

    @property
    def _num_tokens(self) -> int:
        return len(self._prompt_ids) + len(self._token_ids)

    async def _problem(
        self, new: Leg[AnswerSeat], opening: "asyncio.Task[str]", hint: Fetch
    ) -> str:
        """Empty if there is none."""
        deadline = time.monotonic() + _PAUSE_SECS
        either: list[asyncio.Future[Any]] = [opening, hint.word]
        await asyncio.wait(either, timeout=_PAUSE_SECS, return_when=asyncio.FIRST_COMPLETED)
        if not opening.done() and (word := hint.fetched) and word.outcome not in _HAS_KV:
            block_tokens = (new.engine.work.report and new.engine.work.report.block_tokens) or 1
            if self._num_tokens > _FREE_BLOCKS * block_tokens:  # it would stall the streams there
                return "the stream's KV did not come"
        await asyncio.wait([opening], timeout=max(0.0, deadline - time.monotonic()))
        return opening.result() if opening.done() else "it took too long to go on"

    async def _open(self, new: Leg[AnswerSeat], hint: Fetch) -> str:
        stream = self._request.stream
        body = new.expecting(hint.add_to(stream.continuation(self._prompt_ids, self._token_ids)))
        new.seat.send()
        try:
            await new.send(self._services.legs, "POST", body.splice(stream.additions))
            if not new.is_stream:
                return f"status {new.answer.status}"
            framing, seen = Framing(), b""
            while piece := await new.answer.read():
                seen += piece
                for fields in filter(
                    None, map(parse_event, split_events(framing.whole_events(piece)))
                ):
                    new.answer.put_back(seen)
                    has_read = stream.dialect.has_read(fields, self._prompt_ids + self._token_ids)
                    return "" if has_read else "it did not go on from the stream's tokens"
        except EngineFailedError as failure:
            return failure.problem or "it failed"
        except (LegError, ApiError) as error:
            return str(error) or "it cannot be reached"
        return "its stream was empty"

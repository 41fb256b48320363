"""Decides when a stream leaves an engine that is draining or stopping, and where it goes.

A move is an attempt like the one after a death, except that it fetches the stream's KV and that
the old attempt stays open, unread, until the new one has shown that it goes on from the client's
tokens. So a move that fails costs the client one long ITL, and nothing else.
"""

import asyncio
import math
import time

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.registry import Fleet
from baton_proxy.formats.errors import ApiError
from baton_proxy.loop.jobs import abandon, first_of
from baton_proxy.request.attempt import Attempt
from baton_proxy.request.decode_leg import DecodeLeg
from baton_proxy.request.failure import EngineFailedError
from baton_proxy.request.request import Payload, Request
from baton_proxy.request.resume import catch_up, continuation, readmission
from baton_proxy.routing.policy import Fetch
from baton_proxy.scheduler.tuning import ANSWER_TOKENS
from baton_proxy.upstream.calls import CallError

_LOOK_SECS = 0.1
_AT_ONCE = 8  # from one engine. The others go on streaming until it is their turn.
_MAX_FAILURES = 3
_RETRY_SECS = 0.5
_LINK_SECS = 3.0  # a stream whose KV should take longer stays
_PATIENCE_SECS = 5.0  # for the holder's answer, and again for the KV
_PAUSE_SECS = 15.0  # at most, for the client
_FREE_BLOCKS = 2  # a stream with no more than these may move without its KV
_FIRST_RELEASE = (0, 2)  # a build from source may call itself 0.1
_HAS_KV = ("loaded", "unneeded")


async def follow_leavers(fleet: Fleet) -> None:
    """Pause the streams that should move now. Their own requests' tasks do the rest."""
    while True:
        await asyncio.sleep(_LOOK_SECS)
        _look(fleet)


async def move(old: Attempt) -> Attempt:
    """Return the attempt that a paused stream goes on with, which is `old` if it stays."""
    leg, continuity, retry_secs = old.decode, old.request.continuity, _RETRY_SECS
    continuity.moves_from = math.inf
    leg.engine.held_legs += 1
    try:
        if isinstance(rest := await _rest_of(old.request), Payload):
            return await _try(old, rest)
        retry_secs = rest
        return old
    finally:
        continuity.moves_from = time.monotonic() + retry_secs
        leg.engine.held_legs -= 1
        if leg.pump is not None:
            leg.pump.is_paused = False


def _look(fleet: Fleet) -> None:
    """Pause streams on leaving engines. Inlined, its variable would keep a removed one alive."""
    for engine in fleet:
        if engine.waits and (engine.draining or engine.streams_while_out):
            _pause_some(engine)


def _pause_some(engine: Engine) -> None:
    now = time.monotonic()
    legs = [(leg, leg.pump) for leg in engine.waits if isinstance(leg, DecodeLeg) and leg.pump]
    # A stream whose client does not read may take long to come to its pause, and loses its turn.
    moving = sum(pump.is_paused and now < leg.request.continuity.moves_from for leg, pump in legs)
    for leg, pump in legs:
        continuity = leg.request.continuity
        if moving >= _AT_ONCE:
            return
        if pump.is_paused or engine.takes(leg.seat.role) or now < continuity.moves_from:
            continue
        if not leg.request.stream.can_move or len(continuity.failed_moves) >= _MAX_FAILURES:
            continuity.moves_from = math.inf
            continue
        continuity.moves_from = now + _RETRY_SECS
        if _takers(leg)[1]:
            pump.pause()
            moving += 1


def _takers(old: DecodeLeg) -> tuple[Role, list[Engine]]:
    """Return a pool, and those of its engines that could take over a leg's stream now."""
    request, prompt = old.request, old.request.payload.prompt
    tokens = (prompt.tokens if prompt else 0) + request.stream.usage.tokens
    tokens += old.pump.tokens if old.pump else 0
    role, engines = request.answering_pool()
    world, holder, now = request.services.scheduler.world, old.engine, time.monotonic()
    if not (world.rules.fetches and holder.signed_addresses and (theirs := holder.last_traits)):
        return role, []
    found = [
        engine
        for engine in engines
        if engine is not holder and world.pairs.partners(engine, [holder])
        # `Pairs` has forgotten a holder that is shutting down.
        if engine.fetches and engine.traits and engine.traits.mismatch(theirs) is None
        if not (holder.was_stopped and engine.server == holder.server)  # which is stopping too
        if not _FIRST_RELEASE <= (engine.release or ()) < request.route.continues_from
        if (engine.context_tokens or 0) >= (holder.context_tokens or 0)
        if engine.work.has_room(engine.load, tokens + ANSWER_TOKENS)
        if world.links.secs(holder, engine, tokens, now) <= _LINK_SECS
    ]
    return role, [each for each in found if each not in request.continuity.failed_moves] or found


async def _rest_of(request: Request) -> Payload | float:
    """Return the payload that continues a stream or, if it cannot move yet, seconds to wait."""
    stream = request.stream
    await catch_up(request)
    if rest := readmission(request):
        return rest
    if not stream.dialect.gives_token_ids or (emitted := stream.emitted()) is None:
        return math.inf if stream.has_output else 0.0
    try:
        rest = await continuation(request, emitted)
    except CallError:
        return _RETRY_SECS
    assert rest.continues is not None
    is_mid_character = emitted.has_loose_tokens or rest.continues[1] != emitted.token_ids
    # A client that sees tokens would get the last ones twice.
    return 0.0 if is_mid_character and stream.shows_tokens else rest


async def _try(old: Attempt, rest: Payload) -> Attempt:
    request, (role, takers) = old.request, _takers(old.decode)
    if not takers:
        return old
    new, problem = Attempt(request, rest), "its request has ended"
    fetch = Fetch(old.decode.engine, rest.rough_tokens, 0.0, _PATIENCE_SECS, is_move=True)
    new.take_over(role, takers, fetch)
    opening = asyncio.create_task(new.decode_leg())
    try:
        problem = await _problem(new.decode, opening)
    finally:
        abandon(opening)
        if problem:
            new.close(problem)
    request.services.metrics.moves.labels("stayed" if problem else "moved").inc()
    if problem:
        request.continuity.failed_moves += (new.decode.engine,)
        return old
    old.close("its stream has moved")
    request.continuity.moves += 1
    return new


async def _problem(leg: DecodeLeg, opening: "asyncio.Task[None]") -> str:
    """Wait for the new leg. Return why the stream must stay, or "" if the leg continues it."""
    assert leg.fetch is not None
    report, deadline = leg.engine.work.report, time.monotonic() + _PAUSE_SECS
    await asyncio.wait([first_of(opening, leg.fetch.news.fetched)], timeout=_PAUSE_SECS)
    needs_kv = leg.seat.fetch and leg.seat.fetch.tokens > _FREE_BLOCKS * (
        (report and report.block_tokens) or 1
    )
    result = None if opening.done() else leg.fetch.result
    if needs_kv and result and result.outcome not in _HAS_KV:  # it would stall the streams there
        return "the stream's KV did not come"
    if not (await asyncio.wait([opening], timeout=max(0.0, deadline - time.monotonic())))[0]:
        return "it took too long to go on"
    match opening.exception():  # raised here, it would keep this frame and the request's body
        case EngineFailedError(problem=problem):
            return problem or "it failed"
        case ApiError():
            return "it cannot be reached"
        case BaseException() as error:
            raise error
    return "" if leg.is_stream else f"status {leg.answer.status}"

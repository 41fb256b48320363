"""Runs one request, from its first header to its line in the access log."""

import asyncio
import contextlib
import functools
import math
import time

from baton_proxy.dialects.responses import StoredRoute
from baton_proxy.dialects.route import Route
from baton_proxy.formats import errors
from baton_proxy.loop.pacing import pause
from baton_proxy.request import stored
from baton_proxy.request.attempt import Attempt
from baton_proxy.request.closing import close, record_so_far
from baton_proxy.request.failure import EngineFailedError
from baton_proxy.request.intake import read_request
from baton_proxy.request.move import move
from baton_proxy.request.recovery import Recovery
from baton_proxy.request.request import Request
from baton_proxy.request.resume import resume
from baton_proxy.request.services import Services
from baton_proxy.request.tokens import expects_refusal, learn_token_ids
from baton_proxy.server.caller import Caller, CallerLeftError
from baton_proxy.teams.team import Team
from baton_proxy.telemetry.timeline import Timeline


async def exchange(services: Services, route: Route, caller: Caller) -> None:
    """Answer one client request. Every path, including errors, ends in `close`."""
    start = services.start_trace
    trace = start(caller.method, route.path, caller.headers) if start else None
    timeline = Timeline(services.metrics, trace)
    team = request = refusal = None
    try:
        team = _authenticate(services, caller)
        if route.method not in (None, caller.method):
            raise errors.method_not_allowed(route.method or "")
        if services.drain.refuses_requests:
            raise errors.shutting_down()
        request = await read_request(services, route, caller, timeline, team)
        services.status.requests.open[timeline] = functools.partial(record_so_far, request)
        await _accept(request)
        await (stored.relay if isinstance(route, StoredRoute) else _serve)(request)
    except errors.ApiError as error:
        # With its traceback it would keep this frame, and the body, for the collector.
        refusal = error.with_traceback(None)
    except CallerLeftError:
        pass
    except asyncio.CancelledError:
        # The task ends here either way; raised further, this would be logged as a crash.
        refusal = None if caller.has_left else errors.shutting_down()
    finally:
        caller.stop_watching()
        if request is not None and refusal is None and request.served.left_with:
            with contextlib.suppress(asyncio.CancelledError):
                await stored.see_out(request)
        caller.release_body()
        close(services, route, caller, timeline, team, request, refusal)
    if isinstance(refusal, errors.OwnError):
        refusal = route.in_own_shape(refusal)
    if refusal is not None and request is not None and caller.has_started:
        await caller.end_stream(request.stream.ending_for(refusal))
    elif refusal is not None:
        await caller.refuse(refusal)


async def _serve(request: Request) -> None:
    """Make attempts until the client has its answer. Raises `ApiError` if none is left to make."""
    payload, recovery = request.payload, None
    while True:
        _check_quarantine(request)
        attempt = Attempt(request, payload)
        try:
            await attempt.take_seats()
            if attempt.can_overlap:
                await attempt.overlap_legs()
            elif attempt.is_split:
                await attempt.prefill_leg()
            if not attempt.is_decoding:
                await attempt.decode_leg()
            while not await attempt.relay():  # its engine is leaving
                attempt = await move(attempt)
            return
        except EngineFailedError as error:
            recovery = recovery or Recovery(request)
            failure = recovery.note(error)
        finally:
            attempt.close()
        request.timeline.end_all(is_cut=not request.stream.is_over)
        await pause()  # all of an engine's requests can fail at once
        await recovery.judge(failure)
        if request.stream.has_begun and not attempt.can_be_repeated:
            payload = await resume(request, recovery.avoid_decoding_on)


def _authenticate(services: Services, caller: Caller) -> Team:
    keys = caller.header(b"authorization", b""), caller.header(b"x-api-key", b"")
    team = services.teams[services.keys.check_client(*keys)]
    if team.has_limits:
        caller.more_headers = lambda: team.headers(time.monotonic())
    return team


async def _accept(request: Request) -> None:
    """Apply the team's limits to a request, and start watching for its client to disconnect."""
    services, payload, prompt = request.services, request.payload, request.payload.prompt
    if request.route.stores:
        await stored.join_previous(request)
    services.budget.note_request()
    keep_alive_secs = services.settings.keep_alive_secs if request.stream.is_asked_for else 0
    request.caller.watch(keep_alive_secs, lambda: expects_refusal(request))
    if request.route.needs_core:
        tokens = (prompt.tokens if prompt else payload.rough_tokens) + request.served.stored_tokens
        request.caller.is_queued = True
        await request.account.open(tokens, request.route.answers(request.body))
        request.caller.is_queued = False
    is_split = request.may_wait and payload.unsplit is None
    if prompt is not None and is_split and services.settings.follows_kv_events:
        await learn_token_ids(request, prompt)


def _check_quarantine(request: Request) -> None:
    if (secs := request.services.quarantine.secs_left(request.likeness)) > 0:
        request.services.metrics.quarantined.inc()
        raise errors.quarantined(math.ceil(secs))

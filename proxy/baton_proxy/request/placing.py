"""Finds an attempt its seats on the engines, and holds it back until they have room."""

from baton_proxy.dialects.plan import Unsplit
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.formats import errors
from baton_proxy.loop.pacing import pause
from baton_proxy.request.request import Payload, Request
from baton_proxy.routing.fair_queue import Hold, Place
from baton_proxy.routing.policy import Demand
from baton_proxy.routing.queue import RefusedError
from baton_proxy.routing.router import Places
from baton_proxy.routing.seats import ANSWER_TOKENS


def demand_of(
    request: Request, payload: Payload, role: Role, is_split: bool, since: float, is_late: bool
) -> Demand:
    account = request.account
    return Demand(
        account.model,
        request.session_id,
        payload.prompt,
        is_split,
        role=role,
        answer_tokens=payload.answer_tokens,
        is_stream=request.stream.is_asked_for,
        since=since,
        is_late=is_late,
        priority=account.priority,
        first_token_secs=account.team.ttft_secs,
        token_gap_secs=account.team.itl_secs,
        is_retry=request.served.was_admitted,
        pinned_model=request.served.model,
    )


def find_seats(
    request: Request, payload: Payload, since: float, is_late: bool
) -> tuple[Places | Hold | None, Unsplit | None]:
    """Take seats if the engines have room. Also return why the request is unsplit, if it is."""
    router, precautions = request.services.router, request.precautions
    unsplit = payload.unsplit or precautions.unsplit
    for role in request.services.answering_roles:
        if role is Role.PREFILL:
            unsplit = unsplit or Unsplit.NO_DECODE_ENGINE
        demand = demand_of(request, payload, role, unsplit is None, since, is_late)
        if answerers := router.candidates(role, demand, precautions.tried[role]):
            break
    else:
        raise errors.no_engine()
    tried = precautions.tried[Role.PREFILL]
    if precautions.avoids_suspects:
        answerers = [each for each in answerers if not each.is_suspect] or answerers
        others = request.candidates(Role.PREFILL)
        if len(suspects := {each for each in others if each.is_suspect}) < len(others):
            tried = tried | suspects
    places = None
    if precautions.has_lost_an_engine:
        places = _place_apart(request, answerers, demand, tried)
    if places is None:
        places = router.place(answerers, demand, tried, request.may_wait)
    if isinstance(places, Places):
        unsplit = Unsplit[places.unsplit.name] if places.unsplit else unsplit
        if precautions.has_lost_an_engine:
            prefill = places.prefill.engine if places.prefill else None
            request.victim.note_placed(places.answer.engine, prefill)
    return places, unsplit


async def wait_for_room(request: Request, place: Place) -> None:
    """Wait in the queue until `place` succeeds, or raise a 429."""
    services, caller, account = request.services, request.caller, request.account
    is_retry = request.served.was_admitted
    client = None if is_retry else caller.identity(services.keys.guards_clients)
    num_bytes, caller.is_queued = request.body.num_bytes, True
    try:
        await services.queue.wait(
            account.model or None, client, num_bytes, place, account.priority, account.share
        )
    except RefusedError as error:
        await pause()  # thousands can be refused at once
        raise errors.overloaded(error.retry_secs, error.reason.value) from None
    finally:
        caller.is_queued = False
    await pause()


def _place_apart(
    request: Request, answerers: list[Engine], demand: Demand, tried: set[Engine]
) -> Places | Hold | None:
    """Place a request apart from the other victims of a crash, among engines that have room."""
    router = request.services.router
    roomy = [each for each in answerers if each.work.has_room(each.load, ANSWER_TOKENS)]
    if not (decodes := request.victim.apart(roomy)):
        return None
    prefills = router.candidates(Role.PREFILL, demand, tried)
    partners = [each for each in prefills if router.pairs.partnered(decodes, [each])]
    tried = tried | (set(partners) - set(request.victim.apart(partners, only_prefills=True)))
    return router.place(decodes, demand, tried, request.may_wait)

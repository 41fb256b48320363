"""Reads a client's request, and builds the `Request` that its attempts share."""

import xxhash

from baton_proxy.dialects.route import PRIORITY_HEADER, Route
from baton_proxy.dialects.turns import BYTES_PER_TOKEN
from baton_proxy.fleet.registry import Fleet
from baton_proxy.formats import errors, headers
from baton_proxy.formats.body import Body, Form
from baton_proxy.loop.pacing import at_once, paced, pause
from baton_proxy.request import stored
from baton_proxy.request.account import Account
from baton_proxy.request.priority import decide
from baton_proxy.request.request import Continuity, Payload, Precautions, Request, Served
from baton_proxy.request.screening import screen
from baton_proxy.request.services import Services
from baton_proxy.routing.unsplit import Unsplit
from baton_proxy.server.caller import Caller
from baton_proxy.server.uploads import Upload
from baton_proxy.streams.stream import Stream
from baton_proxy.teams.team import Team
from baton_proxy.telemetry.timeline import Timeline

_MAX_LOGGED_ID_CHARS = 256
_MAY_HOLD_MEDIA = ("messages", "documents")


async def read_request(
    services: Services, route: Route, caller: Caller, timeline: Timeline, team: Team
) -> Request:
    """Read, parse and screen the body. Raises `ApiError` to refuse it, or `CallerLeftError`."""
    settings, keys = services.settings, services.keys
    secret = keys.cache_secret(team.name)  # before the keys can change

    def upload(most_bytes: int) -> Upload:
        return Upload(services.bodies, caller.identity(keys.guards_clients), most_bytes)

    body = await _parse(route, caller, await caller.read_body(settings.max_payload_size, upload))
    steps = screen(services, route, body, secret)
    body, salt = await paced(steps) if body.is_large else at_once(steps)
    own_id, suffix = body.value("request_id"), ""
    if route.stores:
        ids = stored.TeamIds(services, team.name)
        body, suffix = ids.in_body(body), ids.suffix
    model = _model_for(team, services.fleet, body.model()) if team.settings.models else body.model()
    # An engine's front end answers the others by itself, one for an unknown model with its 404.
    needs_room = route.needs_core and (not model or services.fleet.knows(model))
    if body.is_large:
        await pause()
    payload = await _payload(services, route, body, model, needs_room)
    # The header would win over an id in the body, which vLLM makes the answer's id from.
    request_id, needs_id = caller.request_id.decode("latin-1"), not caller.header(b"x-request-id")
    if needs_id and isinstance(own_id, str):
        request_id, caller.request_id, needs_id = own_id, b"", False
    passed = headers.without_trace(caller.headers) if timeline.trace else caller.headers
    of_team = team.settings.priority if services.teams.are_defined else None
    priority = decide(route, body, caller.header, of_team)
    if priority.header:
        passed = [each for each in passed if each[0] != PRIORITY_HEADER] + priority.header
    may_resume = not settings.no_stream_resume and payload.unsplit is not Unsplit.BACKGROUND
    stream = Stream(route, body, may_resume, priority.fields)
    stream.concealed = suffix.encode()
    return Request(
        services,
        route,
        caller,
        timeline,
        id=logged_id(request_id),
        headers=headers.to_engine(passed, keys.for_engines(), needs_id, caller.request_id),
        salt=salt,
        body=body,
        model=model,
        session_id=_brief(route.session_id(body, caller.header)),
        may_wait=needs_room,
        payload=payload,
        account=Account(services.accounts, team, priority.value),
        stream=stream,
        served=Served(),
        precautions=Precautions(),
        continuity=Continuity(),
    )


def logged_id(request_id: str) -> str:
    return request_id[:_MAX_LOGGED_ID_CHARS].encode(errors="replace").decode()


def _model_for(team: Team, fleet: Fleet, named: str | None) -> str:
    """Hold a team to its models. One that it may not call looks like one that does not exist."""
    if named:
        # An unknown name would go to any engine, and one may be set to answer to every name.
        if not team.settings.may_call(named) or (not fleet.knows(named) and fleet.has_healthy()):
            raise errors.no_such_model(named)
        return named
    # An engine takes such a request to be for its base model.
    for engine in sorted(fleet, key=lambda each: not each.takes_requests):
        for name in engine.models:
            if team.settings.may_call(name) and not engine.is_adapter(name):
                return name
    raise errors.bad_request("Name one of your team's models in `model`; /v1/models lists them.")


def _brief(session_id: bytes | None) -> bytes | None:
    """Hash a session's id if it is too long to be one, since other replicas are told it."""
    is_long = session_id and len(session_id) > _MAX_LOGGED_ID_CHARS
    return xxhash.xxh3_128_digest(session_id) if session_id and is_long else session_id


async def _parse(route: Route, caller: Caller, data: bytes) -> Body:
    try:
        if route.takes_json:
            return Body(data) if len(data) <= Body.SMALL_BYTES else await paced(Body.in_steps(data))
        if not route.method:
            data = b""
        elif data and (encodings := headers.encodings(caller.headers)):
            raise errors.encoded(", ".join(encodings))
        return await paced(Form.checked_in_steps(data, caller.header(b"content-type", b"")))
    except errors.ApiError:
        # vLLM ignores the header, so it serves a plain body that is labelled wrongly.
        if encodings := headers.encodings(caller.headers):
            raise errors.encoded(", ".join(encodings)) from None
        raise


async def _payload(
    services: Services, route: Route, body: Body, model: str | None, needs_room: bool
) -> Payload:
    scheduler, rough_tokens, prompt = services.scheduler, route.prompt_tokens(body), None
    if (unsplit := route.plan(body)) is None and rough_tokens < scheduler.min_prefill_tokens(model):
        unsplit = Unsplit.SHORT_PROMPT
    # A model that no engine lists yet needs no room, but its prefill must still be placed.
    if unsplit is None or (needs_room and unsplit is not Unsplit.PASS_THROUGH):
        if body.is_large:
            await pause()
        prompt = route.read_prompt(body)
        scheduler.world.caches.estimate(prompt, model)
    elif needs_room and body.is_large and not body.fields.keys().isdisjoint(_MAY_HOLD_MEDIA):
        await pause()
        rough_tokens = min(rough_tokens, route.read_prompt(body).size // BYTES_PER_TOKEN)
    return Payload(body, prompt, rough_tokens, route.answer_tokens(body), unsplit)

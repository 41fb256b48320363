"""Finds the answers that engines have stored, and follows those that run in the background.

The proxy keeps nothing. An id names the engine on which its answer began, and all others are asked
only if that lacks it: after a stream has moved, or if the client has chosen the id.
"""

import asyncio
import contextlib
import time
from typing import NamedTuple
from urllib.parse import quote

from baton_proxy.fleet.engine import Engine
from baton_proxy.formats import answer_ids, errors, headers, tickets, usage
from baton_proxy.formats.body import Body, first_byte
from baton_proxy.formats.events import split_events
from baton_proxy.request.request import Request
from baton_proxy.request.services import Services
from baton_proxy.streams.framing import Framing
from baton_proxy.upstream.calls import CallError
from baton_proxy.upstream.connection import LegError, read_all

_PATH = "/v1/responses/"
_RUNNING = ("queued", "in_progress")
_FIRST_LOOK_SECS, _MOST_LOOK_SECS = 0.1, 2.0
_MOST_BACKGROUND_SECS = 3600  # vLLM leaves one that has failed as queued for ever


class Stored(NamedTuple):
    engine: Engine
    data: bytes

    @property
    def usage(self) -> usage.Usage | None:
        return usage.read_usage(found[0]) if (found := usage.find_usage(self.data)) else None


class TeamIds:
    """Turns the ids that a team's client gives into those that engines know."""

    def __init__(self, services: Services, team: str) -> None:
        self._team = team
        self.suffix = answer_ids.suffix_of(team) if services.teams.are_defined else ""

    def on_engines(self, given: str) -> str:
        return given if answer_ids.was_made_for(given, self._team) else given + self.suffix

    def in_body(self, body: Body) -> Body:
        changes = {}
        for key in body.fields.keys() & {"request_id", "previous_response_id"}:
            if isinstance(given := body.value(key), str):
                changes[key] = self.on_engines(given)
            elif first_byte(body.fields[key]) == b'"':  # too long to have been parsed
                raise errors.invalid("The id is too long.", key)
        return body.changed(changes) if changes else body


def name_answer(
    request: Request, engine: Engine, counts: usage.CacheCounts | None
) -> dict[str, object]:
    """Return the field that gives a leg's answer its id, which stays once the client has it."""
    served = request.served
    if "request_id" in request.body.fields:
        served.answer_id = request.body.value("request_id")
        return {}
    if served.answer_id is None or not request.stream.has_begun:
        served.answer_id = answer_ids.new_id(request.account.team.name, engine.netloc, counts)
    return {"request_id": served.answer_id}


async def join_previous(request: Request) -> None:
    """Tie a request to the engine that has the answer which it goes on from, if it names one."""
    if not isinstance(previous := request.body.value("previous_response_id"), str):
        return
    found, model = await _find(request, previous), request.model
    if model and request.may_wait and model not in found.engine.models:
        raise errors.bad_request(f"The previous response is on an engine that lacks `{model}`.")
    request.served.holder = found.engine
    request.served.stored_tokens = used.prompt + used.output if (used := found.usage) else 0
    if (prompt := request.payload.prompt) is not None:
        prompt.is_counted = True  # or the engine's count would be taken to be that of its text


async def relay(request: Request) -> None:
    """Pass a call about a stored answer on to its engine."""
    caller, ids = request.caller, TeamIds(request.services, request.account.team.name)
    given, slash, action = caller.path.removeprefix(_PATH).partition("/")
    stored = await _find(request, answer_id := ids.on_engines(given))

    def shown(data: bytes) -> bytes:
        data = request.stream.conceal(tickets.without_ticket(data))
        if (counts := answer_ids.counts_in(answer_id)) and (found := usage.find_usage(data)):
            usage.correct_usage(found[0], counts)
            return usage.with_usage(data, found[1], found[0])
        return data

    target = f"{_path_of(answer_id)}{slash}{action}?{quote(caller.query, '=&%+')}".removesuffix("?")
    try:
        legs = request.services.legs
        answer = await legs.post(stored.engine, target, request.headers, b"", caller.method, True)
        with contextlib.closing(answer):
            passed = headers.to_client(answer.headers)
            if not answer.content_type.startswith(b"text/event-stream"):
                await caller.respond(answer.status, passed, shown(await read_all(answer)))
            else:
                await caller.start_stream(passed)
                framing = Framing()
                while piece := await answer.read():
                    events = split_events(framing.whole_events(piece))
                    await caller.write(b"".join(map(shown, events)), more=True)
                await caller.end_stream()
    except LegError:
        raise errors.engine_lost() from None
    request.served.status = answer.status


async def see_out(request: Request) -> None:
    """Wait for the end of a request that runs on in the background, to learn what it has used."""
    services, served, look_secs = request.services, request.served, _FIRST_LOOK_SECS
    if served.left_with is None or not isinstance(served.answer_id, str):
        return
    engine, began = served.left_with
    while not services.drain.has_begun and time.monotonic() < began + _MOST_BACKGROUND_SECS:
        if (found := await _ask(services, engine, served.answer_id)) is None:
            return  # it was never taken, or its engine has been restarted
        if isinstance(found, Stored):
            served.usage = found.usage
            if served.usage or Body(found.data).value("status") not in _RUNNING:
                break
        elif not engine.is_healthy:
            return
        await asyncio.sleep(look_secs)
        look_secs = min(1.5 * look_secs, _MOST_LOOK_SECS)
    if (rank := services.scheduler.world.ranks.get(engine)) is not None:
        steps = round((time.monotonic() - began) / rank.step_secs(rank.batch))
        served.unseen_tokens = request.route.answers(request.body).after(steps)


async def _find(request: Request, answer_id: str) -> Stored:
    """Return an answer by its id on the engines, or raise vLLM's 404."""
    services, suffix = request.services, request.stream.concealed.decode()
    servers = {each.server_url: each for each in services.fleet if each.is_healthy}.values()
    named = [each for each in servers if answer_ids.began_on(answer_id, each.netloc)]
    is_sure = bool(servers)
    for engines in (named, [each for each in servers if each not in named]):
        asking = [asyncio.create_task(_ask(services, each, answer_id)) for each in engines]
        try:
            for answer in asyncio.as_completed(asking):
                if isinstance(found := await answer, Stored):
                    return found
                is_sure &= found is None or engines is not named
        finally:
            for task in asking:
                task.cancel()
    if not is_sure:
        raise errors.unavailable("The engine that may have this response does not answer.")
    raise errors.no_such_response(answer_id.removesuffix(suffix))


async def _ask(services: Services, engine: Engine, answer_id: str) -> Stored | CallError | None:
    try:
        return Stored(engine, await services.calls.page(engine, _path_of(answer_id)))
    except CallError as error:
        return None if error.status in (400, 404, 405, 501) else error


def _path_of(answer_id: str) -> str:
    return _PATH + quote(answer_id, safe="", errors="replace")

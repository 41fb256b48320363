"""One request's life, from its first header to its line in the access log."""

import asyncio
import time

from baton_proxy.dialects.plan import Unsplit
from baton_proxy.dialects.route import PRIORITY_HEADER, Route
from baton_proxy.formats import errors, headers
from baton_proxy.formats.body import Body, Form
from baton_proxy.loop.pacing import at_once, paced, pause
from baton_proxy.request.account import Account
from baton_proxy.request.attempt import Attempt
from baton_proxy.request.closing import close_record
from baton_proxy.request.failure import EngineFailedError
from baton_proxy.request.priority import decide
from baton_proxy.request.recovery import Recovery
from baton_proxy.request.request import Request
from baton_proxy.request.resume import resume
from baton_proxy.request.screening import screen
from baton_proxy.request.services import Services
from baton_proxy.request.tokens import expects_refusal, token_ids
from baton_proxy.request.waiting import take_turn
from baton_proxy.routing.policy import Demand
from baton_proxy.server.caller import Caller, CallerLeftError
from baton_proxy.server.uploads import Upload
from baton_proxy.teams.team import Team
from baton_proxy.telemetry.access import Record
from baton_proxy.telemetry.timeline import Timeline

_MAX_LOGGED_ID_CHARS = 256
_ONE_STEP_BYTES = 16 << 10  # a larger body lets streams pass between the steps that read it


class Exchange:
    def __init__(self, services: Services, route: Route, caller: Caller) -> None:
        self._services = services
        self._route = route
        self._caller = caller
        self._record = Record(route.path, caller.host)
        start = services.start_trace
        trace = start(caller.method, route.path, caller.headers) if start else None
        self._timeline = Timeline(self._record, trace)
        self._request: Request | None = None
        self._account: Account | None = None
        self._cache_secret: bytes | None = None

    async def run(self) -> None:
        refusal = None
        try:
            team = self._accept()
            self._request = await self._read(team)
            await self._serve(self._request, team)
        except errors.ApiError as error:
            # With its traceback it would keep this frame, and the body, for the collector.
            refusal = error.with_traceback(None)
        except CallerLeftError:
            pass
        except asyncio.CancelledError:
            # The task ends here either way; raised further, this would be logged as a crash.
            if not self._caller.has_left:
                refusal = errors.shutting_down()
        finally:
            self._caller.stop_watching()
            self._caller.release_body()
            self._settle(refusal)
        if refusal is None:
            return
        if self._request is not None and self._caller.has_started:
            await self._caller.end_stream(self._request.stream.ending_for(refusal))
        else:
            await self._caller.refuse(refusal)

    async def _serve(self, request: Request, team: Team) -> None:
        services, settings = self._services, self._services.settings
        if is_large := request.body.num_bytes > _ONE_STEP_BYTES:
            await pause()
        min_tokens = services.router.min_prefill_tokens(request.demand.model)
        unsplit = self._route.plan(request.body, min_tokens)
        recovery = Recovery(services, request, unsplit)
        services.budget.note_request()
        keep_alive_secs = settings.keep_alive_secs if request.stream.is_asked_for else 0
        self._caller.watch(keep_alive_secs, lambda: expects_refusal(services, request))
        if is_large:
            await pause()
        await self._size_up(request, team, unsplit)
        while True:
            if is_large:
                await pause()
            recovery.check_quarantine()
            attempt = Attempt(services, request, self._caller, recovery.unsplit)
            try:
                await take_turn(services, request, self._caller, attempt.admit)
                await attempt.prefill_leg()
                if is_large:
                    await pause()
                await attempt.decode_leg()
                self._record.status = await attempt.relay()
                return
            except EngineFailedError as error:
                failure = recovery.note(error)
            finally:
                attempt.settle()
            await pause()  # all of an engine's requests can fail at once
            await recovery.judge(failure)
            if request.stream.has_begun:
                await resume(services, request)

    async def _size_up(self, request: Request, team: Team, unsplit: Unsplit | None) -> None:
        """Learn what routing needs to know of a request, and hold it to its team's limits."""
        services, demand, prompt = self._services, request.demand, None
        # An engine's front end answers these by itself, one for an unknown model with its 404.
        is_unknown = bool(demand.model) and not services.router.fleet.knows(demand.model)
        if is_unknown or not self._route.needs_core:
            request.may_wait = False
        elif unsplit is not Unsplit.PASS_THROUGH:
            prompt = self._route.read_prompt(request.body)
            request.demand = demand._replace(prompt=prompt)
        if self._route.needs_core:
            self._account = Account(services, request, team)
        if prompt is not None:
            services.router.note_arrival(demand.model)
            needs_ids = unsplit is None and services.settings.follows_kv_events
            if needs_ids and (ids := await token_ids(services, request)):
                salt = request.body.value("cache_salt")
                prompt.take_ids(ids, salt if isinstance(salt, str) else None)

    def _accept(self) -> Team:
        caller, method = self._caller, self._route.method
        self._name(caller.request_id.decode("latin-1"))
        name = self._record.team = self._services.keys.check_client(
            caller.header(b"authorization", b""), caller.header(b"x-api-key", b"")
        )
        team, self._cache_secret = (
            self._services.teams[name],
            self._services.keys.cache_secret(name),
        )
        if team.settings.max_running or team.settings.tokens_per_minute:
            caller.more_headers = lambda: team.headers(time.monotonic())
        if method not in (None, caller.method):
            raise errors.method_not_allowed(method or "")
        if self._services.drain.refuses_requests:
            raise errors.shutting_down()
        return team

    async def _read(self, team: Team) -> Request:
        caller, route, settings = self._caller, self._route, self._services.settings
        body = await self._parse(await caller.read_body(settings.max_payload_size, self._upload))
        steps = screen(self._services, route, body, self._cache_secret)
        body, salt = await paced(steps) if body.num_bytes > _ONE_STEP_BYTES else at_once(steps)
        # The header would win over an id in the body, which vLLM makes the answer's id from.
        needs_id = not caller.header(b"x-request-id")
        if needs_id and isinstance(own_id := body.value("request_id"), str):
            self._name(own_id)
            caller.request_id, needs_id = b"", False
        engine_key = self._services.keys.for_engines()
        passed = headers.without_trace(caller.headers) if self._timeline.trace else caller.headers
        given = team.settings
        of_team = given.priority if self._services.teams.are_defined else None
        priority = decide(route, body, caller.header, of_team)
        if priority.header:
            passed = [each for each in passed if each[0] != PRIORITY_HEADER] + priority.header
        self._record.priority = priority.value
        demand = Demand(
            body.model(),
            route.session_id(body, caller.header),
            priority=priority.value,
            first_token_secs=_secs(given.first_token_target_ms),
            token_gap_secs=_secs(given.token_gap_target_ms),
        )
        request = Request(
            route,
            headers.to_engine(passed, engine_key, needs_id, caller.request_id),
            body,
            demand,
            self._record,
            may_resume=not settings.no_stream_resume,
            timeline=self._timeline,
        )
        request.salt, request.stream.overrides = salt, priority.fields
        return request

    def _upload(self, most_bytes: int) -> Upload:
        client = self._caller.identity(self._services.keys.guards_clients)
        return Upload(self._services.bodies, client, most_bytes)

    async def _parse(self, data: bytes) -> Body:
        caller, route = self._caller, self._route
        try:
            if route.takes_json:
                is_small = len(data) <= _ONE_STEP_BYTES
                return Body(data) if is_small else await paced(Body.in_steps(data))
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

    def _name(self, request_id: str) -> None:
        self._record.request_id = (
            request_id[:_MAX_LOGGED_ID_CHARS].encode(errors="replace").decode()
        )

    def _settle(self, refusal: errors.ApiError | None) -> None:
        record, request = self._record, self._request
        if request is not None and request.stream.is_over:
            record.status = 200  # clients often hang up as soon as they have the last event
        elif refusal is not None:
            record.status = refusal.status
            record.refusal = refusal.reason or ("engine" if refusal.status == 429 else None)
        if record.status is not None:
            record.outcome = _outcome(record.status)
        elif self._caller.has_left:
            record.outcome = "client_left"
        if self._account is not None:
            self._account.settle()
        self._services.metrics.request.observe(self._timeline.close())
        close_record(self._services, record, request)


def _outcome(status: int) -> str:
    return "ok" if status < 400 else "client_error" if status < 500 else "server_error"


def _secs(ms: float | None) -> float | None:
    return ms / 1000 if ms else None

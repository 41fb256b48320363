"""The base of both legs: a seat, one call to its engine, and how that call failed."""

import logging
import time
from collections.abc import Callable

from baton_proxy.fleet.engine import Role, Wait
from baton_proxy.formats import errors, headers
from baton_proxy.formats.body import Body
from baton_proxy.formats.errors import ApiError
from baton_proxy.request.failure import EngineFailedError, Fault, fault_of
from baton_proxy.request.fetch import PendingFetch
from baton_proxy.request.request import Payload, Request
from baton_proxy.request.screening import salted_headers
from baton_proxy.request.seats import Seat
from baton_proxy.server.caller import CallerLeftError
from baton_proxy.telemetry import access
from baton_proxy.upstream.connection import Answer, LegError, read_all

logger = logging.getLogger(__name__)

_ROLE_NAMES = {role: role.value for role in Role}  # which takes two calls each time


class Leg:
    """One call to an engine for a request. Legs share no state, so several can be open at once."""

    may_stream = False
    is_move = False  # it takes over a stream that another engine is still running
    answer: Answer  # once its head has come

    def __init__(self, request: Request, payload: Payload, seat: Seat) -> None:
        self.request, self._payload = request, payload
        self.seat, self.engine = seat, seat.engine
        self.fetch: PendingFetch | None = None
        self.is_stream = False
        self.data = b""  # the body of a non-streamed response
        self._headers = request.headers
        self._model = seat.engine.identity.model(request.model)
        self._entry = access.Leg(_ROLE_NAMES[seat.role], seat.engine.url)
        self._end_turn: Callable[[], None] | None = None  # among the victims of a crash
        self._is_closed = False

    def close(self, problem: str = "") -> None:
        """Give back the seat and the connection."""
        self.hang_up(problem)
        self.seat.leave()

    def hang_up(self, problem: str = "") -> None:
        """Close the call, which aborts it on the engine. The seat is kept for another leg."""
        if self._is_closed:
            return
        self._is_closed, self._entry.problem = True, problem or self._entry.problem
        if self._entry.status is not None:
            self.answer.close()
        if self.fetch is not None:
            self.fetch.close()
        if self._end_turn is not None:
            self._end_turn()
        self.engine.waits.pop(self, None)

    def as_error(self) -> ApiError:
        """Turn the engine's response into an error for the client, with its address masked."""
        passed = headers.to_client(self.answer.headers)
        named = {name.decode("latin-1"): value.decode("latin-1") for name, value in passed}
        return ApiError(self.answer.status, self._masked(self.data), named)

    # What went wrong. `recovery.py` decides who is to blame.

    def broken(self, error: LegError) -> EngineFailedError:
        drops_on_error = self.is_stream and self.request.stream.dialect.drops_on_error
        if drops_on_error and self.engine.is_healthy:
            return self.failure(Fault.ERRED, str(error))  # it may be the request's fault
        fault = Fault.STALE if error.is_stale else Fault.DROPPED
        return self.failure(fault if error.sent else Fault.UNREACHED, str(error))

    def failure(
        self, fault: Fault, problem: str, last_words: ApiError | None = None
    ) -> EngineFailedError:
        self._entry.problem = problem
        failure = EngineFailedError(self.engine, self.seat.role, fault, problem, last_words)
        failure.model, failure.in_prefill_leg = self._model, self.seat.is_prefill_leg
        return failure

    async def _prepare(self) -> None:
        """Make sure that the engine may get the request. Raises `EngineFailedError`."""
        request, precautions = self.request, self.request.precautions
        if request.salt and request.route.keeps_salt_from:
            try:
                self._headers = await salted_headers(request, self.engine, request.salt)
            except ApiError as refusal:
                problem = "it cannot keep teams' caches apart"
                raise self.failure(Fault.UNABLE, problem, refusal.with_traceback(None)) from None
        if precautions.has_lost_an_engine:
            self._end_turn = await request.victim.take_turn(self.engine)
        # So that an engine which was failing already does not count as the request's victim.
        if self._end_turn is not None or precautions.vets_engines:
            await request.services.health.is_alive(self.engine, needs_token=True)
            if not self.engine.is_healthy:
                raise self.failure(Fault.UNREACHED, "")

    def _with_fetch_hint(self, body: Body) -> Body:
        if (
            self.fetch is None
            and (fetch := self.seat.fetch) is not None
            and fetch.holder.signed_addresses
        ):
            self.fetch = PendingFetch(self.request, self.engine, fetch)
            self.request.services.transfers.note_ticket(fetch.holder, self.engine)
        return self.fetch.add_to(body) if self.fetch else body

    async def _send(self, body: bytes, unseen_tokens: int = 0, is_early: bool = False) -> None:
        """Send the leg, and wait for a complete response or for a stream's first event."""
        request, engine, precautions = self.request, self.engine, self.request.precautions
        if request.caller.has_left:  # during a leg that outlived its client
            raise CallerLeftError
        request.timeline.legs.append(self._entry)
        engine.waits[self] = Wait(
            time.monotonic(),
            self._payload.rough_tokens,
            precautions.has_lost_an_engine,
            unseen_tokens,
            is_early=is_early,
        )
        trace = request.timeline.trace
        lines = self._headers + trace.header_lines() if trace else self._headers
        method, needs_new = request.caller.method, precautions.needs_new_connections
        posting = request.services.legs.post(
            engine, request.route.path, lines, body, method, needs_new
        )
        del body  # it may be large, and the answer far off
        try:
            answer = self.answer = await posting
            self._entry.status = answer.status
            is_events = answer.content_type.startswith(b"text/event-stream")
            if is_events and self.may_stream and answer.status == 200:
                self.is_stream = True
                await answer.wait_for_event()
            else:
                self.data = await read_all(answer)
                self._check(answer.status)
        except LegError as error:
            raise self.broken(error) from None

    def _check(self, status: int) -> None:
        if (fault := fault_of(status, self.answer.content_type, self.data)) is None:
            return
        if fault is Fault.ERRED and status < 300:
            raise self.failure(fault, "it aborted the request")
        if status >= 500:
            logger.warning("%s engine %s answered %d", self._entry.role, self.engine.url, status)
        last_words = self.as_error() if status >= 400 else errors.not_an_answer(status)
        raise self.failure(fault, f"status {status}", last_words)

    def _masked(self, error: bytes) -> bytes:
        netloc, error = self.engine.netloc, self.request.stream.conceal(error)
        if salt := self.request.salt:
            error = salt.hidden_in(error)
        return error.replace(netloc, b"engine") if b":" in netloc else error

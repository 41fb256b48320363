"""One call to an engine for a client's request: its seat, its answer, and what its failure is."""

import logging
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from baton_proxy.dialects.dialect import Kind
from baton_proxy.fleet.engine import Wait
from baton_proxy.formats import errors, headers, loose_json
from baton_proxy.formats.body import TICKET_KEY, Body
from baton_proxy.formats.errors import ApiError
from baton_proxy.formats.events import parse_event
from baton_proxy.formats.usage import CacheCounts
from baton_proxy.request.failure import EngineFailedError, Fault, fault_of
from baton_proxy.request.fetch import Fetch
from baton_proxy.request.lease import Lease
from baton_proxy.request.request import Request
from baton_proxy.routing.seats import PrefillSeat, Seat
from baton_proxy.streams.pump import Pump
from baton_proxy.telemetry import access
from baton_proxy.upstream.connection import Answer, LegError, read_all
from baton_proxy.upstream.connection_pool import PooledClient

logger = logging.getLogger(__name__)

SeatT = TypeVar("SeatT", bound=Seat)


def _nothing() -> None:
    pass


class Leg(Generic[SeatT]):
    """It shares nothing with its request's other legs, so several can be open at once."""

    def __init__(self, request: Request, seat: SeatT) -> None:
        self.seat = seat
        self.engine = seat.engine
        self.loads: Lease | None = None  # whose ticket it carries
        self.is_early = False  # the prompt of that ticket is still being read
        self.hint: Fetch | None = None
        self.counts: CacheCounts | None = None  # for the client, if it has taken a stream over
        self.pump: Pump | None = None  # while its stream is being relayed
        self.on_heard: Callable[[], None] = _nothing  # at its first output, and at its end
        self.is_stream = False
        self.data = b""  # all of an answer that is no stream
        self.request = request
        self.headers = request.headers
        self._model = seat.engine.identity.model(request.demand.model)
        self._entry = access.Leg(seat.role.value, seat.engine.url)
        self._answer: Answer | None = None
        self._is_closed = False

    @property
    def answer(self) -> Answer:
        assert self._answer is not None
        return self._answer

    def expecting(self, body: Body) -> Body:
        """So that no other weights go on with an answer than those that were chosen for it."""
        if self.request.demand.written_by is None or not (more := self._model.as_expectation()):
            return body
        return body.changed({TICKET_KEY: {**(body.value(TICKET_KEY) or {}), **more}})

    async def send(self, client: PooledClient, method: str, body: bytes) -> None:
        """Wait for a whole answer, or a stream's first event. Raises `EngineFailedError`."""
        request, engine = self.request, self.engine
        request.record.legs.append(self._entry)
        self._begin_wait()
        trace = request.timeline.trace
        lines = self.headers + trace.header_lines() if trace else self.headers
        posting = client.post(
            engine, request.route.path, lines, body, method, request.needs_new_connections
        )
        del body  # it may be large, and the answer far off
        try:
            answer = self._answer = await posting
            self._entry.status = answer.status
            may_stream = answer.status == 200 and not isinstance(self.seat, PrefillSeat)
            self.is_stream = may_stream and headers.is_event_stream(answer.headers)
            if self.is_stream:
                await answer.wait_for_event()
            else:
                self.data = await read_all(answer)
                self._check(answer.status)
        except LegError as error:
            raise self.broken(error) from None

    def note_prompt_read(self) -> None:
        """From now on, the time that it takes is its own engine's."""
        self.is_early = False
        if self.engine.waits.pop(self, None):
            self._begin_wait()

    def note_output(self) -> None:
        """Output, unlike a preamble, shows that the engine's core works and has read the prompt."""
        engine = self.engine
        if self.request.route.needs_core:
            engine.note_answer()
        engine.waits[self] = Wait(engine.waits[self].since, prompt_tokens=0, is_running=True)
        self.on_heard()

    def close(self, problem: str = "") -> None:
        """Give back the seat and the connection. An engine that is still at work stops."""
        if self._is_closed:
            return
        self._is_closed, self._entry.problem = True, problem or self._entry.problem
        self._hang_up()
        self.seat.leave()

    def again(self, problem: str) -> "Leg[SeatT]":
        """Hang up, and pass the seat on to a new leg."""
        self._entry.problem, self._is_closed = problem, True
        self._hang_up()
        return Leg(self.request, self.seat)

    def as_error(self) -> ApiError:
        """Its answer, for the client."""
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

    def stream_failure(self) -> EngineFailedError:
        stream = self.request.stream
        if stream.fault is Kind.DIVERGED:
            return self.failure(Fault.DIVERGED, "its replay diverged")
        if stream.fault is Kind.RESTARTED:
            return self.restarted()
        if (event := parse_event(stream.error_event)) is None:
            return self.failure(Fault.ERRED, "its stream had no finish reason")
        match event:
            case {"error": {"code": 503}}:  # its queue filled between the status and the stream
                fault, status = Fault.BUSY, 503
            case _:
                fault, status = Fault.ERRED, 500
        last_words = ApiError(status, self._masked(loose_json.encode(event)))
        return self.failure(fault, "its stream had an error", last_words)

    def restarted(self) -> EngineFailedError:
        logger.warning(
            "%s cannot continue a stream from its token ids; that needs vLLM 0.30 or later and, "
            "from 0.36 on, a KV connector or --enable-prompt-token-ids",
            self.engine,
        )
        return self.failure(Fault.RESTARTED, "it began the answer again")

    def failure(
        self, fault: Fault, problem: str, last_words: ApiError | None = None
    ) -> EngineFailedError:
        self._entry.problem = problem
        failure = EngineFailedError(self.engine, self.seat.role, fault, problem, last_words)
        failure.model = self._model
        failure.in_prefill_leg = isinstance(self.seat, PrefillSeat)
        if self.loads is not None and self.loads.is_lent:
            failure.ticket_of, failure.ticket_at = self.loads.engine, self.loads.ticket_at
        return failure

    def _hang_up(self) -> None:
        if self._answer is not None:
            self._answer.close()
        if self.hint is not None:
            self.hint.close()
        self.pump = None
        self.on_heard()
        self.engine.waits.pop(self, None)

    def _begin_wait(self) -> None:
        request = self.request
        self.engine.waits[self] = Wait(
            time.monotonic(),
            request.rough_tokens,
            request.has_lost_an_engine,
            self._unseen_tokens(),
            is_early=self.is_early,
        )

    def _check(self, status: int) -> None:
        if (fault := fault_of(status, self.answer.headers, self.data)) is None:
            return
        if fault is Fault.ERRED and status < 300:
            raise self.failure(fault, "it aborted the request")
        if status >= 500:
            logger.warning("%s engine %s answered %d", self._entry.role, self.engine.url, status)
        last_words = self.as_error() if status >= 400 else errors.not_an_answer(status)
        raise self.failure(fault, f"status {status}", last_words)

    def _unseen_tokens(self) -> int:
        request = self.request
        if isinstance(self.seat, PrefillSeat) or request.stream.is_asked_for:
            return 0
        return request.answer_tokens

    def _masked(self, error: bytes) -> bytes:
        netloc, error = self.engine.netloc, self.request.stream.conceal(error)
        if salt := self.request.salt:
            error = salt.hidden_in(error)
        return error.replace(netloc, b"engine") if b":" in netloc else error

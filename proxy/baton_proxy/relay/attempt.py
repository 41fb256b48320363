"""One try at a request: its places on engines, its legs, and its lease."""

import contextlib
import logging
import time
from collections.abc import Container

from baton_connector.wire.address import Address
from baton_connector.wire.ticket import control_address, new_lease_id
from baton_proxy.api import errors, legs, loose_json
from baton_proxy.api.plan import Unsplit, prompt_tokens
from baton_proxy.api.usage import cached_count, prompt_count
from baton_proxy.fleet.engine import Engine, Role, Wait
from baton_proxy.relay import headers
from baton_proxy.relay.caller import Caller, CallerLeftError
from baton_proxy.relay.events import WholeEvents
from baton_proxy.relay.failure import EngineFailedError, Fault
from baton_proxy.relay.leg import Answer, LegError, read_all
from baton_proxy.relay.request import Request
from baton_proxy.relay.services import Services
from baton_proxy.relay.shortcut import shortcut
from baton_proxy.routing.policy import Demand
from baton_proxy.routing.seats import AnswerSeat, PrefillSeat, Seat
from baton_proxy.streams.dialect import Kind, parse_event
from baton_proxy.telemetry.access import Leg

logger = logging.getLogger(__name__)

_NOT_IMPLEMENTED = 501  # a verdict on the request, though it is numbered as the server's


class Attempt:
    def __init__(
        self, services: Services, request: Request, caller: Caller, unsplit: Unsplit | None
    ) -> None:
        self._services = services
        self._request = request
        self._caller = caller
        self._unsplit = unsplit
        self._tried: Container[Engine] = ()
        self._prefill_seat: PrefillSeat | None = None
        self._decode_seat: AnswerSeat | None = None
        self._lease_id: str | None = None  # while it is for us to release
        self._lender: Engine | None = None  # while KV may still be read from it
        self._lease_addresses: list[Address] | None = None  # once its ticket has come
        self._prefilled: legs.Prefilled | None = None
        self._answer: Answer | None = None
        self._events: WholeEvents | None = None
        self._first = b""
        self._has_output = False
        self._ticket_at = 0.0

    def admit(self, tried: Container[Engine]) -> bool:
        """Take places on the engines, or return false if they have no room yet."""
        request, services = self._request, self._services
        if not (answerers := services.answerers(request.demand, tried)):
            raise errors.no_engine()
        unsplit = self._unsplit
        if answerers[0].role is Role.PREFILL:
            unsplit = unsplit or Unsplit.NO_DECODE_ENGINE
        demand = Demand(*request.demand[:3], is_split=unsplit is None)
        if (places := services.router.place(answerers, demand, tried, request.may_wait)) is None:
            return False
        self._decode_seat, self._prefill_seat, whole = places
        self._unsplit = Unsplit[whole.name] if whole else unsplit
        self._tried = tried
        return True

    async def prefill_leg(self) -> None:
        if self._prefill_seat is None:
            return
        engine, request = self._prefill_seat.engine, self._request
        request.timeline.begin("prefill_leg")
        self._lease_id = new_lease_id()
        # Only a ticket says where a lease is released, so an engine's first leg is seen through.
        self._caller.interruptible = engine.last_ticket is not None
        try:
            body = legs.prefill_body(request.route, request.stream.leg_body, self._lease_id)
            answer = await self._post(engine, body)
            self._take_ticket(engine, answer, await self._read_whole(engine, answer))
        except LegError as error:
            raise self._broken(engine, error) from None
        finally:
            self._caller.interruptible = True
            self._leave(self._prefill_seat)
        self._end_phase("prefill_leg")

    async def decode_leg(self) -> None:
        """Wait for all of an answer or, of a stream, the first event."""
        engine, stream = self._decode_engine(), self._request.stream
        self._request.timeline.begin("decode_leg")
        try:
            body = legs.decode_body(stream.leg_body, self._prefilled, **stream.additions)
            answer = await self._post(engine, body)
            if answer.status == 200 and headers.is_event_stream(answer.headers):
                self._events = WholeEvents(answer)
                self._first = await self._events.read()
            else:
                self._first = await self._read_whole(engine, answer)
        except LegError as error:
            raise self._broken(engine, error) from None
        is_altered = self._prefilled is not None or stream.hides_ids
        if answer.status == 400 and is_altered and legs.quotes_the_body(self._first):
            raise self._failure(engine, Fault.QUOTED, "its error quotes the leg")
        self._request.record.unsplit = self._unsplit.value if self._unsplit else None
        self._end_phase("decode_leg")

    async def relay(self) -> int:
        """Pass the answer on, and return its status."""
        assert self._answer is not None and self._decode_seat is not None
        answer, engine = self._answer, self._decode_seat.engine
        if self._events is not None:
            self._request.timeline.begin("relay")
            await self._relay_events(engine, answer, self._events)
            self._end_phase("relay")
        elif answer.status >= 400:
            raise _as_error(engine, answer, self._first)
        elif self._caller.has_started:
            raise errors.engine_lost()  # it was asked for a stream
        else:
            self._note_output(engine)
            data = legs.without_ticket(self._first)
            data = self._prefilled.correct_usage(data) if self._prefilled else data
            await self._caller.respond(answer.status, headers.to_client(answer.headers), data)
        return answer.status

    def settle(self) -> None:
        """Give back all that the attempt holds. Runs once on every path, and never waits."""
        self._request.timeline.end(is_cut=not self._request.stream.is_over)
        if self._answer is not None:
            self._answer.close()
        for seat in (self._prefill_seat, self._decode_seat):
            if seat is not None:
                self._leave(seat)
        self._return_loan()
        if self._lease_id is not None and self._prefill_seat is not None:
            # Another connector's ticket has no address of ours; its lease has to expire.
            addresses = self._lease_addresses
            if addresses is None:  # any of the engine's data-parallel ranks may hold it
                addresses = list(self._prefill_seat.engine.control_addresses)
            for address in addresses:
                self._services.leases.release(address, self._lease_id)
            if addresses:
                self._services.metrics.releases.inc()

    def _return_loan(self) -> None:
        if self._lender is not None:
            self._lender.leases -= 1
            self._lender = None

    def _leave(self, seat: Seat) -> None:
        seat.leave()
        seat.engine.waits.pop(self, None)

    def _decode_engine(self) -> Engine:
        """The one chosen at first, unless it has been put out since; the ticket suits its like."""
        assert self._decode_seat is not None
        engine = self._decode_seat.engine
        if not engine.is_healthy:
            self._leave(self._decode_seat)
            router, demand = self._services.router, self._request.demand
            if (seat := router.seat(Role.DECODE, demand, self._tried, self._lender)) is None:
                raise EngineFailedError(engine, sent=False)
            self._decode_seat = seat
        self._decode_seat.send()
        if self._lender is not None:
            self._services.router.pairs.note_ticket(self._lender, self._decode_seat.engine)
        return self._decode_seat.engine

    async def _post(self, engine: Engine, body: bytes) -> Answer:
        if self._caller.has_left:  # during a leg that was seen through
            raise CallerLeftError
        request, leg = self._request, Leg(engine.role.value, engine.url)
        request.record.legs.append(leg)
        engine.waits[self] = Wait(
            time.monotonic(), prompt_tokens(request.body), request.lost_legs > 0
        )
        trace = request.timeline.trace
        self._answer = await self._services.legs.post(
            engine,
            request.route.path,
            request.headers + trace.header_lines() if trace else request.headers,
            body,
            self._caller.method,
            request.needs_new_connections,
        )
        leg.status = self._answer.status
        return self._answer

    async def _read_whole(self, engine: Engine, answer: Answer) -> bytes:
        data, status = await read_all(answer), answer.status
        if status >= 500 and status != _NOT_IMPLEMENTED:
            fault = Fault.BUSY if status == 503 else Fault.ERRED
            logger.warning("%s engine %s answered %d", engine.role.value, engine.url, status)
            raise self._failure(engine, fault, f"status {status}", _as_error(engine, answer, data))
        if status == 401:
            last_words = _as_error(engine, answer, data)
            raise self._failure(engine, Fault.LOCKED, "status 401", last_words)
        if status == 200 and legs.was_aborted(data):
            raise self._failure(engine, Fault.ERRED, "it aborted the request")
        return data

    def _take_ticket(self, engine: Engine, answer: Answer, data: bytes) -> None:
        if answer.status != 200:
            # Its error would quote the leg's limit of one token. Run whole, the request gets the
            # error that one engine would give, or an answer.
            self._unsplit = Unsplit.PREFILL_REJECTED
            return
        engine.note_answer()
        prefilled = legs.read_prefilled(data)
        assert self._prefill_seat is not None
        usage = prefilled.usage or {}
        tokens, cached = prompt_count(usage), cached_count(usage)
        self._prefill_seat.note_answer(tokens, cached)
        self._services.metrics.note_prompt(self._request.record, tokens, cached)
        if not prefilled.has_ticket:
            self._unsplit = Unsplit.NO_TICKET
            engine.note_ticket(b"", None)  # no leg on it is worth seeing through
            logger.error(
                "prefill engine %s gave no ticket, so the prompt is computed twice; start it with "
                "`baton engine --role prefill`, or with a kv_producer connector",
                engine.url,
            )
            return
        address = control_address(loose_json.decode(prefilled.kv_transfer_params))
        engine.note_ticket(bytes(prefilled.kv_transfer_params), address)
        self._prefilled, self._lease_addresses = prefilled, [address] if address else []
        self._lender, self._ticket_at = engine, time.monotonic()
        engine.leases += 1

    async def _relay_events(self, engine: Engine, answer: Answer, events: WholeEvents) -> None:
        caller, stream, data = self._caller, self._request.stream, self._first
        self._first = b""  # it holds the prompt's ids
        stream.begin_leg(self._prefilled.cache_counts if self._prefilled else None)
        await caller.start_stream(headers.to_client(answer.headers))
        timeline, metrics = self._request.timeline, self._services.metrics
        take = None
        try:
            while True:
                has_tokens = stream.dialect.output.search(data) is not None
                if self._has_output:
                    if not data.startswith(b":"):  # a hung engine still sends its comments
                        engine.note_progress()
                elif has_tokens:
                    self._note_output(engine)
                passed = stream.feed(data)
                # A replay's tokens are not the client's, who waits until it has caught up.
                if has_tokens and (passed or not timeline.output_at):
                    metrics.note_tokens(timeline, self._ticket_at)
                if stream.is_over and answer.has_ended:
                    await caller.end_stream(passed)  # in one write
                    return
                if passed or not caller.has_body:  # the head goes with the first
                    await caller.write(passed, more=True)
                if stream.fault is not None:
                    raise self._stream_failure(engine)
                if stream.is_over or not data:
                    break
                data = passed = b""  # not to be kept while the stream lasts
                if self._has_output and stream.is_plain:
                    take = take or shortcut(engine, stream, caller, timeline, metrics.token_gap)
                    data = await events.read(take)
                else:
                    data = await events.read()
        except LegError as error:
            raise self._broken(engine, error) from None
        with contextlib.suppress(LegError):
            await read_all(answer)  # its last bytes, so that the connection can be kept
        await caller.end_stream()

    def _note_output(self, engine: Engine) -> None:
        """Output, unlike a preamble, shows that the core works and the ticket is spent."""
        self._has_output = True
        if self._request.route.needs_core:
            engine.note_answer()
        engine.waits[self] = Wait(engine.waits[self].since, prompt_tokens=0)
        assert self._decode_seat is not None
        self._decode_seat.note_output()
        if self._lender is not None:
            self._services.router.pairs.note_output(self._lender, engine)
            self._lease_id = None
            self._return_loan()

    def _broken(self, engine: Engine, error: LegError) -> EngineFailedError:
        is_streaming = self._events is not None
        if is_streaming and self._request.stream.dialect.drops_on_error and engine.is_healthy:
            return self._failure(engine, Fault.ERRED, str(error))  # it may be the request's fault
        fault = Fault.STALE if error.is_stale else Fault.DROPPED
        return self._failure(engine, fault if error.sent else Fault.UNREACHED, str(error))

    def _stream_failure(self, engine: Engine) -> EngineFailedError:
        stream = self._request.stream
        if stream.fault is Kind.DIVERGED:
            return self._failure(engine, Fault.DIVERGED, "its replay diverged")
        if (event := parse_event(stream.error_event)) is None:
            return self._failure(engine, Fault.ERRED, "its stream had no finish reason")
        match event:
            case {"error": {"code": 503}}:  # its queue filled between the status and the stream
                fault, status = Fault.BUSY, 503
            case _:
                fault, status = Fault.ERRED, 500
        last_words = errors.ApiError(status, _masked(engine, loose_json.encode(event)))
        return self._failure(engine, fault, "its stream had an error", last_words)

    def _failure(
        self, engine: Engine, fault: Fault, problem: str, last_words: errors.ApiError | None = None
    ) -> EngineFailedError:
        self._request.record.legs[-1].problem = problem
        failure = EngineFailedError(
            engine, fault is not Fault.UNREACHED, fault, problem, last_words
        )
        failure.in_prefill_leg = bool(self._prefill_seat and engine is self._prefill_seat.engine)
        failure.was_loading = self._prefilled is not None and not self._has_output
        failure.ticket_of = self._lender
        return failure

    def _end_phase(self, name: str) -> None:
        self._services.metrics.phases[name].observe(self._request.timeline.end())


def _as_error(engine: Engine, answer: Answer, data: bytes) -> errors.ApiError:
    head = {n.decode("latin-1"): v.decode("latin-1") for n, v in headers.to_client(answer.headers)}
    return errors.ApiError(answer.status, _masked(engine, data), head)


def _masked(engine: Engine, error: bytes) -> bytes:
    return error.replace(engine.netloc, b"engine") if b":" in engine.netloc else error

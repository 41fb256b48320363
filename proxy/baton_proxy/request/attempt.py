"""One try at a request: take seats, have the prompt read, have the answer written, settle."""

import logging
import time
from collections.abc import Awaitable, Coroutine
from typing import Any

from baton_proxy.dialects.plan import Unsplit
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.formats import errors, headers, tickets
from baton_proxy.formats.body import Body
from baton_proxy.formats.usage import CacheCounts, usage_in
from baton_proxy.request.failure import Fault
from baton_proxy.request.fetch import Fetch
from baton_proxy.request.lease import Lease, own_ticket
from baton_proxy.request.leg import Leg, SeatT
from baton_proxy.request.move import move
from baton_proxy.request.overlap import Overlap
from baton_proxy.request.request import Request
from baton_proxy.request.resume import takes_ids
from baton_proxy.request.screening import carry_salt
from baton_proxy.request.services import Services
from baton_proxy.request.tokens import learn_fingerprint
from baton_proxy.routing.line import Hold
from baton_proxy.routing.policy import Demand
from baton_proxy.routing.router import Places
from baton_proxy.routing.seats import ANSWER_TOKENS, AnswerSeat, PrefillSeat
from baton_proxy.server.caller import Caller, CallerLeftError
from baton_proxy.streams.pump import Pump
from baton_proxy.upstream.connection import LegError

logger = logging.getLogger(__name__)


class Attempt:
    def __init__(
        self, services: Services, request: Request, caller: Caller, unsplit: Unsplit | None
    ) -> None:
        self._services = services
        self._request = request
        self._caller = caller
        self._unsplit = unsplit
        self._prefill: Leg[PrefillSeat] | None = None
        self._decode: Leg[AnswerSeat] | None = None
        self._lease: Lease | None = None
        self._overlap: Overlap | None = None
        # A stream that has lost its engine is given the time of a new one.
        self._since = time.monotonic() if request.timeline.output_at else request.timeline.began
        self._is_late = False
        self._sent_at = 0.0  # the decode leg

    def admit(self) -> bool | Hold:
        """Take seats on the engines and return true, if they have room."""
        request, services = self._request, self._services
        role, answerers = services.answering_pool(request.demand, request.tried)
        if not answerers:
            raise errors.no_engine()
        unsplit = self._unsplit or (Unsplit.NO_DECODE_ENGINE if role is Role.PREFILL else None)
        demand = self._demand(role, is_split=unsplit is None)
        tried = request.tried[Role.PREFILL]
        if request.is_wary:
            answerers = [each for each in answerers if not each.is_suspect] or answerers
            others = services.router.candidates(Role.PREFILL, demand, tried)
            if len(suspects := {each for each in others if each.is_suspect}) < len(others):
                tried = tried | suspects
        places = self._place_apart(answerers, demand, tried) if request.has_lost_an_engine else None
        if places is None:
            places = services.router.place(answerers, demand, tried, request.may_wait)
        if places is None:
            return False
        if isinstance(places, Hold):
            self._is_late = places.due_at is not None
            return places
        request.record.why = places.answer.why
        self._decode = Leg(request, places.answer)
        self._prefill = Leg(request, places.prefill) if places.prefill else None
        self._unsplit = Unsplit[places.whole.name] if places.whole else unsplit
        self._note_place(places.answer.engine)
        if request.has_lost_an_engine:
            request.victim.note_placed(
                places.answer.engine, self._prefill.engine if self._prefill else None
            )
        return True

    async def prefill_leg(self) -> None:
        if (leg := self._prefill) is None:
            return
        request = self._request
        request.timeline.begin("prefill_leg")
        await self._prepare(leg)
        lease = self._lease = Lease(leg.engine, self._can_overlap(leg))
        self._caller.goes_on = None if lease.early_id else lease.see_through
        try:
            if not await self._read_prompt(leg, lease):
                request.timeline.end(is_cut=True, phase="prefill_leg")
                return
            self._take_ticket(leg, lease)
        finally:
            self._caller.goes_on = None
            leg.close()
        self._end_phase("prefill_leg")
        if request.record.overlap_secs is not None:
            self._services.metrics.overlap.observe(request.record.overlap_secs)

    async def decode_leg(self) -> None:
        if self._overlap is not None and self._overlap.opening is not None:
            self._decode_leg.note_prompt_read()
            self._decode_leg.seat.send()
            await self._overlap.opening
        else:
            lease = self._lease if self._lease and self._lease.is_lent else None
            await self._open(self._healthy_decode_leg(lease), lease)
        self._request.record.unsplit = self._unsplit.value if self._unsplit else None
        self._end_phase("decode_leg")

    async def relay(self) -> int:
        """Pass the answer on, and return its status."""
        leg = self._decode_leg
        answer, counts = leg.answer, leg.loads.counts if leg.loads else None
        if leg.is_stream:
            await self._relay_stream(leg, counts)
        elif answer.status >= 400:
            raise leg.as_error()
        elif self._caller.has_started:
            raise errors.engine_lost()  # it was asked for a stream
        else:
            self._note_output(leg)
            request = self._request
            data = request.stream.conceal(tickets.without_ticket(leg.data))
            data = request.route.correct_usage(data, counts)
            request.usage = usage_in(data)
            request.leg_usage = usage_in(leg.data) if leg.loads else None
            await self._caller.respond(answer.status, headers.to_client(answer.headers), data)
        return answer.status

    def settle(self) -> None:
        """Give back all that the attempt holds. Runs once on every path, and never waits."""
        self._request.timeline.end(is_cut=not self._request.stream.is_over)
        if self._overlap is not None:
            self._overlap.close()
        request = self._request
        if self._decode is not None:
            seat, usage = self._decode.seat, request.usage
            seat.written_tokens = usage.output if usage else request.stream.usage.tokens
            if not (usage or request.stream.is_asked_for):
                request.unseen_tokens = seat.likely_output()
        for leg in (self._prefill, self._decode):
            if leg is not None:
                leg.close()
        if self._lease is not None:
            self._lease.settle(self._services)

    # For `Overlap`

    def open_early(self, ticket: bytes) -> Coroutine[Any, Any, None] | None:
        leg, lease = self._decode_leg, self._lease
        if lease is None or not (leg.engine.is_healthy and leg.engine.loads_early):
            return None
        lease.lend_early(ticket)
        leg.is_early = True
        return self._open(leg, lease)

    async def ends_badly(self) -> bool:
        if not (leg := self._decode_leg).is_stream:
            return leg.answer.status >= 400
        try:
            return self._request.stream.shows_a_fault(await leg.answer.peek_at_all())
        except LegError as error:
            raise leg.broken(error) from None

    def take_back(self) -> None:
        self._decode = self._decode_leg.again("its ticket was withdrawn")
        self._request.timeline.end(is_cut=True, phase="decode_leg")
        if self._lease is not None:
            self._lease.end_loan()

    @property
    def _decode_leg(self) -> Leg[AnswerSeat]:
        assert self._decode is not None
        return self._decode

    def _place_apart(
        self, answerers: list[Engine], demand: Demand, tried: set[Engine]
    ) -> Places | Hold | None:
        """From the other victims of a crash, among the engines that have room."""
        request, router = self._request, self._services.router
        roomy = [each for each in answerers if each.work.has_room(each.load, ANSWER_TOKENS)]
        if not (writers := request.victim.apart(roomy)):
            return None
        readers = router.candidates(Role.PREFILL, demand, tried)
        partners = [e for e in readers if router.pairs.partnered(writers, [e])]
        tried = tried | (set(partners) - set(request.victim.apart(partners, only_reads=True)))
        return router.place(writers, demand, tried, request.may_wait)

    def _note_place(self, engine: Engine) -> None:
        record, model = self._request.record, self._request.demand.model
        record.model = model if model in engine.models else next(iter(engine.models), None)
        is_unpaired = self._unsplit is Unsplit.NO_MATCHING_ENGINE
        record.kv_reason = self._services.router.pairs.cause(engine) if is_unpaired else None

    def _can_overlap(self, leg: Leg[PrefillSeat]) -> bool:
        can_both = bool(leg.engine.early_controls) and self._decode_leg.engine.loads_early
        return can_both and not self._services.settings.no_overlap

    async def _read_prompt(self, leg: Leg[PrefillSeat], lease: Lease) -> bool:
        """False if the decode leg has an error, and there is no point in going on."""
        route, stream = self._request.route, self._request.stream
        body = stream.leg_body.changed(stream.overrides) if stream.overrides else stream.leg_body
        body = self._with_hint(leg, body)
        sending = self._send(leg, route.prefill_body(body, lease.id, lease.early_id))
        if lease.early_id is None:
            await sending
            return True
        self._overlap = Overlap(self)
        with self._services.watches.watch(leg.engine.early_controls, lease.early_id) as watched:
            return await self._overlap.run(sending, watched)

    async def _open(self, leg: Leg[AnswerSeat], lease: Lease | None) -> None:
        request, stream = self._request, self._request.stream
        await self._prepare(leg)
        if stream.needs_proof and request.route.counts_prompt_last:
            if (verdict := await takes_ids(self._services, request, leg.engine)) is False:
                raise leg.restarted()
            if verdict:
                stream.note_proof()
        if stream.usage.is_hidden and stream.dialect.has_several_choices:
            await learn_fingerprint(self._services, leg.engine)
        leg.seat.send()
        self._sent_at = time.monotonic()
        if lease is None:
            leg.seat.take_prompt()
        else:
            leg.loads = lease
            self._services.router.pairs.note_ticket(lease.engine, leg.engine)
        request.timeline.begin("decode_leg")
        ticket = lease.ticket if lease else None
        additions, body = stream.additions, leg.expecting(self._with_hint(leg, stream.leg_body))
        await self._send(leg, tickets.decode_body(body, ticket, **additions))
        is_altered = lease is not None or leg.hint is not None or bool(additions)
        if leg.answer.status >= 400 and is_altered and tickets.quotes_the_body(leg.data):
            raise leg.failure(Fault.QUOTED, "its error quotes the leg")

    def _with_hint(self, leg: Leg[PrefillSeat] | Leg[AnswerSeat], body: Body) -> Body:
        if (fetch := leg.seat.fetch) is None or not (cards := fetch.holder.cards):
            return body
        services, record = self._services, self._request.record
        leg.hint = Fetch(services.watches, leg.engine, cards, fetch.patience_secs)
        services.router.pairs.note_ticket(fetch.holder, leg.engine)
        record.fetched_from, record.fetched_tokens = fetch.holder.url, None
        return leg.hint.add_to(body)

    def _note_fetch(self, leg: Leg[PrefillSeat] | Leg[AnswerSeat]) -> None:
        """The word comes a step or more ahead of the leg's output."""
        if leg.hint is not None and (word := leg.hint.fetched) is not None:
            self._request.record.fetched_tokens = word.num_tokens

    def _demand(self, role: Role, is_split: bool) -> Demand:
        request = self._request
        return request.demand._replace(
            is_split=is_split,
            role=role,
            answer_tokens=request.answer_tokens,
            is_stream=request.stream.is_asked_for,
            since=self._since,
            is_late=self._is_late,
            is_retry=request.was_admitted,
        )

    def _send(self, leg: Leg[PrefillSeat] | Leg[AnswerSeat], body: bytes) -> Awaitable[None]:
        if self._caller.has_left:  # during a leg that was seen through
            raise CallerLeftError
        return leg.send(self._services.legs, self._caller.method, body)

    async def _prepare(self, leg: Leg[SeatT]) -> None:
        if self._request.salt and self._request.route.keeps_salt_from:
            await carry_salt(self._services, leg, self._request.salt)
        if self._request.has_lost_an_engine or self._request.vets_engines:
            await self._vet(leg)

    async def _vet(self, leg: Leg[SeatT]) -> None:
        """So that an engine which was failing already does not count as the request's victim."""
        request = self._request
        if request.has_lost_an_engine and (end := await request.victim.take_turn(leg.engine)):
            leg.on_heard = end
        elif not request.vets_engines:
            return
        await self._services.health.is_alive(leg.engine, needs_token=True)
        if not leg.engine.is_healthy:
            raise leg.failure(Fault.UNREACHED, "")

    def _take_ticket(self, leg: Leg[PrefillSeat], lease: Lease) -> None:
        if leg.answer.status != 200:
            # Its error would quote the leg's limit of one token. Run whole, the request gets the
            # error that one engine would give, or an answer.
            self._unsplit = Unsplit.PREFILL_REJECTED
            if self._overlap is not None:
                self._overlap.drop_decode_leg()
            return
        leg.engine.note_answer()
        self._note_fetch(leg)
        prefilled = tickets.read_prefilled(leg.data)
        tokens, cached, counts = self._request.route.read_usage(prefilled.usage or {})
        leg.seat.note_answer(tokens, cached)
        self._services.metrics.note_prompt(self._request.record, tokens, cached)
        ticket = own_ticket(prefilled)
        if self._overlap is not None and lease.is_lent and not lease.keeps_early_ticket(ticket):
            self._overlap.drop_decode_leg()  # the word of its withdrawal was lost
        if prefilled.has_ticket or lease.is_lent:
            lease.lend(prefilled, ticket, counts)
            return
        self._unsplit = Unsplit.NO_TICKET
        lease.note_no_ticket()
        logger.error(
            "prefill engine %s gave no ticket, so the prompt is computed twice; start it with "
            "`baton engine`, or with a kv_producer or kv_both connector",
            leg.engine.url,
        )

    def _healthy_decode_leg(self, lease: Lease | None) -> Leg[AnswerSeat]:
        """On the engine chosen at first or, if that is out by now, on one that suits the ticket."""
        request, leg = self._request, self._decode_leg
        if not leg.engine.is_healthy:
            leg.close()
            tried, ticket_of = request.tried[Role.DECODE], lease.engine if lease else None
            demand = self._demand(Role.DECODE, is_split=False)
            seat = self._services.router.seat(Role.DECODE, demand, tried, ticket_of)
            if seat is None:
                raise leg.failure(Fault.UNREACHED, "")
            leg = self._decode = Leg(request, seat)
        return leg

    async def _relay_stream(self, leg: Leg[AnswerSeat], counts: CacheCounts | None) -> None:
        request, caller = self._request, self._caller
        request.timeline.begin("relay")
        pump = self._begin_stream(leg, counts)
        await caller.start_stream(headers.to_client(leg.answer.headers))
        try:
            while await pump.run(leg.answer, caller):
                if (successor := await move(self._services, leg)) is not None:
                    leg = self._decode = successor
                    pump = self._begin_stream(leg, leg.counts)
                pump.is_paused = False
        except LegError as error:
            raise leg.broken(error) from None
        if request.stream.fault is not None:
            raise leg.stream_failure()
        self._end_phase("relay")

    def _begin_stream(self, leg: Leg[AnswerSeat], counts: CacheCounts | None) -> Pump:
        request, engine, gaps = self._request, leg.engine, self._services.metrics.token_gap
        request.stream.begin_leg(counts, engine.honours_seeds, engine.system_fingerprint or "")
        leg.pump = Pump(engine, request.stream, request.timeline, gaps, self._note_first_tokens)
        return leg.pump

    def _note_first_tokens(self) -> None:
        leg = self._decode_leg
        self._note_output(leg)
        if (demand := self._request.demand).written_by is None:
            model = leg.engine.identity.model(demand.model)
            self._request.demand = demand._replace(written_by=model)
            self._request.stream.generation = model.generation
        if not (timeline := self._request.timeline).output_at:  # or an earlier leg had the first
            ticket_at = leg.loads.ticket_at if leg.loads else 0.0
            self._services.metrics.note_first_token(timeline, ticket_at)

    def _note_output(self, leg: Leg[AnswerSeat]) -> None:
        while self._request.blames:
            self._request.blames.pop()()
        leg.note_output()
        leg.seat.note_output()
        if leg.counts is not None:  # it has taken over, and the prompt's story has been told
            return
        self._note_fetch(leg)
        self._request.crossing, router = None, self._services.router
        if (lease := leg.loads) is not None:
            times = (self._sent_at, time.monotonic())
            self._request.crossing = router.crossings.watch(lease.engine, leg.engine, *times)
            router.pairs.note_output(lease.engine, leg.engine)
            lease.note_taken(self._services)

    def _end_phase(self, name: str) -> None:
        self._services.metrics.phases[name].observe(self._request.timeline.end(phase=name))

"""One try at a request: take seats, prefill, decode, relay, and give everything back."""

import logging
import time

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.formats import errors, headers, tickets, usage
from baton_proxy.loop.pacing import pause
from baton_proxy.request.decode_leg import DecodeLeg
from baton_proxy.request.failure import Fault
from baton_proxy.request.fetch import PendingFetch
from baton_proxy.request.lease import Lease
from baton_proxy.request.overlap import Overlap
from baton_proxy.request.placing import job_of, place, place_at_once
from baton_proxy.request.prefill_leg import PrefillLeg
from baton_proxy.request.request import Payload, Request
from baton_proxy.request.resume import note_resumed
from baton_proxy.request.seats import Seat
from baton_proxy.routing.policy import Fetch
from baton_proxy.routing.unsplit import Unsplit
from baton_proxy.scheduler.job import Job, Outcome, Placement
from baton_proxy.streams.pump import Pump
from baton_proxy.upstream.connection import LegError

logger = logging.getLogger(__name__)

_NO_USAGE = usage.Usage(0, None, 0)


class Attempt:
    """Runs a request's legs once. A step raises `EngineFailedError` if a retry might help."""

    def __init__(self, request: Request, payload: Payload) -> None:
        self.request, self._payload = request, payload
        self._unsplit: Unsplit | None = None
        self._prefill: PrefillLeg | None = None
        self._decode: DecodeLeg | None = None
        self._overlap: Overlap | None = None
        # A stream that has lost its engine gets a new TTFT deadline.
        self._since = time.monotonic() if request.timeline.output_at else request.timeline.began
        self._has_relayed = False

    @property
    def decode(self) -> DecodeLeg:
        assert self._decode is not None
        return self._decode

    @property
    def is_split(self) -> bool:
        return self._prefill is not None

    @property
    def can_overlap(self) -> bool:
        if self._prefill is None or self.request.services.settings.no_overlap:
            return False
        return self._prefill.could_lend_early and self.decode.engine.traits is not None

    @property
    def is_decoding(self) -> bool:
        return self.decode.is_open

    @property
    def can_be_repeated(self) -> bool:
        """Whether it was to continue a stream, and failed before the client got any of it."""
        return self._payload.is_rest and not self._has_relayed

    async def take_seats(self) -> None:
        """Take a seat for each leg, queueing until the engines have room, or raise a 429."""
        request, payload, served = self.request, self._payload, self.request.served
        if request.body.is_large:
            await pause()
        request.timeline.begin("queue")
        unsplit = payload.unsplit or request.precautions.unsplit
        job = job_of(request, payload, self._since, unsplit is None, request.may_wait)
        served.job = served.job if served.job and served.job.waited_for else job
        placement = await place(request, job)
        self._seat(job, placement)
        served.unsplit = self._unsplit = placement.unsplit or unsplit
        engine, model = placement.decode, request.model
        if request.precautions.has_lost_an_engine:
            request.victim.note_placed(engine, placement.prefill)
        served.why = placement.why.value if placement.why else None
        served.model_name = model if model in engine.models else engine.first_model
        served.was_admitted, served.unpaired_cause = True, None
        if self._unsplit is Unsplit.NO_MATCHING_ENGINE:
            served.unpaired_cause = request.services.scheduler.world.pairs.cause(engine)
        request.timeline.end("queue")

    def take_over(self, role: Role, takers: list[Engine], fetch: Fetch) -> None:
        """Take a seat on one of `takers` at once, for a stream that is to move there."""
        request = self.request
        job = job_of(request, self._payload, self._since, is_split=False, may_wait=False)
        job.roles, job.fetch, job.shunned = (role,), fetch, {}
        job.tried = {role: set(request.services.fleet.able(role)).difference(takers)}
        placement = place_at_once(request, job)
        assert placement is not None
        self._seat(job, placement)
        self.decode.is_move = True
        self.decode.fetch = PendingFetch(request, placement.decode, fetch)

    async def prefill_leg(self) -> None:
        leg = self._prefill
        assert leg is not None
        await leg.run(await leg.begin(is_early=False))
        self._take_ticket(leg)

    async def overlap_legs(self) -> None:
        """Run the prefill leg, and send the decode leg as soon as an early ticket arrives."""
        leg = self._prefill
        assert leg is not None
        early = DecodeLeg(self.request, self._payload, self.decode.seat)
        overlap = self._overlap = Overlap(leg, early)
        if await overlap.run(await leg.begin(is_early=True)):
            self._take_ticket(leg)
        else:
            leg.close()
            self.request.timeline.end("prefill_leg", is_cut=True)
        if overlap.has_decode_leg:
            self._decode = early
            await overlap.finish()
            self._note_decoding()

    async def decode_leg(self) -> None:
        lease = self._prefill.lease if self._prefill else None
        lease = lease if lease and lease.is_lent else None
        if self.request.body.is_large:
            await pause()
        if not (self.decode.engine.is_healthy or self.decode.is_move):
            self._replace_decode_engine(lease)
        await self.decode.open(lease)
        self._note_decoding()

    async def relay(self) -> bool:
        """Send the answer to the client. Return false if its stream was paused for a move."""
        leg, request = self.decode, self.request
        if not leg.is_stream:
            await self._relay_whole(leg)
            return True
        if leg.pump is None:
            leg.pump, self._has_relayed = self._begin_stream(leg), True
            await request.caller.start_stream(headers.to_client(leg.answer.headers))
        try:
            if await leg.pump.run(leg.answer, request.caller):
                return False
        except LegError as error:
            raise leg.broken(error) from None
        if request.stream.fault is not None:
            raise leg.stream_failure()
        if not request.timeline.output_at:  # all of its tokens were hidden
            self._note_output()
        request.served.status = 200
        request.timeline.end("relay")
        return True

    def close(self, problem: str = "") -> None:
        """Release the seats, connections and lease. It runs once on every path, and never waits."""
        request, served = self.request, self.request.served
        if self._overlap is not None:
            self._overlap.close()
        if (prefill := self._prefill) is not None:
            prefill.close()
        if (decode := self._decode) is not None:
            decode.seat.outcome = self._outcome() if decode.is_open else None
            is_shown = request.stream.is_asked_for and decode.seat.job.shows_first_token
            if not (served.usage or is_shown or request.stream.unshown_tokens):
                steps = request.services.scheduler.likely_output(decode.seat.job, time.monotonic())
                served.unseen_tokens = request.route.answers(self._payload.body).after(steps)
            decode.close(problem)
        for leg in (prefill, decode):
            if leg is not None and (fetch := leg.fetch) is not None and not leg.is_move:
                served.fetched_from = fetch.holder.url
                served.fetched_tokens = fetch.result.num_tokens if fetch.result else None
        if prefill is not None and prefill.lease is not None:
            prefill.lease.close(request.services)

    def _seat(self, job: Job, placement: Placement) -> None:
        request, driver, fetch = self.request, self.request.services.driver, placement.fetch
        if placement.prefill is not None:
            seat = Seat(driver, job, placement.prefill, Role.PREFILL, fetch, is_prefill_leg=True)
            self._prefill, fetch = PrefillLeg(request, self._payload, seat), None
        seat = Seat(driver, job, placement.decode, placement.role, fetch)
        self._decode = DecodeLeg(request, self._payload, seat)

    def _outcome(self) -> Outcome:
        """Sum up a decode leg for the scheduler, in its own engine's counts."""
        served, stream = self.request.served, self.request.stream
        usage = served.leg_usage or served.usage or stream.usage.of_leg or _NO_USAGE
        if self._has_relayed and not (self._payload.is_rest or self.request.continuity.resumed):
            seen = stream.usage.tokens, self.request.timeline.longest_gap_secs or 0.0
            return Outcome(usage.prompt, usage.cached, usage.output, *seen)
        return Outcome(usage.prompt, usage.cached, usage.output)

    def _take_ticket(self, leg: PrefillLeg) -> None:
        request, lease = self.request, leg.lease
        assert lease is not None
        leg.close()
        request.timeline.end("prefill_leg")
        if (answer := leg.prefilled) is None:
            # Its error would quote the leg's limit of one token. Unsplit, the request gets the
            # error that one engine would give, or an answer.
            self._unsplit = Unsplit.PREFILL_REJECTED
            return
        if not self._payload.is_rest:  # or it counts the answer so far as prompt
            request.served.prefilled = leg.usage
        if answer.has_ticket or lease.is_lent:
            lease.lend(answer, leg.ticket)
            return
        self._unsplit = Unsplit.NO_TICKET
        lease.note_no_ticket()
        logger.error(
            "prefill engine %s gave no ticket, so the prompt is computed twice; start it with "
            "`baton engine`, or with a kv_producer or kv_both connector",
            leg.engine.url,
        )

    def _replace_decode_engine(self, lease: Lease | None) -> None:
        """Replace a decode engine that is no longer healthy with one that can use the ticket."""
        request, old = self.request, self.decode
        old.close()
        job = job_of(request, self._payload, self._since, is_split=False, may_wait=False)
        job.roles, job.ticket_of = (Role.DECODE,), lease.engine if lease else None
        if (placement := place_at_once(request, job)) is None:
            raise old.failure(Fault.UNREACHED, "")
        self._seat(job, placement)

    def _note_decoding(self) -> None:
        if not self.decode.is_move:
            self.request.served.unsplit = self._unsplit
            self.request.timeline.end("decode_leg")

    async def _relay_whole(self, leg: DecodeLeg) -> None:
        request, served, answer = self.request, self.request.served, leg.answer
        if answer.status >= 400:
            raise leg.as_error()
        if request.caller.has_started:
            raise errors.engine_lost()  # it was asked for a stream
        self._note_output()
        data = request.stream.conceal(tickets.without_ticket(leg.data))
        if (found := usage.find_usage(data)) is not None:
            fields, place = found
            served.usage = usage.read_usage(fields)
            if (counts := leg.cache_counts) is not None:
                usage.correct_usage(fields, counts)
                served.leg_usage, served.usage = served.usage, served.usage.corrected(counts)
                data = usage.with_usage(data, place, fields)
        await request.caller.respond(answer.status, headers.to_client(answer.headers), data)
        served.status = answer.status

    def _begin_stream(self, leg: DecodeLeg) -> Pump:
        request, stream, engine = self.request, self.request.stream, leg.engine
        if not leg.is_move:
            request.timeline.begin("relay")
        if (continues := self._payload.continues) is not None:
            stream.carry_on(continues[1])
        elif self._payload.earlier is not None:
            stream.readmit(self._payload.earlier)
        if self._payload.is_rest and not leg.is_move:
            note_resumed(request, "continued")
        fingerprint = engine.system_fingerprint or ""
        stream.begin_leg(leg.cache_counts, engine.honours_seeds, fingerprint, leg.is_told)
        gaps = request.services.metrics.token_gap
        return Pump(engine, stream, request.timeline, gaps, self._note_first_tokens)

    def _note_first_tokens(self) -> None:
        request, leg = self.request, self.decode
        self._note_output()
        if request.served.model is None:
            model = request.served.model = leg.engine.identity.model(request.model)
            request.stream.generation = model.generation
        if not request.timeline.output_at:  # or an earlier leg had the first
            request.timeline.note_first_token(leg.lease.ticket_at if leg.lease else 0.0)

    def _note_output(self) -> None:
        request, leg = self.request, self.decode
        while request.precautions.blames:
            request.precautions.blames.pop()()
        leg.note_output()
        if not leg.is_move:  # a moved stream's prefill is already recorded
            request.served.transfer = leg.watch_transfer()

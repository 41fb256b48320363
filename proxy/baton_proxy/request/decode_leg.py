"""The leg that generates the answer: with a ticket, or unsplit."""

import logging
import time
from collections.abc import Callable

from msgspec.structs import replace

from baton_connector.wire.output import OUTPUT_KEY
from baton_proxy.dialects.dialect import Kind
from baton_proxy.fleet.engine import Wait
from baton_proxy.formats import loose_json, tickets
from baton_proxy.formats.body import Body
from baton_proxy.formats.errors import ApiError
from baton_proxy.formats.events import Json, parse_event, split_events
from baton_proxy.formats.usage import CacheCounts
from baton_proxy.loop.pacing import pause
from baton_proxy.request.failure import EngineFailedError, Fault
from baton_proxy.request.lease import Lease
from baton_proxy.request.leg import Leg
from baton_proxy.request.stored import name_answer
from baton_proxy.request.tokens import learn_fingerprint, takes_ids
from baton_proxy.request.transfers import Transfer
from baton_proxy.routing.unsplit import Unsplit
from baton_proxy.streams.framing import Framing
from baton_proxy.streams.pump import Pump
from baton_proxy.upstream.connection import LegError

logger = logging.getLogger(__name__)

_EVENTS_PER_TURN = 64


class DecodeLeg(Leg):
    may_stream = True
    lease: Lease | None = None  # whose ticket it carries
    is_early = False  # the prefill behind that ticket is still running
    is_told = False  # it asks its engine's connector for the ids of its tokens
    is_open = False  # it has a complete response, or a stream that may be relayed
    pump: Pump | None = None  # while its stream is being relayed
    _sent_at = 0.0

    @property
    def cache_counts(self) -> CacheCounts | None:
        """The cache counts to report to the client, or None if this engine's own are right."""
        if self.is_move and self.fetch is not None:
            # Only the old engine knows what it had found cached, and the new one finds it all.
            return CacheCounts(*((self.fetch.result and self.fetch.result.first_counts) or ()))
        return self._prefill_counts()

    async def open(self, lease: Lease | None) -> None:
        """Send the leg, and wait until its answer can be relayed."""
        request, stream, continues = self.request, self.request.stream, self._payload.continues
        await self._prepare()
        unproven_ids = await self._ids_to_prove(continues) if continues else []
        if stream.usage.is_hidden and stream.dialect.has_several_choices:
            await learn_fingerprint(request.services, self.engine)
        self.seat.send(has_ticket=lease is not None)
        self.lease, self._sent_at = lease, time.monotonic()
        if lease is not None:
            request.services.transfers.note_ticket(lease.engine, self.engine)
        if not self.is_move:
            request.timeline.begin("decode_leg")
        earlier = self._payload.earlier
        body, additions = self._outgoing()
        if self._payload.unsplit is Unsplit.BACKGROUND:
            request.served.left_with = self.engine, self._sent_at
        await self._send(
            tickets.decode_body(body, lease.ticket if lease else None, additions),
            unseen_tokens=0 if stream.is_asked_for else self._payload.answer_tokens,
            is_early=self.is_early,
        )
        is_altered = lease is not None or self.fetch is not None or self.is_told or bool(additions)
        if self.answer.status >= 400 and is_altered and tickets.quotes_the_body(self.data):
            raise self.failure(Fault.QUOTED, "its error quotes the leg")
        if unproven_ids and self.is_stream:
            await self._prove(lambda event: stream.dialect.took_prompt(event, unproven_ids))
        elif earlier and self.is_move and self.is_stream:  # while the old leg could still go on
            await self._prove(stream.rehearse())
        self.is_open = True

    async def ends_badly(self) -> bool:
        """Wait for the answer's end without consuming it, and return whether it is an error."""
        if not self.is_stream:
            return self.answer.status >= 400
        try:
            return self.request.stream.fault_in(await self.answer.peek_at_all()) is not None
        except LegError as error:
            raise self.broken(error) from None

    def note_prefill_ended(self) -> None:
        """Restart an early leg's clock, since any delay from now on is the decode engine's."""
        self.is_early = False
        self.seat.send(has_ticket=True)
        if (wait := self.engine.waits.pop(self, None)) is not None:
            self.engine.waits[self] = replace(wait, since=time.monotonic(), is_early=False)

    def note_output(self) -> None:
        """Record the first output, which shows that the engine's core works and has the KV."""
        engine = self.engine
        if self.request.route.needs_core:
            engine.note_answer()
        if engine.waits[self].is_running:
            return
        if self.lease is not None and not self.is_early:
            self.lease.end_loan()
        engine.waits[self] = Wait(engine.waits[self].since, prompt_tokens=0, is_running=True)
        if self._end_turn is not None:
            self._end_turn()
        self.seat.note_output()

    def watch_transfer(self) -> Transfer | None:
        """Mark the lease as used after the first output, and start tracking its transfer."""
        if (lease := self.lease) is None:
            return None
        services = self.request.services
        lease.note_taken(services)
        times = self._sent_at, time.monotonic()
        return services.transfers.note_output(lease.engine, self.engine, *times)

    def hang_up(self, problem: str = "") -> None:
        self.pump = None
        super().hang_up(problem)

    def stream_failure(self) -> EngineFailedError:
        stream = self.request.stream
        if stream.fault is Kind.DIVERGED:
            return self.failure(Fault.DIVERGED, "its replay diverged")
        return self._ended_with(stream.error_event)

    def failure(
        self, fault: Fault, problem: str, last_words: ApiError | None = None
    ) -> EngineFailedError:
        failure = super().failure(fault, problem, last_words)
        self.request.served.first_counts = self._prefill_counts()
        if self.lease is not None and self.lease.is_lent:
            failure.ticket_of, failure.ticket_at = self.lease.engine, self.lease.ticket_at
        return failure

    def _prefill_counts(self) -> CacheCounts | None:
        """Return the prefill's counts. What a failed attempt has left in a cache is no hit."""
        first, own = self.request.served.first_counts, self.lease.counts if self.lease else None
        if first is None or own is None:
            return own or first
        cached = min(first.cached, own.cached)
        return CacheCounts(cached, own.cached + own.created - cached)

    def _outgoing(self) -> tuple[Body, dict[str, object]]:
        """Return the leg's body, and the fields that are added to it."""
        request, payload, stream = self.request, self._payload, self.request.stream
        body = self._pinned(self._with_fetch_hint(payload.body))
        if payload.earlier:
            self.is_told = True
        elif stream.may_be_told and self.engine.readmits and not payload.continues:
            self.is_told, body = True, tickets.with_params(body, {OUTPUT_KEY: []})
        additions = stream.additions(self.is_told)
        if request.route.stores and stream.may_add:
            additions |= name_answer(request, self.engine, self._prefill_counts())
        return body, additions

    def _pinned(self, body: Body) -> Body:
        """Add the expected weights to the body, so that no others continue the answer."""
        if self.request.served.model is None or not (more := self._model.as_expectation()):
            return body
        return tickets.with_params(body, more)

    async def _ids_to_prove(self, continues: tuple[list[int], list[int]]) -> list[int]:
        """Return the prompt ids that the leg must be seen to use, or none if it is known to.

        Depending on its release and flags, an engine may silently ignore them and start over.
        """
        if self.request.route.counts_prompt_last:  # so its own stream would tell too late
            if (verdict := await takes_ids(self.request, self.engine)) is False:
                raise self._restarted()
            if verdict:
                return []
        return continues[0] + continues[1]

    async def _prove(self, judge: Callable[[Json], bool | None]) -> None:
        """Wait until an event shows that the stream goes on rightly, without consuming any."""
        stream, framing, pieces, events = self.request.stream, Framing(), [], list[bytes]()
        verdict = None
        try:
            while verdict is None and (piece := await self.answer.read()):
                pieces.append(piece)
                events += (new := split_events(framing.whole_events(piece)))
                for number, event in enumerate(new, 1):
                    if (verdict := judge(parse_event(event) or {})) is not None:
                        break
                    if not number % _EVENTS_PER_TURN:
                        await pause()
                if verdict is None and any(map(stream.dialect.output.search, new)):
                    self.note_output()  # which the client must wait for, but the engine's books not
        except LegError as error:
            raise self.broken(error) from None
        self.answer.put_back(b"".join(pieces))
        if verdict is None and (error_event := stream.fault_in(b"".join(events))) is not None:
            raise self._ended_with(error_event)
        # After a death, an unconfirmed continuation is better than none.
        if verdict is False or (verdict is None and self.is_move):
            raise self._restarted()

    def _restarted(self) -> EngineFailedError:
        if self._payload.earlier:
            return self.failure(Fault.DIVERGED, "it parsed the answer so far differently")
        logger.warning(
            "%s cannot continue a stream from its token ids; that needs vLLM 0.30 or later and, "
            "from 0.36 on, a KV connector or --enable-prompt-token-ids",
            self.engine,
        )
        return self.failure(Fault.RESTARTED, "it began the answer again")

    def _ended_with(self, error_event: bytes) -> EngineFailedError:
        match event := parse_event(error_event):
            case None:
                return self.failure(Fault.ERRED, "its stream had no finish reason")
            case {"error": {"code": 503}}:  # its queue filled between the status and the stream
                fault, status = Fault.BUSY, 503
            case _:
                fault, status = Fault.ERRED, 500
        last_words = ApiError(status, self._masked(loose_json.encode(event)))
        return self.failure(fault, "its stream had an error", last_words)

"""One try at a request: its places on engines, its legs, and its lease."""

import logging
import time
from collections.abc import Container
from typing import NamedTuple

import msgspec

from baton_connector.wire.ticket import control_address, new_lease_id
from baton_proxy.api import errors, legs
from baton_proxy.api.body import Body
from baton_proxy.api.plan import Unsplit
from baton_proxy.api.routes import Route
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.relay import headers
from baton_proxy.relay.caller import Caller, CallerLeftError
from baton_proxy.relay.events import WholeEvents
from baton_proxy.relay.leg import Answer, LegError, read_all
from baton_proxy.relay.services import Services
from baton_proxy.routing.policy import Demand
from baton_proxy.routing.router import Seat

logger = logging.getLogger(__name__)


class Request(NamedTuple):
    route: Route
    headers: bytes
    body: Body
    demand: Demand


class EngineFailedError(Exception):
    """An engine gave no whole answer, and nothing has gone to the client yet."""

    def __init__(self, engine: Engine, sent: bool) -> None:
        super().__init__(engine.url)
        self.engine = engine
        self.sent = sent


class _Lease(NamedTuple):
    lease_id: str
    # The lease's own ticket or, until that has come, an earlier one from the same engine.
    ticket: bytes | None


class Attempt:
    def __init__(
        self, services: Services, request: Request, caller: Caller, unsplit: Unsplit | None
    ) -> None:
        self._services = services
        self._request = request
        self._caller = caller
        self._unsplit = unsplit
        self._prefill_seat: Seat | None = None
        self._decode_seat: Seat | None = None
        self._lease: _Lease | None = None
        self._prefilled: legs.Prefilled | None = None
        self._answer: Answer | None = None
        self._events: WholeEvents | None = None
        self._first = b""
        self._phase_began = time.monotonic()

    def admit(self, tried: Container[Engine]) -> None:
        """Take both places at once, so that no ticket waits for a decode engine to be found."""
        router, demand = self._services.router, self._request.demand
        self._decode_seat = router.seat(Role.DECODE, demand, tried)
        if self._decode_seat is None:
            self._decode_seat = router.seat(Role.PREFILL, demand, tried)
            if self._decode_seat is None:
                raise errors.no_engine()
            self._unsplit = self._unsplit or Unsplit.NO_DECODE_ENGINE
        elif self._unsplit is None:
            self._prefill_seat = router.seat(Role.PREFILL, demand, tried)
            if self._prefill_seat is None:
                self._unsplit = Unsplit.NO_PREFILL_ENGINE

    async def prefill_leg(self) -> None:
        if self._prefill_seat is None:
            return
        engine, lease_id = self._prefill_seat.engine, new_lease_id()
        self._lease = _Lease(lease_id, engine.last_ticket)
        # Only a ticket says where a lease is released, so an engine's first leg is seen through.
        self._caller.interruptible = engine.last_ticket is not None
        try:
            answer = await self._post(
                engine, legs.prefill_body(self._request.route, self._request.body, lease_id)
            )
            data = await read_all(answer)
        except LegError as error:
            raise _eject(engine, error) from None
        finally:
            self._caller.interruptible = True
            self._prefill_seat.leave()
        self._take_ticket(engine, lease_id, answer.status, data)
        self._end_phase("prefill_leg")

    async def decode_leg(self) -> None:
        """Wait for all of an answer or, of a stream, the first event: until then we can retry."""
        assert self._decode_seat is not None
        engine = self._decode_seat.engine
        try:
            answer = await self._post(engine, legs.decode_body(self._request.body, self._prefilled))
            if headers.is_event_stream(answer.headers):
                self._events = WholeEvents(answer)
                self._first = await self._events.read()
            else:
                self._first = await read_all(answer)
        except LegError as error:
            raise _eject(engine, error) from None
        if self._unsplit is not None:
            self._services.metrics.unsplit.labels(self._unsplit.value).inc()
        self._end_phase("decode_leg")

    async def relay(self) -> int:
        """Pass the answer on, and return its status."""
        assert self._answer is not None and self._decode_seat is not None
        status, data = self._answer.status, self._first
        head = headers.to_client(self._answer.headers)
        if self._events is None:
            self._note_taken(status, data)
            await self._caller.respond(status, head, self._corrected(data))
            return status
        await self._caller.start(status, head)
        try:
            while data:
                if self._lease is not None:
                    self._note_taken(status, data)
                await self._caller.write(self._corrected(data), more=True)
                data = await self._events.read()
        except LegError as error:
            _eject(self._decode_seat.engine, error)
            raise errors.engine_lost() from None
        await self._caller.write(b"", more=False)
        self._end_phase("relay")
        return status

    def settle(self) -> None:
        """Give back all that the attempt holds. Runs once on every path, and never waits."""
        if self._answer is not None:
            self._answer.close()
        for seat in (self._prefill_seat, self._decode_seat):
            if seat is not None:
                seat.leave()
        if self._lease is not None and self._lease.ticket is not None:
            # Another connector's ticket has no address of ours; its lease has to expire.
            address = control_address(msgspec.json.decode(self._lease.ticket))
            if address is not None:
                self._services.leases.release(address, self._lease.lease_id)
                self._services.metrics.releases.inc()

    async def _post(self, engine: Engine, body: bytes) -> Answer:
        if self._caller.has_left:  # during a leg that was seen through
            raise CallerLeftError
        request = self._request
        self._answer = await self._services.legs.post(
            engine, request.route.path, request.headers, body
        )
        return self._answer

    def _take_ticket(self, engine: Engine, lease_id: str, status: int, data: bytes) -> None:
        if status != 200:
            # Its error would quote the leg's limit of one token. Run whole, the request gets the
            # error that one engine would give, or an answer.
            self._unsplit = Unsplit.PREFILL_REJECTED
            if status >= 500:
                logger.warning("prefill engine %s answered %d", engine.url, status)
            return
        prefilled = legs.read_prefilled(data)
        if not prefilled.has_ticket:
            self._unsplit = Unsplit.NO_TICKET
            logger.error(
                "prefill engine %s gave no ticket, so the prompt is computed twice; start it with "
                "`baton engine --role prefill`, or with a kv_producer connector",
                engine.url,
            )
            return
        engine.last_ticket = bytes(prefilled.kv_transfer_params)
        self._prefilled, self._lease = prefilled, _Lease(lease_id, engine.last_ticket)

    def _note_taken(self, status: int, data: bytes) -> None:
        """Output, unlike a status or a keep-alive comment, shows that the ticket was spent."""
        if status == 200 and self._prefilled is not None and b'"choices"' in data:
            self._lease = None

    def _corrected(self, data: bytes) -> bytes:
        return self._prefilled.correct_usage(data) if self._prefilled else data

    def _end_phase(self, name: str) -> None:
        now = time.monotonic()
        self._services.metrics.phases[name].observe(now - self._phase_began)
        self._phase_began = now


def _eject(engine: Engine, error: LegError) -> EngineFailedError:
    """Take an engine out at once; a probe lets it back in."""
    engine.mark_unhealthy(str(error))
    return EngineFailedError(engine, error.sent)

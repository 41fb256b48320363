"""Decides, each time that an attempt fails, who is to blame and whether to try again."""

import math

from baton_proxy.dialects.plan import Unsplit
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.formats import errors
from baton_proxy.request.failure import EngineFailedError, Fault
from baton_proxy.request.request import Request
from baton_proxy.request.resume import give_up
from baton_proxy.request.services import Services

# A request that two engines died under may be what kills them, and must not meet a third.
_MAX_LOST_LEGS = 2
_MAX_RESTARTS = 8  # each costs a prefill, and a whole fleet may be of one release
_BUSY_SECS = 1.0


class Recovery:
    """One for each request. It holds what the next attempt must do differently."""

    def __init__(self, services: Services, request: Request, unsplit: Unsplit | None) -> None:
        self.unsplit = unsplit
        self._services = services
        self._request = request
        self._has_had_error = False
        self._restarts = 0

    def check_quarantine(self) -> None:
        if (secs := self._services.quarantine.secs_left(self._request.likeness)) > 0:
            self._services.metrics.quarantined.inc()
            raise errors.quarantined(math.ceil(secs))

    async def judge(self, failure: EngineFailedError) -> None:
        """Return if the request should be tried again; if not, raise what its client gets."""
        engine, health = failure.engine, self._services.health
        match failure.fault:
            case Fault.DIVERGED:
                return
            case Fault.RESTARTED:
                self._restarts += 1
                self._avoid(failure)
                _, others = self._services.answering_pool(self._request.demand, self._request.tried)
                if not others or self._restarts == _MAX_RESTARTS:
                    raise give_up(self._services, self._request)
                return
            case Fault.QUOTED:
                self._request.stream.hides_ids = False
                self.unsplit = self.unsplit or Unsplit.DECODE_REJECTED
                return
            case Fault.STALE:
                self._request.needs_new_connections = True
                if engine.is_healthy and await health.is_alive(engine):
                    return
                self._lose(failure)
            case Fault.UNREACHED:
                health.eject(engine, failure.problem)
                self._avoid(failure)
            case Fault.LOCKED:
                if not await health.is_alive(engine):
                    self._avoid(failure)
                elif failure.in_prefill_leg:
                    self.unsplit = Unsplit.PREFILL_REJECTED
                else:
                    raise failure.last_words or errors.engine_lost()
            case Fault.DROPPED:
                await self._judge_drop(failure)
            case Fault.BUSY | Fault.ERRED:
                await self._judge_error(failure)
        self._services.metrics.retries.inc()

    async def _judge_drop(self, failure: EngineFailedError) -> None:
        engine, health = failure.engine, self._services.health
        if any(self._has_other(role, engine) for role in self._services.answering_roles):
            health.eject(engine, failure.problem)
        elif engine.is_healthy:
            # Out, the last engine would fail every request; so it stays unless a probe fails.
            await health.is_alive(engine, needs_token=True)
        self._lose(failure)

    async def _judge_error(self, failure: EngineFailedError) -> None:
        """An error can be the engine's, the request's or the ticket's; a probe tells which."""
        engine, is_busy = failure.engine, failure.fault is Fault.BUSY
        ticket_of = None if is_busy else failure.ticket_of  # whose KV may have failed to load
        if is_busy:
            engine.shun(_BUSY_SECS)
        elif ticket_of is None:
            engine.note_error()
        is_alive = await self._services.health.is_alive(engine, needs_token=not is_busy)
        if not (is_alive and engine.is_healthy):
            self._lose(failure)
        elif ticket_of is not None:
            # Failed loads come in bursts, all of which must be served. But a pool that fails
            # whole requests too has another trouble, and must not get each request twice.
            if all(each.keeps_erring for each in self._candidates(failure.role)):
                self._spend_budget(failure)
            self.unsplit = Unsplit.KV_LOAD_FAILED
            self._services.router.pairs.note_failed_leg(ticket_of, engine)
        elif failure.in_prefill_leg and not is_busy:
            self.unsplit = Unsplit.PREFILL_REJECTED
        else:
            self._retry_elsewhere(failure)

    def _retry_elsewhere(self, failure: EngineFailedError) -> None:
        engine = failure.engine
        has_other = self._has_other(failure.role, engine) and not self._has_had_error
        if not (has_other or failure.in_prefill_leg):
            raise failure.last_words or errors.engine_lost()
        self._spend_budget(failure)
        self._has_had_error = True
        self._avoid(failure)
        if not has_other:
            self.unsplit = Unsplit.PREFILL_REJECTED

    def _spend_budget(self, failure: EngineFailedError) -> None:
        """For errors of live engines. Deaths need no budget, as a request meets two at most."""
        if not self._services.budget.spend():
            self._services.metrics.refused_retries.inc()
            raise failure.last_words or errors.engine_lost()

    def _avoid(self, failure: EngineFailedError) -> None:
        self._request.tried[failure.role].add(failure.engine)

    def _lose(self, failure: EngineFailedError) -> None:
        if not failure.engine.is_healthy:
            self._avoid(failure)
        self._request.lost_legs += 1
        if self._request.lost_legs >= _MAX_LOST_LEGS:
            self._services.quarantine.add(self._request.likeness())
            raise errors.engines_failed()

    def _has_other(self, role: Role, engine: Engine) -> bool:
        return any(each is not engine for each in self._candidates(role))

    def _candidates(self, role: Role) -> list[Engine]:
        request = self._request
        return self._services.router.candidates(role, request.demand, request.tried[role])

"""Decides, each time that an attempt fails, who is to blame and whether to try again.

An error alone does not tell whether it is the engine's or the request's. So an engine or a pair is
blamed only by a probe, or once the same request has been served another way.
"""

import functools
import math
import time
from collections.abc import Iterable

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.formats import errors
from baton_proxy.replicas.messages import LegLost
from baton_proxy.request.crashes import Death, Victim
from baton_proxy.request.failure import EngineFailedError, Fault
from baton_proxy.request.leg import Leg
from baton_proxy.request.request import Request
from baton_proxy.request.resume import give_up
from baton_proxy.routing.unsplit import Unsplit

_MAX_LOST_LEGS = 8  # through no fault of its own, as when a whole fleet is restarted
_MAX_ERRORS = 2  # from engines that were doing well
_MAX_REFUSALS = 8  # each can cost a prefill, and a whole fleet may be alike
_BUSY_SECS = 1.0
_LOAD_SECS = 1.0  # an answer that is not streamed may have been under way after this long


class Recovery:
    """Judges a request's failures, and sets the `Precautions` of its next attempt."""

    def __init__(self, request: Request) -> None:
        self._request, self._services, self._next = request, request.services, request.precautions
        # These two are keyed by whether the failed leg was a prefill leg.
        self._errors = {False: 0, True: 0}
        self._refusals = {False: 0, True: 0}
        self._last_words: errors.ApiError | None = None
        self._lost_legs = 0
        self._death: Death | None = None  # if that is what the last failure was

    def avoid_decoding_on(self, engines: Iterable[Engine]) -> None:
        self._next.tried[Role.DECODE].update(engines)

    def note(self, failure: EngineFailedError) -> EngineFailedError:
        """Record which requests were on the failed engine. Call it before any leg is closed."""
        if failure.fault in (Fault.STALE, Fault.DROPPED, Fault.ERRED):
            engine, request = failure.engine, self._request
            lost = LegLost(engine.url, request.timeline.began, bool(request.timeline.output_at))
            self._death = self._services.crashes.note(engine, request.victim, _present, lost)
        return failure

    async def judge(self, failure: EngineFailedError) -> None:
        """Return if the request should be tried again; if not, raise what its client gets."""
        if await self._blames_an_engine(failure):
            self._services.metrics.retries.inc()

    async def _blames_an_engine(self, failure: EngineFailedError) -> bool:
        """Take precautions. False if no engine has failed, as far as anyone knows."""
        match failure.fault:
            case Fault.DIVERGED:
                return False
            case Fault.RESTARTED:
                self._judge_restart(failure)
                return False
            case Fault.QUOTED:
                self._request.stream.drop_additions()
                self._next.unsplit = self._next.unsplit or Unsplit.DECODE_REJECTED
                return False
            case Fault.STALE:
                return await self._judge_stale_connection(failure)
            case Fault.LOCKED:
                return await self._judge_lockout(failure)
            case Fault.UNREACHED:
                self._services.health.eject(failure.engine, failure.problem)
                self._avoid(failure)
            case Fault.DROPPED:
                await self._judge_drop(failure)
            case Fault.ERRED:
                await self._judge_error(failure)
            case Fault.BUSY | Fault.REFUSED | Fault.UNABLE | Fault.TOO_LONG:
                await self._judge_refusal(failure)
                return not (
                    failure.in_prefill_leg and self._next.unsplit is Unsplit.PREFILL_REJECTED
                )
        return True

    def _judge_restart(self, failure: EngineFailedError) -> None:
        self._avoid(failure)
        if not (self._count_refusal(failure) and self._request.has_untried_answerers()):
            raise give_up(self._request)

    async def _judge_stale_connection(self, failure: EngineFailedError) -> bool:
        self._next.needs_new_connections = True
        if failure.engine.is_healthy and await self._services.health.is_alive(failure.engine):
            return False
        self._lose(failure)
        return True

    async def _judge_lockout(self, failure: EngineFailedError) -> bool:
        if await self._passes_a_probe(failure.engine):
            self._move_on(failure, may_go_on=False)
            return False
        self._avoid(failure)
        return True

    async def _judge_drop(self, failure: EngineFailedError) -> None:
        engine, health = failure.engine, self._services.health
        if any(self._others(role, engine) for role in self._services.answering_roles):
            health.eject(engine, failure.problem)
        elif engine.is_healthy:
            # Out, the last engine would fail every request; so it stays unless a probe fails.
            await health.is_alive(engine, needs_token=True)
        self._lose(failure)

    async def _judge_error(self, failure: EngineFailedError) -> None:
        """Decide whether an error is the fault of the engine, the request or the ticket."""
        engine, failed_at = failure.engine, time.monotonic()
        if failure.ticket_of is None:
            self._errors[failure.in_prefill_leg] += not engine.is_suspect
            engine.suspect()
        if not await self._passes_a_probe(engine):
            self._next.vets_engines = True  # several may be shutting down at once
            self._lose(failure)
        elif await self._has_other_weights(failure):
            self._count_loss()
        elif failure.ticket_of is not None:
            await self._judge_ticket(failure, failure.ticket_of, failed_at)
        else:
            self._next.blames.append(engine.note_error)
            has_few = self._errors[failure.in_prefill_leg] < _MAX_ERRORS
            self._move_on(failure, has_few and self._count_refusal(failure))

    async def _judge_ticket(
        self, failure: EngineFailedError, prefill: Engine, failed_at: float
    ) -> None:
        engine, request, transfers = failure.engine, self._request, self._services.transfers
        # Failed loads come in bursts, all of which must be served. But a pool that fails unsplit
        # requests too has another trouble, and must not get each request twice.
        if all(each.is_suspect for each in self._request.candidates(failure.role)):
            self._spend_budget(failure)
        is_load = failure.last_words is None or failure.last_words.status == 500
        if not request.stream.is_asked_for and failed_at - failure.ticket_at > _LOAD_SECS:
            await self._services.scraper.read(engine)
            is_load = is_load and transfers.has_failed_since(engine, failure.ticket_at)
        if not is_load:
            self._next.unsplit = Unsplit.DECODE_REJECTED
            self._next.blames.append(engine.note_error)
            if self._others(failure.role, engine):
                self._avoid(failure)
            return
        self._next.unsplit = Unsplit.KV_LOAD_FAILED
        if not engine.is_adapter(request.model):  # which can differ between the two
            self._next.blames.append(functools.partial(transfers.note_failed_leg, prefill, engine))

    async def _judge_refusal(self, failure: EngineFailedError) -> None:
        """Handle an engine's refusal of the request, on which it has done no work."""
        engine, request, health = failure.engine, self._request, self._services.health
        fleet = self._services.fleet
        if failure.fault is Fault.TOO_LONG:
            if self._others(failure.role, engine):
                await health.is_alive(engine)  # it may have been restarted with less
            limit = failure.stated_context_tokens or engine.context_tokens or 0
            untold = math.inf if engine.context_tokens else 0  # unless it is like this one
            others = self._request.candidates(failure.role)
            no_larger = [each for each in others if (each.context_tokens or untold) <= limit]
            self._next.tried[failure.role].update(no_larger)
        elif failure.fault is not Fault.UNABLE:
            if failure.fault is Fault.BUSY:
                engine.back_off(_BUSY_SECS)
            if await self._lacks_the_model(failure):
                if failure.in_prefill_leg or not fleet.knows(request.model):
                    self._move_on(failure, fleet.knows(request.model))
                elif not self._count_refusal(failure):
                    self._move_on(failure, may_go_on=False)
                return
            engine.suspect()
            if not (self._others(failure.role, engine) or await health.is_alive(engine)):
                self._avoid(failure)  # and the other pool may take over
                return
            health.look_at(engine)
            self._next.blames.append(engine.note_error)
        self._move_on(failure, self._count_refusal(failure))

    async def _lacks_the_model(self, failure: EngineFailedError) -> bool:
        """Return whether a 404 means that the model is gone. Adapters come and go, so ask again."""
        engine, model, health = failure.engine, self._request.model, self._services.health
        if not (model and failure.last_words and failure.last_words.status == 404):
            return False
        if model in engine.models:
            await health.is_alive(engine)
        if model not in engine.models and not failure.in_prefill_leg:
            await health.survey()
        return model not in engine.models

    async def _has_other_weights(self, failure: EngineFailedError) -> bool:
        """Return whether the engine has loaded new weights, which aborts requests blamelessly."""
        engine, model = failure.engine, failure.model
        if not (model and model.as_expectation()):
            return False
        await self._services.scraper.read(engine)
        return not model.is_same(engine.identity.model(self._request.model))

    async def _passes_a_probe(self, engine: Engine) -> bool:
        return await self._services.health.is_alive(engine, needs_token=True) and engine.is_healthy

    def _move_on(self, failure: EngineFailedError, may_go_on: bool) -> None:
        """Retry on another engine of the pool. Failing that, run unsplit or raise the error."""
        words = failure.last_words
        if words and not failure.in_prefill_leg:
            # A gateway's error tells the client less than an engine's.
            is_better = self._last_words is None or errors.is_in_vllms_shape(words.body)
            self._last_words = words if is_better else self._last_words
        others = self._others(failure.role, failure.engine) if may_go_on else []
        if others and (any(e.does_better(failure.engine) for e in others) or self._has_budget()):
            self._avoid(failure)
            self._next.avoids_suspects = True
        elif failure.in_prefill_leg:
            # Unsplit, it gets an answer, or an error that does not quote the leg's limit.
            self._next.unsplit = Unsplit.PREFILL_REJECTED
        else:
            raise self._last_words or errors.engine_lost()

    def _count_refusal(self, failure: EngineFailedError) -> bool:
        """Count a refusal, and return whether the request may be tried again."""
        self._refusals[failure.in_prefill_leg] += 1
        return self._refusals[failure.in_prefill_leg] < _MAX_REFUSALS

    def _has_budget(self) -> bool:
        """Spend from the budget for retries on engines that have themselves just failed."""
        if not (has_budget := self._services.budget.spend()):
            self._services.metrics.refused_retries.inc()
        return has_budget

    def _spend_budget(self, failure: EngineFailedError) -> None:
        if not self._has_budget():
            raise failure.last_words or errors.engine_lost()

    def _avoid(self, failure: EngineFailedError) -> None:
        self._next.tried[failure.role].add(failure.engine)

    def _lose(self, failure: EngineFailedError) -> None:
        if not failure.engine.is_healthy:
            self._avoid(failure)
        request, victim = self._request, self._request.victim
        self._next.needs_new_connections = True  # a kept one may lead to another dead engine
        if self._death is not None and not failure.engine.was_stopped:
            self._next.has_lost_an_engine = True
            victim.lose(self._death)
        if victim.is_convicted:
            self._services.quarantine.add(request.likeness())
        if victim.is_convicted or victim.is_hopeless:
            raise errors.engines_failed(len(victim.deaths))
        self._count_loss()

    def _count_loss(self) -> None:
        self._lost_legs += 1
        if self._lost_legs >= _MAX_LOST_LEGS:
            raise errors.engine_lost()

    def _others(self, role: Role, engine: Engine) -> list[Engine]:
        return [each for each in self._request.candidates(role) if each is not engine]


def _present(engine: Engine) -> Iterable[tuple[Victim, bool]]:
    waits = reversed(engine.waits.items())
    return ((leg.request.victim, wait.is_running) for leg, wait in waits if isinstance(leg, Leg))

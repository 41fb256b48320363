"""Describes an attempt to the scheduler, and waits for its decision."""

import asyncio
from collections.abc import Collection

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.formats import errors
from baton_proxy.loop.pacing import pause
from baton_proxy.request.request import Payload, Request
from baton_proxy.routing.policy import Demand
from baton_proxy.scheduler.job import Job, Party, Placement, Reason
from baton_proxy.scheduler.queue.waiting import REQUEST_BYTES
from baton_proxy.scheduler.tuning import ANSWER_TOKENS

_MAX_CHOICES = 1024


def job_of(request: Request, payload: Payload, since: float, is_split: bool, may_wait: bool) -> Job:
    account, services, team = request.account, request.services, request.account.team
    demand = Demand(
        request.model,
        request.session_id,
        payload.prompt,
        is_split,
        answer_tokens=payload.answer_tokens,
        is_stream=request.stream.is_asked_for,
        since=since,
        may_wait=may_wait,
        priority=account.priority,
        first_token_secs=team.ttft_secs,
        token_gap_secs=team.itl_secs,
        is_retry=request.served.was_admitted,
        pinned_model=request.served.model,
        heeds_rank=request.route.heeds_rank,
    )
    client = services.keys.pseudonym(request.caller.identity(services.keys.guards_clients))
    return Job(
        demand,
        Party(team.name, client, team.settings.priority, not team.settings.no_load_shedding),
        request.body.num_bytes + REQUEST_BYTES,
        account.charged_tokens,
        1 if is_split else min(request.route.choices(payload.body), _MAX_CHOICES),
        request.route.shows_first_token(payload.body),
        services.answering_roles,
        _ruled_out(request),
        _shunned(request) if demand.is_retry else {},
        request=request.timeline.began,
    )


async def place(request: Request, job: Job) -> Placement:
    """Submit a job, and wait until the engines have room. Raises a 429 or a 503."""
    driver, caller = request.services.driver, request.caller
    try:
        if not driver.submit(job):
            decided, caller.is_queued = asyncio.Event(), True
            driver.listen(job, decided.set)
            await decided.wait()
            await pause()  # thousands can be decided at once
        if isinstance(decision := job.decision, Placement):
            return decision
        if decision is None or decision.reason is Reason.NO_ENGINE:
            raise errors.no_engine()
        raise errors.overloaded(decision.retry_secs, decision.reason.value)
    except BaseException:
        driver.withdraw(job)
        raise
    finally:
        caller.is_queued = False


def place_at_once(request: Request, job: Job) -> Placement | None:
    """Place a job that may not wait, or return None if no engine can take it."""
    driver = request.services.driver
    driver.submit(job)
    if isinstance(job.decision, Placement):
        return job.decision
    driver.withdraw(job)
    return None


def _ruled_out(request: Request) -> dict[Role, set[Engine]]:
    if request.served.holder is None:
        return request.precautions.tried
    others = set(request.services.fleet).difference(request.served.holder.port_mates)
    return {role: tried | others for role, tried in request.precautions.tried.items()}


def _shunned(request: Request) -> dict[Role, Collection[Engine]]:
    """Return what a retry should avoid: doubtful engines, and those of a crash's other victims."""
    precautions, shunned = request.precautions, dict[Role, Collection[Engine]]()
    answering_role, _ = request.answering_pool()
    decodes: Collection[Engine] = ()
    for role in dict.fromkeys((answering_role, Role.PREFILL)):
        wanted = engines = request.candidates(role)
        failed = {
            e for each in precautions.tried[role] if not each.is_healthy for e in each.siblings
        }
        wanted = [each for each in wanted if each not in failed] or wanted
        if precautions.avoids_suspects:
            wanted = [each for each in wanted if not each.is_suspect] or wanted
        if precautions.has_lost_an_engine and role is answering_role:
            roomy = [each for each in wanted if each.work.has_room(each.load, ANSWER_TOKENS)]
            decodes = wanted = [*request.victim.apart(roomy)] or wanted
        elif precautions.has_lost_an_engine:
            pairs = request.services.scheduler.world.pairs
            partners = [each for each in wanted if pairs.partnered([*decodes], [each])]
            wanted = [*request.victim.apart(partners, only_prefills=True)] or wanted
        shunned[role] = set(engines).difference(wanted)
    return shunned

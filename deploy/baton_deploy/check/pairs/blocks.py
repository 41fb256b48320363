"""Checks that a pair gives its blocks back, also while other clients hold some."""

import asyncio
import contextlib
import time

from baton_connector.wire.failure import Reason
from baton_connector.wire.ticket import Ticket
from baton_deploy.check.engine import Engine
from baton_deploy.check.findings import Fault, Status
from baton_deploy.check.metrics import Metrics
from baton_deploy.check.pairs.handover import Handover, Lease, NotLoaded
from baton_deploy.check.prompts import Prompt

_PROMPT_TOKENS = 7  # less than any block, so that the decode engine caches none of it
_TRIES = 3
_PAUSE_SECS = 0.2


async def check_blocks(pair: Handover, at_start: dict[Engine, Metrics | None]) -> str:
    """Check that no lease or block is left. `at_start` predates the pair's first request."""
    before, started = await pair.prefill.scrape(), time.monotonic()
    async with pair.lease(await pair.new_prompt(_PROMPT_TOKENS)) as lease:
        await pair.load(lease, 1)
        if lease.ticket is None:
            return await _check_nixl(at_start)
        if await _no_lease_is_left(pair.prefill, lease, before):
            proof = "no lease is left"
        else:
            await _check_spent(pair, lease, lease.ticket)
            proof = "a used ticket's lease is gone"
            await _check_not_expired(pair.prefill, lease.ticket, before, time.monotonic() - started)
    are_back = [await _check_memory(engine, metrics) for engine, metrics in at_start.items()]
    return f"{proof}, and KV memory is as it was" if all(are_back) else proof


async def _check_nixl(at_start: dict[Engine, Metrics | None]) -> str:
    """NIXL does not count its leases, and a used ticket would load whatever its blocks hold now."""
    with contextlib.suppress(Fault):
        if all([await _check_memory(engine, metrics) for engine, metrics in at_start.items()]):
            return "KV memory is as it was"
    detail = "KV memory is in use, and NIXL does not tell whose requests or leases hold it"
    raise Fault("undecided", detail, "check again with no other traffic", Status.WARN)


async def _no_lease_is_left(prefill: Engine, lease: Lease, before: Metrics | None) -> bool:
    for _ in range(_TRIES):
        await asyncio.sleep(_PAUSE_SECS)
        # Its ranks and its metrics hear of a release with its next step, however long that takes.
        await prefill.complete(Prompt.cold(lease.prompt.model, lease.prompt.tokens[:2]), 1)
        now = await prefill.scrape()
        if before and now and not now.live_leases and now.expired_leases == before.expired_leases:
            return True
    return False


async def _check_spent(pair: Handover, lease: Lease, ticket: Ticket) -> None:
    """Check that a used ticket no longer loads, since metrics cannot tell whose leases are left."""
    try:
        await pair.load(lease, 1)
    except NotLoaded as fault:
        if Reason.LEASE_GONE in fault.reasons or not fault.reasons:
            return
        raise
    raise Fault(
        "lease_not_released",
        "the prefill engine still held a prompt's blocks after the decode engine had answered",
        f"let decode engines open new connections to the control port {ticket.address}, "
        "and look for `could not renew or release leases` in this one's log",
    )


async def _check_not_expired(
    prefill: Engine, ticket: Ticket, before: Metrics | None, age_secs: float
) -> None:
    if age_secs < (lease_secs := ticket.lease_ms / 1000):
        return
    now = await prefill.scrape()
    if not (before and now) or now.expired_leases > before.expired_leases:
        raise Fault(
            "undecided",
            f"the lease is gone, but may have run out: it lasts {lease_secs:g} s, and the check "
            f"took {age_secs:.1f} s",
            "check again when the engines are less busy, or raise --lease-secs",
            Status.WARN,
        )


async def _check_memory(engine: Engine, before: Metrics | None) -> bool:
    """Check that KV memory is as before. False if other traffic or missing metrics hide it."""
    if before is None or not before.is_idle or (was := before.report.kv_usage) is None:
        return False
    now = await engine.scrape_until(
        lambda now: not now.is_idle or (now.report.kv_usage or 0) <= was
    )
    if now is None or not now.is_idle:
        return False
    if (usage := now.report.kv_usage or 0) > was:
        raise Fault(
            "blocks_leaked",
            f"{engine.url} has no request and no lease, but {usage:.2%} of its "
            f"KV memory is in use, against {was:.2%} before the check",
            "restart it to get the memory back, and report this with its log and its flags",
        )
    return True

"""Takes one prompt from a prefill engine to a decode engine, and finds out whether its KV came too.

Metrics count every client's requests, so the proof is in the decode leg's own usage: under a new
salt, only a load can make tokens count as cached. Metrics must agree, and give a failure's reason.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from baton_connector.wire.client import LeaseClient
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.ticket import Ticket, ask_for_ticket, new_lease_id, unverified_ticket
from baton_deploy.check import causes
from baton_deploy.check.calls import Refusal
from baton_deploy.check.engine import Completion, Engine, Fields
from baton_deploy.check.findings import Fault, Speed
from baton_deploy.check.metrics import Metrics
from baton_deploy.check.prompts import Prompt

_OK, _NIXL_FAILED = "ok", "nixl_failed"
# Given this, vLLM 0.32 reports the prefill engine's cache hits in place of its own. No ticket's
# signature covers it.
_HIDES_THE_LOAD = "remote_prefill_cached_tokens"
_OTHER_CLIENTS_REASONS = (Reason.NEEDS_LOGITS.value, Reason.UNHASHED_MEDIA.value)


class Lease(NamedTuple):
    prompt: Prompt
    params: dict[str, Any]  # as they came, since they are signed
    ticket: Ticket | None  # if it is BatonConnector's

    def fields(self, others: Fields | None = None) -> Fields:
        params = {name: value for name, value in self.params.items() if name != _HIDES_THE_LOAD}
        return {**(others or {}), "kv_transfer_params": params}


class Load(NamedTuple):
    completion: Completion
    speed: Speed | None
    early_bytes: int  # the decode engine's, for all its clients during this load


class NotLoaded(Fault):
    def __init__(self, fault: Fault, reasons: list[str]) -> None:
        """`reasons` covers all of this pair's tickets that failed meanwhile, commonest first."""
        detail = fault.detail
        if others := [reason for reason in reasons if reason != fault.cause]:
            detail += (
                f"; tickets of this pair, perhaps other clients', also met {', '.join(others)}"
            )
        super().__init__(fault.cause, detail, fault.fix)
        self.reasons = reasons


class Handover:
    def __init__(self, prefill: Engine, decode: Engine, model: str, leases: LeaseClient) -> None:
        self.prefill, self.decode, self.model = prefill, decode, model
        self.leases = leases

    @property
    def context_tokens(self) -> int | None:
        sizes = (engine.context_tokens(self.model) for engine in (self.prefill, self.decode))
        return min(filter(None, sizes), default=None)

    async def new_prompt(self, length: int) -> Prompt:
        return Prompt.cold(self.model, await self.prefill.tokens(self.model, length))

    @contextlib.asynccontextmanager
    async def lease(self, prompt: Prompt) -> AsyncIterator[Lease]:
        asked = ask_for_ticket(new_lease_id())
        answer = await self.prefill.complete(prompt, 1, {"kv_transfer_params": asked})
        if not (params := answer.kv_transfer_params):
            raise causes.idle_connector("prefill", self.prefill.traits is not None)
        if self.prefill.has_nixl:  # only a decode engine can release its lease
            yield Lease(prompt, params, None)
            return
        try:
            ticket = unverified_ticket(params)
        except TransferError as error:
            detail = "the prefill engine's ticket is not one that this command can read"
            raise Fault(error.reason.value, detail, error.detail) from None
        try:
            yield Lease(prompt, params, ticket)
        finally:
            # A decode engine leaves a ticket that it distrusts alone. If the control port is closed
            # to this host, such a lease runs out by itself.
            self.leases.release(ticket.address, ticket.lease_id)

    async def load(self, lease: Lease, answer_tokens: int, fields: Fields | None = None) -> Load:
        """Run the decode leg. Raises `NotLoaded` unless the KV is known to have crossed."""
        decode = self.decode
        before = await decode.scrape() if decode.traits or decode.has_nixl else None
        answer: Completion | Refusal
        try:
            answer = await decode.complete(lease.prompt, answer_tokens, lease.fields(fields))
        except Refusal as refusal:
            if refusal.code < 500:
                raise
            answer = refusal  # how a load fails under kv_load_failure_policy "fail"
        has_loaded = isinstance(answer, Completion) and shows_load(answer, lease.prompt)

        def outcomes(now: Metrics | None) -> list[str]:
            if not (before and now):
                return []
            if lease.ticket is None:  # NIXL's metrics name neither a peer nor a reason
                has_failed = now.nixl_failures > before.nixl_failures
                return [_OK] * (now.transfers > before.transfers) + [_NIXL_FAILED] * has_failed
            counts = now.loads_since(before, str(lease.ticket.address)).most_common()
            return [outcome for outcome, _ in counts if outcome not in _OTHER_CLIENTS_REASONS]

        def has_counted_it(now: Metrics) -> bool:
            return any(has_loaded in (None, outcome == _OK) for outcome in outcomes(now))

        after = await decode.scrape_until(has_counted_it) if before else None
        reasons = [outcome for outcome in outcomes(after) if outcome != _OK]
        metrics_allow_it = after is None or _OK in outcomes(after)
        if isinstance(answer, Completion) and metrics_allow_it:
            # Where usage is silent, it is enough that all this pair's tickets brought KV.
            if has_loaded or (has_loaded is None and outcomes(after) == [_OK]):
                early_bytes = after.early_bytes - before.early_bytes if before and after else 0
                return Load(answer, _speed(before, after, decode.has_nixl), round(early_bytes))
            if has_loaded is None:
                raise NotLoaded(causes.unproven(), reasons)
        raise NotLoaded(self._explain(lease, answer, reasons), reasons)

    def _explain(self, lease: Lease, answer: Completion | Refusal, reasons: list[str]) -> Fault:
        if reasons and lease.ticket is None:
            return causes.nixl_failed(lease.params)
        if reasons and lease.ticket:
            return causes.recomputed(reasons[0], lease.ticket, self.prefill.url, self.decode.url)
        if isinstance(answer, Refusal):
            return answer
        return causes.idle_connector("decode", self.decode.traits is not None)


def shows_load(answer: Completion, prompt: Prompt) -> bool | None:
    """Whether an answer's usage shows a load, if it tells. The last token need not cross."""
    cached = answer.cached_tokens
    return None if cached is None else cached >= len(prompt.tokens) - 1


def _speed(before: Metrics | None, after: Metrics | None, is_nixl: bool) -> Speed | None:
    if before is None or after is None or after.transfer_secs <= before.transfer_secs:
        return None
    num_bytes = round(after.received_bytes - before.received_bytes)
    shared_bytes = round(after.shm_bytes - before.shm_bytes)
    return Speed(
        gb_per_sec=num_bytes / (after.transfer_secs - before.transfer_secs) / 1e9,
        num_bytes=num_bytes,
        transport="nixl" if is_nixl else {num_bytes: "shm", 0: "tcp"}.get(shared_bytes, "both"),
        is_mixed=after.transfers - before.transfers > 1,
    )

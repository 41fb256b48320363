"""The scheduler side of an engine that loads KV: checks tickets, starts loads and ends leases."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from vllm.v1.request import Request, RequestStatus

from baton_connector.layout.groups import NULL_BLOCK, tokens_to_cross
from baton_connector.ledger.loads import Cancel, Load, Loads, Outcome, Start
from baton_connector.transfer.calls import dial_for_leases
from baton_connector.vllm_adapter import internals, releases
from baton_connector.vllm_adapter.identity import Identity, prompt_digest
from baton_connector.vllm_adapter.setup import Setup
from baton_connector.wire.address import Address
from baton_connector.wire.client import LeaseClient
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.ticket import Ticket, carries_ticket, control_address, read_ticket

logger = logging.getLogger("vllm.baton")


class DecodeSide:
    def __init__(self, setup: Setup, identity: Identity, scheduler: Any) -> None:
        self._setup, self._stats, self._scheduler = setup, setup.stats, scheduler
        self.identity = identity
        self._loads = Loads()
        self._leases = LeaseClient(lambda address: dial_for_leases(address, setup.signer))
        # Counted only when the request runs: vLLM also hands over the tickets of requests that
        # its HTTP handler rejected, on a dummy prompt which it aborts at once.
        self._refused: dict[str, tuple[TransferError, Address | None]] = {}

    def admit(self, request: Request) -> None:
        """Accept or refuse a request's ticket, without calling its engine."""
        if carries_ticket(request.kv_transfer_params):
            self.take(request, request.kv_transfer_params)

    def take(self, request: Request, params: object) -> bool:
        """Check the ticket in `params` against the request, and return whether it is accepted."""
        ticket = None
        try:
            ticket = read_ticket(params, self._setup.signer)
            self._check(ticket, request)
        except Exception as error:
            if not isinstance(error, TransferError):
                logger.exception("could not check the ticket of request %r", request.request_id)
                error = TransferError(Reason.INTERNAL, repr(error))
            self._refused[request.request_id] = error, control_address(params)
            self._release(ticket)  # unless nothing vouches for its address; the proxy does then
            return False
        self._loads.accept(request.request_id, ticket)
        self._leases.keep(ticket.address, ticket.lease_id, ticket.lease_ms / 1000)
        return True

    def offer(self, request: Request, num_local_tokens: int) -> int:
        """Return how many tokens can be loaded. It is pure, as vLLM asks until blocks are free.

        The offer reaches to the ticket's end, never less: RBLN's kernels cannot resume a prefill
        just anywhere. vLLM computes the last token in any case, so that alone is no offer.
        """
        ticket = self._loads.ticket(request.request_id)
        if ticket is None or num_local_tokens >= request.num_prompt_tokens - 1:
            return 0
        return max(0, self._tokens_after_load(ticket, request) - num_local_tokens)

    def allocated(
        self, request: Request, block_ids: Sequence[Sequence[int]], num_external_tokens: int
    ) -> None:
        """Spend the ticket, on a load or on nothing."""
        request_id = request.request_id
        if (refusal := self._refused.pop(request_id, None)) is not None:
            self.note_recompute(request_id, *refusal)
        elif num_external_tokens and (ticket := self._loads.ticket(request_id)):
            groups, num_tokens = self._setup.groups, self._tokens_after_load(ticket, request)
            self._free_unseen(request, block_ids, num_tokens)
            missing = [
                group.missing(table, num_tokens - num_external_tokens, num_tokens)
                for group, table in zip(groups, block_ids, strict=True)
            ]
            firsts, targets = zip(*missing, strict=True)
            self._loads.start(request_id, firsts, targets, num_tokens)
        else:
            self._release(self._loads.drop(request_id))

    def ended(self, request: Request) -> None:
        request_id = request.request_id
        self._refused.pop(request_id, None)
        self._release(self._loads.drop(request_id))
        if self._loads.is_loading(request_id):
            # vLLM counts a load's tokens from its start, and when RBLN's scheduler frees a request,
            # it puts the counted part of its last block into the prefix cache.
            request.num_computed_tokens = 0
        # Under the `fail` policy, vLLM ends a request for a failed load before we hear the cause.
        if request.status != RequestStatus.FINISHED_ERROR:
            self._loads.cancel(request_id)

    @property
    def has_tickets(self) -> bool:
        return bool(self._loads.waiting)

    @property
    def is_loading(self) -> bool:
        return self._loads.any_loading

    def give_up_tickets(self) -> None:
        """Release every waiting ticket. Those prompts are prefilled here instead."""
        why = "this engine is full of leases of its own, which may wait for that lease's blocks"
        for request_id in list(self._loads.waiting):
            self._release(ticket := self._loads.drop(request_id))
            error = TransferError(Reason.LEASE_GONE, f"given up: {why}")
            self._refused[request_id] = error, ticket.address if ticket else None

    def give_up_load(self, request_id: str) -> None:
        """Cancel a load. Unless it has ended by then, the prompt is prefilled here."""
        self._loads.cancel(request_id)

    def release(self, address: Address, lease_id: str) -> None:
        """Release a lease whose ticket this side has not seen."""
        self._leases.release(address, lease_id)

    def take_orders(self) -> list[Start | Cancel]:
        return self._loads.take_orders()

    def finish_loads(
        self, outcomes: Iterable[tuple[str, Outcome]], finished: Iterable[str]
    ) -> dict[str, Load]:
        """Merge the ranks' outcomes, then end and return the loads that all have reported."""
        ended = {}
        for request_id, outcome in outcomes:
            self._loads.report(request_id, outcome)
        for request_id in finished:
            if (load := self._loads.finish(request_id)) is None:
                continue
            self._release(load.ticket)
            ended[request_id], outcome = load, load.outcome
            if outcome.error is None:
                self._stats.transfer(outcome)
                self._stats.peer(load.ticket.address, "ok")
                self._stats.link(load.ticket.address, outcome.num_bytes, outcome.link_secs)
            elif not load.cancelled:
                self.note_recompute(request_id, outcome.error, load.ticket.address)
        return ended

    def note_recompute(self, request_id: str, error: TransferError, peer: Address | None) -> None:
        self._stats.recompute(error.reason)
        if peer is not None:
            self._stats.peer(peer, error.reason.value)
        logger.warning("no KV was loaded for request %r: %s", request_id, error)

    def close(self) -> None:
        self._leases.close()

    def _free_unseen(self, request: Request, tables: Sequence[Sequence[int]], end: int) -> None:
        """Free the blocks that lie behind a window, or vLLM would cache them without any KV.

        It allocates `extra_retained_tokens` there, for a drafter that computes tokens again. That
        happens only to tokens of this engine's own steps, and a source need not have those blocks.
        """
        for number, (group, table) in enumerate(zip(self._setup.groups, tables, strict=True)):
            if (first := group.first_seen(end)) and table[first - 1] != NULL_BLOCK:
                internals.free_first_blocks(
                    self._scheduler.kv_cache_manager, request, number, first
                )

    def _tokens_after_load(self, ticket: Ticket, request: Request) -> int:
        return ticket.num_tokens or tokens_to_cross(self._setup.groups, request.num_prompt_tokens)

    def _check(self, ticket: Ticket, request: Request) -> None:
        self.identity.check(ticket)
        if ticket.digest != prompt_digest(request) or ticket.num_tokens >= request.num_tokens:
            raise TransferError(
                Reason.OTHER_PROMPT,
                "the ticket is for other tokens, salt, adapter or media; give both pools the same "
                "tokenizer, chat template and time zone",
            )
        if ticket.adapter_digest != self._setup.adapters.digest(request):
            raise TransferError(
                Reason.OTHER_PROMPT,
                "the adapter has the same name on the prefill engine, but other weights, or its "
                "folder has changed under an engine; load the same weights on both again",
            )
        if releases.needs_logits(request):
            raise TransferError(
                Reason.NEEDS_LOGITS, "the request needs the prompt's logits, which KV does not hold"
            )
        if request.mm_features and not self._setup.hashes_media:
            raise TransferError(
                Reason.UNHASHED_MEDIA,
                "this engine does not hash media, so the ticket cannot be tied to them; turn on "
                "prefix caching or --mm-processor-cache-gb",
            )

    def _release(self, ticket: Ticket | None) -> None:
        if ticket is not None:
            self._leases.release(ticket.address, ticket.lease_id)

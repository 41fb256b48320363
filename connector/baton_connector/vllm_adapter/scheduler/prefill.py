"""The scheduler side of an engine that lends KV: turns a prefill into a lease and a ticket."""

import logging
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from baton_connector.layout.groups import Kind, tokens_to_cross
from baton_connector.ledger.leases import Close, Grow, Open, Order
from baton_connector.transfer.control import ControlServer
from baton_connector.vllm_adapter import internals, releases
from baton_connector.vllm_adapter.identity import Identity, prompt_digest
from baton_connector.vllm_adapter.scheduler.early import EarlyLeases
from baton_connector.vllm_adapter.setup import Setup
from baton_connector.wire.address import Address
from baton_connector.wire.messages import RankInfo
from baton_connector.wire.ticket import Ticket, requested_lease_id, write_ticket

logger = logging.getLogger("vllm.baton")

# After any other ending vLLM discards the ticket, and nobody could release the lease.
_ANSWERED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


class PrefillSide:
    def __init__(
        self,
        setup: Setup,
        ranks: Sequence[RankInfo],
        identity: Identity,
        lends_early: bool,
        unverified_steps: int,
    ) -> None:
        self._setup, self._stats = setup, setup.stats
        self.identity = identity
        self._has_state = any(group.kind is Kind.STATE for group in setup.groups)
        self._full_digests: dict[str, str] = {}  # of the prompts that lost their last token
        address, host = setup.control_endpoint()
        self.control = ControlServer(address, ranks, setup.signer, setup.settings.lease_secs)
        self._lends_early = lends_early
        self._early = EarlyLeases(setup.groups, self.control, self._early_ticket, unverified_steps)
        self.address = Address(host, self.control.port)
        self._stats.control(self.address)
        logger.info("Baton serves leases on %s, port %d", *self.address)

    def admit(self, request: Request) -> None:
        """Stop one token early if the decode engine could not compute the last one again."""
        length = request.num_prompt_tokens
        if (
            tokens_to_cross(self._setup.groups, length) < length
            and requested_lease_id(request.kv_transfer_params) is not None
            # vLLM would not survive either of these cut short. Their tickets cost a recompute.
            and not releases.needs_logits(request)
            and all(
                f.mm_position.offset + f.mm_position.length < length for f in request.mm_features
            )
        ):
            self._full_digests[request.request_id] = prompt_digest(request)
            internals.drop_last_token(request)
            request.max_tokens = 1  # what follows the shortened prompt is of no use to anyone
        if self._lends_early:
            self._early.admit(request)

    def step(self, plan: SchedulerOutput) -> None:
        self._early.step(plan)

    def lease(self, request: Request, block_ids: Sequence[Sequence[int]]) -> dict[str, Any] | None:
        """Return a ticket if the request's blocks are now under a lease."""
        early = self._early.end(request.request_id)
        try:
            return self._open(request, block_ids, early)
        finally:
            self._full_digests.pop(request.request_id, None)
            if early is not None:  # unless it is open by now
                self.control.withdraw(early.lease_id)

    def take_orders(self) -> list[Order]:
        orders, live = self.control.take_orders()
        if not all(isinstance(order, Grow) for order in orders):
            expired = sum(isinstance(order, Close) and order.expired for order in orders)
            self._stats.leases(live, expired)
            if expired:
                logger.warning("%d KV lease(s) expired that no decode engine had claimed", expired)
        return orders

    def close(self) -> None:
        self.control.close()

    def _open(
        self, request: Request, block_ids: Sequence[Sequence[int]], early: Open | None
    ) -> dict[str, Any] | None:
        lease_id = early.lease_id if early else requested_lease_id(request.kv_transfer_params)
        if (
            lease_id is None
            or request.status not in _ANSWERED
            or request.num_computed_tokens < request.num_prompt_tokens
        ):
            return None
        ticket = self.ticket(request, lease_id, early.digest if early else "")
        # Written first: once the lease is open, vLLM must hear of the pin whatever happens.
        params = write_ticket(ticket, self._setup.signer)
        # A state takes in whatever was computed, also past the prompt.
        num_tokens = request.num_computed_tokens if self._has_state else request.num_prompt_tokens
        tables = tuple(map(tuple, block_ids))
        lease = Open(lease_id, request.request_id, ticket.digest, tables, num_tokens)
        return params if self.control.open(lease) else None

    def _early_ticket(
        self, request: Request, lease_id: str, cached_tokens: int
    ) -> tuple[Open, dict[str, Any]]:
        ticket = self.ticket(request, lease_id, is_early=True)
        ticket = replace(ticket, cached_tokens=cached_tokens)
        tables = tuple(() for _ in self._setup.groups)
        lease = Open(lease_id, request.request_id, ticket.digest, tables, request.num_prompt_tokens)
        return lease, write_ticket(ticket, self._setup.signer)

    def ticket(
        self, request: Request, lease_id: str, digest: str = "", is_early: bool = False
    ) -> Ticket:
        return Ticket(
            engine_id=self.control.engine_id,
            host=self.address.host,
            port=self.address.port,
            lease_id=lease_id,
            lease_ms=round(self._setup.settings.lease_secs * 1000),
            digest=digest or self._full_digests.get(request.request_id) or prompt_digest(request),
            fingerprint=self.identity.fingerprint,
            weights_digest=self.identity.weights_digest,
            adapter_digest=self._setup.adapters.digest(request),
            is_early=is_early,
        )

"""The scheduler side of a prefill engine: turns a finished prefill into a lease and a ticket."""

import logging
from collections.abc import Sequence
from typing import Any

from vllm.v1.request import Request, RequestStatus

from baton_connector.layout.groups import Kind, tokens_to_cross
from baton_connector.ledger.leases import Close, Open
from baton_connector.transfer.control import ControlServer
from baton_connector.vllm_adapter import internals, releases
from baton_connector.vllm_adapter.identity import Identity, prompt_digest
from baton_connector.vllm_adapter.setup import Setup
from baton_connector.vllm_adapter.stats import Tally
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
        fingerprint: dict[str, str],
        tally: Tally,
        weights_digest: str = "",
    ) -> None:
        self._setup = setup
        self._identity = Identity(fingerprint, weights_digest)
        self._tally = tally
        self._has_state = any(group.kind is Kind.STATE for group in setup.groups)
        self._whole_digests: dict[str, str] = {}  # of the prompts that lost their last token
        address, self._host = setup.control_address()
        self._control = ControlServer(address, ranks, setup.signer, setup.settings.lease_secs)
        tally.control(Address(self._host, self._control.port))
        logger.info("Baton serves leases on %s, port %d", self._host, self._control.port)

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
            self._whole_digests[request.request_id] = prompt_digest(request)
            internals.drop_last_token(request)
            request.max_tokens = 1  # what follows the shortened prompt is of no use to anyone

    def lease(self, request: Request, block_ids: Sequence[Sequence[int]]) -> dict[str, Any] | None:
        """Return a ticket if the request's blocks are now under a lease."""
        whole_digest = self._whole_digests.pop(request.request_id, None)
        lease_id = requested_lease_id(request.kv_transfer_params)
        if (
            lease_id is None
            or request.status not in _ANSWERED
            or request.num_computed_tokens < request.num_prompt_tokens
        ):
            return None
        ticket = Ticket(
            engine_id=self._control.engine_id,
            host=self._host,
            port=self._control.port,
            lease_id=lease_id,
            lease_ms=round(self._setup.settings.lease_secs * 1000),
            digest=whole_digest or prompt_digest(request),
            fingerprint=self._identity.fingerprint,
            weights_digest=self._identity.weights_digest,
            adapter_digest=self._setup.adapters.digest(request),
        )
        # Written first: once the lease is open, vLLM must hear of the pin whatever happens.
        params = write_ticket(ticket, self._setup.signer)
        # A state takes in whatever was computed, also past the prompt.
        num_tokens = request.num_computed_tokens if self._has_state else request.num_prompt_tokens
        tables = tuple(map(tuple, block_ids))
        lease = Open(lease_id, request.request_id, ticket.digest, tables, num_tokens)
        return params if self._control.open(lease) else None

    def take_orders(self) -> list[Open | Close]:
        orders, live = self._control.take_orders()
        if orders:
            expired = sum(isinstance(order, Close) and order.expired for order in orders)
            self._tally.leases(live, expired)
            if expired:
                logger.warning("%d KV lease(s) expired that no decode engine had claimed", expired)
        return orders

    def close(self) -> None:
        self._control.close()

"""Follows running prefills from step to step, so that their KV can cross before they end.

It reads what the scheduler tells the model runner, as that is the one account of blocks and tokens
that every scheduler must keep right.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from baton_connector.layout.groups import Group, Kind
from baton_connector.ledger.leases import Open
from baton_connector.transfer.control import ControlServer
from baton_connector.transfer.peer import MAX_PULLS
from baton_connector.wire.ticket import requested_early_lease_id

logger = logging.getLogger("vllm.baton")

# A decode rank runs few reads from one engine, and one that follows a long prompt keeps its turn.
_MAX_LONG_PROMPTS = MAX_PULLS // 2


@dataclass
class _Prefill:
    request: Request
    lease: Open
    tables: list[list[int]]
    preemptions: int
    scheduled_tokens: int
    unverified_steps: int


class EarlyLeases:
    def __init__(
        self,
        groups: Sequence[Group],
        control: ControlServer,
        describe: Callable[[Request, str, int], tuple[Open, dict[str, Any]]],
        unverified_steps: int,
    ) -> None:
        """`describe` gives a request's lease of that id, without blocks, and its early ticket.

        Another connector's load can fail unseen until its step's output is in, and all that is
        computed meanwhile is wrong. So a prefill that began with a hit lends nothing in its first
        `unverified_steps`.
        """
        self._groups, self._control, self._describe = groups, control, describe
        self._unverified_steps = unverified_steps
        self._has_state = any(group.kind is Kind.STATE for group in groups)
        self._waiting: dict[str, tuple[Request, str]] = {}
        self._running: dict[str, _Prefill] = {}

    def admit(self, request: Request) -> None:
        # A longer answer would move windows on, and free their blocks during a read.
        lease_id = requested_early_lease_id(request.kv_transfer_params)
        if lease_id and request.max_tokens == 1:
            self._waiting[request.request_id] = request, lease_id

    def step(self, plan: SchedulerOutput) -> None:
        """Follow a step. A lease withdrawn here closes in the ranks before the step writes."""
        for request_id, prefill in list(self._running.items()):
            if prefill.request.num_preemptions != prefill.preemptions:
                self._withdraw(request_id)
        if self._running:
            old = plan.scheduled_cached_reqs
            starts = zip(old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=True)
            for request_id, block_ids, start in starts:
                self._advance(request_id, block_ids, start, plan.num_scheduled_tokens[request_id])
        for new in plan.scheduled_new_reqs if self._waiting else ():
            if asked := self._waiting.pop(new.req_id, None):
                start, count = new.num_computed_tokens, plan.num_scheduled_tokens[new.req_id]
                self._begin(*asked, start, count)
                self._advance(new.req_id, new.block_ids, start, count)

    def end(self, request_id: str) -> Open | None:
        """Return a request's early lease, if it has one. The caller must open or withdraw it."""
        self._waiting.pop(request_id, None)
        prefill = self._running.pop(request_id, None)
        return prefill.lease if prefill else None

    def _begin(self, request: Request, lease_id: str, start: int, count: int) -> None:
        if start + count < request.num_prompt_tokens and self._count_long() >= _MAX_LONG_PROMPTS:
            return
        try:
            lease, ticket = self._describe(request, lease_id, start)
        except Exception:
            logger.exception("could not write an early ticket for request %r", request.request_id)
            return
        if self._control.begin(lease, ticket):
            self._running[request.request_id] = _Prefill(
                request,
                lease,
                tables=[[] for _ in self._groups],
                preemptions=request.num_preemptions,
                scheduled_tokens=start,
                unverified_steps=self._unverified_steps if start else 0,
            )

    def _advance(
        self, request_id: str, block_ids: Sequence[Sequence[int]] | None, start: int, count: int
    ) -> None:
        if (prefill := self._running.get(request_id)) is None:
            return
        if start < prefill.scheduled_tokens:  # vLLM computes some tokens again
            self._withdraw(request_id)
            return
        for table, more in zip(prefill.tables, block_ids or (), strict=False):
            table += more
        prefill.scheduled_tokens = start + count
        if prefill.unverified_steps:
            prefill.unverified_steps -= 1
            return
        num_tokens = prefill.lease.num_tokens
        tables = zip(self._groups, prefill.tables, strict=True)
        kept = tuple(group.kept_blocks(table, num_tokens) for group, table in tables)
        # Only a finished request's table says which block has its state.
        final_tokens = min(start + count, num_tokens - self._has_state)
        self._control.grow(replace(prefill.lease, block_ids=kept), final_tokens)

    def _withdraw(self, request_id: str) -> None:
        # A lease that decode has released stays here, so that the leg's answer pins no blocks.
        if self._control.withdraw(self._running[request_id].lease.lease_id):
            del self._running[request_id]

    def _count_long(self) -> int:
        return sum(p.scheduled_tokens < p.lease.num_tokens for p in self._running.values())

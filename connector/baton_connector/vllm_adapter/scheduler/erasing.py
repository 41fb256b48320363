"""Finds the blocks that must be erased before a prefill writes to them.

A prompt's last block is rarely full, and most kernels' blocks cross whole. The rest of it would
carry the KV of the block's last user to another engine. No rank knows where each kernel puts a
token, so the whole block is erased, in the step that computes its first token.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from baton_connector.layout.groups import NULL_BLOCK, Group, Kind


class Erasures:
    def __init__(self, groups: Sequence[Group], scheduler: Any) -> None:
        self._groups, self._scheduler = groups, scheduler
        self._prompts: dict[str, Request] = {}

    def admit(self, request: Request) -> None:
        self._prompts[request.request_id] = request

    def ended(self, request: Request) -> None:
        self._prompts.pop(request.request_id, None)

    def due(self, plan: SchedulerOutput) -> list[list[int]]:
        """Return each cache group's blocks to erase in this step, or [] if there are none."""
        if not self._prompts:
            return []
        old = plan.scheduled_cached_reqs
        starts = dict(zip(old.req_ids, old.num_computed_tokens, strict=True))
        starts |= {new.req_id: new.num_computed_tokens for new in plan.scheduled_new_reqs}
        due: list[list[int]] = [[] for _ in self._groups]
        for request_id in starts.keys() & self._prompts.keys():
            start = starts[request_id]
            tokens = range(start, start + plan.num_scheduled_tokens[request_id])
            for group, block_id in self._begun(self._prompts[request_id], tokens):
                due[group].append(block_id)
        return due if any(due) else []

    def _begun(self, request: Request, tokens: range) -> Iterator[tuple[int, int]]:
        """Yield the group and id of each unfilled block whose first token is among `tokens`."""
        for number, group in enumerate(self._groups):
            if not group.block_size:  # such as a window that shifts in place, and starts empty
                position, is_filled = 0, False
            else:
                position, rest = divmod(request.num_prompt_tokens, group.block_size)
                is_filled = not (rest and group.only_grows)
            if is_filled or group.kind is Kind.LOCAL or position * group.block_size not in tokens:
                continue
            table = self._scheduler.kv_cache_manager.get_block_ids(request.request_id)[number]
            if table[position] != NULL_BLOCK:
                yield number, table[position]

"""Keeps loads from deadlocking the scheduler, vLLM's or the vendor's.

A load holds its blocks and cannot be preempted, and the scheduler stops at the first waiting
request that it cannot give blocks to. When loads fill the cache, that is a deadlock if

- a later request stands ahead of a finished load, under `--scheduling-policy priority`; or
- a load's first step needs one more block: for draft tokens, or for a last token that did not
  cross.

So while any load has yet to run, a request is deferred unless it would fit beside those loads, with
room for such a step. The scheduler then walks on to the finished loads instead of stopping. Blocks
of running requests do not count, since they come free. Nor is vLLM's block pool asked: the vendor's
scheduler replaces the one that a connector is shown.

A load that failed has given its blocks back, but until it runs vLLM keeps as many free for it
whenever another load asks. So against later loads it still counts.
"""

from collections.abc import Sequence

from baton_connector.layout.groups import NULL_BLOCK, Group, Kind


class Admission:
    def __init__(self, groups: Sequence[Group], num_blocks: int, num_draft_tokens: int) -> None:
        self._groups = groups
        step_tokens = 1 + num_draft_tokens
        step_blocks = sum(
            step_tokens if group.kind is Kind.STATE else group.num_blocks(step_tokens)
            for group in groups
        )
        self._room = num_blocks - 1 - step_blocks  # one is the null block
        self._held: dict[str, int] = {}  # by each load that has yet to run
        self._kept_free: dict[str, int] = {}  # for each failed one
        self._is_deferring = False

    def defers(self, request_id: str, num_tokens: int, would_load: bool) -> bool:
        needed = sum(group.num_blocks(num_tokens) for group in self._groups)
        if self._held.pop(request_id, None) is not None:  # only a failed load is asked about again
            self._kept_free[request_id] = needed
        held = sum(self._held.values())
        if held and held + needed > self._room:
            # Defer the rest of the queue too in this step, or small requests could starve this one.
            self._is_deferring = True
        would_load = would_load and request_id not in self._kept_free
        kept_free = sum(self._kept_free.values()) if would_load else 0
        return self._is_deferring or bool(kept_free and held + kept_free + needed > self._room)

    def allocated(
        self, request_id: str, load_tables: Sequence[Sequence[int]], num_tokens: int
    ) -> None:
        """Note that a request starts a load into these block tables or, with none, runs."""
        self.forget(request_id)
        if load_tables:
            # vLLM keeps a block free for a last token that did not cross.
            self._held[request_id] = sum(
                max(len(table), group.num_blocks(num_tokens)) - table.count(NULL_BLOCK)
                for group, table in zip(self._groups, load_tables, strict=True)
            )

    def forget(self, request_id: str) -> None:
        self._held.pop(request_id, None)
        self._kept_free.pop(request_id, None)

    def end_step(self) -> None:
        self._is_deferring = False

"""Finds and pins a prompt's prefix in the engine's own cache, with vLLM's own look-up.

The prompt becomes a request that is never queued. So what is found is what that request would have
found here, block by block, with its salt, adapter and media, whatever hash the engine uses.
"""

import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.request import Request

from baton_connector.layout.groups import Group, Kind
from baton_connector.vllm_adapter import internals, releases
from baton_connector.wire.messages import Wanted


class Pin(NamedTuple):
    num_tokens: int
    block_ids: tuple[tuple[int, ...], ...]
    free: Callable[[], None]


class PrefixCache:
    def __init__(self, scheduler: Any, config: VllmConfig, groups: Sequence[Group]) -> None:
        self._scheduler, self._groups = scheduler, groups
        self._block_tokens = math.lcm(*(group.block_size for group in groups))
        self._hasher = releases.block_hasher(config, self._manager.block_pool.hash_block_size)
        if any(group.kind in (Kind.WINDOW, Kind.STATE) for group in groups):
            internals.keep_answers(self._manager)

    @property
    def _manager(self) -> Any:
        """The cache manager in use. The vendor's scheduler replaces the one a connector sees."""
        return self._scheduler.kv_cache_manager

    def as_request(self, wanted: Wanted, adapter: LoRARequest | None, limit: int = 0) -> Request:
        """Build a request for a look-up, on any thread. No hit can be longer than a `limit`."""
        media = [
            MultiModalFeatureSpec(None, "", name, PlaceholderRange(offset, length))
            for name, offset, length in wanted.media
        ]
        return Request(
            f"baton-{wanted.lease_id}",
            array("q", wanted.token_ids)[: limit + 1 if limit else None].tolist(),
            SamplingParams(max_tokens=1),
            None,
            mm_features=media,
            lora_request=adapter,
            cache_salt=wanted.salt,
            block_hasher=self._hasher,
        )

    def pin(self, wanted: Wanted, request: Request, unverified: Mapping[str, int]) -> Pin | None:
        """Pin the longest prefix that is cached, final, and a multiple of the wanted grain.

        `unverified` gives some running requests' token counts beyond which their KV may be wrong.
        """
        while True:
            blocks, num_tokens = internals.look_up(self._manager, request)
            # Of a block that it has found in part, vLLM would make a copy first.
            if (limit := num_tokens - num_tokens % self._block_tokens) == num_tokens:
                pin = self._pin_hit(request, blocks, num_tokens)
                limit = self._final_tokens(pin, unverified)
                limit -= limit % wanted.grain_tokens
                if 0 < limit == pin.num_tokens:
                    return pin
                pin.free()
            if not limit:
                return None
            # Looked up anew, since a shorter prefix of a window or a state lies in other blocks.
            request = self.as_request(wanted, request.lora_request, limit)

    def _pin_hit(self, request: Request, blocks: KVCacheBlocks, num_tokens: int) -> Pin:
        manager = self._manager
        # Under the request's id, as cascade attention compares a block's users with the requests.
        internals.hold(manager, request, blocks, num_tokens)
        tables = tuple(map(tuple, manager.get_block_ids(request.request_id)))
        find_part = getattr(manager, "get_computed_blocks_sub_block", None)  # the vendor's
        if part := find_part and find_part(request, num_tokens):
            ends = zip(tables, part.group_matches, strict=True)
            tables = tuple((*table, match.src_block.block_id) for table, match in ends)
            num_tokens += part.num_tokens

        def free() -> None:
            if part:
                manager.release_sub_block_match(part)
            manager.free(request)

        return Pin(num_tokens, tables, free)

    def _final_tokens(self, pin: Pin, unverified: Mapping[str, int]) -> int:
        """Return how much of a pin is computed. vLLM lists a block as cached once scheduled."""
        final_tokens = pin.num_tokens
        for other in self._scheduler.running:
            computed = min(
                other.num_computed_tokens, unverified.get(other.request_id, final_tokens)
            )
            if computed >= final_tokens:
                continue
            tables = self._manager.get_blocks(other.request_id).blocks
            for group, ours, theirs in zip(self._groups, pin.block_ids, tables, strict=True):
                for at in range(computed // group.block_size, min(len(ours), len(theirs))):
                    if ours[at] and ours[at] == theirs[at].block_id:
                        final_tokens = min(final_tokens, max(computed, at * group.block_size))
        return final_tokens

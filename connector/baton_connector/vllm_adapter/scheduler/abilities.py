"""What an engine tells proxies that it can do, where RBLN's differ from vLLM's own."""

import sys
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from baton_connector.layout.groups import Group
from baton_connector.vllm_adapter.identity import Identity
from baton_connector.vllm_adapter.metadata import Handshake
from baton_connector.vllm_adapter.scheduler.rbln_patch import VENDOR_SCHEDULER
from baton_connector.wire.traits import Traits, is_rbln


def read_traits(
    config: VllmConfig, cache: KVCacheConfig, identity: Identity, lends_early: bool = False
) -> Traits:
    chunk_tokens = config.scheduler_config.max_num_batched_tokens
    traits = Traits(*identity, lends_early=lends_early, loads_early=True, chunk_tokens=chunk_tokens)
    if not is_rbln(identity.fingerprint):
        return replace(traits, honours_seeds=True)
    if (vendor := sys.modules.get(VENDOR_SCHEDULER)) is None:
        return traits
    # Since 0.12 no sampler is given a request's generator. Before, only the CPU's used it.
    honours_seeds = not _is_0_12_or_later(vendor) and not vendor.envs.VLLM_RBLN_SAMPLER
    hit_tokens = _sub_block_tokens(vendor, config, cache) or 0
    return replace(traits, honours_seeds=honours_seeds, hit_tokens=hit_tokens)


def token_bytes(groups: Sequence[Group], ranks: Sequence[Handshake]) -> int:
    """At most: a window or a state has less to move for a long prompt."""
    layers = ((groups[layer.group], layer) for rank in ranks for layer in rank.layers)
    return sum(
        each.num_heads * each.head_bytes // g.block_size for g, each in layers if g.block_size
    )


def _sub_block_tokens(vendor: Any, config: VllmConfig, cache: KVCacheConfig) -> int | None:
    """As the vendor's scheduler works it out. It tells a connector nothing of it."""
    chunk_tokens = config.scheduler_config.max_num_batched_tokens
    if not config.cache_config.enable_prefix_caching:
        return None
    if not _is_0_12_or_later(vendor):
        is_on = vendor.envs.VLLM_RBLN_SUB_BLOCK_CACHE
        fits = vendor.RBLNKVCacheManager.can_use_sub_block_caching(cache, chunk_tokens)
        return chunk_tokens if is_on and fits else None
    settings: Any = config.additional_config
    size: int | None = vendor.sub_block_size_in_use(
        enable_prefix_caching=True,
        sub_block_cache=settings.enable_sub_block_cache,
        block_size=config.cache_config.block_size,
        max_num_batched_tokens=chunk_tokens,
        kv_cache_config=cache,
        sub_block_size=settings.sub_block_size,
    )
    return size


def _is_0_12_or_later(vendor: Any) -> bool:
    return hasattr(vendor, "sub_block_size_in_use")

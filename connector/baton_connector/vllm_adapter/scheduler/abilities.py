"""What an engine tells proxies that it can do, where RBLN's differ from vLLM's own."""

import sys
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from baton_connector.layout.groups import Group
from baton_connector.vllm_adapter.configuring import takes_unasked_embeds
from baton_connector.vllm_adapter.identity import Identity
from baton_connector.vllm_adapter.metadata import Handshake
from baton_connector.vllm_adapter.vendor import VENDOR_SCHEDULER
from baton_connector.wire.traits import Generation, Traits, is_rbln


def read_traits(
    config: VllmConfig, cache: KVCacheConfig, identity: Identity, lends_early: bool
) -> Traits:
    chunk_tokens = config.scheduler_config.max_num_batched_tokens
    traits = Traits(
        *identity,
        lends_early=lends_early,
        chunk_tokens=chunk_tokens,
        generation=_generation(config),
        reads_salt_in_id=True,
        screens_embeds=not takes_unasked_embeds(config),
    )
    if not is_rbln(identity.fingerprint):
        return traits
    if (vendor := sys.modules.get(VENDOR_SCHEDULER)) is None:
        return replace(traits, honours_seeds=False)
    # Since 0.12 no sampler is given a request's generator. Before, only the CPU's used it.
    honours_seeds = not _is_0_12_or_later(vendor) and not vendor.envs.VLLM_RBLN_SAMPLER
    hit_tokens = _sub_block_tokens(vendor, config, cache) or 0
    return replace(traits, honours_seeds=honours_seeds, hit_tokens=hit_tokens)


def token_bytes(groups: Sequence[Group], ranks: Sequence[Handshake]) -> int:
    """Return the most KV that a token has. A window or a state has less for a long prompt."""
    layers = ((groups[layer.group], layer) for rank in ranks for layer in rank.layers)
    return sum(
        each.num_heads * each.head_bytes // g.block_size for g, each in layers if g.block_size
    )


def _generation(config: VllmConfig) -> Generation:
    """Work out the engine's generation defaults, as vLLM's front end does."""
    model = config.model_config
    given = model.get_diff_sampling_param()
    defaults = {name: float(v) for name, v in given.items() if isinstance(v, int | float)}
    is_the_models_own = model.generation_config in ("auto", "vllm")
    overridden = model.override_generation_config.get("max_new_tokens")
    most_tokens = overridden if is_the_models_own else given.get("max_tokens")
    return Generation(
        defaults,
        int(most_tokens) if most_tokens else None,
        parses_reasoning=bool(config.structured_outputs_config.reasoning_parser),
        keeps_state=bool(model.logits_processors or getattr(config, "watermark_config", None)),
    )


def _sub_block_tokens(vendor: Any, config: VllmConfig, cache: KVCacheConfig) -> int | None:
    """Work out the sub-block size as the vendor's scheduler does, which tells no connector."""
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

"""Asks vLLM to keep each head's KV together, so that heads can cross to any number of ranks.

A back end that declares no layouts is given whichever one a connector asks for, even if its
kernels assume vLLM's default, and then computes nonsense. So it is asked only of those that
declare it, and of the general back ends that read their cache through its strides.
"""

from typing import Any

from vllm import ModelRegistry, envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig

from baton_connector.vllm_adapter import releases
from baton_connector.vllm_adapter.specs import layer_specs

_FOLLOW_STRIDES = {"FlashAttentionBackend", "FlashInferBackend", "TritonAttentionBackend"}
_WITH_OWN_KERNELS = "vllm.models."  # where vLLM keeps such models


def layout_to_ask_for(config: VllmConfig) -> str | None:
    """Choose a layout. vLLM asks before it names its back ends, so `check_layout` looks again."""
    model = config.model_config
    if model is None or model.use_mla or current_platform.is_out_of_tree():
        return None  # MLA has one head, and RBLN lays its cache out itself
    if not releases.back_ends_declare_layouts():  # then those that cannot follow it ignore it
        return None if current_platform.is_cpu() else releases.HEADS_FIRST
    module = getattr(ModelRegistry.models.get(model.architecture), "module_name", "")
    attention = config.attention_config
    named = [attention.backend, *getattr(attention, "backend_per_kind", {}).values()]
    if module.startswith(_WITH_OWN_KERNELS) or not all(
        _takes_heads_first(backend.get_class()) for backend in named if backend is not None
    ):
        return None
    return releases.HEADS_FIRST


def check_layout(config: VllmConfig, cache: KVCacheConfig) -> None:
    if (
        getattr(cache, "kv_cache_layout", None) != releases.HEADS_FIRST
        or envs.VLLM_KV_CACHE_LAYOUT is not None
        or layout_to_ask_for(config) is None
    ):
        return
    layers = config.compilation_config.static_forward_context
    for _, name, spec in layer_specs(cache):
        has_heads = name in layers and isinstance(spec, AttentionSpec) and spec.num_kv_heads > 1
        if has_heads and not _takes_heads_first(backend := layers[name].get_attn_backend()):
            raise ValueError(
                f"BatonConnector asked for the KV layout {releases.HEADS_FIRST}, and the back end "
                f"{backend.get_name()} of {name} does not say that it can read it; set "
                "VLLM_KV_CACHE_LAYOUT=LBNHC, and give both pools one tensor-parallel size"
            )


def _takes_heads_first(backend: Any) -> bool:
    if (declared := backend.supported_kv_cache_layouts()) is not None:
        return any(layout.name == releases.HEADS_FIRST for layout in declared)
    return any(kind.__name__ in _FOLLOW_STRIDES for kind in backend.__mro__)

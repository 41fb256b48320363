"""From vLLM's cache configuration and tensors to a `KVMemory`, or to a refusal at start-up."""

from collections.abc import Iterator, Mapping

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import (
    FullAttentionSpec,
    KVCacheConfig,
    UniformTypeKVCacheSpecs,
)

from baton_connector.layout.pages import Pages
from baton_connector.layout.plan import first_head
from baton_connector.memory.base import KVMemory
from baton_connector.memory.host import HostMemory
from baton_connector.wire.messages import LayerInfo


def open_memory(
    config: VllmConfig, cache: KVCacheConfig, tensors: Mapping[str, torch.Tensor], rank: int
) -> KVMemory:
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        raise ValueError("BatonConnector cannot move KV that context parallelism has split")
    num_ranks = parallel.tensor_parallel_size
    total_heads = config.model_config.get_total_num_kv_heads()
    layers: dict[int, tuple[Pages, memoryview]] = {}
    for group, name, _ in _layer_specs(cache):
        tensor = tensors[name]
        _check_tensor(name, tensor, cache.num_blocks)
        if num_ranks > 1 and tensor.shape[1] != max(1, total_heads // num_ranks):
            raise ValueError(
                f"BatonConnector cannot tell which of {total_heads} KV heads are the "
                f"{tensor.shape[1]} that {name} has on each of {num_ranks} ranks"
            )
        size = tensor.element_size()
        head_bytes = tensor[0, 0].numel() * size
        heads = first_head(rank, num_ranks, total_heads), tensor.shape[1]
        pages = Pages(
            LayerInfo(name, group, *heads, head_bytes),
            num_blocks=cache.num_blocks,
            offset=int(tensor.storage_offset()) * size,
            block_stride=tensor.stride(0) * size,
            head_stride=tensor.stride(1) * size,
        )
        storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        # A layer that shares another's KV repeats its tensor, which then crosses once.
        layers.setdefault(tensor.data_ptr(), (pages, storage.numpy().data))
    return HostMemory(list(layers.values()))


def kernel_layout(config: VllmConfig, cache: KVCacheConfig) -> str:
    """Name the order of the bytes within a head, which on CPU follows the instruction set."""
    # Private in vLLM 0.30, and the only source of this fact; a test fails if it moves.
    from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

    dtype, cache_dtype = config.model_config.dtype, config.cache_config.cache_dtype
    assert isinstance(dtype, torch.dtype)
    names = {
        _get_attn_isa(dtype, spec.block_size, spec.head_size, cache_dtype)
        for _, _, spec in _layer_specs(cache)
    }
    return "cpu-" + "+".join(sorted(names))


def _layer_specs(cache: KVCacheConfig) -> Iterator[tuple[int, str, FullAttentionSpec]]:
    for index, group in enumerate(cache.kv_cache_groups):
        for name in group.layer_names:
            spec = group.kv_cache_spec
            if isinstance(spec, UniformTypeKVCacheSpecs):
                spec = spec.kv_cache_specs.get(name, spec.first_spec)
            # Not `isinstance`: the subclasses pack, share or drop blocks in ways of their own.
            if type(spec) is not FullAttentionSpec:
                raise ValueError(
                    f"BatonConnector moves full-attention KV only, and {name} has a "
                    f"{type(spec).__name__}"
                )
            yield index, name, spec


def _check_tensor(name: str, tensor: torch.Tensor, num_blocks: int) -> None:
    if tensor.device.type != "cpu":
        raise ValueError(
            f"BatonConnector moves KV in host memory only, and {name} is on {tensor.device}"
        )
    if tensor.dim() != 4 or tensor.shape[0] != num_blocks or not tensor[0, 0].is_contiguous():
        raise ValueError(
            f"BatonConnector needs {num_blocks} blocks of contiguous heads, and {name} has shape "
            f"{tuple(tensor.shape)} with strides {tensor.stride()}; unset VLLM_KV_CACHE_LAYOUT"
        )

"""Builds a `KVMemory` from vLLM's cache configuration and tensors, or refuses at start-up."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import torch
from vllm.config import VllmConfig
from vllm.utils.platform_utils import is_pin_memory_available
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheSpec,
    MambaSpec,
    MLAAttentionSpec,
)

from baton_connector.layout.groups import Kind
from baton_connector.layout.plan import first_head
from baton_connector.memory.base import KVMemory
from baton_connector.memory.host import HostMemory
from baton_connector.memory.pool import pool_bytes
from baton_connector.memory.staged import Device, StagedMemory
from baton_connector.vllm_adapter import internals, releases, vendor
from baton_connector.vllm_adapter.rank.devices import (
    GatheringDevice,
    Runtime,
    RuntimeDevice,
    TensorDevice,
    as_bytes,
    cpu_has_bfloat16,
)
from baton_connector.vllm_adapter.rank.geometry import Layer, describe, has_vendor_shape
from baton_connector.vllm_adapter.specs import layer_specs, read_groups

logger = logging.getLogger("vllm.baton")

Tensors = Mapping[str, torch.Tensor | Sequence[torch.Tensor]]

_MIB = 1 << 20


def open_memory(
    config: VllmConfig,
    cache: KVCacheConfig,
    tensors: Tensors,
    rank: int,
    staging_mb: int | None,
    runtime: Runtime,
) -> KVMemory:
    """Return the memory that reaches these tensors. `rank` is the tensor-parallel one."""
    layers = list(_layers(config, cache, tensors, rank))
    parts = [(describe(layer, t, cache.num_blocks, rank), t) for layer, t in layers]
    if all(_is_in_host_memory(layer, tensor) for layer, tensor in layers):
        return HostMemory([(pages, as_bytes(tensor).numpy().data) for pages, tensor in parts])
    device: Device
    if any(tensor.is_meta for _, tensor in parts):
        device = RuntimeDevice(parts, runtime)
    elif any(has_vendor_shape(layer, tensor) for layer, tensor in layers):
        device = TensorDevice(parts)
    else:
        device = GatheringDevice(parts)
    chunk_tokens = config.scheduler_config.max_num_batched_tokens
    all_pages = [pages for pages, _ in parts]
    num_bytes = (staging_mb or 0) * _MIB or pool_bytes(chunk_tokens, read_groups(cache), all_pages)
    logger.info("Baton stages KV through %d MiB of host memory", num_bytes // _MIB)
    memory = StagedMemory(all_pages, device, num_bytes)
    if isinstance(device, GatheringDevice):
        device.attach(memory.pool.memory, pin=is_pin_memory_available())
    return memory


def device_of(tensors: Tensors) -> torch.device:
    given = next(iter(tensors.values()))
    return (given if isinstance(given, torch.Tensor) else given[0]).device


def kernel_layout(config: VllmConfig, cache: KVCacheConfig, tensors: Tensors, rank: int) -> str:
    """Name all that decides the order of the bytes within a head, with "+" between the names."""
    layers = list(_layers(config, cache, tensors, rank))
    if any(has_vendor_shape(layer, tensor) for layer, tensor in layers):
        # Nothing promises that two releases rotate keys alike, that two kinds of chip keep them
        # alike, or that the runtime's bytes are those of a tensor.
        access = "runtime" if layers[0][1].is_meta else ""
        return "-".join(filter(None, (f"rbln-vllm{releases.VLLM}", vendor.chip(), access)))
    device = layers[0][1].device.type if layers else "cpu"
    names = {_kernel(config, name, spec, device) for _, name, spec in layer_specs(cache)}
    # Nothing promises that a GPU's kernels keep their order from one release to the next.
    maker = device if device == "cpu" else f"{device}-vllm{releases.VLLM}"
    return "+".join(sorted(f"{maker}-{name}" for name in names))


def _kernel(config: VllmConfig, name: str, spec: KVCacheSpec, device: str) -> str:
    if isinstance(spec, MambaSpec):
        # CPUs with bfloat16 instructions run other kernels for it.
        return f"state{spec.shapes}{spec.dtypes}{cpu_has_bfloat16() if device == 'cpu' else ''}"
    assert isinstance(spec, AttentionSpec)
    if device != "cpu" or isinstance(spec, MLAAttentionSpec):
        layer = config.compilation_config.static_forward_context.get(name)
        return str(layer.get_attn_backend().get_name()) if layer else type(spec).__name__
    dtype, kv_dtype = config.model_config.dtype, config.cache_config.cache_dtype
    assert isinstance(dtype, torch.dtype)
    return internals.cpu_instruction_set(dtype, spec.block_size, spec.head_size, kv_dtype)


def _layers(
    config: VllmConfig, cache: KVCacheConfig, tensors: Tensors, rank: int
) -> Iterator[tuple[Layer, torch.Tensor]]:
    groups, seen = read_groups(cache), set()
    for group, name, spec in layer_specs(cache):
        if name not in tensors:
            raise ValueError(f"BatonConnector was given no cache tensor for {name}")
        given = tensors[name]
        several = [given] if isinstance(given, torch.Tensor) else given
        heads = None if groups[group].kind is Kind.STATE else _heads(config, spec, rank)
        for index, tensor in enumerate(several):
            # A layer that shares another's KV repeats its tensor, which then crosses once. Groups
            # overlay each other too, but with different blocks.
            place = (group, tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize)
            if place in seen:
                continue
            seen.add(place)
            part = name if len(several) == 1 else f"{name}[{index}]"
            layer = Layer(part, group, spec.block_size, heads, isinstance(spec, AttentionSpec))
            has_window = groups[group].kind is Kind.FULL and getattr(spec, "sliding_window", None)
            if has_window and has_vendor_shape(layer, tensor):
                raise ValueError(
                    f"BatonConnector cannot tell where the sliding window of {name} lies on RBLN "
                    "while vLLM's hybrid cache manager is off; use vllm-rbln 0.12 without "
                    "--disable-hybrid-kv-cache-manager"
                )
            yield layer, tensor


def _heads(config: VllmConfig, spec: KVCacheSpec, rank: int) -> range | None:
    """Return which of a layer's heads this rank has, or None if that is not known."""
    assert isinstance(spec, AttentionSpec)
    if isinstance(spec, MLAAttentionSpec):
        return range(1)  # every rank has the same latent
    num_ranks = config.parallel_config.tensor_parallel_size
    total = config.model_config.get_total_num_kv_heads()
    if spec.num_kv_heads != max(1, total // num_ranks):
        return None
    if getattr(spec, "num_head_slots", None) is not None:
        return None  # its tensor's second axis counts something else
    if num_ranks > total and config.speculative_config:
        return None  # a draft model's layer could have a different head on each rank
    first = first_head(rank, num_ranks, total)
    return range(first, first + spec.num_kv_heads)


def _is_in_host_memory(layer: Layer, tensor: torch.Tensor) -> bool:
    # The vendor's tensors are staged wherever they are, so that a CPU runs what an NPU will.
    return tensor.device.type == "cpu" and not has_vendor_shape(layer, tensor)

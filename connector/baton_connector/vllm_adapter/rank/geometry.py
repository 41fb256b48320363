"""Finds a cache tensor's `Pages` from its shape and strides. It needs torch, but not vLLM.

With B blocks, H heads on this rank, S tokens a block and D values a token:

    [B, H, S, 2D]          vLLM since 0.29; on CPU a head's order follows the instruction set
    [2, B, S, H, D]        older ones on a GPU, or [B, 2, ...]; the strides may put heads first
    [B, 2, H, 1, S, D]     vllm-rbln 0.12
    [2, B, H, 1, S, D]     vllm-rbln 0.11, and 0.12 with --rbln-use-custom-kernel
    [B, S, D] and [B, S]   vllm-rbln's MLA, and its indexer's scales

Anything else crosses in whole pages, if a page is one run of bytes: recurrent state, heads that
are interleaved, and blocks that the kernel cuts into smaller ones.
"""

from typing import NamedTuple

import torch

from baton_connector.layout.pages import Pages
from baton_connector.wire.messages import LayerInfo

# Chunks are cut at any byte, and must not split a value of the widest dtype in the cache.
_WIDEST_VALUE_BYTES = 4


class Layer(NamedTuple):
    """What vLLM's configuration says of a layer."""

    name: str
    group: int
    block_size: int
    heads: range | None  # those on this rank, numbered across ranks; None if they are unknown
    is_attention: bool = True


def has_vendor_shape(layer: Layer, tensor: torch.Tensor) -> bool:
    # Without an NPU, the vendor's code makes its tensors on the CPU or with no memory at all.
    is_vendors = tensor.device.type in ("rbln", "cpu", "meta")
    return is_vendors and layer.is_attention and tensor.dim() in (2, 3, 6)


def describe(layer: Layer, tensor: torch.Tensor, num_blocks: int, rank: int) -> Pages:
    view = _with_planes(layer, tensor)
    if view.dim() < 2 or not view.shape[0] or view.shape[0] % num_blocks:
        raise _refusal(layer, tensor, f"does not hold {num_blocks} blocks")
    if tensor.dim() < 4:
        view = view.unsqueeze(2)
    elif view.dim() == tensor.dim() == 5 and tensor.device.type != "cpu":
        view = view.transpose(2, 3)
    heads, size = layer.heads, tensor.element_size()
    if (
        heads is None
        or (view.shape[0], view.shape[2]) != (num_blocks, len(heads))
        or not view[0, 0, 0].is_contiguous()
    ):
        return _whole_pages(layer, tensor, view.unflatten(0, (num_blocks, -1)), rank)
    slab = view[0, 0, 0]
    slab_bytes = slab.numel() * size
    token_bytes = slab_bytes // layer.block_size
    is_token_major = (
        has_vendor_shape(layer, tensor)
        and slab.shape[-2 if slab.dim() > 1 else 0] == layer.block_size
        and token_bytes % _WIDEST_VALUE_BYTES == 0
    )
    return Pages(
        LayerInfo(layer.name, layer.group, heads.start, len(heads), view.shape[1] * slab_bytes),
        num_blocks,
        offset=int(tensor.storage_offset()) * size,
        block_stride=view.stride(0) * size,
        head_stride=view.stride(2) * size,
        planes=view.shape[1],
        plane_stride=view.stride(1) * size,
        token_bytes=token_bytes if is_token_major else 0,
    )


def _with_planes(layer: Layer, tensor: torch.Tensor) -> torch.Tensor:
    """View the tensor as [blocks, planes, ...]."""
    if not layer.is_attention or tensor.dim() < 5 or 2 not in tensor.shape[:2]:
        return tensor.unsqueeze(1)
    if tensor.shape[0] == tensor.shape[1]:
        raise _refusal(
            layer, tensor, "does not show which axis counts blocks; give the cache more than 2"
        )
    return tensor if tensor.shape[1] == 2 else tensor.transpose(0, 1)


def _whole_pages(layer: Layer, tensor: torch.Tensor, view: torch.Tensor, rank: int) -> Pages:
    """Describe pages that cannot be split by head. `view`: [blocks, kernel blocks, planes, ...]."""
    planes, run = (1, view[0]) if _is_one_run(view[0]) else (view.shape[2], view[0, :, 0])
    if not _is_one_run(run):
        raise _refusal(layer, tensor, "scatters each block; unset VLLM_KV_CACHE_LAYOUT")
    size = tensor.element_size()
    axes = [f"{n}:{stride}" for n, stride in zip(run.shape, run.stride(), strict=True) if n > 1]
    return Pages(
        LayerInfo(layer.name, layer.group, rank, 1, planes * run.numel() * size),
        view.shape[0],
        offset=int(tensor.storage_offset()) * size,
        block_stride=view.stride(0) * size,
        head_stride=run.numel() * size,
        planes=planes,
        plane_stride=view.stride(2) * size,
        whole_order="x".join([str(planes), *axes]),
    )


def _is_one_run(view: torch.Tensor) -> bool:
    return view.permute(sorted(range(view.dim()), key=view.stride, reverse=True)).is_contiguous()


def _refusal(layer: Layer, tensor: torch.Tensor, problem: str) -> ValueError:
    return ValueError(
        f"BatonConnector cannot move {layer.name}: its cache, of shape {tuple(tensor.shape)} and "
        f"strides {tensor.stride()}, {problem}"
    )

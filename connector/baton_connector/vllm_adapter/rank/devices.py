"""The two ways to reach KV that is not in host memory. They need torch, but not vLLM."""

import mmap
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from baton_connector.layout.pages import Pages
from baton_connector.memory.pool import Move

Part = tuple[Pages, torch.Tensor]
CopyOp = Callable[
    [dict[str, torch.Tensor], dict[str, torch.Tensor], list[int], list[int], Literal["h2d", "d2h"]],
    None,
]


class TensorDevice:
    """Real tensors. torch-rbln sends contiguous pairs of one shape and dtype in one submission.

    The host's bytes are read as the cache's dtype, never the device's as bytes: an NPU keeps a
    number format of its own.
    """

    batch_bytes = 8 << 20
    moves_whole_blocks = False

    def __init__(self, parts: Sequence[Part]) -> None:
        self._flat = {
            pages.info.name: tensor.as_strided(
                (tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0
            )
            for pages, tensor in parts
        }

    @torch.inference_mode()
    def fetch(self, moves: Sequence[Move]) -> None:
        device, host = self._views(moves)
        torch._foreach_copy_(host, device)

    @torch.inference_mode()
    def store(self, moves: Sequence[Move]) -> None:
        device, host = self._views(moves)
        torch._foreach_copy_(device, host)

    def _views(self, moves: Sequence[Move]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        device, host = [], []
        for run, buffer in moves:
            flat = self._flat[run.layer]
            # This raises for a run that splits a value.
            host.append(torch.frombuffer(buffer, dtype=flat.dtype))
            device.append(flat.narrow(0, run.span.start // flat.element_size(), len(host[-1])))
        return device, host


@dataclass
class Runtime:
    """What vllm-rbln 0.11.0 hands over after the tensors. Compiling fills the holder later."""

    copy: CopyOp | None = None
    holder: list[object] | None = None
    is_needed: bool = False

    def check(self) -> None:
        if self.is_needed and (self.copy is None or self.holder is None):
            raise ValueError(
                "The KV cache is in meta tensors, which BatonConnector can reach on vllm-rbln "
                "0.11.0 only; set VLLM_RBLN_USE_DEVICE_TENSOR=1"
            )


class RuntimeDevice:
    """Meta tensors, whose bytes only the rebel runtime can reach.

    Its calls move one block of one layer, to or from the same place in a host tensor of the whole
    layer's shape. That mirror is only reserved: it holds one block, and then gives its pages back.
    """

    # Everything at once, since a block that two batches share is moved twice.
    batch_bytes = 1 << 40
    moves_whole_blocks = True

    def __init__(self, parts: Sequence[Part], runtime: Runtime) -> None:
        self._runtime = runtime
        runtime.is_needed = True
        self._parts = {pages.info.name: (pages, tensor) for pages, tensor in parts}
        for name, (pages, tensor) in self._parts.items():
            if tensor.element_size() != 2 or pages.whole_order or not tensor.is_contiguous():
                raise ValueError(
                    "BatonConnector reaches meta tensors only for attention with a 16-bit cache, "
                    f"and {name} has {tensor.dtype} in shape {tuple(tensor.shape)}; set "
                    "VLLM_RBLN_USE_DEVICE_TENSOR=1"
                )
        num_bytes = max(tensor.numel() * 2 for _, tensor in parts)
        self._mirror = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # As the vendor's own mirror is, whatever the cache's dtype.
        self._values = torch.frombuffer(self._mirror, dtype=torch.float16)

    def fetch(self, moves: Sequence[Move]) -> None:
        for (name, block_id), some in self._by_block(moves).items():
            try:
                self._call(name, block_id, "d2h")
                for run, host in some:
                    host[:] = memoryview(self._mirror)[run.span.start : run.span.stop]
            finally:
                self._mirror.madvise(mmap.MADV_DONTNEED)

    def store(self, moves: Sequence[Move]) -> None:
        for (name, block_id), some in self._by_block(moves).items():
            info = self._parts[name][0].info
            try:
                if sum(len(run) for run, _ in some) < info.num_heads * info.head_bytes:
                    self._call(name, block_id, "d2h")  # the rest may have come already
                for run, host in some:
                    self._mirror[run.span.start : run.span.stop] = host
                self._call(name, block_id, "h2d")
            finally:
                self._mirror.madvise(mmap.MADV_DONTNEED)

    def _by_block(self, moves: Sequence[Move]) -> dict[tuple[str, int], list[Move]]:
        blocks = defaultdict(list)
        for move in moves:
            pages = self._parts[move.run.layer][0]
            # Where keys come first, the values' blocks count on from theirs.
            block_id = move.run.span.start // pages.block_stride % pages.num_blocks
            blocks[move.run.layer, block_id].append(move)
        return blocks

    def _call(self, name: str, block_id: int, direction: Literal["h2d", "d2h"]) -> None:
        tensor = self._parts[name][1]
        device, host = {name: tensor}, {name: self._values[: tensor.numel()].view(tensor.shape)}
        source, target = (host, device) if direction == "h2d" else (device, host)
        assert self._runtime.copy is not None
        self._runtime.copy(source, target, [block_id], [block_id], direction)

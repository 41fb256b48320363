"""The ways to reach KV that is not in host memory. They need torch, but not vLLM.

Only this file uses torch's private names. Its tests call each of them.
"""

import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from baton_connector.layout.pages import Pages
from baton_connector.memory.pool import PAGE_BYTES, Move, Run

Part = tuple[Pages, torch.Tensor]
CopyOp = Callable[
    [dict[str, torch.Tensor], dict[str, torch.Tensor], list[int], list[int], Literal["h2d", "d2h"]],
    None,
]


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def wait_for_forward(device: torch.device) -> None:
    """Wait for an NPU's forward pass, which is only submitted, and which a copy may overtake.

    A GPU's copies queue behind it. A torch-rbln without events is assumed to run it to its end.
    """
    npu = getattr(torch, "rbln", None)
    if device.type == "rbln" and npu is not None and hasattr(npu, "Event"):
        done = npu.Event()
        done.record(npu.current_stream())
        done.synchronize()


class TensorDevice:
    """Copies an NPU's tensors. torch-rbln batches contiguous pairs of one shape and dtype.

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

    def erase(self, runs: Sequence[Run]) -> None:
        self.store(_from_zeros(runs))

    def _views(self, moves: Sequence[Move]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        device, host = [], []
        for run, buffer in moves:
            flat = self._flat[run.layer]
            # This raises for a run that splits a value.
            host.append(torch.frombuffer(buffer, dtype=flat.dtype))
            device.append(flat.narrow(0, run.span.start // flat.element_size(), len(host[-1])))
        return device, host


class GatheringDevice:
    """Copies a GPU's tensors, whose pages are too small to cross the bus one by one.

    So a batch's runs are put side by side on the device, as they lie in the pool, and each stretch
    of the pool crosses in one copy. All of it is ordered behind the engine's own kernels.
    """

    batch_bytes = 16 << 20
    moves_whole_blocks = False

    def __init__(self, parts: Sequence[Part]) -> None:
        self._device = parts[0][1].device
        self._bytes = {pages.info.name: as_bytes(tensor) for pages, tensor in parts}
        self._pool = torch.empty(0, dtype=torch.uint8)

    def attach(self, pool: memoryview, pin: bool) -> None:
        """Name the memory that every move's host end lies in."""
        self._pool = torch.frombuffer(pool, dtype=torch.uint8)
        if pin and self._device.type == "cuda":  # which is ROCm's name too
            weakref.finalize(self, _pin(self._pool)).atexit = False

    @torch.inference_mode()
    def fetch(self, moves: Sequence[Move]) -> None:
        cache, gathered, stretches = self._lay_out(moves)
        torch._foreach_copy_(gathered, cache)
        for device, host in stretches:
            host.copy_(device)

    @torch.inference_mode()
    def store(self, moves: Sequence[Move]) -> None:
        cache, gathered, stretches = self._lay_out(moves)
        for device, host in stretches:
            device.copy_(host)
        torch._foreach_copy_(cache, gathered)

    @torch.inference_mode()
    def erase(self, runs: Sequence[Run]) -> None:
        torch._foreach_zero_([self._bytes[r.layer][r.span.start : r.span.stop] for r in runs])

    def _lay_out(
        self, moves: Sequence[Move]
    ) -> tuple[list[torch.Tensor], list[torch.Tensor], list[tuple[torch.Tensor, torch.Tensor]]]:
        """Return each run's views in the cache and in a new buffer, and the stretches to copy."""
        origin = self._pool.data_ptr()
        runs = {
            torch.frombuffer(host, dtype=torch.uint8).data_ptr() - origin: run
            for run, host in moves
        }
        stretches: list[range] = []
        cache, offsets, num_bytes = [], [], 0
        for start, run in sorted(runs.items()):
            # What is left of a run's last page is its own slot's, so it can cross too.
            if stretches and start - stretches[-1].stop < PAGE_BYTES:
                num_bytes += start - stretches[-1].stop
                stretches[-1] = range(stretches[-1].start, start + len(run))
            else:
                stretches.append(range(start, start + len(run)))
            cache.append(self._bytes[run.layer][run.span.start : run.span.stop])
            offsets.append(slice(num_bytes, num_bytes := num_bytes + len(run)))
        buffer = torch.zeros(num_bytes, dtype=torch.uint8, device=self._device)
        hosts = [self._pool[stretch.start : stretch.stop] for stretch in stretches]
        pairs = zip(buffer.split(list(map(len, stretches))), hosts, strict=True)
        return cache, [buffer[offset] for offset in offsets], list(pairs)


def _from_zeros(runs: Sequence[Run]) -> list[Move]:
    """Return moves that write zeros, since an NPU is sure to support only copies."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
    zeros = memoryview(mmap.mmap(-1, max(map(len, runs)), flags))
    return [Move(run, zeros[: len(run)]) for run in runs]


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View all the memory behind a tensor as bytes."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _pin(pool: torch.Tensor) -> Callable[[], object]:
    """Pin the pool, and return what unpins it. torch's allocator would round its size up."""
    runtime = torch.cuda.cudart()
    if error := int(runtime.cudaHostRegister(pool.data_ptr(), pool.nbytes, 0)):
        raise ValueError(
            f"BatonConnector could not pin {pool.nbytes >> 20} MiB of host memory (CUDA error "
            f"{error}); lower `staging_mb`, or raise the limit on locked memory"
        )
    return lambda: runtime.cudaHostUnregister(pool.data_ptr())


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
    """Copies meta tensors, whose bytes only the rebel runtime can reach.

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

    def erase(self, runs: Sequence[Run]) -> None:
        self.store(_from_zeros(runs))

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

"""Whether a model fits its NPUs, by vllm-rbln's own estimate, which it makes only after loading."""

import argparse
import math
from collections.abc import Mapping
from typing import Any

_MIB = 1 << 20
_ATOM_BYTES, _REBEL_BYTES = (16 << 30) - 288 * _MIB, 140 << 30  # less the system's part
_BUFFER_BYTES = 2 * 256 * _MIB  # on each chip or chiplet, for the prefill and the decode graph
_REBEL_CHIPLETS = 4
_DEFAULT_SHARE = 0.92  # vLLM's --gpu-memory-utilization
_MOST_NPUS = 64


def lack_of_memory(
    is_atom: bool,
    npus: int,
    stored_bytes: int,
    config: Mapping[str, Any],
    given: argparse.Namespace,
) -> str | None:
    """Return a warning if the weights leave no room for KV. `npus` hold one copy of the model."""
    share = given.gpu_memory_utilization or _DEFAULT_SHARE
    usable = share * (_ATOM_BYTES if is_atom else _REBEL_BYTES)
    buffers = _BUFFER_BYTES * (1 if is_atom else _REBEL_CHIPLETS)
    weights = _device_bytes(stored_bytes, config)
    if weights < npus * (usable - buffers):
        return None
    counts = (2**n for n in range(int(math.log2(_MOST_NPUS)) + 1))
    enough = next((count for count in counts if weights < count * (usable - buffers)), None)
    fix = f"give the engine --npus {enough} or more" if enough else "choose a smaller model"
    return (
        f"the weights cannot fit: they take about {weights / _MIB:,.0f} MiB and buffers "
        f"{npus * buffers / _MIB:,.0f}, of the {npus * usable / _MIB:,.0f} that {npus} "
        f"NPU{'s' * (npus > 1)} can use, so vLLM will stop once it has loaded them; {fix}"
    )


def _device_bytes(stored_bytes: int, config: Mapping[str, Any]) -> float:
    """Estimate the weights' size on NPUs. The embedding stays on the host unless it is tied."""
    sizes = [config.get(name) for name in ("vocab_size", "hidden_size")]
    is_shared = config.get("tie_word_embeddings", True)
    embedding = 0 if is_shared else 2 * math.prod(n if isinstance(n, int) else 0 for n in sizes)
    is_wide = (config.get("dtype") or config.get("torch_dtype")) == "float32"
    return stored_bytes / (2 if is_wide else 1) - embedding

"""What the connector asks of vllm-rbln, and the set-ups on it that could give wrong KV."""

import importlib
import sys
from collections.abc import Sequence
from importlib import metadata
from types import SimpleNamespace
from typing import Any

from vllm.config import VllmConfig

from baton_connector.layout.groups import Group, Kind
from baton_connector.wire.rbln import SPANS_BLOCKS, WRONG_WITH_WINDOWS, precedes_0_12

VENDOR_SCHEDULER = "vllm_rbln.v1.core.rbln_scheduler"

_RUNNER = "vllm_rbln.v1.worker.rbln_model_runner"
_MANAGER = "vllm_rbln.v1.core.rbln_kv_cache_manager"


def chip() -> str:
    """Return the kind of this rank's NPU, such as RBLN-CA25, or "" without the vendor's code."""
    if not _is_in_use():
        return ""
    return str(importlib.import_module("rebel").get_npu_name(0) or "").strip().upper()


def check_engine(config: VllmConfig, groups: Sequence[Group]) -> None:
    """Refuse a set-up that would give wrong KV, in a rank and before the model compiles."""
    if not _is_in_use():
        return
    block, chunk = config.cache_config.block_size, config.scheduler_config.max_num_batched_tokens
    has_one_block = config.model_config.max_model_len <= block
    if chunk > block or (block % chunk and not has_one_block and chip() != SPANS_BLOCKS):
        raise ValueError(
            f"A chunk of {chunk} tokens would span two blocks of {block}, which this NPU cannot "
            "store; give a --block-size that is a multiple of --max-num-batched-tokens"
        )
    release, kinds = metadata.version("vllm-rbln"), {group.kind for group in groups}
    is_faulty = Kind.WINDOW in kinds and _keeps_reused_blocks()
    # On an NPU, a state is a window that shifts in place.
    if is_faulty or (kinds & {Kind.WINDOW, Kind.STATE} and precedes_0_12(release)):
        raise ValueError(WRONG_WITH_WINDOWS.format(release))


def _is_in_use() -> bool:
    return _RUNNER in sys.modules


def _keeps_reused_blocks() -> bool:
    """Whether the vendor's sub-block index still lists a block that a window has freed.

    The behaviour is probed, since some pre-releases after 0.12.0 have the fault too.
    """
    manager: Any = importlib.import_module(_MANAGER).RBLNKVCacheManager
    if not hasattr(manager, "_install_eviction_hook"):
        return False
    dropped: list[int] = []
    pool = SimpleNamespace(_maybe_evict_cached_block=lambda block: False)
    try:
        manager._install_eviction_hook(
            SimpleNamespace(block_pool=pool, _on_block_evicted=dropped.append)
        )
        pool._maybe_evict_cached_block(SimpleNamespace(block_id=1))
    except AttributeError:  # a later release, which keeps its index in another way
        return False
    return not dropped

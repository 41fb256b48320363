"""Every private name of vLLM's that Baton touches. `test_requirements.py` fails if one changes."""

import inspect
import sys
import traceback
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.request import Request


class Owners:
    """The scheduler and the engine's core, found on the stack while they build their connector.

    vLLM shows a connector neither. But only the scheduler has the cache that is really in use, and
    only the core can end the wait of an idle engine. In a caller's own process there is no core.
    """

    def __init__(self) -> None:
        frames = traceback.walk_stack(sys._getframe())
        built = [f.f_locals.get("self") for f, _ in frames if f.f_code.co_name == "__init__"]
        kinds = {kind.__name__: each for each in built for kind in type(each).__mro__}
        self.scheduler: Any = kinds.get("SchedulerInterface")
        self._core: Any = kinds.get("EngineCoreProc")

    def wake(self) -> None:
        """From any thread: have the engine ask again whether it has work."""
        if self._core is not None:
            self._core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

    @property
    def is_stopping(self) -> bool:
        """After SIGTERM. vLLM's `/health` does not show it."""
        return self._core is not None and not self._core.is_running()


def look_up(manager: KVCacheManager, request: Request) -> tuple[KVCacheBlocks, int]:
    """A request's cache hit. Older releases would count it in the engine's hit rate."""
    logs, manager.log_stats = getattr(manager, "log_stats", False), False
    try:
        blocks, num_tokens, *_ = manager.get_computed_blocks(request)
    finally:
        manager.log_stats = logs
    return blocks, num_tokens


def hold(manager: KVCacheManager, request: Request, blocks: KVCacheBlocks, num_tokens: int) -> None:
    """Give a request its hit and, unlike `allocate_slots`, no new block."""
    give: Any = manager.coordinator.allocate_new_computed_blocks
    more = [num_tokens] if "num_tokens_main_model" in inspect.signature(give).parameters else []
    give(request.request_id, blocks.blocks, num_tokens, 0, *more)


def drop_last_token(request: Request) -> None:
    """Shorten a prompt that has not been scheduled yet."""
    if (token_ids := request.prompt_token_ids) is not None:
        request.prompt_token_ids = type(token_ids)(token_ids[:-1])  # not a list since vLLM 0.34
    for name in ("prompt_embeds", "prompt_is_token_ids"):
        if (values := getattr(request, name)) is not None:
            setattr(request, name, values[:-1])
    request._all_token_ids.pop()
    request.num_prompt_tokens -= 1
    request.block_hashes.clear()
    request.update_block_hashes()


def cpu_instruction_set(dtype: torch.dtype, block_size: int, head_size: int, kv_dtype: str) -> str:
    """That of the CPU's attention kernel, which decides the order of a head's bytes."""
    from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

    return _get_attn_isa(dtype, block_size, head_size, kv_dtype)


def children(connector: KVConnectorBase_V1) -> list[KVConnectorBase_V1] | None:
    """None unless it is a `MultiConnector`. Only since vLLM 0.30 are they public."""
    return connector._connectors if isinstance(connector, MultiConnector) else None

"""Every private name of vLLM's that Baton touches. `test_requirements.py` fails if one changes."""

import functools
import inspect
import secrets
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.request import Request, RequestStatus

ENABLES_EMBEDS = "_resolve_mm_embedding_inputs"  # a method of `VllmConfig`, since 0.30
CREATES_GRAMMAR = "_create_grammar"  # a method of `StructuredOutputManager`
CORE_METHODS = """
    collective_rpc sleep add_lora add_request reset_encoder_cache is_running _send_abort_outputs
    _send_abort_outputs_to_client"""


class EngineHandles:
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
        self.step_group = ""
        # Only ranks that step together have this store. The first to write names the group.
        if (store := getattr(self._core, "dp_store", None)) is not None:
            self.step_group = store.compare_set("baton/group", "", secrets.token_hex(8)).decode()

    @property
    def has_core(self) -> bool:
        return self._core is not None

    def intercept(self, name: str, handler: Callable[..., Any]) -> None:
        if self._core is not None:
            around(self._core, name, handler)

    def abort(self, request_ids: Sequence[str]) -> None:
        """Abort requests between two steps. Their clients are told as at a shutdown."""
        aborted = self.scheduler.finish_requests(request_ids, RequestStatus.FINISHED_ABORTED)
        self._core._send_abort_outputs(aborted)

    def reject(self, request: Request) -> None:
        """Abort a request that the scheduler has not been given."""
        self._core._send_abort_outputs_to_client([request.request_id], request.client_index)

    def drop_caches(self) -> None:
        """Drop the prefix and encoder caches. Unlike vLLM's reset, it works with blocks held."""
        manager = self.scheduler.kv_cache_manager
        manager.evict_blocks(set(range(manager.block_pool.num_gpu_blocks)))
        self._core.reset_encoder_cache()

    def wake(self) -> None:
        """Have the engine ask again whether it has work. Any thread may call this."""
        if self._core is not None:
            self._core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

    @property
    def is_stopping(self) -> bool:
        """Whether the engine has had SIGTERM, which vLLM's `/health` does not show."""
        return self._core is not None and not self._core.is_running()


def wrap(owner: object, name: str, make: Callable[[Any], Any]) -> None:
    """Replace a method, if this release has it. vLLM decodes arguments by their annotations."""
    if (method := getattr(owner, name, None)) is not None:
        setattr(owner, name, functools.wraps(method)(make(method)))


def around(owner: object, name: str, handler: Callable[..., Any]) -> None:
    """Route the calls of a method to `handler`, with that method as first argument."""
    wrap(owner, name, lambda method: lambda *a, **k: handler(method, *a, **k))


def extended(token_ids: Any, more: list[int]) -> Any:
    """Return a longer prompt, of the same type. Since vLLM 0.34 it may be an array."""
    if isinstance(token_ids, np.ndarray):
        return np.append(token_ids, np.array(more, token_ids.dtype))
    return [*token_ids, *more]


def look_up(manager: KVCacheManager, request: Request) -> tuple[KVCacheBlocks, int]:
    """Find a request's cache hit, without letting older releases count it in the hit rate."""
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


def keep_answers(manager: KVCacheManager) -> None:
    """Cache the window or state at each block boundary of an answer.

    Since 0.29, vLLM keeps them only at the end of a prompt. Its own remedy, a retention interval,
    keeps them all along every prompt too, which can fill a cache several times as fast.
    """

    def cache(
        cache_blocks: Any, request: Request, num_tokens: int, *more: Any, **named: Any
    ) -> Any:
        if "replay_boundaries" in named and num_tokens >= request.num_prompt_tokens:
            named["replay_boundaries"] = (*named["replay_boundaries"], num_tokens)
        return cache_blocks(request, num_tokens, *more, **named)

    for each in manager.coordinator.single_type_managers:
        wrap(each, "cache_blocks", lambda method: functools.partial(cache, method))


def free_first_blocks(manager: KVCacheManager, request: Request, group: int, count: int) -> None:
    """Put the null block in the first places of a request's table, as a window does that moves."""
    each = manager.coordinator.single_type_managers[group]
    each._remove_blocks_in_range(request.request_id, 0, count)


def drop_last_token(request: Request) -> None:
    """Shorten a prompt that has not been scheduled yet."""
    if (token_ids := request.prompt_token_ids) is not None:
        request.prompt_token_ids = type(token_ids)(token_ids[:-1])  # not a list since vLLM 0.34
    for name in ("prompt_embeds", "prompt_is_token_ids"):
        if (values := getattr(request, name)) is not None:
            setattr(request, name, values[:-1])
    request._all_token_ids.pop()
    request.num_prompt_tokens -= 1
    _hash_anew(request)


def set_salt(request: Request, salt: str) -> None:
    """Set the cache salt of a request that has not been scheduled yet."""
    request.cache_salt = salt
    _hash_anew(request)


def hash_apart(request: Request, space: str) -> None:
    """Have a new request share cached blocks only within `space`. All else sees its own salt."""
    if (hasher := request._block_hasher) is None:
        return

    def hash_blocks(request: Request) -> Any:
        salt, request.cache_salt = request.cache_salt, f"{request.cache_salt or ''}/{space}"
        try:
            return hasher(request)
        finally:
            request.cache_salt = salt

    request._block_hasher = hash_blocks
    _hash_anew(request)


def _hash_anew(request: Request) -> None:
    request.block_hashes.clear()
    request.update_block_hashes()


def cpu_instruction_set(dtype: torch.dtype, block_size: int, head_size: int, kv_dtype: str) -> str:
    """Return the instruction set of the CPU's attention kernel, which orders a head's bytes."""
    from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

    return _get_attn_isa(dtype, block_size, head_size, kv_dtype)


def children(connector: KVConnectorBase_V1) -> list[KVConnectorBase_V1] | None:
    """Return a `MultiConnector`'s children, or else None. They are public only since vLLM 0.30."""
    return connector._connectors if isinstance(connector, MultiConnector) else None

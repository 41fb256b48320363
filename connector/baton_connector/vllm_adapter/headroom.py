"""Keeps loads from deadlocking vLLM 0.30's scheduler.

A load holds its blocks and cannot be preempted, and the scheduler stops at the first waiting
request that it cannot give blocks to. Two options turn that into a deadlock when the cache is full:

- with `--scheduling-policy priority`, a later request can stand ahead of a finished load;
- with speculative decoding, a load's first step can need one block more than its prompt.

On such engines, while any load has yet to run, a request that would take the last free block is
put off. The scheduler then walks on to the finished loads instead of stopping.
"""

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request


class Headroom:
    def __init__(self, manager: KVCacheManager, block_size: int) -> None:
        self._pool = manager.block_pool
        self._block_size = block_size
        self._yet_to_run: set[str] = set()
        self._is_putting_off = False

    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return config.speculative_config is not None or config.scheduler_config.policy != "fcfs"

    def puts_off(self, request: Request) -> bool:
        # A load that is asked about again has failed, and has given its blocks back.
        self.forget(request.request_id)
        needed = -(-request.num_tokens // self._block_size)
        if self._yet_to_run and self._pool.get_num_free_blocks() <= needed:
            # So is the rest of the queue, for this step, or small requests could starve this one.
            self._is_putting_off = True
        return self._is_putting_off

    def allocated(self, request_id: str, is_load: bool) -> None:
        if is_load:
            self._yet_to_run.add(request_id)
        else:
            self.forget(request_id)

    def forget(self, request_id: str) -> None:
        self._yet_to_run.discard(request_id)

    def end_step(self) -> None:
        self._is_putting_off = False

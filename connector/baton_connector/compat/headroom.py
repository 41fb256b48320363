"""`Admission` for one full-attention group, under the name and calls that it was released with."""

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from baton_connector.layout.groups import Group, Kind
from baton_connector.ledger.admission import Admission


class Headroom:
    def __init__(self, manager: KVCacheManager, block_size: int) -> None:
        admission = Admission([Group(Kind.FULL, block_size)], manager.block_pool.num_gpu_blocks, 0)
        self._manager, self._admission = manager, admission
        self.forget, self.end_step = admission.forget, admission.end_step

    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return config.speculative_config is not None or config.scheduler_config.policy != "fcfs"

    def puts_off(self, request: Request) -> bool:
        return self._admission.puts_off(request.request_id, request.num_tokens)

    def allocated(self, request_id: str, is_load: bool) -> None:
        tables = self._manager.get_block_ids(request_id) if is_load else ()
        self._admission.allocated(request_id, tables)

"""The connector's side in one rank."""

from collections.abc import Mapping

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.v1.kv_cache_interface import KVCacheConfig

from baton_connector.transfer.receiver import Receiver
from baton_connector.transfer.sender import Sender
from baton_connector.vllm_adapter.caches import kernel_layout, open_memory
from baton_connector.vllm_adapter.metadata import Handshake, Orders, Reports
from baton_connector.vllm_adapter.setup import Setup


class WorkerSide:
    def __init__(
        self,
        setup: Setup,
        config: VllmConfig,
        cache: KVCacheConfig,
        tensors: Mapping[str, torch.Tensor],
    ) -> None:
        rank = get_tensor_model_parallel_rank()
        memory = open_memory(config, cache, tensors, rank)
        kernel = kernel_layout(config, cache)
        self._sender = (
            Sender(memory, *setup.data_address(rank), setup.signer) if setup.prefills else None
        )
        self._receiver = Receiver(memory, rank, setup.signer) if setup.decodes else None
        self._reports = Reports()
        self.handshake = Handshake(
            tuple(memory.layers), kernel, self._sender.info if self._sender else None
        )

    def apply(self, orders: Orders) -> None:
        if self._sender and orders.leases:
            self._sender.apply(orders.leases)
        if self._receiver:
            self._receiver.apply(orders.loads)

    def take_results(self) -> KVConnectorTransferResults:
        results = KVConnectorTransferResults()
        if self._sender:
            results.finished_sending, sent_bytes = self._sender.take_finished()
            self._reports.sent_bytes += sent_bytes
        if self._receiver:
            for request_id, outcome in self._receiver.take_finished().items():
                results.finished_recving.add(request_id)
                if outcome.error is not None:
                    results.failed_recving.add(request_id)
                self._reports.outcomes.append((request_id, outcome))
        return results

    def take_reports(self) -> Reports | None:
        if not self._reports.outcomes and not self._reports.sent_bytes:
            return None
        reports, self._reports = self._reports, Reports()
        return reports

    def close(self) -> None:
        if self._receiver:
            self._receiver.close()
        if self._sender:
            self._sender.close()

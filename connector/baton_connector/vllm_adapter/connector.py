"""`BatonConnector`: vLLM's hooks, each handed to the side that it concerns.

vLLM builds one connector in the scheduler and one in each rank. Errors at start-up are meant to
stop the engine. After that no exception may leave a hook, since that kills the engine: the two
hooks that look into a request contain theirs, and the rest only keep books.
"""

import logging
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from baton_connector.vllm_adapter.decode import DecodeSide
from baton_connector.vllm_adapter.headroom import Headroom
from baton_connector.vllm_adapter.identity import engine_fingerprint
from baton_connector.vllm_adapter.metadata import Handshake, Orders, Reports
from baton_connector.vllm_adapter.prefill import PrefillSide
from baton_connector.vllm_adapter.setup import Setup
from baton_connector.vllm_adapter.stats import Metrics, Stats, Tally
from baton_connector.vllm_adapter.worker import WorkerSide
from baton_connector.wire.failure import Reason

logger = logging.getLogger("vllm.baton")


class BatonConnector(KVConnectorBase_V1):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._config = vllm_config
        self._cache = kv_cache_config
        self._setup = Setup(vllm_config)
        self._tally = Tally()
        self._worker: WorkerSide | None = None
        self._prefill: PrefillSide | None = None
        self._decode: DecodeSide | None = None
        self._headroom: Headroom | None = None

    def shutdown(self) -> None:
        sides = (self._worker, self._prefill, self._decode)
        self._worker = self._prefill = self._decode = None
        for side in sides:
            if side is not None:
                side.close()

    # In the scheduler

    def set_xfer_handshake_metadata(
        self, metadata: dict[int, KVConnectorHandshakeMetadata]
    ) -> None:
        ranks = [rank for _, rank in sorted(metadata.items()) if isinstance(rank, Handshake)]
        if len(ranks) != len(metadata):
            raise ValueError(
                "BatonConnector was given another connector's handshake; list it first among "
                "MultiConnector's connectors"
            )
        setup = self._setup
        block_size = self._cache.kv_cache_groups[0].kv_cache_spec.block_size
        fingerprint = engine_fingerprint(self._config, block_size, ranks, setup.settings.weights_id)
        logger.info("Baton's fingerprint of this engine: %s", fingerprint)
        if setup.prefills:
            senders = [rank.sender for rank in ranks if rank.sender is not None]
            self._prefill = PrefillSide(setup, senders, fingerprint, self._tally)
        if setup.decodes:
            self._decode = DecodeSide(setup, fingerprint, block_size, self._tally)
            if self._kv_cache_manager is not None and Headroom.is_needed(self._config):
                self._headroom = Headroom(self._kv_cache_manager, block_size)
            if not setup.recomputes:
                logger.warning(
                    "a failed KV transfer will fail its request; set kv_load_failure_policy to "
                    '"recompute" at the top of --kv-transfer-config and, under MultiConnector, '
                    "in BatonConnector's entry too"
                )

    def on_new_request(self, request: Request) -> None:
        try:
            if self._decode:
                self._decode.admit(request)
        except Exception:
            logger.exception("could not check the ticket of request %r", request.request_id)
            self._tally.recompute(Reason.INTERNAL)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if self._headroom and self._headroom.puts_off(request):
            return None, False
        offer = self._decode.offer(request, num_computed_tokens) if self._decode else 0
        return offer, offer > 0

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if self._decode:
            block_ids = blocks.get_block_ids() if num_external_tokens else ()
            self._decode.allocated(request, block_ids, num_external_tokens)
        if self._headroom:
            self._headroom.allocated(request.request_id, is_load=num_external_tokens > 0)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        if self._headroom:
            self._headroom.end_step()
        return Orders(
            leases=self._prefill.take_orders() if self._prefill else [],
            loads=self._decode.take_orders() if self._decode else [],
        )

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        reports = connector_output.kv_connector_worker_meta
        if not isinstance(reports, Reports):
            reports = Reports()
        if reports.sent_bytes:
            self._tally.sent(reports.sent_bytes)
        if self._decode:
            self._decode.hear(reports.outcomes, connector_output.finished_recving or ())

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        if self._decode:
            self._decode.ended(request)
        if self._headroom:
            self._headroom.forget(request.request_id)
        try:
            ticket = self._prefill.lease(request, [block_ids]) if self._prefill else None
        except Exception:
            logger.exception("could not write a ticket for request %r", request.request_id)
            ticket = None
        return ticket is not None, ticket

    def get_kv_connector_stats(self) -> Stats | None:
        return self._tally.take()

    # In each rank

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker = WorkerSide(self._setup, self._config, self._cache, kv_caches)

    def get_handshake_metadata(self) -> Handshake | None:
        return self._worker.handshake if self._worker else None

    def bind_connector_metadata(self, connector_metadata: KVConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        # Here and not in `start_load_kv`, which vLLM calls only after the forward pass.
        if self._worker and isinstance(connector_metadata, Orders):
            self._worker.apply(connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.take_results() if self._worker else KVConnectorTransferResults()

    def build_connector_worker_meta(self) -> Reports | None:
        return self._worker.take_reports() if self._worker else None

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads start in `bind_connector_metadata`."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its whole load has been reported."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Nothing is saved: decode engines read the cache in place."""

    def wait_for_save(self) -> None:
        """See `save_kv_layer`."""

    # In the HTTP front end

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        # A copy, since vLLM's log adds to it while other loggers still hold `data`.
        return Stats({name: list(values) for name, values in (data or {}).items()})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

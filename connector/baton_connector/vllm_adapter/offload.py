"""LMCache's multi-process connector, with guards where 0.5.7 would load wrong KV or stop an engine.

It has the original's name, because `MultiConnector` finds a child's stats by that.
"""

import logging
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from lmcache.integration.vllm import lmcache_mp_connector
from lmcache.integration.vllm.lmcache_mp_metadata import (
    LMCacheMPRequestState,
    LMCacheMPRequestTracker,
)
from lmcache.integration.vllm.vllm_multi_process_adapter import LMCacheMPWorkerAdapter
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorRole
from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from baton_connector.layout.groups import Kind
from baton_connector.vllm_adapter import releases
from baton_connector.vllm_adapter.lmcache import private
from baton_connector.vllm_adapter.lmcache.copies import Copier
from baton_connector.vllm_adapter.lmcache.tags import SKIP_SAVE, TAG, short_hash, unique_tag
from baton_connector.vllm_adapter.specs import layer_specs, read_groups
from baton_connector.vllm_adapter.weights import quick_name
from baton_connector.wire.ticket import carries_ticket

logger = logging.getLogger("vllm.baton")

_DEFAULTS = {
    "lmcache.mp.mq_timeout": 10.0,  # LMCache would hold the engine's thread for 300 s
    "lmcache.mp.heartbeat_interval": 2.0,
}
_UNGUARDED = (
    "lmcache.mp.eager_prefetch",
    "lmcache.mp.lazy_offload",
    "lmcache.mp.transfer_intermediate_tensors",
)
_TRACKER_FIELDS = (  # that the guards set
    "allocated_block_ids",
    "cache_salt",
    "lookup_started_at",
    "max_offload_tokens",
    "num_lmcache_hit_tokens",
    "num_scheduled_tokens",
    "num_vllm_hit_tokens",
    "request_configs",
    "state",
)
_LOOKUP_SECS = 30.0  # it includes reading the disk


class LMCacheMPConnector(private.Connector, lmcache_mp_connector.LMCacheMPConnector):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        assert vllm_config.kv_transfer_config is not None
        settings = vllm_config.kv_transfer_config.kv_connector_extra_config
        settings.update({**_DEFAULTS, **settings})
        _check_engine(settings, kv_cache_config)
        super().__init__(vllm_config, role, kv_cache_config)
        is_worker = role == KVConnectorRole.WORKER
        adapter = self.worker_adapter if is_worker else self.scheduler_adapter
        private.require(self, "create_lmcache_mp_worker_adapter")
        private.require(adapter, "model_name")
        private.require(LMCacheMPRequestTracker, *_TRACKER_FIELDS)
        adapter.model_name = _model_name(
            vllm_config, kv_cache_config, settings.get("weights_id", "")
        )
        groups = read_groups(kv_cache_config)
        self._has_window = any(group.kind is Kind.WINDOW for group in groups)
        chunk_tokens = adapter.lmcache_tokens_per_chunk
        if self._has_window and any(group.block_size != chunk_tokens for group in groups):
            raise ValueError(
                f"LMCache's chunks have {chunk_tokens} tokens, so it would store blocks that have "
                f"left this model's sliding window; start it with --chunk-size "
                f"{groups[0].block_size}, or the engines with --block-size {chunk_tokens}"
            )
        self._have_loaded: set[str] = set()

    # In each rank

    def create_lmcache_mp_worker_adapter(self, **adapter_kwargs: Any) -> LMCacheMPWorkerAdapter:
        return Copier(**adapter_kwargs)

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        if self._has_window and any(tensor.dim() == 6 for tensor in kv_caches.values()):
            raise ValueError("LMCache cannot offload sliding windows on RBLN; turn offloading off")
        super().register_kv_caches(kv_caches)

    def wait_for_save(self) -> None:
        # vLLM calls this from a `finally`, so also after a forward pass that an error or a signal
        # has cut short. What that left in the blocks would outlive the engine.
        if sys.exc_info()[1] is None:
            super().wait_for_save()  # type: ignore[no-untyped-call]

    # In the scheduler

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tracker = self.tracker_of(request)
        if carries_ticket(request.kv_transfer_params):  # it would wait for a lookup of nothing
            return 0, False
        # A fetch has failed. LMCache would offer what it has by now, and then not load it.
        if tracker.state is LMCacheMPRequestState.READY and not tracker.num_lmcache_hit_tokens:
            return 0, False
        began = tracker.lookup_started_at
        if began is not None and time.monotonic() - began > _LOOKUP_SECS:
            logger.warning("LMCache's lookup for request %r does not end", request.request_id)
            self._drop_lookup(tracker)
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if num_external_tokens:
            self._have_loaded.add(request.request_id)
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> KVConnectorMetadata:
        # LMCache adds a hit to the scheduled tokens even if its load failed, and would store
        # blocks that are not computed yet. Without these it goes by vLLM's own count.
        for request_id in scheduler_output.num_scheduled_tokens:
            tracker = self.request_trackers[request_id]
            tracker.num_lmcache_hit_tokens = tracker.num_vllm_hit_tokens = 0
            tracker.num_scheduled_tokens = 0
        # Before vLLM 0.30, a child of MultiConnector that does not load is shown no blocks, and
        # LMCache would store a prompt's later blocks as its first.
        for request_id, tables in _whole_tables(scheduler_output):
            blocks = {group: list(table) for group, table in enumerate(tables)}
            self.request_trackers[request_id].allocated_block_ids = blocks
        return super().build_connector_meta(scheduler_output)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        tracker = self.tracker_of(request)  # LMCache may assert that it exists
        if tracker.lookup_started_at is not None or tracker.needs_retrieve():
            self._drop_lookup(tracker)
        self._have_loaded.discard(request.request_id)
        # The answer's parameters are the ticket's. Before vLLM 0.30, a second set stops the engine.
        return super().request_finished(request, block_ids)[0], None

    def prepare_tracker(self, tracker: LMCacheMPRequestTracker) -> None:
        """Make the tag the tracker's salt, as only the salt reaches the server's keys."""
        given = tracker.request_configs or {}
        # A preempted request is looked up afresh after each load, however often that fails.
        has_loaded = tracker.request_id in self._have_loaded
        shares = TAG in given and SKIP_SAVE not in given and not has_loaded
        tracker.cache_salt = short_hash(given[TAG]) if shares else unique_tag()
        tracker.max_offload_tokens = None if shares else 0
        tracker.request_configs = None

    def _drop_lookup(self, tracker: LMCacheMPRequestTracker) -> None:
        """Unlock what a lookup has found, which would stay in host memory for five minutes."""
        adapter = self.scheduler_adapter
        chunk_tokens = adapter.lmcache_tokens_per_chunk
        adapter.cleanup_lookup_result(tracker.request_id)
        adapter.free_lookup_locks(
            tracker.packed_token_ids(),
            start=0,
            end=len(tracker.all_token_ids) // chunk_tokens * chunk_tokens,
            request_id=tracker.request_id,
            cache_salt=tracker.cache_salt,
        )
        tracker.state, tracker.lookup_started_at = LMCacheMPRequestState.BYPASS_LMCACHE, None


def _whole_tables(step: SchedulerOutput) -> Iterator[tuple[str, tuple[list[int], ...]]]:
    """Yield the block tables of new and resumed requests. For others vLLM gives only additions."""
    for request in step.scheduled_new_reqs:
        yield request.req_id, request.block_ids
    known = step.scheduled_cached_reqs
    for request_id, tables in zip(known.req_ids, known.new_block_ids, strict=True):
        if request_id in known.resumed_req_ids:
            yield request_id, tables or ()


def _check_engine(settings: dict[str, Any], cache: KVCacheConfig) -> None:
    if name := next((name for name in _UNGUARDED if settings.get(name)), None):
        raise ValueError(f"Baton's guards for LMCache do not cover {name}; leave it out")
    if envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION:
        raise ValueError(
            "LMCache's server remembers a prompt by its request's id, so two requests with one id "
            "could get each other's KV; unset VLLM_DISABLE_REQUEST_ID_RANDOMIZATION"
        )
    if not releases.can_recompute():
        raise ValueError(
            f"vllm-rbln on vLLM {releases.VLLM} cannot go on with a prompt after a load from "
            "LMCache's server; install lmcache-rbln, or vllm-rbln 0.11.2.post1 or later"
        )
    if kinds := {group.kind for group in read_groups(cache)} - {Kind.FULL, Kind.WINDOW}:
        raise ValueError(
            "Baton offloads full attention and sliding windows, and this model also has a cache of "
            f"the kind {min(kinds).value!r}; turn offloading off"
        )


def _model_name(config: VllmConfig, cache: KVCacheConfig, weights_id: str) -> str:
    """Name the model for the server, which keeps one chunk shape for each name.

    Every rank must arrive at it too, so it holds less than the fingerprint, which is in the tag.
    """
    parallel = config.parallel_config
    _, _, spec = next(layer_specs(cache))
    return "baton-" + short_hash(
        quick_name(config, weights_id),
        (releases.VLLM, current_platform.device_name, getattr(spec, "dtype", None)),
        (spec.block_size, parallel.tensor_parallel_size, parallel.pipeline_parallel_size),
        (len(cache.kv_cache_groups), config.num_speculative_tokens),
    )

"""`BatonConnector`: vLLM's hooks, each handed to the side that it concerns.

vLLM builds one connector in the scheduler and one in each rank. Errors at start-up are meant to
stop the engine. After that no exception may leave a hook, since that kills the engine: the two
hooks that look into a request contain theirs, as do device copies, and the rest only keep books.
"""

import logging
import time
from typing import Any

import torch
from msgspec.structs import replace
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from baton_connector.ledger.admission import Admission
from baton_connector.ledger.deadlock import LeaseDeadlock
from baton_connector.transport.cipher import slowness
from baton_connector.vllm_adapter import configuring, internals, releases
from baton_connector.vllm_adapter.identity import Identity, identify_engine
from baton_connector.vllm_adapter.internals import EngineHandles
from baton_connector.vllm_adapter.lmcache.tags import Tags
from baton_connector.vllm_adapter.metadata import Handshake, Orders, Rank, Reports
from baton_connector.vllm_adapter.multi.late_handshake import LateHandshake
from baton_connector.vllm_adapter.multi.shared_loads import SharedLoads
from baton_connector.vllm_adapter.multi.siblings import Siblings
from baton_connector.vllm_adapter.rank.caches import Tensors
from baton_connector.vllm_adapter.rank.devices import CopyOp, Runtime
from baton_connector.vllm_adapter.rank.layouts import check_layout, layout_to_ask_for
from baton_connector.vllm_adapter.rank.worker import WorkerSide
from baton_connector.vllm_adapter.scheduler import rbln_patch
from baton_connector.vllm_adapter.scheduler.abilities import read_traits, token_bytes
from baton_connector.vllm_adapter.scheduler.decode import DecodeSide
from baton_connector.vllm_adapter.scheduler.erasing import Erasures
from baton_connector.vllm_adapter.scheduler.fetch import Fetches
from baton_connector.vllm_adapter.scheduler.lend import Lender
from baton_connector.vllm_adapter.scheduler.prefill import PrefillSide
from baton_connector.vllm_adapter.scheduler.prefix_cache import PrefixCache
from baton_connector.vllm_adapter.scheduler.reloads import Reloads
from baton_connector.vllm_adapter.setup import Setup
from baton_connector.vllm_adapter.stats import Metrics, Stats
from baton_connector.vllm_adapter.weights import Weights, identify_weights
from baton_connector.wire.salts import salt_in
from baton_connector.wire.signing import NO_SECRET_WARNING
from baton_connector.wire.ticket import requested_lease_id
from baton_connector.wire.traits import Traits

logger = logging.getLogger("vllm.baton")


class BatonConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._config = vllm_config
        self._cache = kv_cache_config
        self._setup = Setup(vllm_config, kv_cache_config)
        self._stats = self._setup.stats
        self._admission = Admission(
            self._setup.groups, kv_cache_config.num_blocks, vllm_config.num_speculative_tokens
        )
        self._deadlock = LeaseDeadlock(
            self._setup.groups, kv_cache_config.num_blocks, self._setup.settings.lease_secs
        )
        self._prefill: PrefillSide | None = None
        self._decode: DecodeSide | None = None
        self._lender: Lender | None = None
        self._fetches: Fetches | None = None
        self._worker: WorkerSide | None = None
        self._engine = EngineHandles()
        self._erasures = Erasures(self._setup.groups, self._engine.scheduler)
        self._ranks: list[Handshake] = []
        self._streams: set[str] = set()  # the running requests that will decode
        self._runtime = Runtime()
        self._invalid_blocks: set[int] = set()
        # These serve a child of MultiConnector.
        self._shared_loads = SharedLoads()
        self._has_siblings = False
        self._late: LateHandshake | None = None
        self._tags: Tags | None = None
        self._readmits = self._engine.has_core and configuring.readmits()
        if self._readmits and role is KVConnectorRole.SCHEDULER:
            from baton_connector.vllm_adapter.readmission import extend_grammars

            extend_grammars(self._engine.scheduler.structured_output_manager)
        if role is KVConnectorRole.SCHEDULER and not self._setup.signer.has_secret:
            logger.warning(NO_SECRET_WARNING)
        elif role is KVConnectorRole.SCHEDULER and self._setup.settings.encryption and slowness():
            logger.warning(slowness())

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        return layout_to_ask_for(vllm_config)

    def shutdown(self) -> None:
        sides = (self._worker, self._lender, self._prefill, self._decode)
        self._worker = self._lender = self._prefill = self._decode = self._fetches = None
        for side in sides:
            if side is not None:
                side.close()

    # In the scheduler

    def set_xfer_handshake_metadata(  # what vLLM 0.22 calls
        self, metadata: dict[int, KVConnectorHandshakeMetadata]
    ) -> None:
        self.set_xfer_handshake_metadata_pp_aware({(0, rank): m for rank, m in metadata.items()})

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], KVConnectorHandshakeMetadata]
    ) -> None:
        rbln_patch.look_past_loads(self._engine.scheduler)
        ours = {rank: m for rank, m in metadata.items() if isinstance(m, Handshake)}
        if ours and len(ours) == len(metadata):  # vLLM 0.36 passes none, in place of a sibling's
            self._start(ours)
        else:
            self._late = LateHandshake(self._config.parallel_config.world_size)

    def has_pending_push_work(self) -> bool:
        """Keep an idle engine stepping for a late handshake, new weights or a prefix to lend."""
        has_queries = bool(self._lender and self._lender.has_work)
        return self._late is not None or self._stats.has_new_weights or has_queries

    def _start(self, handshakes: dict[Rank, Handshake]) -> None:
        self._ranks = [handshakes[rank] for rank in sorted(handshakes)]
        self._has_siblings = any(rank.has_siblings for rank in self._ranks)
        setup = self._setup
        weights = identify_weights(self._config, setup.settings.weights_id)
        identity, traits = self._identify(weights)
        Reloads(self._config, self._engine, setup.adapters, weights, self._take_new_weights)
        if setup.listens:
            self._start_lending(identity, traits)
        if setup.decodes or setup.fetches:
            self._start_loading(identity, traits)

    def _start_lending(self, identity: Identity, traits: Traits) -> None:
        setup, ranks = self._setup, self._ranks
        senders = [rank.sender for rank in ranks if rank.sender is not None]
        # Each stage of a pipeline has a step in flight, and asynchronous scheduling one more.
        in_flight = self._config.parallel_config.pipeline_parallel_size + 1
        unverified_steps = in_flight if self._has_siblings else 0
        self._prefill = PrefillSide(setup, senders, identity, traits.lends_early, unverified_steps)
        if traits.lends_cache:
            cache = PrefixCache(self._engine.scheduler, self._config, setup.groups)
            sizes = (len(ranks), self._cache.num_blocks, unverified_steps)
            self._lender = Lender(setup, self._engine, cache, self._prefill, *sizes)

    def _start_loading(self, identity: Identity, traits: Traits) -> None:
        setup = self._setup
        self._decode = DecodeSide(setup, identity, self._engine.scheduler)
        if setup.fetches:
            tell = self._prefill.control.tell if self._prefill else lambda news: None
            self._fetches = Fetches(setup, self._decode, traits, tell)
        if not setup.recomputes and releases.can_recompute():
            logger.warning(
                "a failed KV transfer will fail its request; set kv_load_failure_policy to "
                '"recompute" at the top of --kv-transfer-config and, under MultiConnector, '
                "in BatonConnector's entry too"
            )

    def _identify(self, weights: Weights) -> tuple[Identity, Traits]:
        """Identify the engine's KV by these weights from now on, and publish its traits."""
        config, setup, ranks = self._config, self._setup, self._ranks
        identity = identify_engine(config, setup.groups, ranks, weights)
        logger.info("Baton's fingerprint of this engine: %s", identity.fingerprint)
        for side in (self._prefill, self._decode):
            if side is not None:
                side.identity = identity
        if any(rank.has_lmcache for rank in ranks):
            self._tags = Tags(config, setup, identity, ranks)
        lends_early = setup.prefills and all(rank.lends_early for rank in ranks)
        traits = replace(
            read_traits(config, self._cache, identity, lends_early),
            lends_cache=setup.lends_cache and self._engine.scheduler is not None,
            fetches=setup.fetches,
            token_bytes=token_bytes(setup.groups, ranks),
            checks_weights=self._engine.has_core,
            step_group=self._engine.step_group,
            readmits=self._readmits,
        )
        self._stats.traits(traits)
        return identity, traits

    def _take_new_weights(self, weights: Weights) -> None:
        self._identify(weights)
        self._stats.has_new_weights = True

    def _start_late(self, late: LateHandshake) -> None:
        self._late = None
        self._start(late.ranks)
        for request in late.requests:
            self.on_new_request(request)
            if request.is_finished():  # aborted meanwhile, and its ticket must be released
                self.request_finished_all_groups(request, ())

    def on_new_request(self, request: Request) -> None:
        if self._late:
            self._late.requests.append(request)
            return
        if not request.cache_salt and (salt := salt_in(request.request_id)):
            internals.set_salt(request, salt)
        # Next, so that no other fault can leave a lease unreleased.
        if self._decode and self._setup.decodes:
            self._decode.admit(request)
        try:
            if self._tags:
                self._tags.apply(request)
            self._setup.adapters.keep_apart(request)
            if self._lender:
                self._lender.admit(request)
            if self._prefill and self._setup.prefills:
                if requested_lease_id(request.kv_transfer_params):
                    self._erasures.admit(request)
                self._prefill.admit(request)
            if self._fetches:  # last, as the prompt may just have lost a token
                self._fetches.admit(request)
        except Exception:
            logger.exception("could not prepare request %r for a hand-over", request.request_id)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if self._late or (self._fetches and self._fetches.defers(request, num_computed_tokens)):
            return None, False
        if self._lender:
            self._lender.note_lookup(request, num_computed_tokens)
        self._deadlock.note_lookup(request.num_tokens)
        offer = self._decode.offer(request, num_computed_tokens) if self._decode else 0
        would_load = offer > 0 or self._has_siblings
        if self._admission.defers(request.request_id, request.num_tokens, would_load):
            return None, False
        return offer, offer > 0

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        # Until the step ends, any request could be a sibling's load.
        tables = blocks.get_block_ids() if num_external_tokens or self._has_siblings else ()
        self._shared_loads.allocated(request)
        if self._decode:
            self._decode.allocated(request, tables, num_external_tokens)
        if self._fetches:
            self._fetches.allocated(request, num_external_tokens)
        self._admission.allocated(request.request_id, tables, request.num_tokens)
        if not num_external_tokens and request.max_tokens > 1:
            self._streams.add(request.request_id)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        for request_id in self._shared_loads.end_step():
            self._admission.forget(request_id)
        self._admission.end_step()
        if self._prefill:
            self._prefill.step(scheduler_output)
        if self._lender:
            self._lender.step()
        if self._fetches:
            self._fetches.step()
        if self._engine.is_stopping:
            self._stats.stopping()
        self._stats.has_new_weights = False
        leases = self._prefill.take_orders() if self._prefill else []
        computes = scheduler_output.total_num_scheduled_tokens > 0
        if self._prefill and (decode := self._decode):
            is_working, now = computes or decode.is_loading, time.monotonic()
            if self._deadlock.is_over_limit(leases, decode.has_tickets, is_working, now):
                decode.give_up_tickets()
        return Orders(
            leases=leases,
            loads=self._decode.take_orders() if self._decode else [],
            erasures=self._erasures.due(scheduler_output),
            wants_handshake=self._late is not None,
            computes=computes,
            has_streams=bool(self._streams),
        )

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        reports = connector_output.kv_connector_worker_meta
        if not isinstance(reports, Reports):
            reports = Reports()
        if self._late:
            self._late.ranks |= reports.handshakes
            if self._late.is_complete():
                self._start_late(self._late)
        self._shared_loads.filter_output(connector_output)
        if reports.sent_bytes:
            self._stats.sent(reports.sent_bytes)
        if self._lender:
            self._lender.note_unpinned(reports.unpinned)
        if self._decode:
            finished = connector_output.finished_recving or ()
            loads = self._decode.finish_loads(reports.outcomes, finished)
            if self._fetches and loads:
                self._fetches.finish_loads(loads)
        # vLLM 0.22 has asked for this step's stats already, and may now go idle.
        carrier = connector_output.kv_connector_stats
        if carrier is not None and not isinstance(carrier, Stats):  # MultiConnector's
            carrier = carrier.data.get(type(self).__name__)
        if isinstance(carrier, Stats):
            carrier.aggregate(self._stats.take() or Stats())

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        for side in (self._decode, self._fetches, self._lender, self._erasures):
            if side is not None:
                side.ended(request)
        self._admission.forget(request.request_id)
        self._streams.discard(request.request_id)
        self._shared_loads.ended(request)
        prefill = self._prefill if self._setup.prefills else None
        try:
            ticket = prefill.lease(request, block_ids) if prefill else None
        except Exception:
            logger.exception("could not write a ticket for request %r", request.request_id)
            ticket = None
        return ticket is not None, ticket

    def get_kv_connector_stats(self) -> Stats | None:
        if self._worker and releases.stats_need_a_carrier():
            return Stats()
        return self._stats.take()

    # In each rank, at start-up

    def register_kv_caches(self, kv_caches: Tensors) -> None:
        check_layout(self._config, self._cache)
        siblings = Siblings(self)
        siblings.check(self._setup.decodes, self._setup.prefills)
        siblings.survive_preemptions()
        self._worker = WorkerSide(self._setup, self._config, self._cache, kv_caches, self._runtime)
        self._worker.handshake.has_siblings = siblings.exist
        self._worker.handshake.has_lmcache = siblings.have_lmcache

    def set_host_xfer_buffer_ops(self, copy_operation: CopyOp) -> None:
        self._runtime.copy = copy_operation

    def set_runtime_holder(self, holder: list[object]) -> None:
        """Take the runtime's holder. vllm-rbln 0.11.0 calls this if it exists."""
        self._runtime.holder = holder

    def finalize_kv_cache_registration(self) -> None:
        """Check that the cache is reachable. Later vllm-rbln releases call this after warm-up."""
        self._runtime.check()

    def get_handshake_metadata(self) -> Handshake | None:
        self.finalize_kv_cache_registration()
        if self._worker is None or Siblings(self).need_the_handshake():
            return None
        return self._worker.handshake

    # In each rank, each step

    def handle_preemptions(self, kv_connector_metadata: KVConnectorMetadata) -> None:
        """Begin a step, as this is its first hook. vllm-rbln 0.11.0 passes request ids instead."""
        if self._worker and isinstance(kv_connector_metadata, Orders):
            self._worker.begin_step(kv_connector_metadata)

    def bind_connector_metadata(self, connector_metadata: KVConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        # Here and not in `start_load_kv`, which vLLM 0.30 calls only after the forward pass.
        if self._worker and isinstance(connector_metadata, Orders):
            self._worker.apply(connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> "base.KVConnectorTransferResults":
        """Report the ended transfers, on vLLM 0.30 and later."""
        return self._worker.take_results() if self._worker else base.KVConnectorTransferResults()

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        """Report the ended transfers before vLLM 0.30, which asks the next hook for failures."""
        if self._worker is None:
            return set(), set()
        sent, loaded, failed = self._worker.take_ended()
        self._invalid_blocks.update(*(table for load in failed for table in load.block_ids))
        return sent, loaded

    def get_block_ids_with_load_errors(self) -> set[int]:
        blocks, self._invalid_blocks = self._invalid_blocks, set()
        return blocks

    def build_connector_worker_meta(self) -> Reports | None:
        return self._worker.take_reports() if self._worker else None

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Do nothing: loads start in `bind_connector_metadata`."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Do nothing: a request runs only once its whole load has been reported."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Do nothing: decode engines read the cache in place."""

    def wait_for_save(self) -> None:
        """Do nothing, since nothing is saved."""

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

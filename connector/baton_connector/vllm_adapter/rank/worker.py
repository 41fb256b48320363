"""The connector's side in one rank."""

import math
from collections.abc import Iterable

from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.kv_cache_interface import KVCacheConfig

from baton_connector.layout.pages import Selection
from baton_connector.ledger.leases import Open
from baton_connector.ledger.loads import Start
from baton_connector.transfer.receiver import Receiver
from baton_connector.transfer.sender import Sender
from baton_connector.vllm_adapter import releases
from baton_connector.vllm_adapter.metadata import Handshake, Orders, Reports
from baton_connector.vllm_adapter.rank.caches import Tensors, device_of, kernel_layout, open_memory
from baton_connector.vllm_adapter.rank.devices import Runtime, wait_for_forward
from baton_connector.vllm_adapter.setup import Setup
from baton_connector.wire.messages import Piece

# With nothing to compute, vLLM steps every millisecond while KV moves, and each step takes the GIL
# and a core from the transfer. Such a step waits this long for it; so may a new request.
_LINGER_SECS = 0.005
_SENDER_LINGERS = 10  # at most, in a row. Its core is what limits a transfer over a fast link


class WorkerSide:
    def __init__(
        self,
        setup: Setup,
        config: VllmConfig,
        cache: KVCacheConfig,
        tensors: Tensors,
        runtime: Runtime,
    ) -> None:
        """Record only views of the tensors: on RBLN no memory is behind them until warm-up."""
        parallel = config.parallel_config
        rank = get_tensor_model_parallel_rank() if parallel.tensor_parallel_size > 1 else 0
        stage = get_pp_group().rank_in_group if parallel.pipeline_parallel_size > 1 else 0
        memory = open_memory(config, cache, tensors, rank, setup.settings.staging_mb, runtime)
        kernel = kernel_layout(config, cache, tensors, rank)
        self._memory = memory
        # The others cross only as far as the prompt goes.
        whole = (pages.info for pages in memory.pages.values() if not pages.token_bytes)
        self._crossing_whole = [Piece(each.name, each.first_head, each.num_heads) for each in whole]
        self._rank = (stage, rank)
        self._sender = self._receiver = None
        if setup.listens:
            endpoints = setup.kv_endpoints(stage * parallel.tensor_parallel_size + rank)
            self._sender = Sender(memory, endpoints, setup.options(), setup.groups)
        if setup.decodes or setup.fetches:
            self._receiver = Receiver(memory, rank, setup.options(), setup.groups)
        # A token waits for each stage in turn, and for every data-parallel rank that steps with
        # this one. vLLM gives the independent ranks of a dense model a size of 1.
        stages, has_partners = parallel.pipeline_parallel_size, parallel.data_parallel_size > 1
        self._may_linger = not (stages > 1 or has_partners or memory.needs_pumping)
        self._stall_secs = setup.settings.copy_stall_ms / 1000 / stages
        self._idle_stall_secs = self._stall_secs if has_partners else math.inf
        self._device = device_of(tensors)
        self._step: Orders | None = None
        self._empty_steps = 0
        self._loading: dict[str, Start] = {}
        self._of_cache: set[str] = set()  # the requests of leases that vLLM does not know
        self._reports = Reports()
        self.handshake = Handshake(
            memory.layers,
            kernel,
            self._sender.info if self._sender else None,
            frozenset(pages.whole_order for pages in memory.pages.values() if pages.whole_order),
            # Only the engine's own thread reads a staged cache, and it does so after the hooks.
            lends_early=memory.needs_pumping or releases.notifies_before_writing(config),
        )

    def begin_step(self, orders: Orders) -> None:
        """Lend what the last step computed, and stop the reads of blocks that this one reuses."""
        if self._sender is None or orders is self._step:
            return
        self._step = orders
        cached = {o.request_id for o in orders.leases if isinstance(o, Open) and o.is_of_cache}
        self._of_cache |= cached
        erasing = Selection(self._crossing_whole, orders.erasures)
        must_erase = bool(orders.erasures) and self._memory.measure(erasing) > 0
        if (is_computing := self._sender.is_computing) or cached or must_erase:
            wait_for_forward(self._device)
        if is_computing or orders.leases:
            self._sender.apply(orders.leases)
        if must_erase:
            self._memory.erase(erasing)

    def apply(self, orders: Orders) -> None:
        if orders.wants_handshake:
            self._reports.handshakes[self._rank] = self.handshake
        self.begin_step(orders)
        if self._receiver:
            self._loading |= {o.request_id: o for o in orders.loads if isinstance(o, Start)}
            self._receiver.apply(orders.loads)
        self._memory.limit_stall(self._stall_secs if orders.has_streams else self._idle_stall_secs)
        self._memory.pump(ends_step=False)
        self._empty_steps = 0 if orders.computes else self._empty_steps + 1
        # Under asynchronous scheduling, one empty step can lie between two forward passes.
        if self._may_linger and self._empty_steps > 1:
            is_loading = self._receiver and self._receiver.linger(_LINGER_SECS)
            if self._sender and not is_loading:
                self._sender.linger(_LINGER_SECS, _SENDER_LINGERS)

    def take_results(self) -> "base.KVConnectorTransferResults":
        """Return `take_ended` in the form that vLLM 0.30 wants."""
        sent, loaded, failed = self.take_ended()
        return base.KVConnectorTransferResults(sent, loaded, {load.request_id for load in failed})

    def take_ended(self) -> tuple[set[str], set[str], Iterable[Start]]:
        """Return the requests that this rank has sent and loaded, and the loads that failed."""
        self._memory.pump(ends_step=True)
        sent, sent_bytes = self._sender.take_finished() if self._sender else (set(), 0)
        outcomes = self._receiver.take_finished() if self._receiver else {}
        if unpinned := sent & self._of_cache:
            self._reports.unpinned += unpinned
            self._of_cache -= unpinned
            sent -= unpinned
        self._reports.sent_bytes += sent_bytes
        self._reports.outcomes += outcomes.items()
        ended = [self._loading.pop(request_id) for request_id in outcomes]
        return sent, set(outcomes), [load for load in ended if outcomes[load.request_id].error]

    def take_reports(self) -> Reports | None:
        reports = self._reports
        if not (reports.outcomes or reports.sent_bytes or reports.handshakes or reports.unpinned):
            return None
        self._reports = Reports()
        return reports

    def close(self) -> None:
        self._memory.close()
        if self._receiver:
            self._receiver.close()
        if self._sender:
            self._sender.close()

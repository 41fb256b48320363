"""A stepped engine whose steps vllm-rbln's own scheduler chooses. Only their times are made up.

It needs the vendor's release on the path, which `bench.goodput` sees to.
"""

import functools
from collections.abc import Callable
from itertools import count
from typing import Any

from vllm import SamplingParams
from vllm.config import CacheConfig, SchedulerConfig
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm_rbln.config import RBLNConfig
from vllm_rbln.v1.core.rbln_scheduler import RBLNScheduler

from baton_proxy.simulation.engine import Costs, Leg, Loop
from tests.support.planning import FullAttentionSpec, plan_caches
from tests.support.scheduled import SHAPE, configure, model_config

_CONTEXT = 1 << 15


class VendorStepped:
    """It takes the place of `Stepped` in a `Cluster`, though it neither fetches nor dies."""

    is_dead = False

    def __init__(self, costs: Costs, loop: Loop) -> None:
        self.costs, self._loop = costs, loop
        self.loading: set[str] = set()
        self.output_tokens = self.stored_tokens = 0
        self._scheduler = _scheduler(costs)
        self._scheduler.connector = _Loader(self._load)
        self._legs: dict[str, Leg] = {}
        self._token_at: dict[str, float] = {}
        self._loaded: set[str] = set()
        self._names = map(str, count())
        self._copy_secs, self._is_stepping = 0.0, False

    def generated_tokens(self) -> int:
        return self.output_tokens

    @property
    def running(self) -> int:
        return len(self._scheduler.running)

    @property
    def waiting(self) -> list[Leg]:
        requests = self._scheduler.requests.items()
        return [self._legs[name] for name, each in requests if each.status == RequestStatus.WAITING]

    @property
    def kv_usage(self) -> float:
        return self._scheduler.kv_cache_manager.usage

    def add(self, leg: Leg) -> None:
        self._legs[name := next(self._names)] = leg
        size = self.costs.block_tokens
        ids = [block for block in leg.blocks for _ in range(size)][: leg.tokens]
        extra = {"kv_transfer_params": {"ticket": True} if leg.has_ticket else None}
        sampling = SamplingParams(max_tokens=leg.answer_tokens, extra_args=extra)
        hasher = kv_cache_utils.get_request_block_hasher(size, sha256)
        self._scheduler.add_request(Request(name, ids, sampling, None, block_hasher=hasher))
        self._wake()

    def _load(self, name: str, tokens: int) -> None:
        def end() -> None:
            self.loading.remove(name)
            self._copy_secs += tokens * self.costs.load
            self._loaded.add(name)
            self._wake()

        self.loading.add(name)
        self._loop.call_later(0.002 + tokens * self.costs.link, end)

    def _wake(self) -> None:
        if not self._is_stepping:
            self._is_stepping = True
            self._loop.call_later(0, self._step)

    def _step(self) -> None:
        costs, plan = self.costs, self._scheduler.schedule()
        for new in plan.scheduled_new_reqs:
            leg = self._legs[new.req_id]
            leg.cached_tokens = new.num_computed_tokens
            self.stored_tokens += leg.tokens - (0 if leg.has_ticket else leg.cached_tokens)
        sizes, secs = plan.num_scheduled_tokens.values(), 0.0
        if max(sizes, default=0) > 1:
            secs = costs.chunk_tokens * costs.token
        elif sizes:
            secs = costs.step + costs.stream * len(sizes)
        copy_secs = min(self._copy_secs, 0.02)
        self._copy_secs -= copy_secs
        self._loop.call_later(secs + copy_secs, self._end_step, plan)

    def _end_step(self, plan: Any) -> None:
        names, requests = list(plan.num_scheduled_tokens), self._scheduler.requests
        loaded, self._loaded = self._loaded, set()
        output = ModelRunnerOutput(
            req_ids=names,
            req_id_to_index={name: at for at, name in enumerate(names)},
            sampled_token_ids=[
                [7] * (requests[name].num_computed_tokens >= requests[name].num_tokens)
                for name in names
            ],
            kv_connector_output=KVConnectorOutput(finished_recving=loaded),
        )
        batches = self._scheduler.update_from_output(plan, output).values()
        self._emit([each for batch in batches for each in batch.outputs])
        if names or loaded:
            self._step()
        else:
            self._is_stepping = False

    def _emit(self, outputs: list[Any]) -> None:
        now = self._loop.time()
        self.output_tokens += len(outputs)
        for each in outputs:
            leg = self._legs[name := each.request_id]
            if name in self._token_at:
                leg.longest_gap = max(leg.longest_gap, now - self._token_at[name])
            else:
                leg.on_token()
            self._token_at[name] = now
            if each.finished:
                del self._legs[name], self._token_at[name]
                leg.on_end()


class _Loader:
    """A connector that only takes time. Every hook but these three does nothing."""

    def __init__(self, load: Callable[[str, int], None]) -> None:
        self._load = load

    def get_num_new_matched_tokens(self, request: Request, computed: int) -> tuple[int, bool]:
        tokens = request.num_tokens - computed if request.kv_transfer_params else 0
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Request, blocks: Any, tokens: int) -> None:
        if tokens:
            request.kv_transfer_params = None
            self._load(request.request_id, tokens)

    def request_finished(self, *_: Any) -> tuple[bool, None]:
        return False, None

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_, **__: None


@functools.cache
def _config(costs: Costs) -> tuple[Any, Any]:
    blocks = costs.cache_tokens // costs.block_tokens
    config = configure(
        model_config=model_config(dtype="float16", max_model_len=_CONTEXT),
        cache_config=CacheConfig(block_size=costs.block_tokens, num_gpu_blocks_override=blocks),
        scheduler_config=SchedulerConfig(
            max_model_len=_CONTEXT,
            is_encoder_decoder=False,
            max_num_seqs=costs.slots,
            max_num_batched_tokens=costs.chunk_tokens,
        ),
    )
    config.additional_config = RBLNConfig()
    config.scheduler_config.async_scheduling = False
    config.cache_config.num_gpu_blocks, config.cache_config.kv_cache_layout = blocks, "LBHNC"
    spec = FullAttentionSpec(**{**SHAPE, "block_size": costs.block_tokens})
    kv_cache_utils.init_none_hash(sha256)
    return config, plan_caches(config, {"model.layers.0.self_attn.attn": spec})[1]


def _scheduler(costs: Costs) -> Any:
    config, cache = _config(costs)
    outputs = StructuredOutputManager(config)
    return RBLNScheduler(config, cache, outputs, block_size=costs.block_tokens)

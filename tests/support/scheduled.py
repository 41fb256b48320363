"""vLLM's real scheduler around the real connector, with arithmetic in place of a model.

A token's "KV" is the sum of the prompt up to it. Each step checks all that a request has before it.
"""

import functools
import pickle
import time
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import (
    CacheConfig,
    KVTransferConfig,
    ModelConfig,
    SchedulerConfig,
    SpeculativeConfig,
    VllmConfig,
)
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from baton_connector.vllm_adapter import BatonConnector, worker
from tests.support.engines import MODEL

BLOCK = 128


@functools.cache
def model_config(model=MODEL, dtype="float32", **options):
    return ModelConfig(model, dtype=dtype, max_model_len=1024, skip_tokenizer_init=True, **options)


class ScheduledEngine:
    def __init__(
        self,
        role,
        blocks=64,
        policy="fcfs",
        drafts=0,
        on_failure="recompute",
        model=None,
        **settings,
    ):
        ngram = {"method": "ngram", "num_speculative_tokens": drafts, "prompt_lookup_max": 3}
        config = VllmConfig(
            model_config=model or model_config(),
            cache_config=CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
            scheduler_config=SchedulerConfig(
                max_model_len=1024, is_encoder_decoder=False, max_num_seqs=16, policy=policy
            ),
            speculative_config=SpeculativeConfig(**ngram) if drafts else None,
            kv_transfer_config=KVTransferConfig(
                kv_connector="BatonConnector",
                kv_connector_module_path="baton_connector.vllm_adapter",
                kv_role=role,
                kv_load_failure_policy=on_failure,
                kv_connector_extra_config={"lease_secs": 600, **settings},
            ),
        )
        config.cache_config.num_gpu_blocks = blocks
        spec = FullAttentionSpec(
            block_size=BLOCK, num_kv_heads=1, head_size=32, dtype=torch.float32
        )
        cache = KVCacheConfig(blocks, [], [KVCacheGroupSpec(["layer"], spec)])
        self._kv = torch.zeros(blocks, 1, BLOCK, 64)
        self._rank = BatonConnector(config, KVConnectorRole.WORKER, cache)
        with mock.patch.object(worker, "get_tensor_model_parallel_rank", lambda: 0):
            self._rank.register_kv_caches({"layer": self._kv})
        init_none_hash(sha256)
        self.scheduler = Scheduler(
            config, cache, StructuredOutputManager(config), block_size=BLOCK, log_stats=True
        )
        handshake = {(0, 0): self._rank.get_handshake_metadata()}
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(handshake)
        self.endings, self.recomputes, self.transfers, self.preemptions = {}, [], 0, 0

    def add(self, request_id, prompt, params, max_tokens=1, priority=0):
        sampling = SamplingParams(max_tokens=max_tokens, extra_args={"kv_transfer_params": params})
        hasher = get_request_block_hasher(BLOCK, sha256)
        self.scheduler.add_request(
            Request(
                request_id, list(prompt), sampling, None, priority=priority, block_hasher=hasher
            )
        )

    def abort(self, request_id):
        self.scheduler.finish_requests(request_id, RequestStatus.FINISHED_ABORTED)

    def ticket(self, prompt):
        request_id = f"prefill-{len(self.endings)}"
        self.add(request_id, prompt, {"do_remote_decode": True})
        while request_id not in self.endings:
            self.step()
        return self.endings[request_id].kv_transfer_params

    def step(self):
        if not self.scheduler.has_requests():
            return
        plan = self.scheduler.schedule()
        self.preemptions += len(plan.preempted_req_ids or ())
        self._rank.bind_connector_metadata(pickle.loads(pickle.dumps(plan.kv_connector_metadata)))
        sampled = [self._run(*scheduled) for scheduled in plan.num_scheduled_tokens.items()]
        results = self._rank.get_transfer_results(plan.finished_req_ids)
        reports = KVConnectorOutput(
            **vars(results), kv_connector_worker_meta=self._rank.build_connector_worker_meta()
        )
        ids = list(plan.num_scheduled_tokens)
        output = ModelRunnerOutput(
            ids,
            {request_id: index for index, request_id in enumerate(ids)},
            sampled,
            kv_connector_output=pickle.loads(pickle.dumps(reports)),
        )
        for outputs in self.scheduler.update_from_output(plan, output).values():
            self.endings |= {o.request_id: o for o in outputs.outputs if o.finished}
            stats = (outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats) or {}
            self.recomputes += stats.get("recomputes", [])
            self.transfers += len(stats.get("transfer_secs", []))

    def close(self):
        self._rank.shutdown()
        self.scheduler.connector.shutdown()

    def _run(self, request_id, num_tokens):
        request = self.scheduler.requests[request_id]
        start = request.num_computed_tokens - num_tokens
        stop = min(request.num_computed_tokens, request.num_tokens)  # less any padding for drafts
        values = torch.tensor(request.all_token_ids[:stop], dtype=torch.float32).cumsum(0)
        (block_ids,) = self.scheduler.kv_cache_manager.get_block_ids(request_id)
        places = torch.arange(stop)
        blocks, slots = torch.tensor(block_ids)[places // BLOCK], places % BLOCK
        assert torch.equal(self._kv[blocks[:start], 0, slots[:start], 0], values[:start]), (
            "wrong KV"
        )
        self._kv[blocks[start:], 0, slots[start:], 0] = values[start:]
        return [7] if stop == request.num_tokens else []


def run_until_idle(*engines):
    """Step until no request and no lease is left, and check that every block is back."""
    deadline = time.monotonic() + 30
    while any(engine.scheduler.has_requests() for engine in engines):
        assert time.monotonic() < deadline, [list(e.scheduler.requests) for e in engines]
        for engine in engines:
            engine.step()
        time.sleep(0.001)
    assert [engine.scheduler.kv_cache_manager.usage for engine in engines] == [0] * len(engines)

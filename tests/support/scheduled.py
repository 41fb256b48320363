"""vLLM's real scheduler, cache planner and step hooks around the real connector.

Arithmetic stands in for the model. This runs on every release of vLLM that Baton supports.
"""

import copy
import functools
import importlib.util
import inspect
import pickle
import random
import time
import uuid
from collections import defaultdict, deque
from contextlib import nullcontext
from unittest import mock

import msgspec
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
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from baton_connector.vllm_adapter import internals
from baton_connector.vllm_adapter.releases import can_recompute
from baton_connector.wire.traits import Traits
from tests.support import arithmetic
from tests.support.engines import MODEL
from tests.support.planning import FullAttentionSpec, plan_caches

try:
    from vllm.v1.worker import kv_connector_model_runner_mixin as mixin
except ImportError:  # since 0.34 there is only model runner V2
    mixin = None

BLOCK = 128
CONTEXT = 1024
USUAL_POLICY = "recompute" if can_recompute() else "fail"  # as `baton engine` chooses
SHAPE = {"block_size": BLOCK, "num_kv_heads": 3, "head_size": 32, "dtype": torch.float16}
_SAMPLED = 7


@functools.cache
def model_config(model=MODEL, dtype="float32", max_model_len=CONTEXT, **options):
    return ModelConfig(
        model, dtype=dtype, max_model_len=max_model_len, skip_tokenizer_init=True, **options
    )


def prompt(first, length):
    return [first, *[5] * (length - 1)]


def unique(name):
    """As vLLM's request ids are. LMCache's server needs that, across all of its engines."""
    return f"{name}-{uuid.uuid4().hex[:8]}"


def accepted(function, **arguments):
    """Those that this release's function takes."""
    names = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in names}


def configure(**parts):
    # Newer releases want Triton on a CPU, for kernels that nothing here runs.
    with mock.patch("vllm.triton_utils.HAS_TRITON", True) if mixin is None else nullcontext():
        return VllmConfig(**parts)


class ScheduledEngine:
    chunk_tokens, slots = 2048, 16
    has_runner_v2 = mixin is None
    layout = "LBHNC"

    def __init__(
        self,
        role,
        blocks=64,
        policy="fcfs",
        drafts=0,
        on_failure=USUAL_POLICY,
        model=None,
        specs=None,
        prefix_caching=True,
        before=(),
        after=(),
        is_async=False,
        chunk_tokens=None,
        replica=None,
        **settings,
    ):
        """`before` and `after` are entries for other children of `MultiConnector`.

        `replica` is the engine's number among data-parallel ranks, and how many those are.
        """
        self.steps_in_flight, self.chunk_tokens = 1 + is_async, chunk_tokens or self.chunk_tokens
        transfer = {
            "kv_connector": "BatonConnector",
            "kv_connector_module_path": "baton_connector.vllm_adapter",
            "kv_role": role,
            "kv_load_failure_policy": on_failure,
            "kv_connector_extra_config": {"lease_secs": 600, **settings},
        }
        if before or after:
            transfer = {
                "kv_connector": "MultiConnector",
                "kv_role": role,
                "kv_load_failure_policy": on_failure,
                "kv_connector_extra_config": {
                    "connectors": copy.deepcopy([*before, transfer, *after])
                },
            }
        specs = specs or [FullAttentionSpec(**SHAPE)]
        self.specs = {f"model.layers.{n}.self_attn.attn": spec for n, spec in enumerate(specs)}
        self._block_size, model = specs[0].block_size, model or model_config()
        ngram = {"method": "ngram", "num_speculative_tokens": drafts, "prompt_lookup_max": 3}
        self.config = config = configure(
            model_config=model,
            cache_config=CacheConfig(
                block_size=self._block_size,
                enable_prefix_caching=prefix_caching,
                num_gpu_blocks_override=blocks,
            ),
            scheduler_config=SchedulerConfig(
                max_model_len=model.max_model_len,
                is_encoder_decoder=False,
                max_num_seqs=self.slots,
                max_num_batched_tokens=self.chunk_tokens,
                policy=policy,
            ),
            speculative_config=SpeculativeConfig(**ngram) if drafts else None,
            kv_transfer_config=KVTransferConfig(**transfer),
        )
        config.cache_config.num_gpu_blocks = blocks
        config.cache_config.kv_cache_layout = self.layout
        if replica is not None:  # as vLLM's core sets them for a mixture of experts
            parallel = config.parallel_config
            parallel.data_parallel_index, parallel.data_parallel_size = replica
        schedulers_cache = self._start_ranks()
        kv_cache_utils.init_none_hash(sha256)
        self.scheduler = self._scheduler_class()(
            config,
            schedulers_cache,
            StructuredOutputManager(config),
            block_size=max(spec.block_size for spec in specs),
            **accepted(Scheduler, log_stats=True, collect_stats=True),
        )
        self._shake_hands(self.rank.get_handshake_metadata())
        self._in_flight = deque()
        self.endings, self.recomputes, self.transfers, self.preemptions = {}, [], 0, 0
        self.received_bytes = self.sent_bytes = self.computed = 0
        self.early_bytes = self.early_loads = 0
        self.control, self.before_forward = None, lambda: None
        self.told = defaultdict(list)  # all of its connector's stats

    def add(self, request_id, prompt, params, max_tokens=1, priority=0, logprobs=None, **inputs):
        extra = {"kv_transfer_params": params}
        sampling = SamplingParams(max_tokens=max_tokens, prompt_logprobs=logprobs, extra_args=extra)
        hasher = kv_cache_utils.get_request_block_hasher(self._block_size, sha256)
        inputs |= {"priority": priority, "block_hasher": hasher}
        self.scheduler.add_request(Request(request_id, list(prompt), sampling, None, **inputs))

    def abort(self, request_id):
        self.scheduler.finish_requests(request_id, RequestStatus.FINISHED_ABORTED)

    def preempt_last(self):
        """As the scheduler does to the last running request when it lacks a block."""
        if (scheduler := self.scheduler).running:
            drops = getattr(scheduler, "requires_kv_delivery", False)
            more = accepted(scheduler._preempt_request, drop_stale_output=drops)
            scheduler._preempt_request(scheduler.running.pop(), time.monotonic(), **more)
            getattr(scheduler, "prev_step_scheduled_req_ids", set()).clear()  # as a reset does

    def readers(self):
        """The leases that its rank serves reads under."""
        ranks = internals.children(self.rank) or [self.rank]
        (sender,) = (rank._worker._sender for rank in ranks if hasattr(rank, "_worker"))
        return [hold.lease for hold in [*sender._holds._reading.values()]] if sender else []

    def ticket(self, prompt):
        request_id = unique("prefill")
        self.add(request_id, prompt, {"do_remote_decode": True})
        while request_id not in self.endings:
            self.step()
        return self.endings[request_id].kv_transfer_params

    def is_idle(self):
        return not self.scheduler.has_requests() and not self._in_flight

    def step(self):
        if is_busy := self.scheduler.has_requests():
            plan = self.scheduler.schedule()
            self._in_flight.append((plan, self._execute(plan)))
        if self._in_flight and (len(self._in_flight) == self.steps_in_flight or not is_busy):
            for outputs in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
                self.endings |= {o.request_id: o for o in outputs.outputs if o.finished}
                stats = outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats
                stats = (stats or {}).get("BatonConnector", stats or {})
                stats = getattr(stats, "data", stats)  # a child's, before vLLM 0.30
                for name, values in stats.items():
                    self.told[name] += values if isinstance(values, list) else []  # or a sibling's
                for text in stats.get("traits", []):
                    self.traits = msgspec.json.decode(text, type=Traits)
                self.recomputes += stats.get("recomputes", [])
                self.transfers += len(stats.get("transfer_secs", []))
                self.received_bytes += sum(stats.get("received_bytes", []))
                self.early_bytes += sum(stats.get("early_bytes", []))
                self.early_loads += len(stats.get("early_bytes", []))
                (self.control,) = stats.get("controls", [self.control])
                self.sent_bytes += sum(stats.get("sent_bytes", []))

    def close(self):
        kv_transfer_state._KV_CONNECTOR_AGENT = None
        self.rank.shutdown()
        self.scheduler.connector.shutdown()

    def _start_ranks(self):
        """Return the scheduler's configuration of the cache."""
        cache, schedulers_cache = plan_caches(self.config, self.specs)
        self.layers = self._start_rank(cache)
        return schedulers_cache

    def _start_rank(self, cache):
        connector = KVConnectorFactory.get_connector_class(self.config.kv_transfer_config)
        self.rank = kv_transfer_state._KV_CONNECTOR_AGENT = connector(
            self.config, KVConnectorRole.WORKER, cache
        )
        try:
            views = self._allocate(cache)
        except ValueError:
            self.rank.shutdown()
            raise
        return [
            self._layer(number, self.specs[name], views[name])
            for number, group in enumerate(cache.kv_cache_groups)
            for name in group.layer_names
        ]

    def _allocate(self, cache):
        """Register the tensors, and return a view of each as [blocks, tokens, ...]."""
        if not importlib.util.find_spec("vllm.v1.kv_cache_layout"):  # the CPU's, before 0.29
            shape = (2, cache.num_blocks, SHAPE["num_kv_heads"], BLOCK, SHAPE["head_size"])
            tensors = {name: torch.zeros(shape, dtype=SHAPE["dtype"]) for name in self.specs}
            self.rank.register_kv_caches(tensors)
            return {name: tensor.permute(1, 3, 0, 2, 4) for name, tensor in tensors.items()}
        from vllm.v1.kv_cache_layout import KVCacheLayout
        from vllm.v1.worker.utils import allocate_kv_cache

        tensors = allocate_kv_cache(cache, torch.device("cpu"), KVCacheLayout[self.layout])
        if self.has_runner_v2:
            from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

            more = accepted(ActiveKVConnector, kv_cache_config=cache, output_copy_stream=None)
            self._runner = ActiveKVConnector(self.config, kv_caches_dict=tensors, **more)
        else:
            self.rank.register_kv_caches(tensors)
        return {name: tensor.transpose(1, 2) for name, tensor in tensors.items()}

    def _layer(self, group, spec, view):
        if hasattr(spec, "shapes"):
            return arithmetic.Layer(group, view.view(torch.float16), is_state=True)
        spans = (getattr(spec, name, 0) or 0 for name in ("sliding_window", "attention_chunk_size"))
        return arithmetic.Layer(group, view, *spans)

    def _scheduler_class(self):
        return AsyncScheduler if self.steps_in_flight > 1 else Scheduler

    def _shake_hands(self, handshake):
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): handshake})

    def _hooks(self, plan):
        self.rank.handle_preemptions(plan.kv_connector_metadata)
        return mixin.KVConnectorModelRunnerMixin.maybe_get_kv_connector_output(plan)

    def _forward(self, plan):
        """Run the step between a model runner's calls to the connector."""
        if not self.has_runner_v2:
            no_context = mock.patch.object(mixin, "get_forward_context", lambda: None)
            with no_context, self._hooks(plan) as reports:
                return self._run_all(plan), reports
        if hasattr(self._runner, "handle_preemptions"):  # since 0.36
            self._runner.handle_preemptions(plan)
        if not plan.total_num_scheduled_tokens:
            return [], self._runner.no_forward(plan).kv_connector_output
        self._runner.pre_forward(plan)
        sampled = self._run_all(plan)
        return sampled, self._runner.post_forward(plan.finished_req_ids)

    def _run_all(self, plan):
        self.before_forward()
        return [self._run(*scheduled) for scheduled in plan.num_scheduled_tokens.items()]

    def _execute(self, plan):
        self.preemptions += len(plan.preempted_req_ids or ())
        plan.kv_connector_metadata = pickle.loads(pickle.dumps(plan.kv_connector_metadata))
        kv_transfer_state._KV_CONNECTOR_AGENT = self.rank
        sampled, reports = self._forward(plan)
        ids = list(plan.num_scheduled_tokens)
        places = {request_id: index for index, request_id in enumerate(ids)}
        return ModelRunnerOutput(
            req_ids=ids,
            sampled_token_ids=sampled,
            **accepted(ModelRunnerOutput, req_id_to_index=places),
            kv_connector_output=pickle.loads(pickle.dumps(reports)),
        )

    def _run(self, request_id, num_tokens):
        request = self.scheduler.requests[request_id]
        self.computed += num_tokens
        # Tokens that are still in flight count; padding for drafts does not.
        token_ids = [*request.all_token_ids, *[_SAMPLED] * request.num_output_placeholders]
        start, stop = request.num_computed_tokens - num_tokens, request.num_computed_tokens
        tables = self.scheduler.kv_cache_manager.get_block_ids(request_id)
        for lease in (lease for lease in self.readers() if lease.request_id != request_id):
            # A stream that moves goes on in the block that its lease ends in, behind that end.
            is_behind = lease.is_of_cache and start >= lease.num_tokens
            first = max(start, is_behind * (lease.num_tokens + self._block_size - 1))
            written = {block for table in tables for block in table[first // self._block_size :]}
            assert not written & (set().union(*lease.block_ids) - {0}), "it writes under a reader"
        arithmetic.forward(self.layers, tables, token_ids[:stop], start)
        return [_SAMPLED] if stop >= request.num_tokens else []


def run_until_idle(*engines):
    """Step until no request and no lease is left, and check that every block is back."""
    deadline = time.monotonic() + 60
    while not all(engine.is_idle() for engine in engines):
        assert time.monotonic() < deadline, [
            (r.request_id, r.status.name, r.num_computed_tokens, r.num_tokens)
            for engine in engines
            for r in engine.scheduler.requests.values()
        ]
        for engine in engines:
            engine.step()
        time.sleep(0.001)
    assert [engine.scheduler.kv_cache_manager.usage for engine in engines] == [0] * len(engines)


def hand_over(prefill, decode, tokens, max_tokens=3):
    """Run one request through both engines, and return the bytes that crossed."""
    request_id, before = f"decode-{len(decode.endings)}", decode.received_bytes
    decode.add(request_id, tokens, prefill.ticket(tokens), max_tokens)
    run_until_idle(prefill, decode)
    assert request_id in decode.endings
    return decode.received_bytes - before


def assert_nothing_else_crosses(prefill, decode, length):
    """Fill the prefill engine's cache with what looks like an earlier request's KV."""
    earlier = -7  # no token's
    for layer in prefill.layers:
        layer.kv.fill_(earlier)
    assert hand_over(prefill, decode, prompt(1, length)) > 0
    assert not any((layer.kv == earlier).any() for layer in decode.layers)


def random_traffic(prefill, decode, seed, lengths, count=60):
    """Requests that share prefixes, tickets that are used twice, and aborts on both sides."""
    chance, aborted = random.Random(seed), set()
    for number in range(count):
        tokens = prompt(chance.randrange(12), chance.choice(lengths))
        if chance.random() < 0.1:
            prefill.add(f"left-{number}", tokens, {"do_remote_decode": True}, max_tokens=9)
            prefill.step()
            prefill.abort(f"left-{number}")
        ticket = prefill.ticket(tokens)
        for copy_name in "ab"[: chance.choice([1, 1, 1, 2])]:
            limit, priority = chance.randint(1, 12), chance.randrange(3)
            decode.add(f"{number}{copy_name}", tokens, ticket, limit, priority)
        if chance.random() < 0.2:  # it finds whatever earlier loads have left in the prefix cache
            decode.add(f"whole-{number}", tokens, None, priority=2)
        for _ in range(chance.randrange(8)):
            prefill.step()
            decode.step()
            if chance.random() < 0.1 and decode.scheduler.requests:
                aborted.add(victim := chance.choice(list(decode.scheduler.requests)))
                decode.abort(victim)
    # A prefill that ended before its abort came has a lease that nobody will claim.
    for request_id, ending in prefill.endings.items():
        if request_id.startswith("left-") and ending.kv_transfer_params:
            decode.add(request_id, [0], ending.kv_transfer_params)
            decode.abort(request_id)  # as vLLM does with a request that it rejects
    run_until_idle(prefill, decode)
    assert {f"{number}a" for number in range(count)} <= aborted | set(decode.endings)
    assert decode.transfers > count // 6
    assert set(decode.recomputes) <= {"lease_gone", "cut"}  # from the tickets that were used twice


def both_ways(pair, seed, texts, lengths, count=30):
    """Each of two engines reads some prompts for the other, and runs some whole.

    A slow machine lets short leases expire, so it goes on until each engine has loaded some KV.
    """
    chance = random.Random(seed)
    for _ in range(5):
        _round_both_ways(pair, chance, texts, lengths, count)
        if all(one.transfers for one in pair):
            break
    assert all(one.transfers for one in pair)


def _round_both_ways(pair, chance, texts, lengths, count):
    readings, answers = {}, {}

    def step():
        for one, other in (pair, pair[::-1]):
            one.step()
            for name in readings.keys() & one.endings.keys():
                answers[answer := unique("answer")] = other
                other.add(answer, readings.pop(name), one.endings[name].kv_transfer_params, 5)
        time.sleep(0.001)

    for _ in range(count):
        one, tokens = chance.choice(pair), chance.choice(texts)[: chance.choice(lengths)]
        if chance.random() < 0.3:
            answers[name := unique("whole")] = one
            one.add(name, tokens, None, 5)
        else:
            readings[name := unique("reading")] = tokens
            one.add(name, tokens, {"do_remote_decode": True})
        for _ in range(chance.randrange(12)):
            step()
    deadline = time.monotonic() + 60
    while readings:
        assert time.monotonic() < deadline, "the schedulers are stuck"
        step()
    run_until_idle(*pair)
    assert all(str(one.endings[name].finish_reason) == "length" for name, one in answers.items())

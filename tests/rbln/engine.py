"""The vendor's real scheduler, allocation code and step hooks around the real connector, on CPU."""

import contextlib
import dataclasses
import importlib
import itertools
import threading
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core import kv_cache_utils
from vllm.v1.kv_cache_interface import FullAttentionSpec, MLAAttentionSpec, get_kv_quant_mode
from vllm.v1.outputs import ModelRunnerOutput
from vllm_rbln.v1.attention.backends.flash_attention import __name__ as ATTENTION
from vllm_rbln.v1.core import rbln_scheduler
from vllm_rbln.v1.kv_cache import RBLNSlidingWindowSpec
from vllm_rbln.v1.worker import rbln_model_runner

from baton_connector.vllm_adapter.rank import worker
from tests.support import arithmetic
from tests.support.scheduled import ScheduledEngine, mixin, model_config

RELEASE = metadata.version("vllm-rbln")
IS_0_12, IS_0_11_0 = RELEASE.startswith("0.12."), RELEASE == "0.11.0"
BLOCK = 1024
SHAPE = {"block_size": BLOCK, "num_kv_heads": 3, "head_size": 32, "dtype": torch.float16}
FULL = FullAttentionSpec(**SHAPE)
MLA = MLAAttentionSpec(**{**SHAPE, "num_kv_heads": 1, "head_size": 96})


class Runtime:
    """The rebel runtime's KV calls, over tensors that the connector cannot see."""

    def __init__(self, caches):
        self.caches = {name: torch.rand(t.shape).to(t.dtype) for name, t in caches.items()}

    def _fetch_kv_cache(self, host, block, start, count, name):
        self._block(host, block, start, count).copy_(self._own(host, block, start, count, name))

    def _update_kv_cache(self, host, block, start, count, name):
        self._own(host, block, start, count, name).copy_(self._block(host, block, start, count))

    def _copy_kv_cache(self, source, target, count):
        for cache in self.caches.values():
            self._block(cache, target, 0, count).copy_(self._block(cache, source, 0, count))

    def _own(self, host, block, start, count, name):
        assert threading.current_thread() is threading.main_thread()
        assert (host.shape, host.dtype) == (self.caches[name].shape, torch.float16)
        assert host.data_ptr() % 4096 == 0
        return self._block(self.caches[name], block, start, count)

    def _block(self, cache, block, start, count):
        return cache.select(int(cache.dim() == 6), block)[..., start : start + count, :]


class Attention(AttentionLayerBase):
    """All that the allocation code asks of a layer."""

    attn_type = "decoder"
    layer_index = 0

    def __init__(self, spec):
        self.spec = spec

    def get_attn_backend(self):
        is_mla = isinstance(self.spec, MLAAttentionSpec)
        module = importlib.import_module(
            ATTENTION.replace("flash_attention", "mla.flashattn_mla") if is_mla else ATTENTION
        )
        (backend,) = (v for k, v in vars(module).items() if k[:4] + k[-7:] == "RBLNBackend")
        return backend

    def get_kv_cache_spec(self, vllm_config):
        return self.spec


def _device_tensors(is_on):
    """A constant until 0.12.0, and a function since."""
    switches = {"USE_DEVICE_TENSOR": is_on, "use_device_tensor": lambda: is_on}
    return mock.patch.multiple(rbln_model_runner, create=True, **switches)


class VendorEngine(ScheduledEngine):
    chunk_tokens, context = 128, 4096

    def __init__(self, role, specs=(FULL, FULL), meta=False, keys_first=False, **options):
        self._meta, self._keys_first = meta, keys_first
        model = model_config(dtype="float16", max_model_len=self.context)
        with self._variables():
            super().__init__(role, specs=list(specs), model=model, **options)

    def _variables(self):
        is_real = str(int(not self._meta))
        return mock.patch.dict("os.environ", VLLM_RBLN_USE_DEVICE_TENSOR=is_real)

    def _allocate(self, cache):
        config = self.config
        if IS_0_12:
            from vllm_rbln.config import RBLNConfig

            config.additional_config = RBLNConfig(use_custom_kernel=self._keys_first)
        config.scheduler_config.async_scheduling = self.steps_in_flight > 1
        names = {name for group in cache.kv_cache_groups for name in group.layer_names}
        layers = {name: Attention(spec) for name, spec in self.specs.items() if name in names}
        config.compilation_config.static_forward_context.update(layers)
        # Its constructor would open an NPU, so it is given what that would have set.
        self.runner = runner = object.__new__(rbln_model_runner.RBLNModelRunner)
        vars(runner).update(
            {name: value for name, value in vars(config).items() if name.endswith("_config")},
            vllm_config=config,
            rbln_config=config.additional_config,
            model_config=SimpleNamespace(
                enforce_eager=False,
                hf_config=config.model_config.hf_config,
                hf_text_config=config.model_config.hf_text_config,
                use_mla=MLA in self.specs.values(),
            ),
            device=torch.device("cpu"),
            attn_groups=[],
            kv_caches=[],
            runner_only_attn_layers=set(),
            kv_sharing_fast_prefill_eligible_layers=set(),
            shared_kv_cache_layers={},
            cross_layers_kv_cache=None,
            runtime_holder=[],
            compile_context=mock.Mock(),
            dcp_world_size=1,
            # These two prepare a forward pass, and do not touch the cache.
            initialize_metadata_builders=mock.Mock(),
            may_reinitialize_input_batch=mock.Mock(),
        )
        with set_current_vllm_config(config), _device_tensors(not self._meta):
            runner.initialize_kv_cache(cache)
            if IS_0_12:
                runner.register_kv_caches_with_connector()
        self.tensors = {name: layer.kv_cache for name, layer in layers.items()}
        if self._meta:
            runner.runtime_holder.append(Runtime(self.tensors))  # as compiling does
            self.tensors = runner.runtime_holder[0].caches
        for tensor in self.tensors.values():
            tensor.uniform_() if tensor.is_floating_point() else tensor.random_()
        return self.tensors

    def _layer(self, group, spec, tensor):
        if tensor.dim() == 3:
            return arithmetic.Layer(group, tensor)
        blocks_first = tensor if IS_0_12 and not self._keys_first else tensor.transpose(0, 1)
        view = blocks_first.movedim(4, 1)
        if isinstance(spec, RBLNSlidingWindowSpec):  # it shifts within its first kernel block
            return arithmetic.Layer(group, view[:: BLOCK // spec.sliding_window], is_state=True)
        return super()._layer(group, spec, view)

    def _scheduler_class(self):
        is_async = self.config.scheduler_config.async_scheduling
        name = "RBLNAsyncScheduler" if is_async else "RBLNScheduler"
        return getattr(rbln_scheduler, name)

    def _shake_hands(self, handshake):
        if IS_0_11_0:
            self.scheduler.connector.set_xfer_handshake_metadata({0: handshake})
        else:
            super()._shake_hands(handshake)

    def _hooks(self, plan):
        self.rank.handle_preemptions(
            plan.preempted_req_ids if IS_0_11_0 else plan.kv_connector_metadata
        )
        if plan.kv_cache_copy_ops:  # sub-block prefix hits
            with self._variables(), _device_tensors(True):
                self.runner._process_kv_cache_copy_ops(plan.kv_cache_copy_ops)
        return self.runner.maybe_get_kv_connector_output(plan)


class ReferenceEngine(VendorEngine):
    """The sizes of the vendor's reference deployment, with a rank for each pipeline stage."""

    chunk_tokens, context, slots = 512, 3 * 4096, 4

    def __init__(self, stages=1, kv_dtype="fp8", blocks=16, **options):
        self._num_stages, self._kv_dtype = stages, kv_dtype
        dtype = torch.float16 if kv_dtype == "auto" else torch.uint8
        mode = get_kv_quant_mode(kv_dtype)
        spec = dataclasses.replace(FULL, block_size=4096, dtype=dtype, kv_quant_mode=mode)
        with mock.patch.dict("os.environ", VLLM_ALLOW_LONG_MAX_MODEL_LEN="1"):
            super().__init__("kv_both", [spec] * 6, blocks=blocks, **options)

    def readers(self):
        return [lease for _ in self._each_stage() for lease in VendorEngine.readers(self)]

    def close(self):
        for _ in self._each_stage():
            super().close()

    def _each_stage(self):
        for self.rank, self.runner in self.stages:  # noqa: B020
            kv_transfer_state._KV_CONNECTOR_AGENT = self.rank
            yield self.rank

    def _start_ranks(self):
        config, count, specs = self.config, self._num_stages, list(self.specs.items())
        config.cache_config.cache_dtype = self._kv_dtype
        config.parallel_config.pipeline_parallel_size = config.parallel_config.world_size = count
        edges = [stage * len(specs) // count for stage in range(count + 1)]
        shares = [dict(specs[start:stop]) for start, stop in itertools.pairwise(edges)]
        caches = kv_cache_utils.get_kv_cache_configs(config, shares, [1 << 30] * count)
        self.stages, self.layers = [], []
        for stage, cache in enumerate(caches):
            config.compilation_config.static_forward_context.clear()
            group = mock.Mock(return_value=SimpleNamespace(rank_in_group=stage))
            with mock.patch.object(worker, "get_pp_group", group):
                self.layers += self._start_rank(cache)
            self.stages.append((self.rank, self.runner))
        self.steps_in_flight = max(count, self.steps_in_flight)
        self._aggregator = KVOutputAggregator(count)
        return kv_cache_utils.generate_scheduler_kv_cache_config(caches)

    def _shake_hands(self, _):
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {(n, 0): rank.get_handshake_metadata() for n, rank in enumerate(self._each_stage())}
        )

    def _forward(self, plan):
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(mixin, "get_forward_context", lambda: None))
            reports = [stack.enter_context(self._hooks(plan)) for _ in self._each_stage()]
            sampled = self._run_all(plan)
        outputs = [ModelRunnerOutput([], {}, kv_connector_output=each) for each in reports]
        return sampled, self._aggregator.aggregate(outputs).kv_connector_output

"""What a GPU engine does differently, under vLLM's real code but with its tensors on the CPU."""

import gc
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import AttentionConfig, KVTransferConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec

from baton_connector.layout.groups import Group, Kind
from baton_connector.memory.pool import Pool, Run, pool_bytes
from baton_connector.vllm_adapter.rank import caches
from baton_connector.vllm_adapter.rank.devices import GatheringDevice
from baton_connector.vllm_adapter.rank.geometry import Layer, describe
from baton_connector.vllm_adapter.rank.layouts import check_layout
from tests.connector.adapter.test_scheduling import LENGTHS, MODELS
from tests.support.scheduled import (
    SHAPE,
    ScheduledEngine,
    assert_nothing_else_crosses,
    model_config,
    random_traffic,
)


def configured(backend=None, model=None):
    transfer = KVTransferConfig(kv_connector="BatonConnector", kv_role="kv_both")
    transfer.kv_connector_module_path = "baton_connector.vllm_adapter"
    config = VllmConfig(model_config(), kv_transfer_config=transfer)
    config.attention_config = AttentionConfig(backend=backend)
    config.model_config = model or config.model_config
    return config


def resolved(config, backend=Backend.TRITON_ATTN):
    supported = [layout.name for layout in get_supported_kv_cache_layouts([backend.get_class()])]
    return resolve_kv_cache_layout(config, [supported]).name


@pytest.mark.parametrize("named", [None, Backend.TRITON_ATTN])
def test_a_gpus_general_back_end_keeps_each_head_together(named):
    assert resolved(configured(named)) == "LBHNC"


def test_a_back_end_that_cannot_or_may_not_follow_keeps_vllms_default():
    assert resolved(configured(), Backend.FLEX_ATTENTION) == "LBNHC"
    with mock.patch.object(Backend, "get_class", return_value=silent()):
        assert resolved(configured(Backend.CUSTOM)) == "LBNHC"


@pytest.mark.parametrize(
    ("name", "value"), [("use_mla", True), ("architecture", "MiniMaxM3SparseForCausalLM")]
)
def test_mla_and_models_with_their_own_kernels_are_not_asked(name, value):
    config = configured()
    with mock.patch.object(type(config.model_config), name, value):
        assert resolved(config) == "LBNHC"


def test_a_vendors_platform_is_not_asked():
    config = configured()
    with mock.patch.object(current_platform, "is_out_of_tree", return_value=True):
        assert resolved(config) == "LBNHC"


def test_a_silent_back_end_that_vllm_chose_itself_stops_the_engine(monkeypatch):
    config, group = configured(), KVCacheGroupSpec(["a"], FullAttentionSpec(**SHAPE))
    cache = replace(KVCacheConfig(4, [], [group]), kv_cache_layout=resolved(config))
    layer = SimpleNamespace(get_attn_backend=Backend.TRITON_ATTN.get_class)
    config.compilation_config.static_forward_context["a"] = layer
    check_layout(config, cache)
    layer.get_attn_backend = silent
    with pytest.raises(ValueError, match=r"SILENT of a .* VLLM_KV_CACHE_LAYOUT=LBNHC"):
        check_layout(config, cache)
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "HND")  # the operator's own choice
    check_layout(config, cache)


def silent():
    methods = {"supported_kv_cache_layouts": lambda: None, "get_name": lambda: "SILENT"}
    return type("SilentBackend", (), methods)


@pytest.mark.parametrize("heads", [8, 16])  # 16 is the block size too
def test_heads_cross_from_an_older_gpu_cache_only_if_they_lie_together(heads):
    layer = Layer("a", 0, 16, range(heads))
    tokens_first = torch.empty(2, 9, 16, heads, 128, dtype=torch.float16, device="meta")
    heads_first = torch.empty_like(tokens_first.transpose(2, 3).contiguous()).transpose(2, 3)
    assert describe(layer, tokens_first, 9, 0).whole_order
    pages = describe(layer, heads_first, 9, 0)
    assert (pages.whole_order, pages.info.num_heads, pages.head_stride) == ("", heads, 16 * 256)


def test_an_h100s_defaults_take_half_a_gib_of_host_memory():
    tensor = torch.empty(9, 8, 16, 256, dtype=torch.bfloat16, device="meta")
    layers = [describe(Layer(str(n), 0, 16, range(8)), tensor, 9, 0) for n in range(32)]
    assert pool_bytes(8192, [Group(Kind.FULL, 16)], layers) == 512 << 20


def device_and_pool(head_bytes):
    tensor = torch.randint(256, (300, 1, 1, head_bytes), dtype=torch.uint8)
    pages = describe(Layer("a", 0, 1, range(1)), tensor, 300, 0)
    return GatheringDevice([(pages, tensor)]), Pool(32 << 20), tensor


@pytest.mark.parametrize("page_bytes", [1 << 16, 5000])
def test_small_pages_are_gathered_and_each_stretch_of_the_pool_crosses_once(page_bytes):
    device, pool, tensor = device_and_pool(page_bytes)
    device.attach(pool.memory, pin=False)

    def take(blocks):
        return pool.take([Run("a", range(b * page_bytes, (b + 1) * page_bytes)) for b in blocks])

    first, second, anothers, third = map(take, (range(9, 0, -1), range(20, 200, 2), [1], [7]))
    anothers.chunk[0][:] = mark = b"x" * page_bytes
    moves = [*third.moves, *first.moves, *second.moves]
    crossings = []

    def counted(target, source, copy_=torch.Tensor.copy_):
        crossings.append(copy_(target, source))

    with mock.patch.object(torch.Tensor, "copy_", counted):
        device.fetch(moves)
    assert len(crossings) == 2
    expected = tensor.flatten().numpy().tobytes()
    assert all(host == expected[run.span.start : run.span.stop] for run, host in moves)
    assert anothers.chunk[0] == mark
    before = tensor.clone()
    tensor[[*range(1, 10), *range(20, 200, 2)]] = 0
    device.store(moves)
    assert torch.equal(tensor, before)


@pytest.mark.parametrize("error", [0, 2])
def test_a_gpus_pool_is_pinned_whole_or_the_engine_stops(monkeypatch, error):
    device, pool, _ = device_and_pool(64)
    device._device = torch.device("cuda")
    runtime = mock.Mock(**{"cudaHostRegister.return_value": error})
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    address = torch.frombuffer(pool.memory, dtype=torch.uint8).data_ptr()
    if error:
        with pytest.raises(ValueError, match=r"could not pin 32 MiB .* `staging_mb`"):
            device.attach(pool.memory, pin=True)
        return
    device.attach(pool.memory, pin=True)
    runtime.cudaHostRegister.assert_called_once_with(address, 32 << 20, 0)
    runtime.cudaHostUnregister.assert_not_called()
    del device
    gc.collect()
    runtime.cudaHostUnregister.assert_called_once_with(address)


class GpuEngine(ScheduledEngine):
    has_runner_v2 = True

    def _allocate(self, cache):
        with mock.patch.object(caches, "_is_in_host_memory", return_value=False):
            return super()._allocate(cache)


@pytest.mark.parametrize(
    ("model", "layout"),
    [("full", "LBHNC"), ("full", "LBNHC"), ("window", "LBHNC"), ("state", "LBHNC")],
)
def test_random_traffic_through_model_runner_v2_and_a_gathering_device(closing, model, layout):
    kind = type("Engine", (GpuEngine,), {"layout": layout})
    prefill, decode = (
        closing(kind(role, blocks=blocks, staging_mb=2, **MODELS[model]))
        for role, blocks in (("kv_producer", 512), ("kv_consumer", 14))
    )
    assert isinstance(decode.rank._worker._memory._device, GatheringDevice)
    random_traffic(prefill, decode, 0, LENGTHS, count=30)


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC"])
def test_the_unused_end_of_a_block_stays_on_its_gpu(closing, layout):
    kind = type("Engine", (GpuEngine,), {"layout": layout})
    prefill, decode = (closing(kind(role)) for role in ("kv_producer", "kv_consumer"))
    assert_nothing_else_crosses(prefill, decode, 200)


@pytest.mark.parametrize(("device", "num_kernels"), [("cuda", 1), ("cpu", 2)])
def test_the_hosts_cpu_matters_to_a_state_only_where_it_computes_that(device, num_kernels):
    state, kernels = MODELS["state"]["specs"][1], set()
    for has_bfloat16 in (True, False):
        with mock.patch.object(caches, "cpu_has_bfloat16", return_value=has_bfloat16):
            kernels.add(caches._kernel(None, "layer", state, device))
    assert len(kernels) == num_kernels

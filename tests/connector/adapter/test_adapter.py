"""The adapter against vLLM's real classes, without an engine."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.plugins import load_general_plugins
from vllm.v1.kv_cache_interface import (
    CrossAttentionSpec,
    FullAttentionSpec,
    KVCacheConfig,
    KVCacheGroupSpec,
)
from vllm.v1.request import Request

from baton_connector import vllm_adapter
from baton_connector.layout.pages import Selection
from baton_connector.vllm_adapter.identity import Identity, prompt_digest
from baton_connector.vllm_adapter.rank.caches import kernel_layout, open_memory
from baton_connector.vllm_adapter.rank.devices import Runtime
from baton_connector.wire.failure import TransferError
from baton_connector.wire.messages import Piece

SHAPE = {"block_size": 32, "num_kv_heads": 2, "head_size": 32, "dtype": torch.float32}
FULL = FullAttentionSpec(**SHAPE)
CONFIG = SimpleNamespace(
    parallel_config=SimpleNamespace(
        tensor_parallel_size=2, decode_context_parallel_size=1, prefill_context_parallel_size=1
    ),
    model_config=SimpleNamespace(get_total_num_kv_heads=lambda: 4, dtype=torch.float32),
    cache_config=SimpleNamespace(cache_dtype="auto"),
)


def cache_config(spec, names=("a",)):
    return KVCacheConfig(4, [], [KVCacheGroupSpec(list(names), spec)])


@pytest.mark.parametrize("module", [None, "baton_connector.vllm_adapter"])
def test_vllm_finds_the_connector_by_name_or_by_module(module):
    load_general_plugins()
    config = KVTransferConfig(
        kv_connector="BatonConnector", kv_role="kv_both", kv_connector_module_path=module
    )
    assert KVConnectorFactory.get_connector_class(config) is vllm_adapter.BatonConnector
    vllm_adapter.register()  # a second time, as vLLM may


def test_stats_add_up_without_changing_what_other_loggers_hold():
    build = vllm_adapter.BatonConnector.build_kv_connector_stats
    first, second = {"sent_bytes": [1]}, {"sent_bytes": [2], "recomputes": ["cut"]}
    total = build(first).aggregate(build(second)).aggregate(build(second)).reduce()
    assert (total["sent_bytes"], total["recomputes"]) == (5, 2)
    assert (first, second) == ({"sent_bytes": [1]}, {"sent_bytes": [2], "recomputes": ["cut"]})


def digest(tokens=(1, 2, 3), request_id="r", **details):
    tokens = list(tokens) if tokens else None
    return prompt_digest(Request(request_id, tokens, SamplingParams(), None, **details))


def image(name, offset):
    return [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(offset, 1))]


def test_the_digest_covers_everything_that_shapes_the_kv():
    embeds = torch.ones(3, 4, dtype=torch.bfloat16)
    digests = [
        digest(),
        digest((1, 2, 4)),
        digest((1, 2)),
        digest(cache_salt="salt"),
        digest(lora_request=LoRARequest("salt", 1, "/adapter")),
        digest(mm_features=image("cat", 0)),
        digest(mm_features=image("dog", 0)),
        digest(mm_features=image("cat", 1)),
        digest(None, prompt_embeds=embeds),
        digest(None, prompt_embeds=embeds * 2),
    ]
    assert len(set(digests)) == len(digests)
    assert digest(request_id="another leg") == digests[0]


def test_two_hub_commits_differ_even_where_their_weights_do_not():
    def check(ours, theirs):
        ticket = SimpleNamespace(fingerprint={"weights": theirs}, weights_digest="digest")
        Identity({"weights": ours}, "digest").check(ticket)

    check("commit", "digest")
    check("digest", "commit")
    with pytest.raises(TransferError, match="'commit' here and 'later commit'"):
        check("commit", "later commit")


def test_memory_is_the_tensors_own_and_a_shared_layer_crosses_once():
    buffer = torch.rand(4, 2, 2, 32, 64)  # blocks outermost, so each layer is a strided view
    tensors = {"a": buffer[:, 0], "b": buffer[:, 1], "shares b": buffer[:, 1]}
    memory = open_memory(
        CONFIG, cache_config(FullAttentionSpec(**SHAPE), tensors), tensors, 1, None, Runtime()
    )
    assert [(layer.name, layer.first_head) for layer in memory.layers] == [("a", 2), ("b", 2)]
    selection, before = Selection([Piece("b", 3, 1)], [[3]]), buffer.clone()
    ((view,),) = memory.write(selection, 1 << 20)
    assert bytes(view) == buffer[3, 1, 1].numpy().tobytes()
    view[:] = bytes(len(view))
    before[3, 1, 1] = 0
    assert torch.equal(buffer, before)


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (lambda tensor: tensor, ["a"]),
        (lambda tensor: [tensor], ["a"]),
        (lambda tensor: tuple(t.contiguous() for t in tensor.chunk(2, dim=-1)), ["a[0]", "a[1]"]),
    ],
)
def test_a_layers_cache_is_a_tensor_a_list_of_one_or_a_tuple(wrap, names):
    tensor, cache = torch.rand(4, 2, 32, 64), cache_config(FULL)
    memory = open_memory(CONFIG, cache, {"a": wrap(tensor)}, 0, None, Runtime())
    (chunk,) = memory.read(Selection([Piece(name, 0, 2) for name in names], [[3]]), 1 << 20)
    parts = tensor[3].chunk(len(names), dim=-1)
    assert b"".join(chunk) == b"".join(part.numpy().tobytes() for part in parts)


@pytest.mark.parametrize(
    "tensor",
    [torch.rand(4, 32, 2, 64).transpose(1, 2), torch.rand(8, 2, 16, 64)],
    ids=["interleaved heads", "kernel blocks"],
)
def test_pages_whose_heads_cannot_be_told_apart_cross_whole(tensor):
    memory = open_memory(CONFIG, cache_config(FULL), {"a": tensor}, 1, None, Runtime())
    (chunk,) = memory.read(Selection([Piece("a", 1, 1)], [[2]]), 1 << 20)
    assert b"".join(chunk) == tensor.as_strided((4, 4096), (4096, 1))[2].numpy().tobytes()
    assert memory.pages["a"].whole_order


@pytest.mark.parametrize(
    ("spec", "tensors", "cause"),
    [
        (CrossAttentionSpec(**SHAPE), {"a": torch.empty(4, 2, 32, 64)}, "CrossAttentionSpec of"),
        (replace(FULL, kv_quant_mode=2), {"a": torch.empty(4, 2, 32, 64)}, "scales beside"),
        (FULL, {}, "no cache tensor for a"),
        (FULL, {"a": torch.empty(4, 2, 32, 64).chunk(2, dim=-1)}, "scatters each block"),
        (FULL, {"a": torch.empty(7, 2, 32, 64)}, "does not hold 4 blocks"),
        (FULL, {"a": torch.empty(2, 2, 2, 1, 32, 32)}, "which axis counts blocks"),
        (FULL, {"a": torch.empty(4, 2, 2, 1, 32, 32, device="meta")}, "a 16-bit cache"),
        (replace(FULL, sliding_window=8), {"a": torch.empty(4, 2, 2, 1, 32, 32)}, "hybrid cache"),
    ],
)
def test_a_cache_that_cannot_be_moved_is_refused_at_start_up(spec, tensors, cause):
    with pytest.raises(ValueError, match=cause):
        open_memory(CONFIG, cache_config(spec), tensors, 0, None, Runtime())


@pytest.mark.parametrize("num_blocks", [4, 4000])
@pytest.mark.parametrize(
    ("chunk_tokens", "staging_mb", "pool_mb"),
    [(128, None, 160), (512, None, 160), (1024, None, 320), (512, 16, 16)],
)
def test_staging_holds_two_chunks_of_a_real_model_whatever_the_caches_size(
    num_blocks, chunk_tokens, staging_mb, pool_mb
):
    """A rank of Llama-3.1-8B in RBLN's layout makes 64 MiB of KV in a chunk of 512 tokens."""
    spec = FullAttentionSpec(block_size=1024, num_kv_heads=8, head_size=128, dtype=torch.float16)
    shape = (num_blocks, 2, 8, 1, 1024, 128)
    tensors = {str(n): torch.empty(shape, dtype=spec.dtype, device="meta") for n in range(32)}
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(tensor_parallel_size=1),
        model_config=SimpleNamespace(get_total_num_kv_heads=lambda: 8),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=chunk_tokens),
    )
    cache = KVCacheConfig(num_blocks, [], [KVCacheGroupSpec(list(tensors), spec)])
    memory = open_memory(config, cache, tensors, 0, staging_mb, Runtime())
    assert memory.pool.num_bytes >> 20 == pool_mb


def test_the_kernel_layout_follows_vllms_private_choice():
    narrow = cache_config(FullAttentionSpec(**{**SHAPE, "head_size": 48}))
    tensors = {"a": torch.empty(4, 2, 32, 64)}
    assert kernel_layout(CONFIG, narrow, tensors, 0) == "cpu-vec16"
    assert kernel_layout(CONFIG, cache_config(FULL), tensors, 0) != "cpu-vec16"

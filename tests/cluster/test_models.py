"""Other models and rank counts, each on engines of its own."""

import pytest

from tests.support import engines
from tests.support.cluster import assert_same, complete, run_cluster

pytestmark = [pytest.mark.engines, pytest.mark.full, pytest.mark.timeout(1800)]


def check_lengths(cluster, lengths):
    for length in lengths:
        prompt = cluster.plain.tokens(length, length)
        with cluster.watch() as work:
            answer = complete(cluster.proxy, prompt)
        assert_same(answer, complete(cluster.plain, prompt))
        assert (work.loaded, work.recomputes()) == (length, 0)
        assert work.received_bytes == work.sent_bytes > 0


@pytest.mark.parametrize(("prefill_ranks", "decode_ranks"), [(2, 1), (1, 2)])
def test_pools_may_differ_in_tensor_parallel_size(tmp_path, prefill_ranks, decode_ranks):
    flags = [("--tensor-parallel-size", str(ranks)) for ranks in (prefill_ranks, decode_ranks)]
    with run_cluster(tmp_path, "distilbert/distilgpt2", 1024, *flags) as cluster:
        check_lengths(cluster, [100, 129, 600])


def test_a_local_model_that_mixes_sliding_and_full_layers(tmp_path):
    import torch
    import transformers

    folder = tmp_path / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(engines.MODEL)
    config = transformers.Gemma3TextConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        sliding_window=256,
        layer_types=["sliding_attention", "full_attention"] * 2,
        max_position_embeddings=2048,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    transformers.Gemma3ForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with run_cluster(tmp_path, str(folder), 2048) as cluster:
        # At 511 and 639 tokens the last token's window starts on a block boundary.
        check_lengths(cluster, [255, 257, 511, 512, 639])

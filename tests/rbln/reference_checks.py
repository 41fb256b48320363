"""The vendor's reference deployment: four pipeline stages to four data-parallel ranks.

Run by `test_releases.py`. Each forward pass checks all the KV that it attends to.
"""

import contextlib

import pytest
import torch

from tests.rbln.checks import loaded_table, resumes_at_chunk_edges, traits_of
from tests.rbln.engine import IS_0_12, ReferenceEngine
from tests.support.fetching import answer, fetch, random_fetches
from tests.support.overlapping import Front, random_overlaps
from tests.support.scheduled import hand_over, prompt, random_traffic, run_until_idle

BLOCK, CHUNK = 4096, 512
TOKEN_BYTES = 6 * 2 * 3 * 32  # layers, keys and values, heads, and a byte for each value
EDGES = (CHUNK, 2 * CHUNK, BLOCK - CHUNK, BLOCK, BLOCK + CHUNK, 2 * BLOCK)
LENGTHS = [2, *(edge + step for edge in EDGES for step in (-1, 0, 1))]


@pytest.fixture
def engine():
    with contextlib.ExitStack() as stack:
        yield lambda **options: resumes_at_chunk_edges(
            stack.enter_context(contextlib.closing(ReferenceEngine(**options)))
        )


@pytest.fixture
def ranks(engine):
    """vllm-rbln 0.12 schedules asynchronously wherever there is no pipeline."""
    return [engine(replica=(number, 4), is_async=IS_0_12) for number in range(4)]


def test_each_prompts_bytes_reach_each_rank_and_no_other_byte_changes(engine, ranks):
    prefill = engine(stages=4)
    assert {layer.kv.dtype for layer in prefill.layers} == {torch.uint8}
    for number, length in enumerate(LENGTHS):
        decode = ranks[number % 4]
        decode.transfers = decode.received_bytes = decode.computed = 0
        expected = [layer.kv.clone() for layer in decode.layers]
        theirs, ours = loaded_table(prefill, decode, prompt(number, length))
        for source, target, before in zip(prefill.layers, decode.layers, expected, strict=True):
            for index, position in enumerate(range(0, length, BLOCK)):
                valid = min(BLOCK, length - position)
                before[ours[index], :valid] = source.kv[theirs[index], :valid]
            assert torch.equal(target.kv, before), length
        run_until_idle(prefill, decode)
        assert (decode.received_bytes, decode.computed) == (length * TOKEN_BYTES, 1)


def test_kv_crosses_from_every_stage_while_the_prefill_runs(engine, ranks):
    prefill = engine(stages=4)
    for number, length in enumerate(each for each in LENGTHS if each > 4 * CHUNK):
        decode = ranks[number % 4]
        decode.early_bytes = decode.received_bytes = decode.computed = 0
        with contextlib.closing(Front(prefill, decode)) as front:
            front.follow(prompt(number, length))
            front.finish()
        assert (decode.received_bytes, decode.computed) == (length * TOKEN_BYTES, 3)
        assert decode.early_bytes >= (length - 1) // CHUNK * CHUNK * TOKEN_BYTES


def test_random_traffic_with_full_slots_and_a_tight_cache(engine):
    decode = engine(replica=(3, 4), is_async=IS_0_12, blocks=7)
    random_traffic(engine(stages=4, blocks=40), decode, 0, LENGTHS, count=24)


def test_random_traffic_that_overlaps(engine):
    decode = engine(replica=(3, 4), is_async=IS_0_12)
    with contextlib.closing(Front(engine(stages=4), decode)) as front:
        random_overlaps(front, 0, LENGTHS, count=16)


def test_random_fetches_among_the_stages_and_the_ranks(engine, ranks):
    random_fetches([engine(stages=4), *ranks], 0, LENGTHS, count=25)


def test_the_stages_fetch_an_answer_from_a_rank(engine, ranks):
    prefill = engine(stages=4)  # first, as on vLLM 0.24 a new engine reseeds this process's hashes
    answer(ranks[2], prompt(1, BLOCK + 400), max_tokens=200)
    turn = [*prompt(1, BLOCK + 400), *[7] * 200, *[9] * 20]
    assert fetch(prefill, ranks[2], turn) == (BLOCK + CHUNK, len(turn) - BLOCK - CHUNK)


def test_the_stages_share_the_time_that_copies_may_add_to_a_token(engine):
    one = engine(stages=4, copy_stall_ms=20)
    one.add("stream", prompt(1, 5), None, max_tokens=9)
    one.step()
    assert [rank._worker._memory._budget.limit_secs for rank, _ in one.stages] == [0.005] * 4


@pytest.mark.parametrize("kv_dtype", ["auto", "fp8_e5m2"])
def test_a_prefill_engine_with_another_cache_dtype_is_a_mismatch(engine, ranks, kv_dtype):
    prefill, decode = engine(stages=4, kv_dtype=kv_dtype), ranks[0]
    mismatch = traits_of(decode).mismatch(traits_of(prefill))
    assert f"kv_dtype is {kv_dtype!r} on prefill and 'fp8' on decode" in mismatch
    assert hand_over(prefill, decode, prompt(1, 600)) == 0
    assert fetch(ranks[1], prefill, prompt(1, 700)) == (0, 700)
    assert decode.recomputes == ranks[1].recomputes == ["other_fingerprint"]

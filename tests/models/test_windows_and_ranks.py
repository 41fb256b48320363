"""A model with sliding and full layers, on real engines of each kind of parallelism."""

import pytest

from tests.support.real.models import save_model
from tests.support.real.one_rank import rank_of
from tests.support.real.pools import IN_CHUNKS, STAGED, Engines, Pair, ready
from tests.support.real.turns import check_lends_answers
from tests.support.waiting import free_port

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800), pytest.mark.full]

# At these lengths the window of the token after the prompt starts on a block boundary.
EDGES = (383, 511, 639, 767)
LENGTHS = (2, 127, 128, 129, 255, 256, 257, 382, 384, 510, 512, 513, 640, *EDGES)
# 128 tokens, 2 heads of 32 float32 values, for keys and for values.
PAGE_BYTES = 128 * 2 * 32 * 4 * 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "sliding")


@pytest.fixture(scope="module")
def shared(model, tmp_path_factory):
    with Engines(tmp_path_factory.mktemp("logs")) as engines:
        yield ready(engines.plain(model), engines.baton("single", model))


@pytest.fixture
def engines(tmp_path):
    with Engines(tmp_path) as engines:
        yield engines


def test_window_edges_to_and_from_each_data_parallel_rank(model, shared, engines, tmp_path):
    plain, single = shared
    flags = ("--data-parallel-size", "2", "--api-server-count", "1", *IN_CHUNKS)
    (replicas,) = ready(engines.baton("replicas", model, *flags, blocks=80, port=free_port()))
    ports = set()
    for number in (0, 1):
        rank = rank_of(replicas, number)
        Pair(plain, single, rank).check_crosses(LENGTHS, stops_early=EDGES)
        pair = Pair(plain, rank, single)
        pair.check_crosses((300, 511), stops_early=EDGES)
        pair.check_fetches(held=700, length=900, fetched=640)
        ticket = pair.ticket(prompt := pair.fresh(700))
        # Two full layers need six blocks, and two sliding ones the last three.
        assert pair.split(prompt, ticket).received_bytes == 2 * (6 + 3) * PAGE_BYTES
        ports.add(ticket["baton"]["port"])
    assert len(ports) == 2
    check_lends_answers(Pair(plain, single, rank))
    replicas.sabotage("compute_slowly")
    Pair(plain, replicas, single).check_overlaps(tmp_path, [600, 700])
    replicas.sabotage("behave")
    # Decode has the prompt's start, and the window reaches back into it.
    pair, prompt = Pair(plain, single, rank), pair.fresh(639)
    pair.split(prompt[:520])
    work = pair.split(prompt)
    assert (work.cached, work.loaded, work.received_bytes) == (512, 126, 4 * PAGE_BYTES)


def test_tensor_parallel_pools_of_equal_and_unequal_size(model, shared, engines, tmp_path):
    plain, single = shared
    flags = ("--tensor-parallel-size", "2", *IN_CHUNKS)
    double, staged = ready(
        engines.baton("double", model, *flags, blocks=48),
        engines.baton("staged", model, *flags, *STAGED, staging_mb=1),
    )
    pairs = [(double, staged), (staged, double), (double, single), (single, double)]
    for prefill, decode in [*pairs, (staged, single), (single, staged)]:
        Pair(plain, prefill, decode).check_crosses((100, 257, 511, 1000), stops_early=EDGES)
        Pair(plain, prefill, decode).check_fetches(held=700, length=900, fetched=640)
    double.sabotage("compute_slowly")
    for decode in (staged, single):
        Pair(plain, double, decode).check_overlaps(tmp_path, [600])
    double.sabotage("behave")
    double.sabotage("cut_the_second_rank")
    for decode in (staged, single):
        pair = Pair(plain, double, decode)
        work = pair.split(pair.fresh(600))
        assert (work.computed, work.recomputes(reason="cut")) == (600, 1)


def test_pipeline_stages(model, shared, engines, monkeypatch, tmp_path):
    plain, single = shared
    # On CPU only the warm-up, which an eager engine skips, makes the buffers between stages.
    monkeypatch.setenv("VLLM_USE_AOT_COMPILE", "0")
    flags = ("--pipeline-parallel-size", "2", "--no-enforce-eager", *IN_CHUNKS)
    (stages,) = ready(engines.baton("stages", model, *flags, port=free_port()))
    for prefill, decode in [(stages, single), (single, stages)]:
        Pair(plain, prefill, decode).check_crosses((100, 257, 511, 1000), stops_early=EDGES)
        Pair(plain, prefill, decode).check_fetches(held=700, length=900, fetched=640)
    stages.sabotage("compute_slowly")
    Pair(plain, stages, single).check_overlaps(tmp_path, [600])
    stages.sabotage("behave")
    stages.sabotage("cut_the_second_rank")
    pair = Pair(plain, stages, single)
    assert pair.split(pair.fresh(600)).recomputes(reason="cut") == 1

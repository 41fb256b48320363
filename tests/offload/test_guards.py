"""Real LMCache beside BatonConnector, under vLLM's real scheduler and `MultiConnector`."""

import shutil
import signal

import pytest
import torch
from lmcache.integration.vllm.utils import extract_request_configs_from_request
from lmcache.utils import CacheEngineKey
from vllm.lora.request import LoRARequest
from vllm.v1.kv_cache_interface import (
    ChunkedLocalAttentionSpec,
    FullAttentionSpec,
    SlidingWindowSpec,
)

from baton_connector.transfer.rank_read import RankRead
from baton_connector.vllm_adapter import offload as guard
from baton_connector.wire.failure import Reason, TransferError
from tests.offload.scheduled import computed, fresh, lmcache_of, random_prefills, start_load
from tests.offload.server import GUARDED, STOCK, forget_host_memory, kv_files
from tests.support import arithmetic
from tests.support.fetching import answer, fetch, hint_for, random_fetches, run
from tests.support.real.models import save_adapter, save_model
from tests.support.scheduled import (
    BLOCK,
    SHAPE,
    ScheduledEngine,
    both_ways,
    hand_over,
    model_config,
    run_until_idle,
    unique,
)
from tests.support.waiting import until

FULL = FullAttentionSpec(**SHAPE)
WINDOW = SlidingWindowSpec(**SHAPE, sliding_window=256)
ORDERS = ["after", "before"]
REST = 1000 % BLOCK  # of a 1,000-token prompt, after its whole chunks


@pytest.mark.parametrize("order", ORDERS)
def test_a_sibling_loads_a_prompt_and_hands_all_of_it_to_decode(engine, plain, order):
    first, second, decode = engine(order), engine(order), plain("kv_consumer")
    tokens = fresh(1000)
    assert computed(first, tokens) == 1000
    crossed = hand_over(second, decode, tokens)
    assert (second.computed, decode.recomputes) == (REST, [])
    assert crossed == second.sent_bytes == 8 * BLOCK * 3 * 64 * 2


@pytest.mark.parametrize("order", ORDERS)
def test_blocks_stay_until_both_connectors_are_done(engine, plain, order):
    prefill, decode, tokens = engine(order), plain("kv_consumer"), fresh(1000)
    ticket = prefill.ticket(tokens)
    for _ in range(20):  # LMCache reports in the first of these
        prefill.step()
    assert prefill.scheduler.kv_cache_manager.usage > 0
    decode.add("request", tokens, ticket)
    run_until_idle(prefill, decode)
    assert decode.transfers == 1


@pytest.mark.parametrize("module", [GUARDED, STOCK])
@pytest.mark.parametrize("order", ORDERS)
def test_an_abort_during_a_load_stops_no_engine_and_leaks_no_block(engine, order, module):
    prefill, tokens = engine(order, module), fresh(1000)
    computed(prefill, tokens)
    prefill.scheduler.reset_prefix_cache()
    name, finish_step = start_load(prefill, tokens, {"do_remote_decode": True})
    prefill.abort(name)
    assert prefill.scheduler.kv_cache_manager.usage > 0
    finish_step()
    run_until_idle(prefill)
    assert computed(prefill, tokens) == REST


@pytest.mark.parametrize(
    ("order", "options"),
    [
        ("after", {}),
        ("before", {"policy": "priority"}),
        ("after", {"specs": [FULL, WINDOW], "blocks": 32}),
    ],
)
def test_random_traffic_in_a_tight_cache(engine, plain, monkeypatch, order, options):
    monkeypatch.setattr(ScheduledEngine, "chunk_tokens", 200)
    prefill = engine(order, **{"blocks": 16, **options})
    decode = plain("kv_consumer", specs=options.get("specs"))
    random_prefills(prefill, decode, 0, [1, 127, 128, 129, 511, 512, 639, 1000], count=40)


def test_a_load_begins_in_the_middle_of_a_chunk_of_two_blocks(engine):
    prefill = engine(specs=[FullAttentionSpec(**{**SHAPE, "block_size": BLOCK // 2})])
    tokens = fresh(1000)
    computed(prefill, tokens)
    prefill.scheduler.reset_prefix_cache()
    for length in (BLOCK // 2 + 1, 1000):
        before = prefill.computed
        prefill.add(unique("part"), tokens[:length], None)
        run_until_idle(prefill)
    assert prefill.computed - before == REST


@pytest.mark.parametrize("order", ORDERS)
def test_lmcache_beside_a_consumer_is_refused(engine, order):
    with pytest.raises(ValueError, match="two loaders would compete for one request"):
        engine(order, STOCK, role="kv_both")
    with pytest.raises(ValueError, match="only consumes KV"):
        engine(order, role="kv_consumer")


@pytest.mark.parametrize("order", ORDERS)
def test_a_two_way_engine_loads_a_prompt_from_lmcache_and_a_ticket_from_its_peer(engine, order):
    (one, other), tokens = (engine(order, role="kv_both") for _ in range(2)), fresh(1000)
    assert (computed(one, tokens), computed(other, tokens)) == (1000, REST)
    assert other.scheduler.reset_prefix_cache()
    assert hand_over(one, other, tokens) == 8 * BLOCK * 3 * 64 * 2


@pytest.mark.parametrize("order", ORDERS)
def test_random_traffic_both_ways(engine, monkeypatch, order):
    monkeypatch.setattr(ScheduledEngine, "chunk_tokens", 200)
    pair = [engine(order, role="kv_both", blocks=20, lease_secs=1) for _ in range(2)]
    both_ways(pair, 0, [fresh(1000) for _ in range(5)], [1, 128, 129, 512, 1000])


@pytest.mark.parametrize("order", ORDERS)
def test_a_fetched_prefix_is_offloaded_with_the_rest_of_its_prompt(engine, plain, order):
    reader, holder, tokens = engine(order), plain("kv_both"), fresh(1000)
    answer(holder, tokens[:600])
    assert fetch(reader, holder, tokens) == (4 * BLOCK, 1000 - 4 * BLOCK)
    assert computed(reader, tokens) == REST


@pytest.mark.parametrize("order", ORDERS)
def test_random_fetches_beside_lmcache(engine, plain, order):
    # The last one stores nothing in LMCache, which would otherwise have all that is lent.
    engines = [engine(order, role="kv_both", blocks=40) for _ in range(2)]
    engines.append(plain("kv_both", blocks=40))
    random_fetches(engines, order, [300, 700, 900], count=20)


def test_a_fetch_that_fails_is_computed_though_lmcache_has_the_prompt_by_then(
    engine, plain, monkeypatch
):
    reader, other, holder, tokens = engine("after"), engine("after"), plain("kv_both"), fresh(1000)
    answer(holder, tokens)
    tried = []

    def fail(*_):
        tried.append(True)
        raise TransferError(Reason.CHECKSUM, "damaged")

    monkeypatch.setattr(RankRead, "run", fail)
    reader.add(name := unique("fetching"), tokens, hint_for(holder))
    run([reader, holder], lambda: tried)
    computed(other, tokens)
    run_until_idle(reader, holder)
    assert name in reader.endings and reader.recomputes == ["checksum"]


def test_what_the_guards_do_not_cover_is_refused(engine, monkeypatch):
    with pytest.raises(ValueError, match="of the kind 'chunked'"):
        engine(specs=[FULL, ChunkedLocalAttentionSpec(**SHAPE, attention_chunk_size=256)])
    with pytest.raises(ValueError, match=r"do not cover lmcache\.mp\.lazy_offload"):
        engine(lmcache={"lazy_offload": True})
    with pytest.raises(ValueError, match=r"do not cover lmcache\.mp\.transfer_intermediate"):
        engine(lmcache={"transfer_intermediate_tensors": True})
    half = {**SHAPE, "block_size": BLOCK // 2}
    with pytest.raises(ValueError, match="--chunk-size 64"):
        engine(specs=[FullAttentionSpec(**half), SlidingWindowSpec(**half, sliding_window=256)])
    monkeypatch.setenv("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", "1")
    with pytest.raises(ValueError, match="two requests with one id"):
        engine()


def test_kv_is_known_by_the_weights_and_not_by_their_path(engine, tmp_path):
    def on(path, **options):
        return engine(model=model_config.__wrapped__(str(path), **options))

    tokens = fresh(1000)
    shutil.copytree(save_model(tmp_path / "model", "full"), tmp_path / "copy")
    assert computed(on(tmp_path / "model"), tokens) == 1000
    assert computed(on(tmp_path / "copy"), tokens) == REST
    assert computed(on(tmp_path / "copy", hf_overrides={"rms_norm_eps": 0.1}), tokens) == 1000
    save_model(tmp_path / "model", "full", seed=1)
    assert computed(on(tmp_path / "model"), tokens) == 1000


def test_salts_keep_apart_whatever_is_in_them(engine):
    prefill, tokens = engine(), fresh(1000)
    salts = [None, "one", "a/b@c\\\0", "long" * 100]
    assert [computed(prefill, tokens, cache_salt=salt) for salt in salts] == [1000] * 4
    assert [computed(prefill, tokens, cache_salt=salt) for salt in salts] == [REST] * 4


def test_adapters_are_known_by_their_weights_or_not_offloaded(engine, tmp_path):
    def cost(name, path):
        return computed(prefill, tokens, lora_request=LoRARequest(name, ord(name), str(path)))

    one, two = (save_adapter(tmp_path / str(seed), seed) for seed in (1, 2))
    prefill, tokens = engine(), fresh(1000)
    assert [computed(prefill, tokens), cost("a", one), cost("a", two)] == [1000] * 3
    assert cost("b", one) == REST
    # The engine may have loaded something else from either of these.
    for unsure in ("someone/on-the-hub", shutil.copytree(one, tmp_path / "written later")):
        assert [cost("c", unsure), cost("c", unsure)] == [1000] * 2


def test_embeddings_and_prompt_logprobs_are_computed(engine):
    prefill, tokens = engine(), fresh(1000)
    assert computed(prefill, tokens, prompt_embeds=torch.ones(1000, 4)) == 1000
    assert computed(prefill, tokens) == 1000
    assert computed(prefill, tokens, prompt_embeds=torch.ones(1000, 4)) == 1000
    assert computed(prefill, tokens, logprobs=1) == 1000


def test_the_tag_is_in_the_keys_of_lmcaches_in_process_connectors(engine):
    def key(name, **inputs):
        prefill.add(name, [1, 2], None, **inputs)
        configs = extract_request_configs_from_request(prefill.scheduler.requests[name])
        return CacheEngineKey("model", 1, 0, 7, torch.float16, configs).to_string()

    prefill = engine()
    assert key("one") == key("two") != key("three", cache_salt="salt")


def test_a_clients_lmcache_settings_stop_no_engine(engine, plain):
    prefill, tokens = engine(), fresh(1000)
    assert computed(prefill, tokens, {"lmcache.max_offload_tokens": "many"}) == 1000
    assert computed(prefill, tokens, {"lmcache.tag.baton": "mine"}) == REST
    prefill.add("split", tokens, {"cached_token_stats": True, "do_remote_decode": True})
    until(lambda: prefill.step() or "split" in prefill.endings)
    ticket = prefill.endings["split"].kv_transfer_params
    assert ticket.keys() == {"baton", "do_remote_prefill"}
    (decode := plain("kv_consumer")).add("split", tokens, ticket)
    prefill.add("never looked up", tokens, {"cached_token_stats": True})
    prefill.abort("never looked up")
    run_until_idle(prefill, decode)


def test_a_forward_pass_that_is_cut_short_stores_nothing(engine, monkeypatch):
    def stop(*_):
        raise SystemExit  # as vLLM's handler of SIGTERM does

    dying, tokens = engine(), fresh(1000)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(arithmetic, "forward", stop)
        computed(dying, tokens)
    assert computed(engine(), tokens) == 1000


def test_a_load_that_fails_after_a_local_hit_stores_no_uncomputed_block(engine, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("the server rejected it")

    monkeypatch.setattr(ScheduledEngine, "chunk_tokens", 200)
    prefill, tokens = engine(), fresh(1000)
    computed(prefill, tokens[:400])
    prefill.scheduler.reset_prefix_cache()
    prefill.add("a local hit", tokens[:130], None)
    run_until_idle(prefill)
    rank = lmcache_of(prefill.rank).worker_adapter
    with monkeypatch.context() as patch:
        patch.setattr(rank.transfer_ctx, "submit_retrieve", fail)
        _, finish_step = start_load(prefill, tokens)
        finish_step()
    until(lambda: rank.is_healthy)
    before = prefill.computed
    run_until_idle(prefill)
    assert prefill.computed - before == 1000 - BLOCK
    assert computed(prefill, tokens) == REST


def test_a_lookup_that_never_ends_is_given_up(engine, monkeypatch):
    prefill, tokens = engine(), fresh(1000)
    computed(prefill, tokens)
    adapter = lmcache_of(prefill.scheduler.connector).scheduler_adapter
    monkeypatch.setattr(adapter, "check_lookup_result", lambda _: None)  # as for a disk that hangs
    monkeypatch.setattr(guard, "_LOOKUP_SECS", 0.2)
    assert computed(prefill, tokens) == 1000


def _flip(path, _):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a bit": _flip,
    "cut short": lambda path, _: path.write_bytes(path.read_bytes()[:1000]),
    "no checksum": lambda path, _: path.write_bytes(path.read_bytes()[:-16]),
    "zeros": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "another chunk's": lambda path, other: shutil.copy(other, path),
    "deleted": lambda path, _: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_costs_one_recompute(engine, folder, damage):
    def new_file(length):
        known = set(kv_files(folder))
        computed(prefill, tokens[:length])
        (file,) = until(lambda: set(kv_files(folder)) - known)
        return file

    def from_disk():
        forget_host_memory(prefill)
        return computed(prefill, tokens)

    prefill, tokens = engine(), fresh(2 * BLOCK + 5)
    first, second = new_file(BLOCK), new_file(2 * BLOCK)
    intact = second.read_bytes()
    DAMAGE[damage](second, first)
    # Until the server has noted that the file is written, it keeps the chunk in memory.
    assert until(lambda: (cost := from_disk()) != 5 and cost) == BLOCK + 5
    until(lambda: second.exists() and second.read_bytes() == intact)
    assert from_disk() == 5


@pytest.mark.full
def test_a_frozen_or_killed_server_costs_recomputes_until_it_is_back(engine, cache_server, folder):
    prefill = engine(lmcache={"heartbeat_interval": 0.5, "mq_timeout": 2})
    tokens, num_files = fresh(1000), len(kv_files(folder))
    computed(prefill, tokens)
    until(lambda: len(kv_files(folder)) >= num_files + 7)
    frozen = cache_server.lmcache()
    frozen.send_signal(signal.SIGSTOP)
    try:
        assert computed(prefill, tokens) == 1000
    finally:
        frozen.send_signal(signal.SIGCONT)
    until(lambda: computed(prefill, tokens) == REST)

    prefill.scheduler.reset_prefix_cache()
    (_, finish_step), before = start_load(prefill, tokens), prefill.computed
    cache_server.lmcache().kill()
    finish_step()
    run_until_idle(prefill)
    assert prefill.computed - before == 1000
    until(lambda: computed(prefill, tokens) == REST, limit_secs=300)  # from the disk


@pytest.mark.full
def test_a_server_that_has_forgotten_a_rank_is_told_of_it_again(engine):
    prefill = engine(lmcache={"heartbeat_interval": 0.5, "mq_timeout": 0.5})
    rank, tokens = lmcache_of(prefill.rank).worker_adapter, fresh(1000)
    rank.req_client.unregister_kv_cache_engine_driven_context(rank.instance_id).result(30)
    assert computed(prefill, tokens) == 1000
    until(lambda: computed(prefill, tokens) == REST)

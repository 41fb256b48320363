"""Run by `test_releases.py` once for each vendor release, in a process that imports it."""

import contextlib
import mmap
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.v1.kv_cache_interface import FullAttentionSpec, SlidingWindowSpec
from vllm_rbln.v1.kv_cache import RBLNSlidingWindowSpec

from baton_connector.ledger.admission import Admission
from baton_connector.transfer.rank_read import RankRead
from baton_connector.vllm_adapter.rank import devices
from baton_connector.vllm_adapter.scheduler import rbln_patch
from baton_connector.wire.failure import Reason, TransferError
from tests.connector.adapter.test_siblings import GREETER
from tests.rbln.engine import BLOCK, FULL, IS_0_11_0, IS_0_12, MLA, SHAPE, VendorEngine
from tests.support.fetching import answer, fetch, hint_for, random_fetches, run
from tests.support.overlapping import Front, random_overlaps
from tests.support.scheduled import (
    assert_nothing_else_crosses,
    both_ways,
    hand_over,
    prompt,
    random_traffic,
    run_until_idle,
)
from tests.support.waiting import until

IN_PLACE = RBLNSlidingWindowSpec(**SHAPE, sliding_window=128)
LENGTHS = [1, 2, 100, 128, 129, 1023, 1024, 1025, 1500, 2049]

LAYOUTS = {"default": {}, "mla": {"specs": [MLA, MLA]}}
if IS_0_12:
    LAYOUTS["keys first"] = {"keys_first": True}
if IS_0_11_0:
    LAYOUTS |= {"meta": {"meta": True}, "meta mla": {"meta": True, "specs": [MLA, MLA]}}

# The vendor's own copy of a sub-block hit, on 0.11.0, knows only its default layout.
LOADS = {name: options for name, options in LAYOUTS.items() if not IS_0_11_0 or name != "mla"}
LOADS["priority"] = {"policy": "priority"}
if IS_0_12:
    LOADS |= {
        "async": {"is_async": True},
        "window in place": {"specs": [FULL, IN_PLACE]},
        "window in place, keys first": {"specs": [FULL, IN_PLACE], "keys_first": True},
        "window of blocks": {"specs": [FULL, SlidingWindowSpec(**SHAPE, sliding_window=BLOCK)]},
    }


def only(condition):
    """Defines a check for some releases, so that a skip always means that something is wrong."""
    return lambda check: check if condition else None


@pytest.fixture
def engine():
    if not IS_0_11_0:
        from vllm_rbln.platform import RblnPlatform

        register_specs(RblnPlatform)
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            contextlib.closing(VendorEngine(*args, **options))
        )


def register_specs(platform):
    from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

    KVCacheSpecRegistry.get_manager_class(FULL)  # vLLM's own come first
    platform.register_custom_kv_cache_specs(None)


def loaded_table(prefill, decode, tokens):
    """Stop after the load, before decode computes anything. Return both block tables."""
    ticket = prefill.ticket(tokens)
    (theirs,) = prefill.scheduler.kv_cache_manager.get_block_ids(list(prefill.endings)[-1])
    decode.add("request", tokens, ticket)
    until(lambda: prefill.step() or decode.step() or decode.transfers or decode.recomputes)
    assert not decode.recomputes
    (ours,) = decode.scheduler.kv_cache_manager.get_block_ids("request")
    return theirs, ours


@pytest.mark.parametrize("length", [100, 1024, 2500])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_prompts_bytes_cross_and_no_other_byte_changes(engine, layout, length):
    prefill = engine("kv_producer", blocks=9, staging_mb=1, **LAYOUTS[layout])
    decode = engine("kv_consumer", blocks=6, staging_mb=1, **LAYOUTS[layout])
    hand_over(prefill, decode, prompt(9, 5))  # so that the two tables differ
    prefill.ticket(prompt(8, 5))
    decode.transfers = decode.received_bytes = 0
    expected = [layer.kv.clone() for layer in decode.layers]
    theirs, ours = loaded_table(prefill, decode, prompt(1, length))
    assert theirs[0] != ours[0]
    for source, target, before in zip(prefill.layers, decode.layers, expected, strict=True):
        for position in range(0, length, BLOCK):
            valid, index = min(BLOCK, length - position), position // BLOCK
            before[ours[index], :valid] = source.kv[theirs[index], :valid]
        assert torch.equal(target.kv, before)
    assert decode.received_bytes == length * sum(layer.kv[0, 0].nbytes for layer in decode.layers)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("load", LOADS)
def test_random_traffic_never_deadlocks_and_leaks_no_block(engine, load, seed):
    options = LOADS[load]
    blocks = 8 if "window" in load else 5
    prefill = engine("kv_producer", blocks=200, **options)
    decode = engine("kv_consumer", blocks=blocks, **options)
    random_traffic(prefill, decode, seed, LENGTHS, count=30)


@pytest.mark.parametrize("load", LOADS)
def test_random_traffic_that_overlaps(engine, load):
    options = LOADS[load]
    prefill = engine("kv_producer", blocks=24, chunk_tokens=512, **options)
    decode = engine("kv_consumer", blocks=12, chunk_tokens=512, **options)
    with contextlib.closing(Front(prefill, decode)) as front:
        random_overlaps(front, load, [*LENGTHS, 2500, 3000, 3584, 4000], count=24)


@pytest.mark.parametrize("load", [name for name in LOADS if name != "window of blocks"])
def test_half_a_block_crosses_as_soon_as_it_is_computed(engine, load):
    prefill, decode = (
        engine(role, chunk_tokens=512, **LOADS[load]) for role in ("kv_producer", "kv_consumer")
    )
    with contextlib.closing(Front(prefill, decode)) as front:
        front.follow(prompt(1, 1700))
        front.finish()
    token_bytes = sum(layer.kv[0, 0].nbytes for layer in decode.layers if not layer.is_state)
    early_tokens = 1536 if "in place" not in load else 1698  # which stops a token early
    assert (decode.transfers, decode.recomputes) == (1, [])
    assert 1536 * token_bytes <= decode.early_bytes <= early_tokens * token_bytes


def test_a_chunk_is_fetched_before_the_next_is_computed_and_after_its_own_has_ended(
    engine, monkeypatch
):
    prefill, decode, events = engine("kv_producer"), engine("kv_consumer"), []
    done = SimpleNamespace(record=lambda stream: None, synchronize=lambda: events.append("wait"))
    npu = SimpleNamespace(Event=lambda: done, current_stream=lambda: None)
    with contextlib.closing(Front(prefill, decode)) as front:
        worker = prefill.rank._worker
        front.follow(prompt(1, 4 * 128))
        until(lambda: worker._sender._reads)
        monkeypatch.setattr(torch, "rbln", npu, raising=False)
        monkeypatch.setattr(worker, "_device", SimpleNamespace(type="rbln"))
        fetched = worker._memory._fetched
        worker._memory._ways = [
            (take, call, (lambda *a: (events.append("fetch"), fetched(*a))), speed)
            if ended == fetched
            else (take, call, ended, speed)
            for take, call, ended, speed in worker._memory._ways
        ]
        prefill.before_forward = lambda: events.append("forward")
        front.finish()
    assert events[:9] == ["wait", "fetch", "forward"] * 3


def test_two_engines_read_for_each_other(engine):
    pair = [engine("kv_both", blocks=12, lease_secs=2) for _ in range(2)]
    both_ways(pair, 0, [prompt(first, 1500) for first in range(8)], [2, 129, 1025, 1500], count=16)


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize(
    "load", [name for name in ("default", "priority", "async") if name in LOADS]
)
def test_a_load_in_flight_keeps_no_other_request_out(engine, load, streams):
    silent, healthy = engine("kv_producer"), engine("kv_producer")
    decode = engine("kv_consumer", **LOADS[load])
    for number in range(streams):
        decode.add(f"stream {number}", prompt(20 + number, 5), None, max_tokens=4000)
    # Its engine takes no further step, so its rank has yet to hear of the lease.
    decode.add("slow", prompt(1, 300), silent.ticket(prompt(1, 300)))
    ticket = healthy.ticket(prompt(2, 300))
    for _ in range(10):
        decode.step()
    decode.add("quick", prompt(2, 300), ticket)
    decode.add("plain", prompt(3, 10), None)
    until(lambda: healthy.step() or decode.step() or {"quick", "plain"} <= set(decode.endings))
    assert (set(decode.endings), decode.recomputes) == ({"quick", "plain"}, [])
    until(lambda: silent.step() or decode.step() or "slow" in decode.endings)
    assert decode.transfers == 2


@only(not IS_0_11_0)
@pytest.mark.parametrize("unknown", ["release", "queue"])
def test_a_scheduler_that_the_patch_does_not_know_is_left_alone(engine, monkeypatch, unknown):
    if unknown == "release":
        monkeypatch.setattr(rbln_patch, "_RELEASES", ("0.10.",))
    else:
        monkeypatch.setattr(rbln_patch, "_QUEUES", ("renamed",))
    with mock.patch.object(rbln_patch.logger, "warning") as warning:
        prefill, decode = engine("kv_producer"), engine("kv_consumer")
    assert sum("leaves it as it is" in call.args[0] for call in warning.call_args_list) == 2
    assert hand_over(prefill, decode, prompt(1, 300)) > 0


def test_kv_does_not_cross_between_two_kinds_of_chip(engine, monkeypatch):
    prefill = engine("kv_producer")
    monkeypatch.setenv("STAND_IN_NPUS", "RBLN-CA25")
    decode = engine("kv_consumer")
    assert hand_over(prefill, decode, prompt(1, 300)) == 0
    assert decode.recomputes == ["other_fingerprint"]


@pytest.mark.parametrize(
    ("chip", "chunk_tokens", "starts"),
    [("CR03", 768, False), ("CR03", 2048, False), ("CR13", 768, True), ("CR13", 2048, False)],
)
def test_a_chunk_that_the_chip_cannot_store_is_refused(
    engine, monkeypatch, chip, chunk_tokens, starts
):
    monkeypatch.setenv("STAND_IN_NPUS", f"RBLN-{chip}")
    with contextlib.nullcontext() if starts else pytest.raises(ValueError, match="two blocks"):
        engine("kv_producer", chunk_tokens=chunk_tokens, prefix_caching=False)


@only(IS_0_12)
@pytest.mark.parametrize("length", [100, 1100])
def test_the_unused_end_of_a_window_stays_on_its_engine(engine, length):
    specs = [FULL, SlidingWindowSpec(**SHAPE, sliding_window=BLOCK)]
    assert_nothing_else_crosses(engine("kv_producer", specs), engine("kv_consumer", specs), length)


def test_every_chunk_of_every_waiting_prompt_runs_before_a_streams_next_token(engine):
    """Which is why the docs say that no chunk size bounds a stall."""
    one = engine("kv_consumer")
    one.add("stream", prompt(1, 5), None, max_tokens=100)
    one.step()
    for first in (2, 3):
        one.add(str(first), prompt(first, 1000), None)
    until(lambda: one.step() or len(one.endings) == 2)
    assert one.scheduler.requests["stream"].num_output_tokens == 1


def test_an_idle_engine_takes_in_all_the_kv_that_has_come_in_one_step(engine):
    wide = [
        FullAttentionSpec(**{**SHAPE, "num_kv_heads": 8, "head_size": 128})
    ] * 4  # 16 KiB a token
    prefill, decode = (engine(role, wide, blocks=6) for role in ("kv_producer", "kv_consumer"))
    decode.add("request", prompt(1, 4000), prefill.ticket(prompt(1, 4000)))
    decode.step()
    memory = decode.rank._worker._memory
    until(lambda: prefill.step() or memory.pool.taken_bytes >= 4000 << 14)
    until(lambda: all(job.is_waiting for job in memory._writes))  # each of its stripes
    decode.step()
    assert memory.pool.taken_bytes == 0
    run_until_idle(prefill, decode)


def traits_of(one):
    one.add("first", prompt(1, 5), None)
    run_until_idle(one)
    return one.traits


@pytest.mark.parametrize("sampler", ["1", "0"])
def test_an_engine_says_whether_its_sampler_honours_seeds(engine, monkeypatch, sampler):
    monkeypatch.setenv("VLLM_RBLN_SAMPLER", sampler)
    assert traits_of(engine("kv_consumer")).honours_seeds == (sampler == "0" and not IS_0_12)


@pytest.mark.parametrize(
    "options",
    [{}, {"prefix_caching": False}, *([{"specs": [FULL, IN_PLACE]}] if IS_0_12 else [])],
)
def test_an_engine_says_in_what_steps_its_cache_is_hit(engine, options):
    one = engine("kv_consumer", **options)
    hit_tokens = traits_of(one).hit_tokens or BLOCK
    assert hit_tokens == (BLOCK if options else 128)
    for name in ("cold", "warm"):
        one.computed = 0
        one.add(name, [*prompt(2, 700), len(name) + ord(name[0])], None)
        run_until_idle(one)
    assert one.computed == 701 - 700 // hit_tokens * hit_tokens


def test_loads_that_fill_the_cache_to_the_last_block_finish(engine):
    prefill, decode = engine("kv_producer"), engine("kv_consumer", blocks=4)
    for first, length in enumerate((1025, 1500)):
        decode.add(str(first), prompt(first, length), prefill.ticket(prompt(first, length)), 3)
    run_until_idle(prefill, decode)
    assert (len(decode.endings), decode.transfers) == (2, 2)


@only(IS_0_12)
@pytest.mark.parametrize("has_headroom", [True, False])
def test_loads_that_stop_a_token_early_need_headroom(engine, monkeypatch, has_headroom):
    if not has_headroom:
        monkeypatch.setattr(Admission, "defers", lambda *_, **__: False)
    specs = [FULL, IN_PLACE]
    first, second = engine("kv_producer", specs), engine("kv_producer", specs)
    decode = engine("kv_consumer", specs, blocks=6)
    for prefill, tokens in ((first, prompt(0, 1025)), (second, prompt(1, 1500))):
        decode.add(str(len(tokens)), tokens, prefill.ticket(tokens), 3)
    # The two fill the cache. The one that needs a block for its last token must land first.
    until(lambda: first.step() or decode.step() or decode.transfers)
    until(lambda: second.step() or decode.step() or decode.endings or decode.transfers == 2)
    for _ in range(100):
        decode.step()
    assert bool(decode.endings) == has_headroom


@pytest.mark.parametrize("cached", [0, BLOCK])
def test_a_failed_load_is_recomputed_or_on_0_11_0_fails_its_request(engine, cached):
    prefill, decode = engine("kv_producer", lease_secs=0.1), engine("kv_consumer")
    decode.add("earlier", prompt(1, cached + 1), None)
    ticket = prefill.ticket(prompt(1, 2500))
    run_until_idle(prefill, decode)
    decode.add("late", prompt(1, 2500), ticket, 3)
    run_until_idle(decode)
    assert decode.recomputes == ["lease_gone"]
    assert str(decode.endings["late"].finish_reason) == ("error" if IS_0_11_0 else "length")
    decode.add("again, whole", prompt(1, 2500), None, 3)  # which checks what the failure cached
    run_until_idle(decode)


@pytest.mark.parametrize("ending", ["aborted", "failed"])
def test_a_load_that_never_came_does_not_enter_the_sub_block_cache(engine, ending):
    prefill, decode = (
        engine("kv_producer", lease_secs=0.1),
        engine("kv_consumer", on_failure="fail"),
    )
    ticket = prefill.ticket(prompt(1, 700))
    run_until_idle(prefill)
    decode.add("loading", prompt(1, 700), ticket, 3)
    decode.step()
    if ending == "aborted":
        decode.abort("loading")
    run_until_idle(decode)
    decode.add("whole", prompt(1, 700), None, 3)  # which checks the KV that it finds cached
    run_until_idle(decode)
    assert str(decode.endings["whole"].finish_reason) == "length"


@only(IS_0_12)
def test_blocks_first_and_keys_first_engines_pair(engine):
    first, second = engine("kv_both"), engine("kv_both", keys_first=True)
    assert (
        hand_over(first, second, prompt(1, 1500)) == hand_over(second, first, prompt(2, 1500)) > 0
    )


@only(IS_0_12)
def test_a_window_in_place_does_not_pair_with_a_window_of_blocks(engine):
    prefill = engine("kv_producer", [FULL, RBLNSlidingWindowSpec(**SHAPE, sliding_window=BLOCK)])
    decode = engine("kv_consumer", [FULL, SlidingWindowSpec(**SHAPE, sliding_window=BLOCK)])
    assert hand_over(prefill, decode, prompt(1, 1500)) == 0
    assert decode.recomputes == ["other_fingerprint"]


@only(not IS_0_11_0)
def test_a_model_of_windows_alone(engine):
    options = {"specs": [IN_PLACE], "prefix_caching": False}
    prefill, decode = engine("kv_producer", **options), engine("kv_consumer", blocks=6, **options)
    assert hand_over(prefill, decode, prompt(1, 3500)) > 0


@only(not IS_0_11_0)
def test_the_vendors_finalize_call_may_come_twice_or_not_at_all(engine):
    from vllm_rbln.distributed.kv_transfer.kv_connector.v1 import utils

    prefill, decode = engine("kv_producer"), engine("kv_consumer")
    assert isinstance(prefill.rank, utils.SupportsKVCacheRegistrationFinalize)
    for _ in range(2):
        utils.finalize_kv_cache_registrations(prefill.rank)
    assert hand_over(prefill, decode, prompt(1, 200)) > 0


@pytest.mark.parametrize("order", ["before", "after"])
def test_the_vendors_own_calls_reach_a_child_of_multi_connector(engine, order):
    # On 0.11.0, meta tensors are out of reach unless `set_runtime_holder` has come.
    options = {order: [GREETER], "meta": IS_0_11_0}
    prefill, decode = engine("kv_producer", **options), engine("kv_consumer", **options)
    if not IS_0_11_0:
        from vllm_rbln.distributed.kv_transfer.kv_connector.v1 import utils

        with mock.patch.object(devices.Runtime, "check") as check:
            utils.finalize_kv_cache_registrations(prefill.rank)
        check.assert_called_once()
    assert hand_over(prefill, decode, prompt(1, 1500)) > 0


@only(IS_0_11_0)
def test_warm_up_steps_do_nothing(engine):
    prefill, decode = engine("kv_producer", meta=True), engine("kv_consumer", meta=True)
    runtime = decode.runner.runtime_holder.pop()  # nothing is compiled yet
    with decode.runner.maybe_get_kv_connector_output(SimpleNamespace(kv_connector_metadata=None)):
        pass
    decode.rank.bind_connector_metadata(None)
    decode.rank.start_load_kv(None)
    assert decode.rank.get_finished(set()) == (set(), set())
    assert decode.rank.build_connector_worker_meta() is None
    decode.runner.runtime_holder.append(runtime)
    assert hand_over(prefill, decode, prompt(1, 200)) > 0


@only(IS_0_11_0)
def test_the_mirror_of_meta_tensors_holds_no_memory_after_use(engine):
    prefill, decode = engine("kv_producer", meta=True), engine("kv_consumer", meta=True)
    assert hand_over(prefill, decode, prompt(1, 2500)) > 0
    for one in (prefill, decode):
        mirror = one.rank._worker._memory._device._values
        assert mirror.nbytes == next(iter(one.tensors.values())).nbytes
        with open("/proc/self/pagemap", "rb") as pages:  # noqa: PTH123
            pages.seek(mirror.data_ptr() // mmap.PAGESIZE * 8)
            entries = memoryview(pages.read(mirror.nbytes // mmap.PAGESIZE * 8)).cast("Q")
        assert not any(entry >> 63 for entry in entries)  # the "present" bit


REFUSALS = []
if IS_0_11_0:
    REFUSALS += [({"on_failure": "recompute"}, 'kv_load_failure_policy to "fail"')]
    REFUSALS += [({"specs": [IN_PLACE], "prefix_caching": False}, "0.11.2.post1 or later")]
else:
    REFUSALS += [({"meta": True}, "set VLLM_RBLN_USE_DEVICE_TENSOR=1")]
if not IS_0_12:
    REFUSALS += [
        ({"specs": [FULL, SlidingWindowSpec(**SHAPE, sliding_window=BLOCK)]}, "serve it unsplit")
    ]


@pytest.mark.parametrize(("options", "fix"), REFUSALS)
def test_what_a_release_cannot_do_is_refused_at_start_up(engine, options, fix):
    with pytest.raises(ValueError, match=fix):
        engine("kv_consumer", **options)


FETCHES = {name: options for name, options in LOADS.items() if "in place" not in name}


def resumes_at_chunk_edges(one):
    """As the kernels need. The scheduler itself resumes anywhere."""
    compute = one._run

    def checked(request_id, num_tokens):
        start = one.scheduler.requests[request_id].num_computed_tokens - num_tokens
        assert num_tokens == 1 or start % one.chunk_tokens == 0
        return compute(request_id, num_tokens)

    one._run = checked
    return one


@only(not IS_0_11_0)
@pytest.mark.parametrize("kind", FETCHES)
def test_random_fetches(engine, kind):
    engines = [engine("kv_both", blocks=14, **FETCHES[kind]) for _ in range(3)]
    random_fetches([*map(resumes_at_chunk_edges, engines)], kind, LENGTHS, count=25)


@only(not IS_0_11_0)
@pytest.mark.parametrize(("chunk_tokens", "fetched"), [(128, 1408), (256, 1280), (512, 1024)])
def test_a_fetch_ends_at_the_edge_of_the_readers_chunk(engine, chunk_tokens, fetched):
    reader = resumes_at_chunk_edges(engine("kv_producer", chunk_tokens=chunk_tokens))
    holder = engine("kv_consumer", lends_cache=True)
    answer(holder, prompt(1, 1500))
    assert fetch(reader, holder, prompt(1, 2000)) == (fetched, 2000 - fetched)
    assert reader.received_bytes == fetched * reader.traits.token_bytes
    assert not holder.scheduler.kv_cache_manager._req_sub_hashes


@only(not IS_0_11_0)
def test_a_sub_block_hit_that_cancels_a_fetch_frees_the_holders_blocks(engine):
    reader, holder = engine("kv_both"), engine("kv_both")
    for one in (reader, holder):
        answer(one, prompt(1, 700))
    assert fetch(reader, holder, prompt(1, 900)) == (0, 900 - 640)
    assert (reader.told["fetches"], holder.told["lent_tokens"]) == (["unneeded"], [640])


@only(not IS_0_11_0)
def test_a_fetch_that_fails_is_computed_and_not_counted_as_cached(engine, monkeypatch):
    reader, holder = engine("kv_both"), engine("kv_both")
    answer(reader, prompt(1, 1025))
    answer(holder, prompt(1, 2500))
    monkeypatch.setattr(RankRead, "run", mock.Mock(side_effect=TransferError(Reason.CUT, "cut")))
    assert fetch(reader, holder, prompt(1, 2600)) == (0, 2600 - BLOCK)
    assert [*reader.endings.values()][-1].prefill_stats.num_cached_tokens == BLOCK


@only(not IS_0_11_0)
def test_a_running_stream_lends_all_but_its_last_chunk(engine):
    reader, holder = engine("kv_both"), engine("kv_both")
    hint = hint_for(holder, is_move=True)
    holder.add("chat-00000000", prompt(1, 300), None, max_tokens=400)
    stream = holder.scheduler.requests["chat-00000000"]
    run([holder], lambda: stream.num_tokens >= 530)
    reader.add("chat-11111111", list(stream.all_token_ids), hint)
    run([holder, reader], lambda: reader.endings)
    assert reader.told["fetched_tokens"] == [512]


@only(IS_0_11_0)
def test_a_release_that_cannot_go_on_after_a_load_neither_fetches_nor_lends(engine):
    answer(one := engine("kv_both"), prompt(1, 300))
    assert not (one.traits.fetches or one.traits.lends_cache or one.told["cards"])

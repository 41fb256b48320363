"""The connector under vLLM's real scheduler: never wrong, never stuck, no block lost."""

import copy
import itertools
import json
import math
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from vllm.config.quantization import QuantizationConfigArgs

from baton_connector.layout.groups import Group
from baton_connector.memory.base import KVMemory
from baton_connector.transfer.receiver import Receiver
from baton_connector.vllm_adapter import connector
from baton_deploy.launch.model import fetch
from tests.support.engines import MODEL
from tests.support.planning import (
    ChunkedLocalAttentionSpec,
    FullAttentionSpec,
    MambaSpec,
    SlidingWindowSpec,
)
from tests.support.scheduled import (
    CONTEXT,
    SHAPE,
    ScheduledEngine,
    assert_nothing_else_crosses,
    both_ways,
    hand_over,
    model_config,
    prompt,
    random_traffic,
    run_until_idle,
)


@pytest.fixture
def engine(closing):
    return lambda *args, **options: closing(ScheduledEngine(*args, **options))


FULL = FullAttentionSpec(**SHAPE)
MODELS = {
    "full": {},
    "window": {"specs": [FULL, SlidingWindowSpec(**SHAPE, sliding_window=256)]},
    "odd window": {"specs": [SlidingWindowSpec(**SHAPE, sliding_window=200)]},
    "chunks": {"specs": [FULL, ChunkedLocalAttentionSpec(**SHAPE, attention_chunk_size=256)]},
    "state": {
        "specs": [FULL, MambaSpec(CONTEXT, ((FULL.page_size_bytes // 2,),), (torch.float16,))],
        "prefix_caching": False,
    },
    "a spec for each layer": {"specs": [FULL, FullAttentionSpec(**{**SHAPE, "head_size": 64})]},
}
LENGTHS = [1, 2, 120, 128, 129, 250, 256, 327, 383, 384, 512, 600]


@pytest.mark.parametrize("options", [{}, {"policy": "priority"}, {"drafts": 3}], ids=str)
@pytest.mark.parametrize("seed", [0, 1])
def test_random_traffic_with_aborts_replays_and_a_tight_cache(engine, seed, options):
    prefill, decode = engine("kv_producer", blocks=512), engine("kv_consumer", blocks=10, **options)
    random_traffic(prefill, decode, seed, LENGTHS)


@pytest.mark.parametrize("length", [2, 200, 300])
@pytest.mark.parametrize("options", [{}, {"chunk_tokens": 96}, {"is_async": True}], ids=str)
@pytest.mark.parametrize("model", ["full", "window", "chunks"])
def test_the_unused_end_of_a_block_stays_on_its_engine(engine, model, options, length):
    prefill = engine("kv_producer", **MODELS[model], **options)
    assert_nothing_else_crosses(prefill, engine("kv_consumer", **MODELS[model]), length)


def test_steps_wait_for_a_load_only_when_there_is_nothing_to_compute(engine, monkeypatch):
    prefill, decode, waits = engine("kv_producer"), engine("kv_consumer"), []
    monkeypatch.setattr(Receiver, "linger", lambda receiver, secs: waits.append(secs))
    decode.add("stream", prompt(1, 5), None, max_tokens=20)
    # The prefill engine takes no further step, so its rank has yet to hear of the lease.
    decode.add("loading", prompt(2, 300), prefill.ticket(prompt(2, 300)))
    while "stream" not in decode.endings:
        decode.step()
    assert not waits
    for _ in range(3):
        decode.step()
    assert waits
    run_until_idle(prefill, decode)
    assert (decode.transfers, decode.recomputes) == (1, [])


@pytest.mark.parametrize("model", list(MODELS)[1:])
def test_random_traffic_on_every_kind_of_cache(engine, model):
    prefill = engine("kv_producer", blocks=512, **MODELS[model])
    decode = engine("kv_consumer", blocks=14, policy="priority", **MODELS[model])
    random_traffic(prefill, decode, 0, LENGTHS)


@pytest.mark.parametrize(("model", "length"), [("window", 511), ("chunks", 512), ("state", 300)])
def test_the_check_fails_where_prefill_does_not_stop_early(engine, monkeypatch, model, length):
    prefill, decode = (engine(role, **MODELS[model]) for role in ("kv_producer", "kv_consumer"))
    assert hand_over(prefill, decode, prompt(1, length)) > 0
    monkeypatch.setattr(Group, "can_repeat_last", lambda self, num_tokens: True)
    with pytest.raises(AssertionError, match=r"wrong KV|null block"):
        hand_over(prefill, decode, prompt(2, length))


def test_state_that_has_run_past_the_prompt_is_not_used(engine):
    prefill, decode = (engine(role, **MODELS["state"]) for role in ("kv_producer", "kv_consumer"))
    prefill.add("long", prompt(1, 50), {"do_remote_decode": True})
    prefill.scheduler.requests["long"].max_tokens = 2
    while "long" not in prefill.endings:
        prefill.step()
    decode.add("request", prompt(1, 50), prefill.endings["long"].kv_transfer_params)
    run_until_idle(prefill, decode)
    assert (decode.transfers, decode.recomputes) == (0, ["other_prompt"])


def test_a_preempted_request_does_not_spend_its_ticket_again(engine):
    prefill, decode = engine("kv_producer"), engine("kv_consumer", blocks=5)
    for first in (1, 2):
        decode.add(str(first), prompt(first, 200), prefill.ticket(prompt(first, 200)), 150)
    run_until_idle(prefill, decode)
    assert decode.preemptions > 0
    assert (len(decode.endings), decode.transfers, decode.recomputes) == (2, 2, [])


def test_loads_that_fill_the_cache_leave_room_for_draft_tokens(engine):
    prefill, decode = engine("kv_producer"), engine("kv_consumer", blocks=17, drafts=3)
    for first in range(8):
        decode.add(str(first), prompt(first, 256), prefill.ticket(prompt(first, 256)), 5)
    run_until_idle(prefill, decode)
    assert (len(decode.endings), decode.transfers) == (8, 8)


def test_an_urgent_request_that_does_not_fit_lets_a_finished_load_run(engine):
    prefill, decode = engine("kv_producer"), engine("kv_consumer", blocks=9, policy="priority")
    for first, priority in [(1, 9), (2, 0)]:
        decode.add(str(first), prompt(first, 600), prefill.ticket(prompt(first, 600)), 3, priority)
        decode.step()
    run_until_idle(prefill, decode)
    assert (len(decode.endings), decode.transfers) == (2, 2)


@pytest.mark.parametrize("blocks", range(14, 19))
def test_an_urgent_load_leaves_a_block_for_each_last_token(engine, blocks):
    prefill = engine("kv_producer", **MODELS["state"])
    decode = engine("kv_consumer", blocks=blocks, policy="priority", **MODELS["state"])
    for first in range(3):
        decode.add(str(first), prompt(first, 129), prefill.ticket(prompt(first, 129)), priority=9)
    urgent = prefill.ticket(prompt(3, 600))
    decode.step()
    decode.add("urgent", prompt(3, 600), urgent)
    run_until_idle(prefill, decode)
    assert (len(decode.endings), decode.transfers) == (4, 4)


def test_an_urgent_load_lets_a_failed_one_recompute(engine):
    prefill, decode = engine("kv_producer"), engine("kv_consumer", blocks=9, policy="priority")
    spent = prefill.ticket(prompt(1, 600))
    decode.add("first use", prompt(1, 600), spent)
    decode.abort("first use")
    run_until_idle(prefill, decode)
    decode.add("fails", prompt(1, 600), spent, priority=9)
    while not decode.recomputes:
        decode.step()
    # It gives its blocks back, and then has to wait.
    decode.add("in the way", prompt(2, 600), None, 5, priority=0)
    promote = getattr(decode.scheduler, "_handle_blocked_waiting_request", None)  # since 0.34
    (promote or decode.scheduler._try_promote_blocked_waiting_request)(
        decode.scheduler.requests["fails"]
    )
    decode.add("urgent", prompt(3, 600), prefill.ticket(prompt(3, 600)), priority=1)
    run_until_idle(prefill, decode)
    assert {"fails", "in the way", "urgent"} <= set(decode.endings)
    assert (decode.transfers, decode.recomputes) == (1, ["lease_gone"])


def test_engines_full_of_each_others_leases_recompute(engine):
    pair = [engine("kv_both", blocks=6, lease_secs=0.5) for _ in range(2)]
    tickets = [one.ticket(prompt(first, 600)) for first, one in enumerate(pair)]
    for first, other in enumerate(reversed(pair)):
        other.add("crossing", prompt(first, 600), tickets[first])
    run_until_idle(*pair)
    assert all("crossing" in one.endings for one in pair)
    assert "lease_gone" in pair[0].recomputes + pair[1].recomputes


def test_a_two_way_engine_renews_for_as_long_as_it_is_merely_busy(engine, monkeypatch):
    prefill, both = engine("kv_producer"), engine("kv_both", blocks=12)
    lent = both.ticket(prompt(2, 100))
    both.add("stream", prompt(3, 700), None, max_tokens=150)
    both.step()
    both.add("queued", prompt(1, 700), prefill.ticket(prompt(1, 700)))
    hours = itertools.count(time.monotonic(), 3600)
    monkeypatch.setattr(connector, "time", SimpleNamespace(monotonic=lambda: next(hours)))
    for _ in range(100):
        both.step()
        prefill.step()
    assert not (both.transfers or both.recomputes)
    monkeypatch.undo()
    decode = engine("kv_consumer")
    decode.add("lent", prompt(2, 100), lent)
    run_until_idle(prefill, both, decode)
    assert (both.transfers, both.recomputes) == (1, [])


@pytest.mark.parametrize("seed", [0, 1])
def test_random_traffic_both_ways_in_tight_caches(engine, seed):
    pair = [engine("kv_both", blocks=10, lease_secs=0.3) for _ in range(2)]
    both_ways(pair, seed, [prompt(first, 1000) for first in range(12)], [1, 200, 600, 900])


def test_a_queued_ticket_is_renewed(engine):
    prefill, decode = engine("kv_producer", lease_secs=1.5), engine("kv_consumer")
    decode.add("queued", prompt(1, 200), prefill.ticket(prompt(1, 200)))
    for _ in range(30):
        time.sleep(0.1)
        prefill.step()
    run_until_idle(prefill, decode)
    assert (decode.transfers, decode.recomputes) == (1, [])


def test_a_failed_load_is_counted_under_the_fail_policy_too(engine):
    prefill = engine("kv_producer", lease_secs=0.1)
    decode = engine("kv_consumer", on_failure="fail")
    ticket = prefill.ticket(prompt(1, 200))
    run_until_idle(prefill)
    decode.add("late", prompt(1, 200), ticket)
    run_until_idle(decode)
    assert (str(decode.endings["late"].finish_reason), decode.recomputes) == (
        "error",
        ["lease_gone"],
    )


def test_a_request_for_the_prompts_logits_is_computed_and_its_lease_released(engine):
    prefill, decode = engine("kv_producer"), engine("kv_consumer")
    decode.add("request", prompt(1, 200), prefill.ticket(prompt(1, 200)), logprobs=0)
    run_until_idle(prefill, decode)
    assert (decode.transfers, decode.recomputes) == (0, ["needs_logits"])


@pytest.mark.parametrize(
    "place",
    ["scheduler.decode.prompt_digest", "adapters.Adapters.digest", "identity.Identity.check"],
)
def test_a_fault_while_a_ticket_is_checked_still_releases_its_lease(engine, monkeypatch, place):
    prefill, decode = engine("kv_producer"), engine("kv_consumer")
    ticket = prefill.ticket(prompt(1, 200))
    monkeypatch.setattr(f"baton_connector.vllm_adapter.{place}", lambda *_: 1 / 0)
    decode.add("request", prompt(1, 200), ticket)
    run_until_idle(prefill, decode)  # long before the lease would expire
    assert (decode.transfers, decode.recomputes) == (0, ["internal"])


def test_copies_are_limited_only_while_an_answer_is_being_written(engine, monkeypatch):
    one, limits = engine("kv_both", copy_stall_ms=7), []
    monkeypatch.setattr(KVMemory, "limit_stall", lambda memory, secs: limits.append(secs))
    one.ticket(prompt(1, 200))  # its lease keeps the engine stepping
    one.add("stream", prompt(2, 5), None, max_tokens=3)
    for _ in range(5):
        one.step()
    assert limits == [math.inf, 0.007, 0.007, 0.007, math.inf, math.inf]


def test_a_rank_that_steps_with_others_always_limits_its_copies(engine, monkeypatch):
    one, limits = engine("kv_both", copy_stall_ms=7, replica=(1, 2)), set()
    monkeypatch.setattr(KVMemory, "limit_stall", lambda memory, secs: limits.add(secs))
    one.ticket(prompt(1, 200))
    one.step()
    assert limits == {0.007}


def test_an_engine_says_that_it_honours_seeds_and_hits_whole_blocks(engine):
    one = engine("kv_consumer")
    one.add("first", prompt(1, 5), None)
    run_until_idle(one)
    assert (one.traits.honours_seeds, one.traits.hit_tokens) == (True, 0)


def with_separate_config(folder):
    config = json.loads(model_config().hf_config.to_json_string())
    (folder / "config.json").write_text(json.dumps({**config, "rms_norm_eps": 0.1}))
    return {"model": model_config(hf_config_path=str(folder))}


def with_field(name, value):
    model = copy.copy(model_config())
    setattr(model, name, value)
    return {"model": model}


@pytest.mark.parametrize(
    "other",
    [
        lambda _: {"weights_id": "other weights"},
        lambda _: {"model": model_config(dtype="bfloat16")},
        lambda _: with_field("hf_overrides", {"rms_norm_eps": 0.1}),
        lambda _: with_field("quantization_config", QuantizationConfigArgs(ignore=["lm_head"])),
        with_separate_config,
        lambda _: {"specs": [FullAttentionSpec(**{**SHAPE, "block_size": 64})]},
        lambda _: {"specs": [SlidingWindowSpec(**SHAPE, sliding_window=256)]},
    ],
)
def test_kv_from_an_engine_that_differs_is_not_used(engine, other, tmp_path):
    prefill = engine("kv_producer", **{"weights_id": "same", **other(tmp_path)})
    decode = engine("kv_consumer", weights_id="same")
    decode.add("request", prompt(1, 200), prefill.ticket(prompt(1, 200)))
    run_until_idle(prefill, decode)
    assert (decode.transfers, decode.recomputes) == (0, ["other_fingerprint"])


def test_full_attention_keeps_the_fingerprint_that_every_release_expects(engine):
    fingerprint = engine("kv_producer").ticket(prompt(1, 5))["baton"]["fingerprint"]
    assert " ".join(fingerprint) == (
        "weights overrides config quantization rope window dtype kv_dtype block_size kernel layers"
    )


@pytest.fixture
def copy_of_the_model(tmp_path):
    return shutil.copytree(fetch(MODEL), tmp_path / "copy", copy_function=link_to_target)


def link_to_target(source, link):
    Path(link).symlink_to(Path(source).resolve())


def test_a_hub_model_matches_a_copy_of_it_in_a_folder(engine, copy_of_the_model):
    hub, local = engine("kv_both"), engine("kv_both", model=model_config(str(copy_of_the_model)))
    assert hand_over(hub, local, prompt(1, 200)) == hand_over(local, hub, prompt(2, 200)) > 0


def test_weights_that_change_while_an_engine_starts_stop_it(engine, tmp_path, monkeypatch):
    shutil.copy(fetch(MODEL) / "config.json", tmp_path)
    (weights := tmp_path / "pytorch_model.bin").write_bytes(b"old")

    def rewrite_then_shake_hands(self, handshake, shake_hands=ScheduledEngine._shake_hands):
        self.config.instance_id += "_dp1"  # as under Ray
        time.sleep(0.05)  # file times are coarse
        weights.write_bytes(b"new")
        shake_hands(self, handshake)

    monkeypatch.setattr(ScheduledEngine, "_shake_hands", rewrite_then_shake_hands)
    with pytest.raises(ValueError, match="changed while this engine started"):
        engine("kv_consumer", model=model_config(str(tmp_path)))

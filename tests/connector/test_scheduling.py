"""The connector under vLLM's real scheduler: never wrong, never stuck, no block lost."""

import contextlib
import copy
import json
import random
import time

import pytest
from vllm.config.quantization import QuantizationConfigArgs

from baton_connector.vllm_adapter import decode as decode_side
from tests.support.scheduled import ScheduledEngine, model_config, run_until_idle


@pytest.fixture
def engine():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            contextlib.closing(ScheduledEngine(*args, **options))
        )


def prompt(first, length):
    return [first, *[5] * (length - 1)]


@pytest.mark.parametrize("options", [{}, {"policy": "priority"}, {"drafts": 3}], ids=str)
@pytest.mark.parametrize("seed", [0, 1])
def test_random_traffic_with_aborts_replays_and_a_tight_cache(engine, seed, options):
    chance = random.Random(seed)
    prefill, decode = engine("kv_producer", blocks=512), engine("kv_consumer", blocks=10, **options)
    aborted = set()
    for number in range(60):
        tokens = prompt(chance.randrange(12), chance.choice([1, 2, 120, 128, 129, 250, 256, 600]))
        ticket = prefill.ticket(tokens)
        for copy_name in "ab"[: chance.choice([1, 1, 1, 2])]:
            limit, priority = chance.randint(1, 40), chance.randrange(3)
            decode.add(f"{number}{copy_name}", tokens, ticket, limit, priority)
        for _ in range(chance.randrange(8)):
            prefill.step()
            decode.step()
            if chance.random() < 0.1 and decode.scheduler.requests:
                aborted.add(victim := chance.choice(list(decode.scheduler.requests)))
                decode.abort(victim)
    run_until_idle(prefill, decode)
    assert {f"{number}a" for number in range(60)} <= aborted | set(decode.endings)
    assert decode.transfers > 10
    assert set(decode.recomputes) <= {"lease_gone", "cut"}  # from the tickets that were used twice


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


def test_engines_full_of_each_others_leases_recompute(engine, monkeypatch):
    monkeypatch.setattr(decode_side, "_BOTH_ROLES_RENEWAL_SECS", 0.5)
    pair = [engine("kv_both", blocks=6, lease_secs=0.5) for _ in range(2)]
    tickets = [one.ticket(prompt(first, 600)) for first, one in enumerate(pair)]
    for first, other in enumerate(reversed(pair)):
        other.add("crossing", prompt(first, 600), tickets[first])
    run_until_idle(*pair)
    assert all("crossing" in one.endings for one in pair)
    assert "lease_gone" in pair[0].recomputes + pair[1].recomputes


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
    ],
)
def test_kv_from_an_engine_that_differs_is_not_used(engine, other, tmp_path):
    prefill = engine("kv_producer", **{"weights_id": "same", **other(tmp_path)})
    decode = engine("kv_consumer", weights_id="same")
    decode.add("request", prompt(1, 200), prefill.ticket(prompt(1, 200)))
    run_until_idle(prefill, decode)
    assert (decode.transfers, decode.recomputes) == (0, ["other_fingerprint"])

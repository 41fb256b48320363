"""KV that crosses during its prefill, under vLLM's real schedulers: never early, never stale."""

import time

import pytest

from baton_connector.ledger.holds import Holds
from baton_connector.transfer import pull
from baton_connector.vllm_adapter import releases
from baton_connector.vllm_adapter.scheduler.early import EarlyLeases
from baton_connector.wire.failure import Reason
from baton_connector.wire.ticket import ask_for_ticket, new_lease_id
from tests.connector.adapter.test_scheduling import LENGTHS, MODELS
from tests.connector.adapter.test_siblings import GREETER, Greeter
from tests.support.overlapping import Front, random_overlaps
from tests.support.scheduled import BLOCK, ScheduledEngine, prompt, run_until_idle
from tests.support.waiting import until

BLOCK_BYTES = BLOCK * 3 * 32 * 2 * 2


@pytest.fixture
def front(closing, monkeypatch):
    # Here no runner zeroes or copies a block before its hooks.
    monkeypatch.setattr(releases, "notifies_before_writing", lambda config: True)

    def start(model="full", chunk_tokens=BLOCK, decode_blocks=64, **options):
        options = {"chunk_tokens": chunk_tokens, **MODELS[model], **options}
        prefill = closing(ScheduledEngine("kv_producer", **options))
        decode = closing(ScheduledEngine("kv_consumer", blocks=decode_blocks, **MODELS[model]))
        return closing(Front(prefill, decode))

    return start


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_random_traffic_that_overlaps_on_every_kind_of_cache(front, model, is_async):
    both = front(model, 100, decode_blocks=24, blocks=40, is_async=is_async, policy="priority")
    random_overlaps(both, f"{model} {is_async}", [*LENGTHS, 700, 900, 900, 1000])


@pytest.mark.parametrize("is_async", [False, True])
def test_all_chunks_but_the_last_cross_early(front, is_async):
    both = front(is_async=is_async)
    split = both.follow(prompt(1, 8 * BLOCK - 9))
    both.finish()
    assert split.answer in both.decode.endings and not both.decode.recomputes
    assert both.decode.received_bytes == both.prefill.sent_bytes == 8 * BLOCK_BYTES
    assert both.decode.early_bytes == 7 * BLOCK_BYTES


@pytest.mark.parametrize(
    ("model", "early_blocks", "blocks"), [("state", 6, 7 + 1), ("window", 6 + 2, 7 + 3)]
)
def test_state_and_the_last_window_cross_at_the_end(front, model, early_blocks, blocks):
    both = front(model)
    both.follow(prompt(1, 6 * BLOCK + 50))
    both.finish()
    found = both.decode.early_bytes, both.decode.received_bytes
    assert found == (early_blocks * BLOCK_BYTES, blocks * BLOCK_BYTES)


def test_no_ticket_leaves_while_a_prompt_queues(front):
    both = front()
    both.prefill.add("ahead", prompt(2, 5 * BLOCK), None)
    split = both.ask(prompt(1, 300))
    both.run(lambda: "ahead" in both.prefill.endings)
    both.listen(wait_ms=50)
    assert split.answer is None
    both.prefill.step()
    both.listen(wait_ms=30_000)
    assert split.answer is not None and split.name not in both.prefill.endings
    both.finish()


def test_a_preempted_prompt_is_withdrawn_and_crosses_under_its_other_lease(front):
    both = front()
    split = both.follow(prompt(1, 900))
    both.step()
    both.prefill.preempt_last()
    both.finish()
    assert (both.withdrawals, split.ticket_id) == (1, split.id)
    assert (both.decode.transfers, both.decode.recomputes) == (1, [])


def test_a_load_whose_prefill_is_lost_waits_to_be_cancelled_and_else_recomputes(front, monkeypatch):
    monkeypatch.setitem(pull.GRACE_SECS, Reason.CUT, 600)
    both = front()
    split = both.follow(prompt(1, 900))
    both.prefill.abort(split.name)
    for _ in range(50):
        both.prefill.step()
        both.decode.step()
    assert both.decode.computed == 0 and both.prefill.is_idle()
    both.leave(split)
    both.finish()
    assert (both.decode.computed, both.decode.recomputes) == (0, [])

    monkeypatch.setattr(pull, "GRACE_SECS", {})
    both.prefill.abort(both.follow(prompt(2, 900)).name)
    run_until_idle(both.prefill, both.decode)
    assert both.decode.computed >= 900 and len(both.decode.recomputes) == 1


def test_a_lease_that_its_reader_releases_pins_nothing_when_the_prefill_ends(front):
    both = front()
    split = both.follow(prompt(1, 1000))
    both.decode.abort(split.answer)
    run_until_idle(both.decode)
    control = both.prefill.scheduler.connector._prefill.control
    until(lambda: not control._leases._early)
    run_until_idle(both.prefill)
    assert both.prefill.endings[split.name].kv_transfer_params is None


def test_only_two_long_prompts_are_followed_at_once(front):
    both = front(chunk_tokens=512)
    both.prefill.config.scheduler_config.long_prefill_token_threshold = BLOCK
    splits = [both.ask(prompt(first, length)) for first, length in enumerate((900, 900, 900, 50))]
    both.finish()
    is_early = [split.ticket_id == split.early_id for split in splits]
    assert (is_early, both.decode.transfers) == ([True, True, False, True], 4)


def test_a_leg_that_wants_a_longer_answer_gets_no_early_lease(front):
    both, lease_id = front(), new_lease_id()
    both.prefill.add("long", prompt(1, 300), ask_for_ticket(lease_id, new_lease_id()), max_tokens=2)
    both.run(lambda: "long" in both.prefill.endings)
    assert both.prefill.endings["long"].kv_transfer_params["baton"]["lease_id"] == lease_id


def test_kv_computed_on_another_connectors_failed_load_is_not_lent(front, monkeypatch):
    both, failed = front(after=[GREETER]), []
    engine = both.prefill

    def offer(connector, request, num_computed_tokens):
        return (0 if failed else 2 * BLOCK), False

    def run_on_garbage(request_id, num_tokens, run=engine._run):
        if failed:
            return run(request_id, num_tokens)
        failed.append({engine.scheduler.kv_cache_manager.get_block_ids(request_id)[0][0]})
        return []

    def bad_blocks(connector):
        blocks, failed[:] = set().union(*failed), [set()] * len(failed)
        return blocks

    monkeypatch.setattr(Greeter, "get_num_new_matched_tokens", offer)
    monkeypatch.setattr(Greeter, "get_block_ids_with_load_errors", bad_blocks)
    monkeypatch.setattr(engine, "_run", run_on_garbage)
    both.follow(prompt(1, 900))
    both.finish()
    assert (both.withdrawals, both.decode.transfers, both.decode.recomputes) == (1, 1, [])


def test_the_check_fails_where_a_chunk_is_lent_once_it_is_scheduled(front, monkeypatch):
    def grow_at_once(holds, order, grow=Holds.grow):
        grow(holds, order)
        holds.end_step()

    both = front()
    monkeypatch.setattr(Holds, "grow", grow_at_once)
    both.prefill.before_forward = lambda: time.sleep(0.05)
    with pytest.raises(AssertionError, match="wrong KV"):
        both.follow(prompt(1, 900))
        both.finish()


def test_the_check_fails_where_a_preempted_lease_stays(front, monkeypatch):
    both = front(blocks=9, prefix_caching=False, policy="priority")
    monkeypatch.setattr(EarlyLeases, "_withdraw", lambda *_: None)
    both.follow(prompt(1, 900), priority=9)
    both.step()
    both.prefill.preempt_last()
    both.prefill.add("urgent", prompt(2, 1000), None)
    with pytest.raises(AssertionError, match="under a reader"):
        both.finish()

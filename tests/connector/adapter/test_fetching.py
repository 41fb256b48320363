"""Prefixes that cross from one engine's cache to another's, under vLLM's real schedulers."""

import socket
import time

import pytest
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import Request

from baton_connector.transfer import calls
from baton_connector.transport.tcp import Connection
from baton_connector.vllm_adapter.scheduler.prefix_cache import PrefixCache
from baton_connector.wire.address import Address
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.fetching import HINT_KEY, sign_address, verify_address, write_hint
from baton_connector.wire.messages import Wanted
from baton_connector.wire.signing import NO_SECRET, SECRET_FILE_VARIABLE, Signer
from baton_connector.wire.ticket import new_lease_id
from tests.connector.adapter.test_scheduling import LENGTHS, MODELS
from tests.connector.adapter.test_siblings import GREETER
from tests.support.fetching import answer, card_of, fetch, hint_for, random_fetches, run
from tests.support.scheduled import BLOCK, ScheduledEngine, hand_over, prompt, run_until_idle
from tests.support.waiting import free_port, until

TEXT = prompt(1, 5 * BLOCK + 20)
CACHING = [name for name, options in MODELS.items() if options.get("prefix_caching", True)]


@pytest.fixture
def engine(closing):
    return lambda role="kv_both", **options: closing(ScheduledEngine(role, **options))


@pytest.fixture
def pair(engine):
    reader, holder = engine(), engine()
    answer(holder, TEXT)
    return reader, holder


def asked(reader, holder, name="request", tokens=TEXT, **options):
    """Return once the question lies with the holder, which has not taken a step since."""
    reader.add(name, tokens, hint_for(holder, **options))
    until(holder.scheduler.connector.has_pending_push_work)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("model", CACHING)
def test_random_fetches_on_every_kind_of_cache(engine, model, is_async):
    options = {"blocks": 40, "chunk_tokens": 200, "policy": "priority", **MODELS[model]}
    engines = [engine(is_async=is_async, **options) for _ in range(3)]
    random_fetches(engines, f"{model} {is_async}", [*LENGTHS, 700, 900, 900])


def test_only_the_rest_is_computed_and_the_holder_computes_nothing(pair):
    reader, holder = pair
    assert fetch(reader, holder, [*TEXT, *[9] * 200]) == (5 * BLOCK, 220)
    assert holder.computed == len(TEXT) and holder.told["lent_tokens"] == [5 * BLOCK]


def test_the_reader_takes_only_the_blocks_that_match_and_that_it_lacks(pair):
    reader, holder = pair
    answer(reader, TEXT[: BLOCK + 1])
    changed = [*TEXT[: 3 * BLOCK + 5], 9, *TEXT[3 * BLOCK + 6 :]]
    assert fetch(reader, holder, changed) == (2 * BLOCK, 2 * BLOCK + 20)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("length", [30, 3 * BLOCK - 1, 3 * BLOCK, 3 * BLOCK + 1])
@pytest.mark.parametrize("model", ["window", "odd window"])
def test_a_window_is_lent_at_the_end_of_an_answer(engine, model, length, is_async):
    reader, prefill, writer = (engine(is_async=is_async, **MODELS[model]) for _ in range(3))
    for count in (BLOCK + 9, 3 * BLOCK + 9):
        hand_over(prefill, writer, first := prompt(count, length), max_tokens=count)
        turn = [*first, *[7] * count, *[9] * 20]
        lent = (length + count - 1) // BLOCK * BLOCK
        assert fetch(reader, writer, turn) == (lent, len(turn) - lent)


def test_a_window_is_not_kept_all_along_a_prompt(engine):
    reader, holder = (engine(**MODELS["window"]) for _ in range(2))
    answer(holder, prompt(1, 7 * BLOCK + 20), max_tokens=3)
    assert fetch(reader, holder, prompt(1, 4 * BLOCK + 20))[0] == 0


@pytest.mark.parametrize(
    ("local", "held", "hint", "outcome"),
    [
        (0, 7, {"is_move": True}, "loaded"),
        (0, 6, {"is_move": True}, "loaded"),
        (0, 5, {"is_move": True}, "partial"),
        (2, 2, {"is_move": True}, "missed"),
        (7, 2, {"is_move": True}, "unneeded"),
        (0, 2, {"num_tokens": 7 * BLOCK}, "partial"),
        (2, 2, {"num_tokens": 5 * BLOCK}, "missed"),
        (0, 2, {"num_tokens": 3 * BLOCK}, "loaded"),
        (5, 7, {"num_tokens": 7 * BLOCK}, "loaded"),
        (0, 2, {}, "loaded"),
    ],
)
def test_a_fetch_is_judged_by_the_hinted_tokens_that_are_left_to_compute(
    engine, monkeypatch, local, held, hint, outcome
):
    reader, holder, told = engine(), engine(), []
    monkeypatch.setattr(reader.scheduler.connector._fetches, "_tell", told.append)
    answer(reader, prompt(1, local * BLOCK + 1))
    answer(holder, prompt(1, held * BLOCK + 1))
    reader.add("request", prompt(1, 7 * BLOCK + 20), hint_for(holder, **hint))
    run_until_idle(reader, holder)
    assert reader.told["fetches"] == [outcome]
    assert [(n.outcome, n.num_tokens) for n in told] == [(outcome, max(0, held - local) * BLOCK)]


def test_an_answer_is_lent_with_its_prompt_by_a_decode_engine_to_a_prefill_engine(engine):
    reader, writer = engine("kv_producer"), engine("kv_consumer", lends_cache=True)
    answer(writer, prompt(1, 30), max_tokens=400)
    turn = [*prompt(1, 30), *[7] * 400, *[9] * 25]
    card_of(writer)
    reader.add("reading", turn, {"do_remote_decode": True, **hint_for(writer)})
    run([reader, writer], lambda: "reading" in reader.endings)
    assert reader.computed == len(turn) - 3 * BLOCK
    other = engine("kv_consumer")
    other.add("answer", turn, reader.endings["reading"].kv_transfer_params)
    run_until_idle(reader, writer, other)
    assert other.computed == 1


@pytest.mark.parametrize(
    ("held", "wanted", "is_lent"),
    [("a", "a", True), ("a", "b", False), ("a", None, False), (None, "a", False)],
)
def test_nothing_is_lent_across_salts(engine, held, wanted, is_lent):
    reader, holder = engine(), engine()
    answer(holder, TEXT, cache_salt=held)
    assert fetch(reader, holder, TEXT, cache_salt=wanted)[0] == is_lent * 5 * BLOCK
    assert reader.told["fetches"] == ["loaded" if is_lent else "missed"]


def test_a_prefix_ends_where_the_media_differ(engine, monkeypatch):
    def images(*names):
        places = (PlaceholderRange(at * BLOCK + 9, 50) for at in (1, 3))
        specs = zip(names, places, strict=True)
        return {"mm_features": [MultiModalFeatureSpec(None, "image", *each) for each in specs]}

    reader, holder = engine(), engine()
    monkeypatch.setattr(Request, "has_encoder_inputs", False)  # the model has no encoder
    answer(holder, TEXT, **images("cat", "dog"))
    assert fetch(reader, holder, TEXT, **images("cat", "cow"))[0] == 3 * BLOCK
    assert fetch(reader, holder, TEXT, **images("hen", "dog"))[0] == 0


def test_an_adapter_is_matched_by_its_name_and_its_weights(engine, tmp_path):
    def adapter(name, folder, weights):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "adapter_model.safetensors").write_bytes(weights)
        return {"lora_request": LoRARequest(name, 1, str(tmp_path / folder))}

    holder = engine()
    answer(holder, TEXT, **adapter("one", "held", b"same"))
    assert fetch(engine(), holder, TEXT, **adapter("one", "copy", b"same"))[0] == 5 * BLOCK
    assert fetch(engine(), holder, TEXT, **adapter("two", "copy", b"same"))[0] == 0
    assert fetch(engine(), holder, TEXT)[0] == 0
    assert fetch(reader := engine(), holder, TEXT, **adapter("one", "other", b"else"))[0] == 0
    assert reader.recomputes == ["other_prompt"]
    # The name now means other weights there too, but its old blocks are still cached.
    answer(holder, [1], **adapter("one", "other", b"else"))
    assert fetch(engine(), holder, TEXT, **adapter("one", "other", b"else"))[0] == 0


def test_an_engine_of_other_weights_lends_nothing_that_is_used(engine):
    reader, holder = engine(weights_id="new"), engine(weights_id="old")
    answer(holder, TEXT)
    assert fetch(reader, holder, TEXT) == (0, len(TEXT))
    assert reader.recomputes == ["other_fingerprint"]


def test_a_full_and_backed_up_holder_lends_in_its_next_step(engine):
    reader, holder = engine(), engine(chunk_tokens=BLOCK, blocks=200)
    answer(holder, TEXT)
    for number in range(20):  # more than it has slots
        holder.add(f"other-{number}", prompt(10 + number, 1000), None, max_tokens=20)
    holder.step()
    asked(reader, holder)
    holder.step()
    run([reader], lambda: "request" in reader.endings)
    assert reader.computed == 20


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("is_guarded", [True, False])
def test_blocks_that_are_scheduled_but_not_computed_are_not_lent(
    engine, monkeypatch, is_async, is_guarded
):
    if not is_guarded:  # to show that this test can see it
        monkeypatch.setattr(PrefixCache, "_final_tokens", lambda self, pin, _: pin.num_tokens)
    reader, holder = engine(), engine(chunk_tokens=2 * BLOCK, is_async=is_async)
    card_of(holder)
    holder.add("first", TEXT, None)
    holder.step()
    asked(reader, holder)
    holder.before_forward = lambda: run([reader], lambda: "request" in reader.endings)
    if is_guarded:
        holder.step()
        assert reader.told["fetched_tokens"] == [2 * BLOCK]
    else:
        with pytest.raises(AssertionError, match="wrong KV"):
            holder.step()


def test_what_another_connector_has_only_just_loaded_is_not_lent(engine):
    filler = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}  # it makes KV up
    reader, holder = engine(), engine(after=[filler])
    card_of(holder)
    holder._run = lambda request_id, num_tokens: [7]
    holder.add("first", TEXT, None, max_tokens=50)
    holder.step()
    reader.add("request", TEXT, hint_for(holder))
    until(holder.scheduler.connector.has_pending_push_work)
    holder.step()
    run([reader], lambda: "request" in reader.endings)
    assert reader.told["fetches"] == ["missed"]


def test_fetching_beside_another_connector(engine):
    engines = [engine(after=[GREETER], blocks=40) for _ in range(3)]
    random_fetches(engines, "siblings", [300, 700, 900], count=10)


def test_lent_blocks_are_not_evicted_and_do_not_look_common_to_all_requests(engine):
    reader, holder = engine(), engine(blocks=16)
    answer(holder, TEXT)
    asked(reader, holder)
    for number in range(3):
        holder.add(f"evicting-{number}", prompt(10 + number, 900), None)
        run([holder], lambda name=f"evicting-{number}": name in holder.endings)
    holder.add("shares", TEXT, None, max_tokens=9)
    holder.add("does not", prompt(2, 200), None, max_tokens=9)
    holder.step()
    manager = holder.scheduler.kv_cache_manager
    if hasattr(manager, "get_num_common_prefix_blocks"):  # for cascade attention, until vLLM 0.34
        assert manager.get_num_common_prefix_blocks("shares") == [0]
    run_until_idle(reader, holder)
    assert reader.computed == 20


def test_at_most_half_of_the_cache_is_pinned_for_others(engine):
    reader, holder = engine(), engine(blocks=16)
    for first in (1, 2):
        answer(holder, prompt(first, len(TEXT)))
    for number, first in enumerate((1, 2, 1)):
        reader.add(f"request-{number}", prompt(first, len(TEXT)), hint_for(holder))
        until(lambda: holder.scheduler.connector._lender._queries)
        holder.step()
    assert holder.told["lent_tokens"] == [5 * BLOCK] * 2  # the same blocks, twice
    run_until_idle(reader, holder)


def test_a_holder_whose_step_outlasts_the_patience_costs_a_compute_and_pins_nothing(pair):
    reader, holder = pair
    asked(reader, holder, patience_secs=0.05)
    run([reader], lambda: "request" in reader.endings)
    assert (reader.told["fetches"], reader.computed) == (["late"], len(TEXT))
    run_until_idle(holder)


def test_a_load_that_outlasts_the_patience_is_given_up_and_tells_of_the_link(pair, monkeypatch):
    reader, holder = pair
    send = Connection.send

    def crawl(connection, buffers):
        time.sleep(1.5 if sum(map(len, buffers)) > 10_000 else 0)
        send(connection, buffers)

    receiver = reader.rank._worker._receiver
    receiver._options = receiver._options._replace(transport="tcp")
    monkeypatch.setattr(Connection, "send", crawl)
    asked(reader, holder, patience_secs=0.5)
    run_until_idle(reader, holder)
    assert (reader.told["fetches"], reader.computed) == (["slow"], len(TEXT))
    ((_, num_bytes, secs),) = reader.told["links"]
    assert num_bytes == 5 * BLOCK * reader.traits.token_bytes == 5 * BLOCK * 3 * 32 * 2 * 2
    assert secs >= 0.5


@pytest.mark.parametrize("stage", ["asking", "waiting", "loading"])
def test_a_reader_that_leaves_frees_the_holders_blocks(pair, stage):
    reader, holder = pair
    asked(reader, holder)
    if stage != "asking":
        holder.step()
        until(lambda: reader.scheduler.connector._fetches._open["request"].answers)
    if stage == "loading":
        reader.step()
    reader.abort("request")
    run_until_idle(reader, holder)
    assert not reader.computed


def test_a_lease_whose_reader_has_died_expires(engine):
    holder = engine(lease_secs=0.1)
    answer(holder, TEXT)
    reader = engine()
    reader.scheduler.connector._decode._leases.close()
    asked(reader, holder)
    run_until_idle(holder)
    assert sum(holder.told["expired_leases"]) == 1


def test_a_holder_that_has_died_costs_a_compute(pair):
    reader, holder = pair
    hint = hint_for(holder)
    holder.close()
    reader.add("request", TEXT, hint)
    run_until_idle(reader)
    assert (reader.recomputes, reader.computed) == (["unreachable"], len(TEXT))


def test_the_longest_of_several_offers_is_taken(engine, pair):
    (reader, holder), lesser = pair, engine()
    answer(lesser, TEXT[:300])
    reader.add("request", TEXT, hint_for(lesser, holder))
    run_until_idle(reader, lesser, holder)
    assert (reader.computed, lesser.sent_bytes) == (20, 0)


@pytest.mark.parametrize(
    "hint",
    [
        None,
        "text",
        {"id": "0" * 32, "cards": [], "patience_ms": 5},
        {"id": "0" * 32, "cards": ["127.0.0.1/x/00"], "patience_ms": 5},
        {"id": "0" * 32, "cards": ["127.0.0.1"], "patience_ms": 5},
        {"id": "0" * 32, "cards": ["\ud800/1/00"], "patience_ms": 5},
    ],
)
def test_a_broken_hint_costs_a_compute(engine, hint):
    reader = engine()
    reader.add("request", TEXT, {HINT_KEY: hint})
    run_until_idle(reader)
    assert (reader.recomputes, reader.computed) == (["malformed"], len(TEXT))


def test_no_prompt_goes_to_an_address_that_the_secret_does_not_vouch_for(engine, monkeypatch):
    monkeypatch.setenv("BATON_KV_SECRET", "ours")
    reader = engine()
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        card = sign_address(Address(*stranger.getsockname()), Signer("theirs"))
        reader.add("request", TEXT, write_hint(new_lease_id(), [card], 5))
        run_until_idle(reader)
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()
    assert reader.recomputes == ["bad_signature"]


def test_a_holder_tells_nothing_to_a_reader_without_the_secret(engine, monkeypatch):
    monkeypatch.setenv("BATON_KV_SECRET", "ours")
    holder = engine()
    wanted = Wanted(new_lease_id(), bytes(8 * 300), None, None, (), 1, 1000)
    with pytest.raises(TransferError) as caught:
        calls.borrow(verify_address(card_of(holder), Signer("ours")), wanted, NO_SECRET)
    assert caught.value.reason is Reason.BAD_SIGNATURE and holder.is_idle()


def test_a_card_follows_the_secret(engine, monkeypatch, tmp_path):
    (file := tmp_path / "secrets").write_text("old\n")
    monkeypatch.setenv(SECRET_FILE_VARIABLE, str(file))
    holder = engine()
    address = verify_address(card_of(holder), Signer("old"))
    file.write_text("new\n")
    until(lambda: answer(holder, [1]) or len(holder.told["cards"]) == 2)
    assert verify_address(card_of(holder), Signer("new")) == address


def test_a_request_that_needs_the_prompts_logits_fetches_nothing(pair):
    reader, holder = pair
    assert fetch(reader, holder, TEXT, logprobs=1) == (0, len(TEXT))
    assert not holder.told["lent_tokens"]


@pytest.mark.parametrize(
    ("options", "lends", "fetches"),
    [
        ({"role": "kv_producer"}, True, True),
        ({"role": "kv_consumer"}, False, True),
        ({"role": "kv_consumer", "lends_cache": True}, True, True),
        ({"lends_cache": False}, False, True),
        ({"prefix_caching": False}, False, True),
        ({"on_failure": "fail"}, True, False),
    ],
)
def test_an_engine_says_what_it_can_do(engine, options, lends, fetches):
    answer(one := engine(**options), [1])
    assert (one.traits.lends_cache, one.traits.fetches) == (lends, fetches)
    assert bool(one.told["cards"]) == lends


def test_a_decode_engine_with_a_prefill_engines_port_still_starts_and_lends(engine):
    reader = engine("kv_producer", port=(port := free_port()))
    holder = engine("kv_consumer", port=port, lends_cache=True)
    answer(holder, TEXT)
    assert fetch(reader, holder, TEXT)[0] == 5 * BLOCK


def test_a_stream_that_moves_takes_its_kv_and_its_first_counts_along(pair, monkeypatch):
    reader, holder = pair
    told = []
    monkeypatch.setattr(reader.scheduler.connector._fetches, "_tell", told.append)
    holder.add("chat-twin-00000000", TEXT[:100], None, max_tokens=500)
    holder.add("chat-mine-00000000", TEXT[:300], None, max_tokens=500)
    stream = holder.scheduler.requests["chat-mine-00000000"]
    run([holder], lambda: stream.num_output_tokens >= 250)
    asked(reader, holder, "chat-mine-11111111", list(stream.all_token_ids)[:540], is_move=True)
    run([holder, reader], lambda: reader.endings)
    assert reader.computed == 540 - 4 * BLOCK
    assert [(news.num_tokens, news.first_counts[0]) for news in told] == [(4 * BLOCK, 2 * BLOCK)]

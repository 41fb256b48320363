"""A drafter of several modules makes vLLM keep blocks behind a window, on one side or both."""

import pytest
from vllm.config import SpeculativeConfig, VllmConfig

from baton_connector.vllm_adapter import internals, releases
from tests.connector.adapter.test_scheduling import MODELS
from tests.support.fetching import answer, fetch
from tests.support.overlapping import Front
from tests.support.scheduled import BLOCK, ScheduledEngine, hand_over, prompt

pytestmark = pytest.mark.parametrize("model", ["window", "odd window"])

SIDES = pytest.mark.parametrize("drafts", [(4, 4), (0, 4), (4, 0), (2, 4)], ids=str)


@pytest.fixture
def engine(closing, monkeypatch, model):
    monkeypatch.setattr(releases, "notifies_before_writing", lambda config: True)
    # vLLM 0.30 asks the first, and later releases the second.
    monkeypatch.setattr(SpeculativeConfig, "use_multi_module_mtp", lambda _: True, raising=False)
    lookahead = property(lambda config: config.num_speculative_tokens)
    monkeypatch.setattr(VllmConfig, "num_prefill_lookahead_tokens", lookahead, raising=False)
    return lambda drafts: closing(
        ScheduledEngine("kv_both", drafts=drafts, chunk_tokens=2 * BLOCK, **MODELS[model])
    )


def edges(model):
    """The lengths around the one at which the window begins with the third block."""
    edge = 2 * BLOCK + MODELS[model]["specs"][-1].sliding_window - 1
    return range(edge - 1, edge + 5)


def use_what_is_cached(one, tokens):
    for length in range(BLOCK + 1, len(tokens), BLOCK):
        answer(one, tokens[:length])


@SIDES
def test_a_prompt_crosses(engine, model, drafts):
    prefill, decode = map(engine, drafts)
    for length in edges(model):
        assert hand_over(prefill, decode, prompt(length, length)) > 0
        use_what_is_cached(decode, prompt(length, length))
    assert not decode.recomputes


@SIDES
def test_a_prompt_crosses_during_its_prefill(engine, closing, model, drafts):
    front = closing(Front(*map(engine, drafts)))
    for length in edges(model):
        front.follow(prompt(length, length))
        front.finish()
    assert (front.decode.transfers, front.decode.recomputes) == (len(edges(model)), [])


@SIDES
def test_a_prefix_is_fetched(engine, drafts):
    holder, reader = map(engine, drafts)
    answer(holder, prompt(1, 5 * BLOCK + 20))
    assert fetch(reader, holder, prompt(1, 6 * BLOCK)) == (5 * BLOCK, BLOCK)
    use_what_is_cached(reader, prompt(1, 6 * BLOCK))


@pytest.mark.parametrize("count", [3 * BLOCK + 2, 3 * BLOCK + 60])
def test_an_answer_is_lent_but_for_the_block_that_a_drafter_drops(engine, monkeypatch, count):
    monkeypatch.setattr(SpeculativeConfig, "use_eagle", lambda _: True)
    holder, reader = engine(4), engine(4)
    answer(holder, prompt(1, 3 * BLOCK), max_tokens=count)
    lent, _ = fetch(reader, holder, [*prompt(1, 3 * BLOCK), *[7] * count, *[9] * 20])
    # The drafter may still rewrite the last three tokens, so their block is not cached.
    assert lent == (3 * BLOCK + count - 1 - 3) // BLOCK * BLOCK - BLOCK


def test_the_check_fails_if_the_block_behind_the_window_is_kept(engine, monkeypatch, model):
    monkeypatch.setattr(internals, "free_first_blocks", lambda *_: None)
    prefill, decode, length = engine(4), engine(4), edges(model)[2]
    hand_over(prefill, decode, prompt(1, length))
    with pytest.raises(AssertionError, match="wrong KV"):
        use_what_is_cached(decode, prompt(1, length))

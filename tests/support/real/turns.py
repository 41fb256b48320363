"""A conversation's second turn, and a running stream, on another engine than wrote the answer."""

import json

from baton_connector.vllm_adapter.stats import FETCH_OUTCOMES
from baton_connector.wire.fetching import write_hint
from baton_connector.wire.ticket import new_lease_id
from baton_proxy.fleet.report import read_report
from tests.support.cluster import assert_same, complete

BLOCK = 128
_ANSWER = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


def check_lends_answers(pair):
    """The decode engine writes each answer from a loaded prompt. The prefill engine fetches it."""
    for length in (300, 3 * BLOCK):
        first = pair.fresh(length)
        body = {"prompt": first, "max_tokens": 450, "kv_transfer_params": pair.ticket(first)}
        (choice,) = pair.decode.http.post("/v1/completions", json=body | _ANSWER).json()["choices"]
        turn = first + choice["token_ids"] + pair.fresh(20)
        lent = (length + 449) // BLOCK * BLOCK
        assert fetched(pair, turn, num_tokens=450) == (len(turn) - lent, "loaded")
    tokens = pair.fresh(100)
    body = {"prompt": tokens, "max_tokens": 900, "kv_transfer_params": pair.ticket(tokens)}
    with pair.decode.http.stream(
        "POST", "/v1/completions", json=body | _ANSWER | {"stream": True}
    ) as stream:
        lines = filter(None, stream.iter_lines())
        while len(tokens) < 530:
            tokens += json.loads(next(lines).removeprefix("data: "))["choices"][0]["token_ids"]
        assert fetched(pair, tokens[:530], is_move=True) == (530 - 4 * BLOCK, "loaded")


def fetched(pair, prompt, **hinted):
    """Check the prefill engine's answer. Return the tokens that it computed, and the outcome."""
    cards = read_report(pair.decode.http.get("/metrics").content).signed_addresses
    before = pair.prefill.metrics()
    hint = write_hint(new_lease_id(), cards, 60, **hinted)
    answer = complete(pair.prefill, prompt, kv_transfer_params=hint)
    assert_same(answer, complete(pair.plain, prompt))
    after = pair.prefill.metrics()

    def rise(name, **labels):
        return after(f"vllm:{name}_total", **labels) - before(f"vllm:{name}_total", **labels)

    (outcome,) = (each for each in FETCH_OUTCOMES if rise("baton_fetches", outcome=each))
    return rise("prompt_tokens_by_source", source="local_compute"), outcome

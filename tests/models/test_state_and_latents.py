"""Recurrent state and MLA, on real engines."""

import itertools

import pytest

from tests.support.cluster import assert_same, complete
from tests.support.real.models import save_model
from tests.support.real.pools import IN_CHUNKS, STAGED, Engines, Pair, ready
from tests.support.real.turns import check_lends_answers

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800)]


def test_mamba_beside_attention(tmp_path, monkeypatch):
    # The same prompts whichever tests ran before: on some, this model is 0.0001 off the plain one.
    monkeypatch.setattr("tests.support.real.pools._seeds", itertools.count())
    model, lengths = save_model(tmp_path / "model", "recurrent"), (2, 3, 128, 129, 130, 257, 700)
    flags = ("--worker-cls", "tests.support.real.float_mamba.CPUWorker", *IN_CHUNKS)
    with Engines(tmp_path) as engines:
        plain, direct, staged = ready(
            engines.plain(model, *flags),
            engines.baton("direct", model, *flags),
            engines.baton("staged", model, *flags, *STAGED, blocks=96),
        )
        for prefill, decode in [(direct, staged), (staged, direct)]:
            pair = Pair(plain, prefill, decode)
            pair.check_crosses(lengths, stops_early=lengths)
            prompt = pair.fresh(600)
            pair.split(prompt[:257])
            work = pair.split(prompt)
            assert (work.cached, work.loaded, work.recomputes()) == (256, 343, 0)
            pair.check_fetches(held=300, length=600, fetched=256)
        check_lends_answers(pair)
        # The state of a prefill that ran on past its prompt is of no use, and is not used.
        prompt = pair.fresh(200)
        body = {"prompt": prompt, "max_tokens": 5, "prompt_logprobs": 0}
        body["kv_transfer_params"] = {"do_remote_decode": True}
        with pair.watch() as work:
            ticket = prefill.http.post("/v1/completions", json=body).json()["kv_transfer_params"]
            answer = complete(decode, prompt, kv_transfer_params=ticket)
        assert_same(answer, complete(plain, prompt))
        assert work.recomputes(reason="other_prompt") == 1
        prefill.sabotage("compute_slowly")
        pair.check_overlaps(tmp_path, [600])


@pytest.mark.full
def test_mla_whose_latent_every_rank_holds(tmp_path):
    model = save_model(tmp_path / "model", "mla")
    # With vLLM's own CPU ops, even a plain MLA engine's prefill and decode steps disagree.
    flags = ("--compilation-config", '{"custom_ops": ["none"]}')
    with Engines(tmp_path) as engines:
        plain, single, double = ready(
            engines.plain(model, *flags),
            engines.baton("single", model, *flags, blocks=200),
            engines.baton("double", model, *flags, "--tensor-parallel-size", "2", blocks=150),
        )
        for prefill, decode in [(single, double), (double, single)]:
            Pair(plain, prefill, decode).check_crosses((2, 16, 17, 300))

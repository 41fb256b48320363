"""Faults that need engines of their own: each ends in the right answer, and all blocks back."""

import base64
import io
import json
import os
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import safetensors.torch
import torch

from baton_proxy.formats import errors
from baton_proxy.request.screening import EMBEDS_REFUSAL
from tests.support.cluster import assert_same, complete
from tests.support.real.models import png, save_adapter, save_model, save_vision_model
from tests.support.real.pools import STAGED, Engines, Pair, hint_for, ready
from tests.support.waiting import free_port, until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800)]

LEASE_SECS = 3
TAUGHT_TOKEN = 500


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("never-wrong")
    shutil.copytree(save_model(folder / "model", "full"), folder / "copy")
    for seed in (1, 2):
        save_adapter(folder / f"adapter-{seed}", seed)
    return folder


@pytest.fixture(scope="module")
def engines(folder):
    with Engines(folder) as engines:
        yield engines


@pytest.fixture(scope="module")
def kv_port():
    return free_port()


@pytest.fixture(scope="module")
def pair(folder, engines, kv_port):
    """The prefill engine has the same weights at another path. The decode engine is small."""

    def features(second_adapter):
        adapters = [f"same={folder}/adapter-1", f"differs={folder}/adapter-{second_adapter}"]
        return "--enable-prompt-embeds", "--enable-lora", "--lora-modules", *adapters

    model, copy = str(folder / "model"), str(folder / "copy")
    return Pair(
        *ready(
            engines.plain(model),
            engines.baton(
                "prefill", copy, *features(1), blocks=200, port=kv_port, lease_secs=LEASE_SECS
            ),
            engines.baton("decode", model, *features(2), *STAGED, "--max-num-seqs", "4", blocks=13),
        )
    )


def ask(server, **body):
    body = {"max_tokens": 4, "temperature": 0, "logprobs": 1, **body}
    return server.http.post("/v1/completions", json=body).raise_for_status().json()


def embeddings(seed):
    saved = io.BytesIO()
    torch.save(torch.randn(200, 64, generator=torch.Generator().manual_seed(seed)), saved)
    return base64.b64encode(saved.getvalue()).decode()


def test_the_same_weights_at_another_path_cross(pair):
    pair.check_crosses((100, 600))


@pytest.mark.parametrize(
    ("prefilled", "asked", "crosses"),
    [
        ({"model": "same"}, {"model": "same"}, True),
        ({"model": "same"}, {}, False),
        ({"model": "differs"}, {"model": "differs"}, False),
        ({"prompt_embeds": 1}, {"prompt_embeds": 1}, True),
        ({"prompt_embeds": 2}, {"prompt_embeds": 3}, False),
    ],
    ids=str,
)
def test_a_ticket_serves_only_its_own_adapter_and_embeddings(pair, prefilled, asked, crosses):
    prompt = pair.fresh(200)

    def body(fields):
        if "prompt_embeds" in fields:
            return {"prompt_embeds": embeddings(fields["prompt_embeds"])}
        return {"prompt": prompt, **fields}

    with pair.watch() as work:
        leg = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        ticket = ask(pair.prefill, **body(prefilled), **leg)["kv_transfer_params"]
        answer = ask(pair.decode, **body(asked), kv_transfer_params=ticket)
    whole = ask(pair.decode, **body(asked), cache_salt="no hit, and no ticket")
    ours, theirs = (a["choices"][0]["logprobs"]["token_logprobs"] for a in (answer, whole))
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert (work.loaded, work.recomputes(reason="other_prompt")) == (200 * crosses, not crosses)


@pytest.mark.parametrize(
    ("held", "asked", "is_lent"),
    [
        ({"model": "same"}, {"model": "same"}, True),
        ({"model": "same"}, {}, False),
        ({}, {"model": "same"}, False),
        ({"model": "differs"}, {"model": "differs"}, False),
        ({"cache_salt": "ours"}, {"cache_salt": "ours"}, True),
        ({"cache_salt": "ours"}, {"cache_salt": "theirs"}, False),
    ],
    ids=str,
)
def test_a_cached_prefix_serves_only_its_own_adapter_and_salt(pair, held, asked, is_lent):
    prompt = pair.fresh(300)
    ask(pair.prefill, prompt=prompt[:270], **held)
    with pair.watch() as work:
        answer = ask(pair.decode, prompt=prompt, **asked, kv_transfer_params=hint_for(pair.prefill))
    whole = ask(pair.decode, prompt=prompt, **{**asked, "cache_salt": "no hit, and no hint"})
    ours, theirs = (a["choices"][0]["logprobs"]["token_logprobs"] for a in (answer, whole))
    assert ours == pytest.approx(theirs, abs=1e-4)
    cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert work.loaded == cached == 256 * is_lent


def test_an_adapter_that_is_overwritten_before_its_first_request_does_not_cross(pair, folder):
    def load(engine, **more):
        body = {"lora_name": "rewritten", "lora_path": str(path), **more}
        engine.http.post("/v1/load_lora_adapter", json=body).raise_for_status()

    def loaded_tokens():
        prompt, leg = pair.fresh(200), {"kv_transfer_params": {"do_remote_decode": True}}
        with pair.watch() as work:
            ticket = ask(pair.prefill, model="rewritten", prompt=prompt, max_tokens=1, **leg)
            answer = ask(
                pair.decode, model="rewritten", prompt=prompt, **{k: ticket[k] for k in leg}
            )
        whole = ask(pair.decode, model="differs", prompt=prompt)
        ours, theirs = (a["choices"][0]["logprobs"]["token_logprobs"] for a in (answer, whole))
        assert ours == pytest.approx(theirs, abs=1e-4)
        return work.loaded

    shutil.copytree(folder / "adapter-1", path := folder / "rewritten")
    load(pair.prefill)
    shutil.copytree(folder / "adapter-2", path, dirs_exist_ok=True)
    load(pair.decode)
    assert loaded_tokens() == 0
    load(pair.prefill, load_inplace=True)
    assert loaded_tokens() == 200


def test_preempted_requests_keep_their_answers(pair):
    prompts = [pair.fresh(380) for _ in range(4)]  # they fill the cache, and then all need more
    preemptions = pair.decode.metrics()("vllm:num_preemptions_total")
    with pair.watch() as work, ThreadPoolExecutor(4) as pool:
        tickets = list(pool.map(pair.ticket, prompts))
        answers = list(
            pool.map(
                lambda p, t: complete(pair.decode, p, 150, ignore_eos=True, kv_transfer_params=t),
                prompts,
                tickets,
            )
        )
    assert pair.decode.metrics()("vllm:num_preemptions_total") > preemptions
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same(answer, complete(pair.plain, prompt, 150, ignore_eos=True))
    assert (work.loaded, work.recomputes()) == (4 * 380, 0)


def test_a_ticket_outlives_its_lease_time_in_decodes_queue(pair):
    prompt = pair.fresh(300)
    with pair.watch() as work, ThreadPoolExecutor() as pool:
        pair.decode.http.post("/pause", params={"mode": "keep"}).raise_for_status()
        try:
            ticket = pair.ticket(prompt)
            queued = pool.submit(complete, pair.decode, prompt, kv_transfer_params=ticket)
            time.sleep(3 * LEASE_SECS)
            assert not queued.done()
        finally:
            pair.decode.http.post("/resume").raise_for_status()
        answer = queued.result()
    assert_same(answer, complete(pair.plain, prompt))
    assert (work.loaded, work.recomputes()) == (300, 0)


def test_aborts_at_any_moment_leave_no_block_and_no_bad_cache(pair):
    chance = random.Random(0)
    prompts = [pair.fresh(chance.choice((130, 500, 900))) for _ in range(12)]

    def leave(prompt, prefill_secs, decode_secs):
        body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        try:
            leg = httpx.post(f"{pair.prefill.url}/v1/completions", json=body, timeout=prefill_secs)
            body |= {"max_tokens": 100, "kv_transfer_params": leg.json()["kv_transfer_params"]}
            httpx.post(f"{pair.decode.url}/v1/completions", json=body, timeout=decode_secs)
        except httpx.TimeoutException:
            return

    tries = [
        (
            chance.choice(prompts),
            chance.choice((0.01, 0.05, 60, 60, 60)),
            chance.uniform(0.005, 0.2),
        )
        for _ in range(80)
    ]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(leave, *zip(*tries, strict=True)))
    until(pair._scrape_if_idle, limit_secs=120)
    for prompt in prompts:
        pair.split(prompt)


def test_prefill_killed_and_restarted_at_its_address_with_these_weights_and_others(
    pair, folder, engines, kv_port
):
    def restart(prefill, name, model, *flags):
        os.killpg(prefill.process.pid, signal.SIGKILL)
        prefill.process.wait()
        return engines.baton(name, str(folder / model), *flags, blocks=200, port=kv_port)

    def recomputes(prompt, ticket, reason):
        before = pair.decode.metrics()("vllm:baton_recomputes_total", reason=reason)
        answer = complete(pair.decode, prompt, kv_transfer_params=ticket)
        assert_same(answer, complete(pair.plain, prompt))
        return pair.decode.metrics()("vllm:baton_recomputes_total", reason=reason) - before

    pair.check_crosses([200])  # decode now has a plan and a connection that are about to go stale
    orphans = [(prompt, pair.ticket(prompt)) for prompt in (pair.fresh(300), pair.fresh(300))]
    prefill = restart(pair.prefill, "again", "copy")
    assert recomputes(*orphans[0], "unreachable") == 1
    prefill.wait_until_ready()
    assert recomputes(*orphans[1], "restarted") == 1
    Pair(pair.plain, prefill, pair.decode).check_crosses([300])

    shutil.rmtree(folder / "model")
    save_model(folder / "model", "full", seed=1)
    rope = '{"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}'
    unlike = ("--dtype", "bfloat16", "--block-size", "64", "--hf-overrides", rope)
    unlike += ("--worker-extension-cls", "tests.support.real.other_kernel.Saboteur")
    for name, model, flags, differences in [
        ("retrained", "model", (), ["weights"]),
        ("unlike", "copy", unlike, ["block_size", "dtype", "kernel", "rope"]),
    ]:
        prefill = restart(prefill, name, model, *flags).wait_until_ready()
        work = Pair(pair.plain, prefill, pair.decode).split(pair.fresh(300))
        assert (work.computed, work.recomputes(reason="other_fingerprint")) == (300, 1)
        refusal = pair.decode.log.read_text().rpartition("other_fingerprint")[2].splitlines()[0]
        assert all(f"'{name}' is " in refusal for name in differences)
        assert ("'weights' is " in refusal) == ("weights" in differences)


@pytest.mark.full
def test_a_ticket_serves_only_its_own_image(tmp_path):
    def chat(server, seed, **fields):
        image = {"url": f"data:image/png;base64,{png(seed)}"}
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": image}]}]
        body = {"messages": messages, "max_tokens": 4, "temperature": 0, "logprobs": True, **fields}
        return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()

    def logprobs(answer):
        return [token["logprob"] for token in answer["choices"][0]["logprobs"]["content"]]

    model = save_vision_model(tmp_path / "model")
    with Engines(tmp_path) as engines:
        # The prompt is shorter than a block, so one engine can be both ends with no cache hit.
        (engine,) = ready(engines.baton("both", model))
        for seed, crosses in [(1, True), (2, False)]:
            with Pair(engine, engine, engine).watch() as work:
                leg = chat(engine, 1, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
                answer = chat(engine, seed, kv_transfer_params=leg["kv_transfer_params"])
            assert logprobs(answer) == pytest.approx(logprobs(chat(engine, seed)), abs=1e-4)
            assert (work.loaded > 0, work.recomputes(reason="other_prompt")) == (
                crosses,
                not crosses,
            )
        assert logprobs(chat(engine, 1)) != pytest.approx(logprobs(chat(engine, 2)), abs=1e-4)


@pytest.mark.full
def test_embeddings_are_taken_only_where_the_operator_has_enabled_them(tmp_path):
    part = {"type": "image_embeds", "image_embeds": {"image_grid_thw": [1, 4, 4]}}
    body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
    model = save_vision_model(tmp_path / "model")
    with Engines(tmp_path) as engines:
        enabled = engines.baton("enabled", model, "--enable-mm-embeds")
        servers = ready(engines.plain(model), engines.baton("both", model), enabled)
        theirs, ours, other = (s.http.post("/v1/chat/completions", json=body) for s in servers)
        assert (ours.status_code, ours.text) == (400, theirs.text)
        assert ("--enable-mm-embeds" in ours.text, "--enable-mm-embeds" in other.text) == (
            True,
            False,
        )
        # The proxy refuses in the same words, for engines with another connector.
        refusal = errors.invalid(EMBEDS_REFUSAL.format("image_embeds"), "image_embeds")
        assert json.loads(refusal.body) == theirs.json()


@pytest.mark.full
def test_large_folders_that_differ_in_one_tokens_embedding_share_no_kv(tmp_path):
    for name in ("old", "new", "copy"):
        file = Path(save_model(tmp_path / name, "full"), "model.safetensors")
        tensors = safetensors.torch.load_file(file)
        tensors["model.embed_tokens.weight"][TAUGHT_TOKEN] += name == "new"
        safetensors.torch.save_file(tensors, file)
        with (file.parent / "optimizer.bin").open("wb") as padding:
            padding.truncate(4 << 30)
    with Engines(tmp_path) as engines:
        old, new, copy = ready(
            *(engines.baton(n, str(tmp_path / n)) for n in ("old", "new", "copy"))
        )
        prompt = [TAUGHT_TOKEN, *old.tokens("taught", 99)]
        assert Pair(new, old, new).split(prompt).recomputes(reason="other_fingerprint") == 1
        assert Pair(old, old, copy).split(prompt).loaded == 100

"""Engines that `baton engine --connector nixl` starts, over TCP, behind the proxy."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from tests.support.answers import (
    CHAT,
    COMPLETIONS,
    SPLIT_ROUTES,
    assert_alike,
    observe,
    request_for,
)
from tests.support.cluster import assert_same, complete
from tests.support.deployed.checking import between, only_failure, problems, report, sized, statuses
from tests.support.engines import BATON, NEVER_REFUSE, Server, plain_engine, prose, proxy, started
from tests.support.outside.peers import baton_nixl_engine
from tests.support.real.beside import assert_begins_with, beside_a_stream
from tests.support.real.cable import Cable
from tests.support.real.models import save_model
from tests.support.waiting import until

pytestmark = pytest.mark.engines

TEAMS = "teams: {one: {api-key: none}, rival: {api-key: rival}}"
DRAINS = ("--drain-secs", "300", "--lease-secs", "300")


@pytest.fixture(scope="module")
def nixl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nixl")
    model = save_model(folder / "model", "full", context=4096)
    with contextlib.ExitStack() as stack:
        engines = [baton_nixl_engine(folder / n, "both", model, flags=DRAINS) for n in "ab"]
        for engine in engines:
            stack.callback(engine.close)
        a, b = (engine.wait_until_ready() for engine in engines)
        yield SimpleNamespace(a=a, b=b, model=model, folder=folder)


@pytest.fixture(scope="module")
def plain(nixl):
    with contextlib.ExitStack() as stack:
        yield started(stack, plain_engine(nixl.folder / "plain.log", nixl.model))


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def tokens_from(source, *engines):
    return sum(e.metrics()("vllm:prompt_tokens_by_source_total", source=source) for e in engines)


def loaded(*engines):
    """Tokens and bytes. The first counts what was promised, and the second what arrived."""
    arrived = sum(engine.metrics()("vllm:nixl_bytes_transferred_sum") for engine in engines)
    return tokens_from("external_kv_transfer", *engines), arrived


@contextlib.contextmanager
def crossing(least_tokens, *engines):
    tokens, num_bytes = loaded(*engines)
    yield
    token_bytes = 4 * 2 * 2 * 32 * 4  # layers, keys and values, heads, their size, float32
    until(lambda: loaded(*engines)[0] - tokens >= least_tokens, limit_secs=10)
    until(lambda: loaded(*engines)[1] - num_bytes >= least_tokens * token_bytes, limit_secs=10)


def test_kv_crosses_on_loopback_alone_and_the_check_passes(nixl, stack, tmp_path):
    front = started(stack, proxy(tmp_path / "log", nixl.a, nixl.b))
    prompt = nixl.a.tokens("cheap", 300)
    with crossing(299, nixl.b):
        assert_same(complete(front, prompt), complete(nixl.a, prompt, cache_salt="unsplit"))
    found = report(front.url, *sized(tmp_path, 40, 4, "--concurrency", "2"))
    assert not problems(found)
    (pair,) = found["pairs"]
    assert list(statuses(pair)) == ["layout", "kv", "answers", "blocks"]
    assert (pair["gap"] <= 0.001, pair["speed"]["transport"]) == (True, "nixl")
    assert statuses(found["proxy"])["split"] == statuses(found["size"])["size"] == "pass"
    family = psutil.Process(nixl.a.process.pid).children(recursive=True)
    sockets = [each for process in family for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


@pytest.mark.full
def test_the_scheduler_splits_between_two_way_engines(nixl, plain, stack, tmp_path):
    engines = [f"--engine={each.url}" for each in (nixl.a, nixl.b)]
    command = [*BATON, "serve", *engines, "--token-gap-target-ms", "80", *NEVER_REFUSE]
    front = started(stack, Server(command, tmp_path / "log", "/readiness", nixl.model))
    prompt = plain.tokens("two-way", 900)
    with crossing(899, nixl.a, nixl.b):
        answer, record = beside_a_stream(front.http, nixl.model, prompt)
        assert record["why"] == "would_stall"
    assert_begins_with(answer, complete(plain, prompt))
    found = report(front.url)
    assert (problems(found), len(found["pairs"])) == ([], 2)


@pytest.mark.full
@pytest.mark.parametrize("path", SPLIT_ROUTES)
def test_a_team_finds_only_its_own_prompts_cached(nixl, stack, tmp_path, path):
    (file := tmp_path / "baton.yaml").write_text(TEAMS)
    flags = ("--config", str(file), "--admin-key", "none")
    front = stack.enter_context(contextlib.closing(proxy(tmp_path / "log", nixl.a, nixl.b, *flags)))
    front.http.headers["authorization"] = "Bearer none"
    front.wait_until_ready()
    body = request_for(path, nixl.model, f"{path} {prose(path, 300)}", limit=2)

    def finds_it(key):
        before = tokens_from("local_cache_hit", nixl.a, nixl.b)
        answer = front.http.post(path, json=body, headers={"authorization": f"Bearer {key}"})
        assert answer.status_code == 200, answer.text
        complete(front, [5, 6], max_tokens=1)  # so that both engines have published
        return tokens_from("local_cache_hit", nixl.a, nixl.b) > before

    # There vLLM ignores the salt, which only BatonConnector makes up for.
    scoring = {"model": nixl.model, "query": "a", "items": ["a"], "label_token_ids": [5]}
    assert "ignores cache_salt" in front.http.post("/generative_scoring", json=scoring).text
    with crossing(600, nixl.b):
        assert [*map(finds_it, ("none", "rival", "none", "rival"))] == [False, False, True, True]


@pytest.mark.full
@pytest.mark.parametrize("how", ["replayed", "continued"])
def test_a_broken_stream_equals_an_unbroken_one(nixl, plain, stack, tmp_path, how):
    cable = stack.enter_context(contextlib.closing(Cable(nixl.b)))
    flags = ("--decode", nixl.b.url, "--decode-policy", "round_robin")
    front = started(stack, proxy(tmp_path / "log", nixl.a, cable, *flags))
    # The other routes continue from text, and a random model's is not tokenised in the same way.
    for count, path in enumerate(SPLIT_ROUTES if how == "replayed" else (CHAT, COMPLETIONS), 1):
        until(lambda: front.metrics()("baton_engine_healthy") == 3, limit_secs=120)
        body = request_for(path, nixl.model, prose(how + path, 200), limit=12, stream=True)
        body |= {CHAT: {"logprobs": True}, COMPLETIONS: {"logprobs": 0}}.get(path, {})
        if how == "continued":  # to the proxy this is sampling, yet only one token can be drawn
            body |= {"temperature": 1, "top_p": 1e-6}
        cable.events_left = 6
        with crossing(200, nixl.b):
            while cable.events_left is not None:  # until it is the cable's turn
                response = front.http.post(path, json=body)
        assert front.metrics()("baton_stream_resumes_total", how=how) == count
        assert_alike(observe(response), observe(plain.http.post(path, json=body)))


@pytest.mark.full
def test_another_path_is_recomputed_and_other_weights_at_one_path_fail_the_check(
    nixl, plain, stack, tmp_path
):
    other = save_model(tmp_path / "other", "full", seed=1, context=4096)
    with contextlib.ExitStack() as inner:
        named = ("--served-model-name", nixl.model)
        stranger = started(
            inner, baton_nixl_engine(tmp_path / "stranger", "prefill", other, *named)
        )
        prompt = plain.tokens("stranger", 300)
        answer = complete(nixl.b, prompt, kv_transfer_params=stranger.ticket(prompt))
        assert_same(answer, complete(plain, prompt))
        only_failure(report(*between(stranger, nixl.b)), "kv", "nixl_failed")
    shutil.move(nixl.model, tmp_path / "first")
    stack.callback(shutil.move, tmp_path / "first", nixl.model)
    shutil.move(other, nixl.model)
    stack.callback(shutil.move, nixl.model, other)
    impostor = started(stack, baton_nixl_engine(tmp_path / "impostor", "prefill", nixl.model))
    only_failure(report(*between(impostor, nixl.b)), "answers", "engines_disagree")


@pytest.mark.full
@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_requests_outlive_an_engine_that_is_killed(nixl, plain, stack, tmp_path, victim):
    doomed = started(stack, baton_nixl_engine(tmp_path / "doomed", victim, nixl.model))
    flags = (f"--{victim}", doomed.url, f"--{victim}-policy", "round_robin")
    front = started(stack, proxy(tmp_path / "log", nixl.a, nixl.b, *flags))
    prompts = [plain.tokens(f"{victim} {n}", 600) for n in range(24)]
    bodies = [request_for(COMPLETIONS, nixl.model, p, 40, stream=True) for p in prompts]
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda body: front.http.post(COMPLETIONS, json=body), bodies)
        until(lambda: doomed.metrics()("vllm:prompt_tokens_total") > 1200)
        for process in (*psutil.Process(doomed.process.pid).children(True), doomed.process):
            process.kill()
        with crossing(599, nixl.b):
            answers = list(answers)
    for body, answer in zip(bodies, answers, strict=True):
        assert_alike(observe(answer), observe(plain.http.post(COMPLETIONS, json=body)))


@pytest.mark.full
def test_a_prefill_engine_drains_until_its_kv_is_read_and_a_dead_ones_is_recomputed(
    nixl, plain, stack, tmp_path
):
    leaving = started(
        stack, baton_nixl_engine(tmp_path / "log", "prefill", nixl.model, flags=DRAINS)
    )
    prompt, late = plain.tokens("drain", 300), plain.tokens("late", 300)
    ticket = leaving.ticket(prompt)
    leaving.process.terminate()
    until(lambda: "EngineCore: start mode=drain" in leaving.log.read_text())
    complete(nixl.b, [5, 6], max_tokens=30)
    assert "request processing complete" not in leaving.log.read_text()
    with crossing(299, nixl.b):
        assert_same(complete(nixl.b, prompt, kv_transfer_params=ticket), complete(plain, prompt))
    assert leaving.process.wait(60) == 0
    assert_same(complete(nixl.b, late, kv_transfer_params=ticket), complete(plain, late))

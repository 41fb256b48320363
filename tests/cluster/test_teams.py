"""Usage, priorities and the word on KV, against real engines."""

import contextlib
import json
import subprocess
import sys

import pytest

from tests.support.answers import (
    CHAT,
    COMPLETIONS,
    SPLIT_ROUTES,
    assert_alike,
    observe,
    request_for,
)
from tests.support.cluster import complete
from tests.support.engines import BATON, ROOT, Server, prose, proxy, started
from tests.support.waiting import until

pytestmark = pytest.mark.engines

SCORING = "/generative_scoring"
TEAMS = """
teams:
  batch: {api-key: none, priority: 10}
  rival: {api-key: rival}
  partner: {api-key: partner, cache: batch}
"""


@pytest.fixture
def front(cluster, tmp_path):
    """A proxy of its own, whose usual team has a low priority."""
    (file := tmp_path / "baton.yaml").write_text(TEAMS)
    flags = ("--config", str(file), "--stall-secs", "3600", "--admin-key", "none")
    with contextlib.ExitStack() as stack:
        front = started(stack, proxy(tmp_path / "log", cluster.prefill, cluster.decode, *flags))
        until(lambda: all(front.http.get("/readiness").json().values()))
        front.http.headers["authorization"] = "Bearer none"
        yield front


def logged(front, count):
    def lines():
        found = [line for line in front.log.read_text().split("\n")[:-1] if line.startswith("{")]
        return len(found) >= count and list(map(json.loads, found))

    return until(lines)


def test_totals_are_one_engines_usage_and_clients_see_no_difference(cluster, front):
    cases = [(path, {"stream": stream}) for path in SPLIT_ROUTES for stream in (False, True)]
    cases += [
        (path, {"stream": True, "n": 2, "temperature": 1, "seed": 1}) for path in SPLIT_ROUTES[:2]
    ]
    cases += [(COMPLETIONS, {"stream": True, "stop": ["never"]})]
    wanted = [0, 0, 0]
    for number, (path, fields) in enumerate(cases):
        body = request_for(
            path, front.model, f"{number // 2} {prose(f'teams {number // 2}', 140)}", 4, **fields
        )
        body.pop("stream_options", None)
        usage = cluster.plain.http.post(path, json={**body, "stream": False}).json()["usage"]
        ours = front.http.post(path, json=body)
        if path in (CHAT, COMPLETIONS) and body["stream"]:
            theirs = cluster.plain.http.post(path, json=body)
            assert_alike(observe(ours), observe(theirs))
            assert ours.text.count("system_fingerprint") == theirs.text.count("system_fingerprint")
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        cached = details.get("cached_tokens", usage.get("cache_read_input_tokens", 0))
        prompt = sum(
            v for key, v in usage.items() if key.endswith(("prompt_tokens", "input_tokens"))
        )
        output = usage.get("completion_tokens", usage.get("output_tokens"))
        record = logged(front, number + 1)[-1]
        if "n" in fields:  # it ran whole, on an engine with another cache
            cached = record["cached_tokens"]
        counts = [record[f"{kind}_tokens"] for kind in ("prompt", "cached", "output")]
        assert (counts, record["estimated"]) == ([prompt, cached, output], False), (path, fields)
        assert (record["kv_crossed"], record["priority"]) == ("n" not in fields, 10)
        wanted = [a + b for a, b in zip(wanted, counts, strict=True)]
    metrics, labels = front.metrics(), {"team": "batch", "model": front.model}
    kinds = ("prompt", "cached", "output")
    assert [metrics("baton_tokens_total", **labels, kind=kind) for kind in kinds] == wanted
    assert wanted[1] > 0


def test_an_error_does_not_show_what_the_proxy_has_added(cluster, front):
    whole = request_for(CHAT, front.model)
    bad_salts = ({**whole, "cache_salt": salt} for salt in ("", 5, "a/b", "a" * 200))
    for body in ({"stream": True, "model": front.model}, {**whole, "n": {"a": 1}}, *bad_salts):
        ours, theirs = (each.http.post(CHAT, json=body) for each in (front, cluster.plain))
        assert (ours.status_code, ours.text) == (400, theirs.text)


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, marks=() if path in (CHAT, SCORING) else pytest.mark.full)
        for path in (*SPLIT_ROUTES, f"{CHAT}/batch", "/invocations", SCORING)
    ],
)
def test_a_team_finds_only_its_own_prompts_cached(cluster, front, path):
    text = f"{path} {prose(path, 300)}"
    body = request_for(path if path in SPLIT_ROUTES else CHAT, front.model, text, limit=1)
    if path.endswith("batch"):
        body["messages"] = [body["messages"]]
    if path == SCORING:  # on which vLLM 0.30 ignores `cache_salt`
        body = {"model": front.model, "query": text, "items": ["a"], "label_token_ids": [5]}

    def hits():
        scrapes = (each.metrics() for each in (cluster.prefill, cluster.decode))
        return sum(
            s("vllm:prompt_tokens_by_source_total", source="local_cache_hit") for s in scrapes
        )

    def finds_it(key):
        before = hits()
        answer = front.http.post(path, json=body, headers={"authorization": f"Bearer {key}"})
        assert (answer.status_code, "salt" in answer.text) == (200, False), answer.text
        complete(cluster.proxy, [5, 6], max_tokens=1)  # so that both engines have published
        return hits() > before

    assert [*map(finds_it, ("none", "rival", "partner", "rival"))] == [False, False, True, True]


def test_a_recompute_is_on_its_requests_record_even_with_a_cached_start(sabotaged, front):
    prompt = sabotaged.plain.tokens("on the record", 300)
    complete(front, prompt[:200])
    sabotaged.prefill.sabotage("flip_a_bit")
    complete(front, prompt)
    verdicts = [(each["kv_crossed"], each["kv_reason"]) for each in logged(front, 2)]
    assert verdicts == [(True, None), (False, "checksum")]
    assert "checksum" in front.http.get("/status").json()["warnings"][0]


def test_swapped_engines_are_not_ready(cluster, tmp_path):
    command = [*BATON, "serve", "--prefill", cluster.decode.url, "--decode", cluster.prefill.url]
    with contextlib.closing(Server(command, tmp_path / "log")) as swapped:
        swapped.wait_until_ready()
        until(lambda: len(swapped.http.get("/readiness").json().get("problems", ())) == 2)
        assert swapped.http.get("/readiness").status_code == 503


def test_vllms_own_benchmark_runs_as_the_manual_says(cluster):
    manual = (ROOT / "docs/performance.md").read_text().replace("\\\n", "")
    (line,) = (each for each in manual.splitlines() if "-m bench.vllm_serve" in each)
    words = line.replace("http://localhost:8000", cluster.proxy.url).split()[1:]
    words += ["--num-prompts", "3", "--random-input-len", "40", "--random-output-len", "4"]
    with cluster.watch() as work:
        text = subprocess.check_output([sys.executable, *words], cwd=ROOT, text=True)
    assert ["Successful", "requests:", "3"] in map(str.split, text.splitlines())
    assert work.loaded >= 3 * 30

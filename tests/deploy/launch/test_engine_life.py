"""What a kubelet does to real engines: it probes them, and then it sends them SIGTERM."""

import contextlib
import json
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from tests.deploy.launch.test_guard import lives
from tests.support.engines import BATON, STORY, baton_engine
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.full]

STREAM = {"prompt": STORY, "stream": True, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two tests each end one of the engines."""
    logs, flags = tmp_path_factory.mktemp("life"), ("--drain-secs", "300")
    prefill = baton_engine(logs / "prefill.log", "prefill", lease_secs=300, flags=flags)
    decode = baton_engine(logs / "decode.log", "decode", "--max-num-seqs", "1", flags=flags)
    with contextlib.closing(prefill), contextlib.closing(decode):
        yield SimpleNamespace(prefill=prefill.wait_until_ready(), decode=decode.wait_until_ready())


def probe(engine, patience_secs=120):
    flags = ["--host", "127.0.0.1", "--port", str(engine.http.base_url.port)]
    command = [*BATON, "probe", *flags, "--patience-secs", str(patience_secs)]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def begin_to_drain(engine):
    engine.process.terminate()
    until(lambda: "EngineCore: start mode=drain" in engine.log.read_text())


def test_the_probe_fails_a_frozen_core_that_health_passes(pair):
    engine = pair.prefill
    children = psutil.Process(engine.process.pid).children()
    (core,) = (child for child in children if "EngineCore" in child.name())
    status, output = probe(engine)
    assert (status, "generated a token" in output) == (0, True), output
    core.suspend()
    try:
        status, output = probe(engine, patience_secs=6)
        assert (status, "is hung" in output) == (1, True), output
        assert engine.http.get("/health").status_code == 200
    finally:
        core.resume()
    assert probe(engine)[0] == 0


def test_the_probe_passes_an_engine_with_no_room_for_its_request(pair):
    body = STREAM | {"max_tokens": 4000}
    with pair.decode.http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        status, output = probe(pair.decode)
    assert (status, "is at work" in output) == (0, True), output


def test_a_prefill_engine_stays_until_its_lease_is_read(pair):
    prefill, decode = pair.prefill, pair.decode
    prompt = prefill.tokens(seed=1, count=300)
    ticket = prefill.ticket(prompt)
    begin_to_drain(prefill)
    meanwhile = {"prompt": STORY, "max_tokens": 30, "ignore_eos": True}
    decode.http.post("/v1/completions", json=meanwhile).raise_for_status()
    assert "request processing complete" not in prefill.log.read_text()
    body = {"prompt": prompt, "max_tokens": 2, "kv_transfer_params": ticket}
    decode.http.post("/v1/completions", json=body).raise_for_status()
    by_source = "vllm:prompt_tokens_by_source_total"
    assert decode.metrics()(by_source, source="external_kv_transfer") >= len(prompt) - 1
    assert decode.metrics()("vllm:baton_recomputes_total") == 0
    assert prefill.process.wait(120) == 0
    assert "request processing complete" in prefill.log.read_text()


def test_a_stream_in_flight_at_sigterm_completes(pair):
    engine = pair.decode
    body = STREAM | {"max_tokens": 150, "stream_options": {"include_usage": True}}
    with engine.http.stream("POST", "/v1/completions", json=body) as response:
        lines = filter(None, response.iter_lines())
        next(lines)
        begin_to_drain(engine)
        late = engine.http.post("/v1/completions", json={"prompt": STORY, "max_tokens": 1})
        *_, last, usage, done = (line.removeprefix("data: ") for line in lines)
    assert "draining in-flight requests count=1" in engine.log.read_text()
    assert json.loads(last)["choices"][0]["finish_reason"] == "length"
    assert (json.loads(usage)["usage"]["completion_tokens"], done) == (150, "[DONE]")
    assert late.status_code == 500  # which the proxy retries on another engine
    assert engine.process.wait(120) == 0


def test_an_engine_that_is_killed_leaves_no_process(tmp_path):
    with contextlib.closing(baton_engine(tmp_path / "log", "both")) as engine:
        family = psutil.Process(engine.wait_until_ready().process.pid).children(recursive=True)
        assert any("Worker" in each.name() for each in family)
        engine.process.kill()
        until(lambda: not any(map(lives, family)))

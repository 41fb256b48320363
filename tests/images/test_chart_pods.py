"""The chart's pods, from the real images, with real engines and a real API server."""

import contextlib
import functools
import itertools
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.images.checks import check_that_it_reaps, outlives, vllm_of
from tests.images.kubelet import Pod
from tests.support.answers import COMPLETIONS, events_of, request_for
from tests.support.deployed.chart import TWO_WAY, VALUES, render
from tests.support.engines import MODEL
from tests.support.metrics import Scrape
from tests.support.outside.kubernetes import ApiServer, Release
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.full, pytest.mark.timeout(1800)]

SETTINGS = "stall-secs: 120\nteams: {chat: {api-key-file: chat.keys}}\n"


@pytest.fixture
def release(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("kubernetes")
    monkeypatch.setenv("KUBECACHEDIR", str(folder / "cache"))
    with ApiServer(folder) as server:
        server.start()
        yield Release(server)


def admin(proxy, *words):
    """From inside its container, with no key or port, as the chart's notes say."""
    return proxy.exec("baton", *words[:1], "http://127.0.0.1:8000", *words[1:])


def serving(proxy):
    status = json.loads(admin(proxy, "status", "--json").stdout)
    assert not status["problems"]
    return {each["url"] for each in status["workers"] if each["is_healthy"]}


def scrape(proxy):
    return Scrape(proxy.http.get(f"{proxy.url('admin')}/metrics").text)


def delete_under_a_seeded_stream(http, pod):
    """That one cannot move, and outlasts the pod's notice. Returns the exit status."""
    seeded = {"temperature": 1, "seed": 1, "ignore_eos": True}
    body = request_for(COMPLETIONS, MODEL, "Once", 1500, stream=True, **seeded)
    with http.stream("POST", COMPLETIONS, json=body) as stream, ThreadPoolExecutor() as pool:
        chunks = stream.iter_text()
        text = "".join(itertools.islice(chunks, 150))  # by then the pod's streams fill a block
        deleting = pool.submit(pod.delete)
        *_, usage, done = events_of(text + "".join(chunks))
    assert (usage["usage"]["completion_tokens"], done) == (1500, "[DONE]")
    return deleting.result()


@pytest.mark.parametrize("is_two_way", [False, True], ids=["pools", "two-way"])
def test_pods_serve_drain_and_die_unnoticed(release, network, models, tmp_path, is_two_way):
    values = dict(TWO_WAY) if is_two_way else {}
    values |= {"drainSecs": 900}  # so that no machine is too slow to finish the seeded stream
    values |= {"engines": {"resources": {"requests": {"cpu": 1}}}}
    values |= {"weights": {"hostPath": str(models), "readOnly": True}}
    release.install(values | {"proxy": {"config": SETTINGS, "configSecret": "teams"}})
    files = release.objects.all("ConfigMap")[0]["data"] | {"chat.keys": "sk-chat"}
    with contextlib.ExitStack() as stack:

        def start(component):
            pod = Pod(release, component, network, tmp_path, files)
            return stack.enter_context(contextlib.closing(pod))

        engines = [start(role) for role in (("both",) * 2 if is_two_way else ("prefill", "decode"))]
        proxy = start("proxy")
        proxy.wait_until(lambda: proxy.passes("startupProbe"))
        assert (proxy.passes("livenessProbe"), proxy.passes("readinessProbe")) == (True, False)
        stranger = release.add_pod("both" if is_two_way else "decode", network.join())
        labels = {"app.kubernetes.io/instance": "another"}
        release.server.call("PATCH", stranger, {"metadata": {"labels": labels}})
        for engine in engines:
            engine.report_ready()
            assert engine.passes("livenessProbe")
        until(lambda: serving(proxy) == {each.url("engine") for each in engines}, 120)
        assert proxy.passes("readinessProbe")
        checked = admin(proxy, "check")
        assert checked.returncode == 0, checked.stdout + checked.stderr
        for pod in (proxy, *engines):
            check_that_it_reaps(pod)

        assert proxy.http.get("/v1/models").status_code == 401
        proxy.http.headers["authorization"] = "Bearer sk-chat"
        for route in ("/workers", "/status", "/metrics"):
            assert proxy.http.get(route).status_code == 404
        queries = json.dumps(render(VALUES["everything"]).all("ScaledObject"))
        for name in set(re.findall(r"baton_\w+", queries)):  # the autoscaler's series are there
            scrape(proxy)(name)

        if is_two_way:  # vLLM's front end is killed, and takes its container with it
            _, status = outlives(proxy.http, engines, lambda pod: pod.kill(vllm_of(pod)))
            assert status == 128 + signal.SIGKILL
            assert scrape(proxy)("baton_stream_resumes_total", how="replayed") == 1
        else:  # one stream moves to the prefill pod with its KV, and the other is waited for
            delete = functools.partial(delete_under_a_seeded_stream, proxy.http)
            leaving, status = outlives(proxy.http, engines[1:], delete, tokens=600)
            assert (status, scrape(proxy)("baton_retries_total")) == (0, 0)
            assert scrape(proxy)("baton_stream_moves_total", outcome="moved") == 1
            assert Scrape(engines[0].http.get("/metrics").text)("vllm:baton_fetched_tokens_total")
            assert "draining in-flight requests count=1" in leaving.log.read_text()
        assert scrape(proxy)("baton_tokens_total", team="chat", kind="output") >= 160
        assert proxy.delete() == 128 + signal.SIGTERM

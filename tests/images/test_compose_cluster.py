"""The Compose project, from the real images, with real engines."""

import contextlib
import signal

import httpx
import pytest

from tests.images.checks import check_that_it_reaps, outlives, vllm_of
from tests.images.docker import Stack
from tests.support.answers import COMPLETIONS, TOLERANCE, request_for
from tests.support.deployed.compose import CPU, config
from tests.support.engines import MODEL, prose
from tests.support.metrics import Scrape
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.full]

BY_SOURCE = "vllm:prompt_tokens_by_source_total"
ADMIN = {"authorization": "Bearer admin"}
VARIABLES = {
    "BATON_ADMIN_KEY": "admin",
    "BATON_OFFLOAD_SERVER": "lmcache:5555",
    "BATON_OFFLOAD_GB": "0.5",
    "BATON_DRAIN_SECS": "300",
    "BATON_PROXY_FLAGS": "--decode-policy round_robin --stall-secs 120",
}


class Reference:
    """The model under transformers, which shares no code with Baton or vLLM's engine."""

    def __init__(self):
        import transformers

        self._tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")

    def check(self, proxy, prompt):
        """Returns the prompt's length in tokens."""
        body = request_for(COMPLETIONS, MODEL, prompt, 4, logprobs=1, return_token_ids=True)
        (choice,) = proxy.http.post(COMPLETIONS, json=body).raise_for_status().json()["choices"]
        tokens, answer = self._tokenizer(prompt).input_ids, choice["token_ids"]
        whole = self._tokenizer.pad({"input_ids": [tokens + answer[:-1]]}, return_tensors="pt")
        best = self._model(**whole).logits[0, len(tokens) - 1 :].log_softmax(-1).max(-1)
        assert answer == best.indices.tolist()
        expected = pytest.approx(best.values.tolist(), abs=TOLERANCE)
        assert choice["logprobs"]["token_logprobs"] == expected
        return len(tokens)


def metrics(container):
    return Scrape(container.http.get("/metrics", headers=ADMIN).raise_for_status().text)


def serving(proxy):
    workers = proxy.http.get("/workers", headers=ADMIN).json()["workers"]
    return {worker["url"] for worker in workers if worker["is_healthy"]}


def url(container):
    return f"http://{container.address}:8000"


def targets_up(prometheus):
    with contextlib.suppress(httpx.TransportError):
        answer = prometheus.get("/api/v1/query", params={"query": "up == 1"})
        results = answer.json()["data"]["result"] if answer.is_success else []
        return sorted(each["metric"]["role"] for each in results)


@pytest.mark.parametrize(
    ("name", "fix"),
    [("lmcache", "set BATON_OFFLOAD_SERVER=lmcache:5555"), ("prometheus", "set BATON_ADMIN_KEY")],
)
def test_a_profile_that_could_do_nothing_says_why(network, tmp_path, name, fix):
    with Stack(config(CPU, ["*"]), network, tmp_path) as stack:
        service = stack.start(name)
        assert service.process.wait(60) != 0
        assert fix in service.log.read_text()


def test_the_proxy_is_confined_and_follows_its_settings_folder(network, tmp_path):
    (folder := tmp_path / "settings").mkdir()
    (folder / "baton.yaml").write_text("teams: {chat: {api-key: sk-1}}")
    with Stack(config(BATON_CONFIG_DIR=str(folder)), network, tmp_path) as stack:
        proxy = stack.start("proxy").wait_until_healthy()
        status = proxy.exec("cat", "/proc/1/status").stdout
        assert "Uid:\t10001" in status and "CapBnd:\t0000000000000000" in status
        assert "Read-only" in proxy.exec("touch", "/tmp/file").stderr
        assert proxy.http.get("/metrics").status_code == 401
        (folder / "new").write_text("teams: {rag: {api-key: sk-2}}")
        (folder / "new").replace(folder / "baton.yaml")  # as an editor saves it
        until(
            lambda: proxy.http.get("/v1/models", headers={"x-api-key": "sk-2"}).status_code != 401
        )
        assert "rag" in proxy.exec("baton", "status", "localhost:8000").stdout
        assert proxy.stop() == 128 + signal.SIGTERM


@pytest.fixture
def stack(network, tmp_path, models):
    project = config(CPU, ["lmcache", "monitoring"], BATON_MODELS_DIR=str(models), **VARIABLES)
    with Stack(project, network, tmp_path, HF_HUB_OFFLINE="1") as stack:
        yield stack


@pytest.mark.timeout(1800)
def test_it_answers_rightly_scales_offloads_is_watched_and_outlives_containers(stack):
    reference = Reference()
    lmcache, first = stack.start("lmcache"), stack.start("decode")
    lmcache.wait_until_healthy()
    prefill, proxy = stack.start("prefill"), stack.start("proxy")
    assert not prefill.is_healthy()
    for container in (proxy, first, prefill):
        container.wait_until_healthy()
    until(lambda: serving(proxy) == {"http://prefill:8000", "http://decode:8000"}, 120)

    def check_transfers(prompts, decoders):
        """Each engine gets one of the prompts, all of it, over TCP from the prefill's address."""
        before = [metrics(each) for each in decoders]
        lengths = [reference.check(proxy, prompt) for prompt in prompts]
        loaded = []
        for decode, earlier in zip(decoders, before, strict=True):

            def rise(name, decode=decode, earlier=earlier, **labels):
                return metrics(decode)(name, **labels) - earlier(name, **labels)

            until(lambda: rise("vllm:baton_received_bytes_total"), 60)
            assert rise("vllm:baton_shm_bytes_total") == rise("vllm:baton_recomputes_total") == 0
            assert rise(BY_SOURCE, source="local_compute") <= 1
            assert metrics(decode)("vllm:baton_peer_loads_total", peer=f"{prefill.address}:5600")
            loaded.append(rise(BY_SOURCE, source="external_kv_transfer"))
        assert sorted(loaded) == pytest.approx(sorted(lengths), abs=1)

    check_transfers([prose("one", 150)], [first])
    until(lambda: list((stack.folder / "volumes/offloaded").glob("*/*")), 60)

    checked = proxy.exec("baton", "check", "http://127.0.0.1:8000")  # as the manual has it
    assert checked.returncode == 0, checked.stdout + checked.stderr

    check_that_it_reaps(first)

    # --scale decode=2. The name has the new address long before the engine listens there.
    second = stack.start("decode")
    prometheus = stack.network.client(f"http://{stack.start('prometheus').address}:9090")
    stack.enter_context(prometheus)
    until(lambda: serving(proxy) == {"http://prefill:8000", url(first)}, 60)
    check_transfers([prose("two", 150)], [first])
    second.wait_until_healthy()
    until(lambda: serving(proxy) == {"http://prefill:8000", url(first), url(second)}, 120)
    check_transfers([prose("three", 150), prose("four", 170)], [first, second])

    roles = ["decode", "decode", "prefill", "proxy", "proxy"]  # by its address, and by its name
    until(lambda: targets_up(prometheus) == roles, 120)
    pools = prometheus.get("/api/v1/query", params={"query": "baton_pool_engines"}).json()
    assert {each["metric"]["role"] for each in pools["data"]["result"]} == {"prefill", "decode"}
    assert prometheus.get("/api/v1/rules").json()["data"]["groups"]

    # --scale decode=1, under a stream. It moves or ends there, and is not resumed after a death.
    leaving, status = outlives(proxy.http, [first, second], lambda engine: engine.stop())
    assert (status, metrics(proxy)("baton_stream_resumes_total")) == (0, 0)
    (staying,) = {first, second} - {leaving}
    until(lambda: serving(proxy) == {"http://prefill:8000", url(staying)}, 60)
    check_transfers([prose("five", 150)], [staying])

    # The last decode engine is killed, and the prefill engine goes on with its stream.
    outlives(proxy.http, [staying], lambda engine: engine.kill())
    assert metrics(proxy)("baton_stream_resumes_total", how="replayed") == 1
    assert prefill.kill(vllm_of(prefill)) == 128 + signal.SIGKILL
    assert lmcache.stop() == 0

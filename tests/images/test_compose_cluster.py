"""The Compose project's own commands, with real engines, each at an address of its own."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.answers import COMPLETIONS, TOLERANCE, events_of, request_for
from tests.support.deployed.compose import CPU, Stack, config
from tests.support.deployed.networks import best_network
from tests.support.engines import MODEL, STORY, prose
from tests.support.metrics import Scrape
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.full]

BY_SOURCE = "vllm:prompt_tokens_by_source_total"
ADMIN = {"authorization": "Bearer admin"}
VARIABLES = {
    "BATON_ADMIN_KEY": "admin",
    "BATON_PUBLIC_METRICS": "false",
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


@pytest.fixture
def stack(tmp_path):
    from huggingface_hub import constants

    # No hub can be reached from a namespace, so the engines get the copy that `Reference` fetches.
    hub = {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
    project = config(CPU, ["lmcache", "monitoring"], **VARIABLES)
    with best_network(tmp_path) as network, Stack(project, network, tmp_path, **hub) as stack:
        yield stack


def test_it_answers_rightly_scales_offloads_is_watched_and_drains(stack):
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

    # --scale decode=2. The name has the new address long before the engine listens there.
    second = stack.start("decode")
    prometheus = stack.network.client(f"http://{stack.start('prometheus').address}:9090")
    stack.enter_context(prometheus)
    until(lambda: serving(proxy) == {"http://prefill:8000", url(first)}, 60)
    check_transfers([prose("two", 150)], [first])
    second.wait_until_healthy()
    until(lambda: serving(proxy) == {"http://prefill:8000", url(first), url(second)}, 120)
    check_transfers([prose("three", 150), prose("four", 170)], [first, second])

    until(lambda: targets_up(prometheus) == ["decode", "decode", "prefill", "proxy"], 120)
    pools = prometheus.get("/api/v1/query", params={"query": "baton_pool_engines"}).json()
    assert {each["metric"]["role"] for each in pools["data"]["result"]} == {"prefill", "decode"}
    assert prometheus.get("/api/v1/rules").json()["data"]["groups"]

    # --scale decode=1, under a stream. It must end where it began, and not by being resumed.
    body = request_for(COMPLETIONS, MODEL, STORY, 80, stream=True, ignore_eos=True)
    with proxy.http.stream("POST", COMPLETIONS, json=body) as stream, ThreadPoolExecutor() as pool:
        chunks = stream.iter_text()
        text = next(chunks)
        running = "vllm:num_requests_running"
        (leaving,) = until(lambda: [each for each in (first, second) if metrics(each)(running)])
        stopping = pool.submit(leaving.stop)
        *_, usage, done = events_of(text + "".join(chunks))
    assert (usage["usage"]["completion_tokens"], done, stopping.result()) == (80, "[DONE]", 0)
    assert metrics(proxy)("baton_stream_resumes_total") == 0
    (staying,) = {first, second} - {leaving}
    until(lambda: serving(proxy) == {"http://prefill:8000", url(staying)}, 60)
    check_transfers([prose("five", 150)], [staying])

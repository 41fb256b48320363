"""The fleet's caches as one, on real engines as `baton engine` starts them, behind the proxy."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.answers import (
    CHAT,
    COMPLETIONS,
    assert_alike,
    events_of,
    observe,
    request_for,
)
from tests.support.cluster import assert_same, complete
from tests.support.engines import BATON, NEVER_REFUSE, Server, baton_engine, plain_engine, prose
from tests.support.real.models import CONTEXT, save_model
from tests.support.real.pools import IN_CHUNKS, ready
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800)]

BLOCK = 128
_seeds = itertools.count()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-cache")
    model = save_model(folder / "model", "full")

    def engine(role):
        log, drains = folder / f"{role}.log", ("--drain-secs", "120")
        return baton_engine(log, role, *IN_CHUNKS, model=model, flags=drains)

    with contextlib.ExitStack() as stack:
        servers = {role: engine(role) for role in ("prefill", "decode", "both")}
        servers["plain"] = plain_engine(folder / "plain.log", model, CONTEXT)
        ready(*(stack.enter_context(contextlib.closing(each)) for each in servers.values()))
        yield SimpleNamespace(**servers)


@pytest.fixture
def front(fleet, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*flags, **pools):
            named = [f"--{pool}={each.url}" for pool, some in pools.items() for each in some]
            command = [*BATON, "serve", *named, *NEVER_REFUSE, "--admin-key=admin", *flags]
            proxy = Server(command, tmp_path / "proxy.log", "/readiness", fleet.plain.model)
            proxy.http.headers["authorization"] = "Bearer admin"
            return stack.enter_context(contextlib.closing(proxy)).wait_until_ready()

        yield start
    for engine in (fleet.prefill, fleet.decode, fleet.both):
        if engine.process.poll() is None:
            engine.sabotage("behave")
            until(lambda engine=engine: not engine.metrics()("vllm:kv_cache_usage_perc"))
        assert "baton_connector/" not in engine.log.read_text(), "a traceback names the connector"


def computed(*engines):
    by_source = "vllm:prompt_tokens_by_source_total"
    return sum(each.metrics()(by_source, source="local_compute") for each in engines)


def last_record(proxy):
    return proxy.http.get("/status").json()["requests"][0]


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_second_turn_computes_only_what_is_new(fleet, front, is_stream):
    proxy = front("--min-prefill-tokens=0", prefill=[fleet.prefill], decode=[fleet.decode])
    first, new = (fleet.plain.tokens(f"turn {next(_seeds)}", count) for count in (40, 30))
    body = {"prompt": first, "max_tokens": 400, "ignore_eos": True, "return_token_ids": True}
    body |= {"model": proxy.model, "stream": is_stream}
    content = observe(proxy.http.post(COMPLETIONS, json=body))["content"]
    second = first + content["choices"][0]["token_ids"] + new
    before = computed(fleet.prefill, fleet.decode)
    assert_same(complete(proxy, second), complete(fleet.plain, second))
    left = len(second) - 3 * BLOCK
    assert left <= computed(fleet.prefill, fleet.decode) - before <= left + 1
    record = last_record(proxy)
    assert (record["fetched_from"], record["fetched_tokens"]) == (fleet.decode.url, 3 * BLOCK)
    assert (record["cached_tokens"], record["computed_tokens"]) == (3 * BLOCK, left)
    scrape = proxy.metrics()
    sources = ("cached", "fetched", "computed")
    found = [scrape("baton_prompt_tokens_total", source=each) for each in sources]
    assert found == [0, 3 * BLOCK, len(first) + left]


def test_a_prefix_on_an_engine_that_others_keep_busy_is_fetched_by_the_idle_one(fleet, front):
    readers = {each.url: each for each in (fleet.prefill, fleet.both)}
    proxy = front(prefill=readers.values(), decode=[fleet.decode])
    prefix = fleet.plain.tokens("busy", 660)
    complete(proxy, prefix + fleet.plain.tokens("one question", 350), max_tokens=1)
    holder = readers.pop(last_record(proxy)["legs"][0]["engine"])
    (idle,), prompt = readers.values(), prefix + fleet.plain.tokens("another", 100)
    holder.sabotage("compute_slowly")
    with ThreadPoolExecutor(3) as pool:
        others = [pool.submit(complete, holder, fleet.plain.tokens(n, 1000), 1) for n in range(3)]
        until(lambda: proxy.http.get("/workers").text.count('"other_load":0') < 3)
        before = computed(idle)
        answer = complete(proxy, prompt)
        assert not all(each.done() for each in others)
    assert_same(answer, complete(fleet.plain, prompt))
    assert computed(idle) - before == len(prompt) - 5 * BLOCK
    assert last_record(proxy)["fetched_from"] in (holder.url, fleet.decode.url)  # both have it


def test_a_fetch_that_fails_counts_as_no_hit(fleet, front):
    proxy = front("--min-prefill-tokens=0", prefill=[fleet.prefill], decode=[fleet.decode])
    first = fleet.plain.tokens("damaged", 200)
    body = {"prompt": first, "max_tokens": 200, "ignore_eos": True, "return_token_ids": True}
    body["model"] = proxy.model
    second = first + proxy.http.post(COMPLETIONS, json=body).json()["choices"][0]["token_ids"]
    fleet.decode.sabotage("flip_a_bit")
    assert_same(complete(proxy, second), complete(fleet.plain, second))
    record = last_record(proxy)
    assert (record["fetched_from"], record["fetched_tokens"]) == (fleet.decode.url, 0)
    assert record["cached_tokens"] == BLOCK


def moved(fleet, proxy, path, leave, is_warm=False, **fields):
    """Return a stream whose engine has left under it, the plain engine's, and that engine."""
    writers = {each.url: each for each in (fleet.decode, fleet.both)}
    text = prose(f"moving {next(_seeds)}", 150)
    body = request_for(path, proxy.model, text, 600, stream=True, ignore_eos=True, **fields)
    for server in (fleet.plain, *writers.values()) if is_warm else ():
        server.http.post(path, json={**body, "max_tokens": 1}).raise_for_status()
    written = {url: each.metrics()("vllm:generation_tokens_total") for url, each in writers.items()}

    def far_along():
        scrapes = ((url, each.metrics()) for url, each in writers.items())
        return [u for u, s in scrapes if s("vllm:generation_tokens_total") > written[u] + 250]

    with ThreadPoolExecutor() as pool:
        streaming = pool.submit(proxy.http.post, path, json=body)
        old = writers.pop(until(far_along, limit_secs=120)[0])
        old.sabotage("compute_slowly")  # so that it does not end first
        (new,) = writers.values()
        before = computed(fleet.prefill, new)
        leave(old)
        response = streaming.result()
    assert computed(fleet.prefill, new) - before <= 2 * BLOCK
    assert (last_record(proxy)["moves"], last_record(proxy)["resumed"]) == (1, None)
    return seen(response), seen(fleet.plain.http.post(path, json=body)), old


def seen(response):
    """Offsets are checked apart, as vLLM's vary with how it groups tokens into events."""
    chars, observed = 0, observe(response)
    for (choice,) in filter(None, (each["choices"] for each in events_of(response.text)[:-1])):
        if "text_offset" in (logprobs := choice.get("logprobs") or {}):
            *offsets, _ = itertools.accumulate(map(len, logprobs["tokens"]), initial=chars)
            assert logprobs["text_offset"] == offsets
            observed["content"]["choices"][0]["logprobs"]["text_offset"] = "*"
        chars += len(choice.get("text", ""))
    return observed


@pytest.mark.parametrize(
    ("path", "min_tokens", "is_warm", "fields"),
    [
        (CHAT, 0, False, {"logprobs": True}),
        (COMPLETIONS, 4000, False, {"return_token_ids": True, "logprobs": 1}),
        (CHAT, 4000, True, {"temperature": 1, "top_p": 1e-6}),
    ],
)
def test_a_drain_moves_a_stream_that_no_client_can_tell_from_an_unbroken_one(
    fleet, front, path, min_tokens, is_warm, fields
):
    pools = {"prefill": [fleet.prefill], "decode": [fleet.decode, fleet.both]}
    proxy = front(f"--min-prefill-tokens={min_tokens}", **pools)

    def drain(engine):
        proxy.http.delete(f"/workers/{engine.url}").raise_for_status()

    ours, theirs, old = moved(fleet, proxy, path, drain, is_warm, **fields)
    assert_alike(ours, theirs)
    assert old.url not in proxy.http.get("/workers").text
    assert proxy.metrics()("baton_stream_moves_total", outcome="moved") == 1


def test_an_engine_that_gets_sigterm_hands_its_stream_over_and_exits(fleet, front):
    proxy = front(prefill=[fleet.prefill], decode=[fleet.decode, fleet.both])
    ours, theirs, old = moved(fleet, proxy, COMPLETIONS, lambda e: e.process.terminate())
    assert_alike(ours, theirs)
    assert old.process.wait(60) == 0

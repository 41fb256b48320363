"""Routing over real engines: their KV events, metrics, slots and fingerprints."""

import contextlib
import json
import signal
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest

from tests.support.answers import events_of, text_of
from tests.support.cluster import assert_same, complete
from tests.support.engines import BATON, NEVER_REFUSE, Server, prose
from tests.support.real.beside import assert_begins_with, beside_a_stream, loaded_tokens
from tests.support.real.models import save_adapter, save_model
from tests.support.real.pools import Engines, ready
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800)]

MODEL = "tiny"
BLOCKS = 24  # of 128 tokens
ADMIN = {"authorization": "Bearer admin"}
_seeds = count()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Two prefill engines that publish events, and a decode engine with two slots."""
    folder = tmp_path_factory.mktemp("fleet")
    old, new = (str(save_model(folder / f"model-{seed}", "full", seed)) for seed in (0, 1))
    save_adapter(folder / "adapter", 1)
    # A socket's path must be short.
    with Engines(folder) as engines, tempfile.TemporaryDirectory() as sockets:

        def start(name, *flags, weights=old, **options):
            return engines.baton(name, weights, "--served-model-name", MODEL, *flags, **options)

        tuned = ("--enable-lora", "--lora-modules", f"tuned={folder}/adapter")
        prefills, sources = [], []
        for name in ("p0", "p1"):
            events = {"enable_kv_cache_events": True, "endpoint": f"ipc://{sockets}/{name}"}
            flags = (*tuned, "--kv-events-config", json.dumps(events))
            prefills.append(start(name, *flags, blocks=BLOCKS))
            sources += ["--kv-event-source", f"{prefills[-1].url}={events['endpoint']}"]
        decode = start("d", *tuned, "--max-num-seqs", "2")
        for engine in ready(*prefills, decode):
            engine.model = MODEL
        yield SimpleNamespace(
            folder=folder, prefills=prefills, decode=decode, sources=sources, start=start, new=new
        )


@pytest.fixture
def replica(fleet):
    def start(*flags):
        command = [*BATON, "serve", "--decode", fleet.decode.url, "--admin-key", "admin"]
        command += [word for engine in fleet.prefills for word in ("--prefill", engine.url)]
        command += ["--min-prefill-tokens", "0", "--stall-secs", "600", *NEVER_REFUSE, *flags]
        server = Server(command, fleet.folder / f"proxy-{next(_seeds)}.log", model=MODEL)
        stack.enter_context(contextlib.closing(server)).wait_until_ready()
        until(lambda: all(each["is_healthy"] for each in workers(server).values()))
        return server

    with contextlib.ExitStack() as stack:
        yield start


def test_without_roles_a_long_prompt_is_read_apart_from_a_stream(fleet):
    command = [*BATON, "serve", "--worker-urls", *(each.url for each in fleet.prefills)]
    command += ["--token-gap-target-ms", "80"]  # or so small a prefill fits between two tokens
    with contextlib.closing(Server(command, fleet.folder / "two-way.log")) as proxy:
        proxy.wait_until_ready()
        until(lambda: all(each["is_healthy"] for each in workers(proxy).values()))
        prompt = fleet.decode.tokens("two-way", 900)
        answer, record = beside_a_stream(proxy.http, MODEL, prompt)
    assert record["why"] == "would_stall"
    assert {record["prefill"], record["decode"]} == {each.url for each in fleet.prefills}
    assert loaded_tokens(record["decode"]) == len(prompt)
    assert_begins_with(answer, complete(fleet.decode, prompt))


def workers(proxy):
    return {each["url"]: each for each in proxy.http.get("/workers").json()["workers"]}


def fresh(words=420):
    return prose(f"fleet {next(_seeds)}", words)


def ask(server, text, route="chat/completions", **fields):
    """Return how many of the prompt's tokens its engine, or prefill engine, had cached."""
    turns = [{"role": "user", "content": text}]
    prompt = {"completions": {"prompt": text}, "responses": {"input": text}}.get(route)
    limit = "max_output_tokens" if route == "responses" else "max_tokens"
    body = {"model": MODEL, limit: 1, **(prompt or {"messages": turns}), **fields}
    usage = server.http.post(f"/v1/{route}", json=body).raise_for_status().json()["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


def following(fleet, replica):
    proxy = replica(*fleet.sources)

    def has_heard_all():
        for engine in fleet.prefills:
            ask(engine, fresh(140))
        return all(workers(proxy)[engine.url]["follows_kv_events"] for engine in fleet.prefills)

    until(has_heard_all)
    return proxy


@pytest.mark.parametrize("route", ["chat/completions", "completions", "responses", "messages"])
def test_a_replica_finds_what_another_has_had_cached(fleet, replica, route):
    first, second = replica(), following(fleet, replica)
    texts = [fresh() for _ in range(4)]
    assert [ask(first, text, route) for text in texts] == [0] * 4
    # In an order that taking turns would get half wrong.
    assert all(ask(second, texts[n] + " And then?", route) >= 384 for n in (0, 2, 1, 3))


def test_linked_replicas_keep_conversations_through_a_rolling_restart(fleet, replica):
    first = replica()
    second, texts = replica("--peer", first.url), [fresh() for _ in range(4)]
    assert [ask((first, second)[n % 2], text) for n, text in enumerate(texts)] == [0] * 4
    assert all(ask((second, first)[n % 2], texts[n] + " And?") >= 384 for n in (0, 2, 1, 3))
    first.process.kill()
    third = replica("--peer", second.url).wait_until_ready("/readiness")
    second.process.terminate()
    second.process.wait()
    assert all(ask(third, texts[n] + " And? Then?") >= 384 for n in (0, 2, 1, 3))


def test_a_stream_goes_on_while_the_decider_freezes_and_dies(fleet, replica):
    decider = replica()
    other = replica("--peer", decider.url).wait_until_ready("/readiness")
    body = {"model": MODEL, "prompt": fresh(), "max_tokens": 300, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True}
    with other.http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        first_line = next(lines)
        assert (decider.metrics()("baton_decides"), other.metrics()("baton_decides")) == (1, 0)
        decider.process.send_signal(signal.SIGSTOP)
        assert ask(other, fresh()) == 0
        decider.process.kill()
        text = "\n".join([first_line, *lines, ""])
    alone = fleet.decode.http.post("/v1/completions", json=body).text
    assert text_of(events_of(text)) == text_of(events_of(alone))
    until(lambda: not any(each["load"] for each in workers(other).values()))


def test_events_keep_adapters_and_salts_apart(fleet, replica):
    proxy, (left, right) = following(fleet, replica), fleet.prefills
    for variant in ({"model": "tuned"}, {"cache_salt": "a"}, {"model": "tuned", "cache_salt": "a"}):
        text = fresh()
        ask(left, text)
        ask(right, text, **variant)
        assert all(ask(proxy, text, **fields) >= 384 for fields in (variant, variant, {}, {}))


def test_an_evicted_prompt_is_looked_for_where_it_still_is(fleet, replica):
    proxy, text = following(fleet, replica), fresh(800)
    ask(proxy, text)
    first, other = sorted(fleet.prefills, key=lambda engine: -ask(engine, text[:1500]))
    for _ in range(BLOCKS // 5):
        ask(first, fresh(800))
    assert ask(proxy, text) >= 256  # the other has only the start that it was just asked for
    assert ask(other, text) >= 768


def test_blocks_behind_a_prefix_from_before_the_proxy_started_are_found(fleet, replica):
    system = fresh(200)
    for engine in fleet.prefills:
        ask(engine, system)
    proxy = following(fleet, replica)
    for holder in (*fleet.prefills, *reversed(fleet.prefills)):
        ask(holder, text := f"{system} {fresh(400)}")
        assert ask(proxy, text) >= 512


def test_without_events_a_conversation_stays_with_its_cache(fleet, replica):
    proxy, texts = replica(), [fresh() for _ in range(4)]
    assert [ask(proxy, text) for text in texts] == [0] * 4
    assert all(ask(proxy, f"{texts[n]} {fresh(50)}") >= 384 for n in (0, 2, 1, 3))


def test_a_prompt_that_decode_mostly_has_runs_whole_there(fleet, replica):
    proxy, text = replica("--min-prefill-tokens", "200"), fresh(500)
    ask(proxy, text + " Who?")
    assert ask(proxy, text + " Why?") >= 512
    ask(proxy, f"{text} {fresh(300)}")
    assert proxy.metrics()("baton_unsplit_requests_total") == 1
    assert proxy.metrics()("baton_unsplit_requests_total", reason="cached_on_decode") == 1


def test_no_ticket_waits_on_a_decode_engine_with_two_slots(fleet, replica):
    proxy, most = replica(), Counter()
    assert workers(proxy)[fleet.decode.url]["slots"] == 2
    with ThreadPoolExecutor(8) as pool:
        asking = [
            pool.submit(ask, proxy, fresh(), max_tokens=60, ignore_eos=True) for _ in range(8)
        ]
        while not all(each.done() for each in asking):
            blocked = fleet.decode.metrics()(
                "vllm:num_requests_waiting_by_reason", reason="capacity"
            )
            most |= Counter(blocked=blocked, queued=proxy.metrics()("baton_queued_requests"))
    assert [each.result() for each in asking] == [0] * 8
    assert most["blocked"] == 0 < most["queued"]


def test_an_unknown_model_gets_the_engines_own_404(fleet, replica):
    proxy, body = replica(), {"model": "unheard of", "prompt": fresh()}
    ours, theirs = (each.http.post("/v1/completions", json=body) for each in (proxy, fleet.decode))
    assert (ours.status_code, ours.json()) == (404, theirs.json())
    assert [card.id for card in proxy.client.models.list()] == [MODEL, "tuned"]


def test_a_pair_whose_kv_is_damaged_is_set_aside(fleet, replica):
    proxy, (bad, _) = replica(), fleet.prefills
    bad.sabotage("flip_a_bit")
    try:
        until(lambda: ask(proxy, fresh(140)) or workers(proxy)[fleet.decode.url]["unpaired"])
        assert "failed: checksum" in workers(proxy)[fleet.decode.url]["unpaired"][bad.url]
        before = fleet.decode.metrics()("vllm:baton_recomputes_total")
        for _ in range(4):
            ask(proxy, fresh(140))
        assert fleet.decode.metrics()("vllm:baton_recomputes_total") == before
    finally:
        bad.sabotage("behave")


@pytest.mark.full
def test_a_rolling_change_of_weights_under_load(fleet, replica):
    """Last, as it stops the old engines."""
    proxy, done = replica(), threading.Event()
    recomputes = fleet.decode.metrics()("vllm:baton_recomputes_total")

    def client():
        answered = 0
        while not done.wait(0.3):
            ask(proxy, fresh(140), max_tokens=8)
            answered += 1
        return answered

    def join(engine, role):
        body = {"url": engine.url, "worker_type": role}
        proxy.http.post("/workers", json=body, headers=ADMIN).raise_for_status()
        until(lambda: workers(proxy)[engine.url]["is_healthy"])

    def retire(engine):
        proxy.http.delete("/workers", params={"url": engine.url}, headers=ADMIN).raise_for_status()
        until(lambda: engine.url not in workers(proxy))
        if engine is fleet.decode:
            assert engine.metrics()("vllm:baton_recomputes_total") == recomputes
        engine.close()

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client) for _ in range(3)]
        try:
            retire(fleet.prefills[1])
            prefill, decode = ready(
                *(fleet.start(n, weights=fleet.new) for n in ("new-p", "new-d"))
            )
            join(prefill, "prefill")
            assert "weights is" in workers(proxy)[fleet.decode.url]["unpaired"][prefill.url]
            join(decode, "decode")
            until(lambda: decode.metrics()("vllm:baton_received_bytes_total"))
            retire(fleet.prefills[0])
            retire(fleet.decode)
        finally:
            done.set()
    assert all(each.result() for each in clients)
    assert proxy.metrics()("baton_retries_total") == 0
    assert decode.metrics()("vllm:baton_recomputes_total") == 0
    prefill.model, prompt = MODEL, fresh()
    assert_same(complete(proxy, prompt), complete(prefill, prompt))
    assert decode.metrics()("vllm:baton_recomputes_total") == 0

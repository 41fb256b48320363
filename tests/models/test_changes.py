"""Real engines whose weights change, or that stop, under the proxy's streams."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from baton_proxy.fleet.report import read_report
from tests.support.answers import CHAT, COMPLETIONS, events_of, request_for, text_of
from tests.support.cluster import assert_same, complete
from tests.support.engines import BATON, NEVER_REFUSE, Server
from tests.support.real.models import save_model
from tests.support.real.pools import Engines, Pair, ready
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.full, pytest.mark.timeout(1800)]

MOST_TOKENS = 400
GENERATION = json.dumps({"repetition_penalty": 1.3, "max_new_tokens": MOST_TOKENS})
FLAGS = (
    *("--served-model-name", "model", "--override-generation-config", GENERATION),
    *(
        "--reasoning-parser",
        "qwen3",
        "--default-chat-template-kwargs",
        '{"enable_thinking": false}',
    ),
    *("--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder"),
)
SAMPLED = {"temperature": 1, "top_p": 1e-6}  # to the proxy, yet only one token can be drawn


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Two engines on the old weights, and a plain one for each version."""
    folder = tmp_path_factory.mktemp("changes")
    old, new = (save_model(folder / name, "full", seed) for seed, name in enumerate(("old", "new")))
    with Engines(folder) as engines:
        (folder / "new logs").mkdir()
        servers = {
            "old": engines.plain(old, *FLAGS),
            "new": engines.enter_context(Engines(folder / "new logs")).plain(new, *FLAGS),
            "first": engines.baton("first", old, *FLAGS),
            "second": engines.baton("second", old, *FLAGS),
        }
        for server in ready(*servers.values()):
            server.model = "model"
        yield SimpleNamespace(**servers, paths={"old": old, "new": new})


@pytest.fixture
def front(fleet, tmp_path):
    """Its requests go to the first engine, until the second joins."""
    flags = ("--admin-key=admin", "--stall-secs=600", f"--decode={fleet.first.url}", *NEVER_REFUSE)
    proxy = Server([*BATON, "serve", *flags], tmp_path / "log", "/readiness", "model")
    proxy.http.headers["authorization"] = "Bearer admin"
    with contextlib.closing(proxy):
        yield proxy.wait_until_ready()
    for engine in (fleet.first, fleet.second):
        if engine.process.poll() is None:
            engine.http.post("/wake_up")
            engine.sabotage("behave")
            reload(engine, fleet.paths["old"])


def reload(engine, path):
    call = {"method": "reload_weights", "kwargs": {"weights_path": path}}
    engine.http.post("/collective_rpc", json=call).raise_for_status()


def weights_of(engine):
    return read_report(engine.http.get("/metrics").content).traits.fingerprint["weights"]


def story(path=COMPLETIONS, limit=300, **fields):
    return request_for(path, "model", "Once upon", limit, stream=True, ignore_eos=True, **fields)


def text_from(server, path, body):
    return text_of(events_of(server.http.post(path, json=body).text))


def interrupted(fleet, front, interrupt, path, body):
    """The text of a stream that began on the first engine, and whether it ended in an error."""
    first = fleet.first
    written = first.metrics()("vllm:generation_tokens_total")
    first.sabotage("compute_slowly")
    with ThreadPoolExecutor() as pool:
        streaming = pool.submit(front.http.post, path, json=body)
        until(lambda: first.metrics()("vllm:generation_tokens_total") > written + 4, limit_secs=120)
        front.http.post("/workers", json={"url": fleet.second.url, "worker_type": "decode"})
        until(lambda: front.metrics()("baton_engine_healthy") == 2)
        interrupt()
        events = events_of(streaming.result(timeout=100).text)
    return text_of(events), "error" in events[-2]


def test_the_unused_end_of_a_block_stays_on_its_engine(fleet):
    fleet.first.sabotage("stain_the_cache")
    Pair(fleet.old, fleet.first, fleet.second).check_crosses((5, 200))
    assert fleet.first.sabotage("count_stains")[0]["stains"] > 0
    assert fleet.second.sabotage("count_stains") == [{"stains": 0}]


def test_reloaded_weights_get_their_own_fingerprint_and_none_of_the_old_kv(fleet, front):
    pair = Pair(fleet.old, fleet.first, fleet.second)
    pair.split(prompt := pair.fresh(300))
    old, stale = weights_of(fleet.first), pair.ticket(unread := pair.fresh(300))
    reload(fleet.second, fleet.paths["new"])
    until(lambda: weights_of(fleet.second) != old)  # though it is idle
    pair = Pair(fleet.new, fleet.first, fleet.second)
    assert pair.split(unread, stale).recomputes(reason="other_fingerprint") == 1
    reload(fleet.first, fleet.paths["new"])
    work = pair.split(prompt)
    assert (work.loaded, work.recomputes()) == (300, 0)
    shutil.copytree(fleet.paths["old"], copy := f"{fleet.paths['old']}-copy")
    reload(fleet.first, copy)
    until(lambda: weights_of(fleet.first) == old)
    assert_same(complete(fleet.first, prompt), complete(fleet.old, prompt))


def test_a_stream_whose_engine_reloads_goes_on_where_its_weights_still_are(fleet, front):
    def change():
        reload(fleet.first, fleet.paths["new"])

    whole = text_from(fleet.old, COMPLETIONS, body := story(**SAMPLED))
    assert interrupted(fleet, front, change, COMPLETIONS, body) == (whole, False)


@pytest.mark.parametrize("fields", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_no_other_weights_finish_a_stream(fleet, front, fields):
    reload(fleet.second, fleet.paths["new"])
    stop = lambda: fleet.first.http.post("/sleep", params={"level": 0})  # noqa: E731
    text, has_failed = interrupted(fleet, front, stop, COMPLETIONS, body := story(**fields))
    assert has_failed and text and text_from(fleet.old, COMPLETIONS, body).startswith(text)


def drain(fleet, front):
    front.http.delete(f"/workers/{fleet.first.url}").raise_for_status()


def test_a_moved_stream_keeps_the_penalty_and_the_limit_of_the_generation_config(fleet, front):
    del (body := story(CHAT))["max_tokens"]
    usage = fleet.old.http.post(CHAT, json={**body, "stream": False, "stream_options": None})
    assert usage.json()["usage"]["completion_tokens"] == MOST_TOKENS
    ours = interrupted(fleet, front, lambda: drain(fleet, front), CHAT, body)
    assert ours == (text_from(fleet.old, CHAT, body), False)
    assert front.metrics()("baton_stream_moves_total", outcome="moved") == 1


def test_a_move_loses_no_character_that_a_parser_holds_back(fleet, front):
    asked = {"prompt": " <", "add_special_tokens": False}
    (token,) = fleet.old.http.post("/tokenize", json=asked).json()["tokens"]
    body = story(CHAT, limit=30, allowed_token_ids=[token])
    assert interrupted(fleet, front, lambda: drain(fleet, front), CHAT, body) == (" <" * 30, False)


def test_a_paused_engine_loses_its_stream_and_comes_back(fleet, front):
    def pause():
        fleet.first.http.post("/pause", params={"mode": "keep"}).raise_for_status()

    whole = text_from(fleet.old, COMPLETIONS, body := story())
    assert interrupted(fleet, front, pause, COMPLETIONS, body) == (whole, False)
    assert front.metrics()("baton_engine_healthy") == 1
    fleet.first.http.post("/resume").raise_for_status()
    until(lambda: front.metrics()("baton_engine_healthy") == 2)


def test_a_stream_outlives_sigterm_to_an_engine_with_default_flags(fleet, front):
    """The last to use the fleet, as it ends an engine."""
    whole = text_from(fleet.old, CHAT, body := story(CHAT))
    assert interrupted(fleet, front, fleet.first.process.terminate, CHAT, body) == (whole, False)
    fleet.first.process.wait(60)

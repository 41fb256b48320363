"""Legs that overlap, on real engines behind the real proxy. A prompt takes several slow chunks."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.cluster import assert_same, complete
from tests.support.deployed.checking import between, only_failure, problems, report
from tests.support.engines import proxy, started
from tests.support.real.models import save_model
from tests.support.real.pools import IN_CHUNKS, STAGED, Engines, Pair, ready
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    logs = tmp_path_factory.mktemp("overlap")
    model = save_model(logs / "model", "sliding")
    with Engines(logs) as engines:
        plain, direct, staged, decode = ready(
            engines.plain(model),
            engines.baton("direct", model, *IN_CHUNKS),
            engines.baton("staged", model, *IN_CHUNKS, *STAGED),
            engines.baton("decode", model),
        )
        for reader in (direct, staged):
            reader.sabotage("compute_slowly", str(brake := logs / "brake"))
        yield SimpleNamespace(plain=plain, direct=direct, staged=staged, decode=decode, brake=brake)


@contextlib.contextmanager
def halfway(pair, front, brake):
    """Yields while the decode engine loads a prompt that is being read. Then checks its answer."""
    prompt = pair.fresh(1000)
    with ThreadPoolExecutor() as pool:
        brake.touch()
        try:
            asking = pool.submit(complete, front, prompt)
            deferred = "vllm:num_requests_waiting_by_reason"
            until(lambda: pair.decode.metrics()(deferred, reason="deferred"))
            yield
        finally:
            brake.unlink()
        assert_same(asking.result(), complete(pair.plain, prompt))


def test_kv_crosses_early_from_and_to_host_memory_and_a_staged_cache(servers, tmp_path):
    for prefill, decode in [(servers.direct, servers.staged), (servers.staged, servers.decode)]:
        Pair(servers.plain, prefill, decode).check_overlaps(tmp_path, (300, 511, 1000))


@pytest.mark.parametrize("reader", ["direct", "staged"])
def test_a_preempted_prefill_costs_no_recompute(servers, tmp_path, reader):
    pair = Pair(servers.plain, getattr(servers, reader), servers.decode)
    with contextlib.ExitStack() as stack:
        front = started(stack, proxy(tmp_path / "proxy.log", pair.prefill, pair.decode))
        with pair.watch() as work, halfway(pair, front, servers.brake):
            pair.prefill.http.post("/reset_prefix_cache?reset_running_requests=true")
        legs = front.http.get("/status").json()["requests"][0]["legs"]
    assert [leg.get("problem") for leg in legs] == [None, "its ticket was withdrawn", None]
    assert (work.loaded, work.recomputes()) == (1000, 0)


@pytest.mark.full
def test_check_proves_the_overlap_and_names_early_kv_that_is_wrong(servers):
    pair = between(servers.direct, servers.decode)
    found = report(*pair)
    assert not problems(found)
    assert "bytes crossed before the prefill's end" in found["pairs"][0]["checks"][3]["detail"]
    servers.decode.sabotage("damage_early_parts")
    try:
        assert "--no-overlap" in only_failure(report(*pair), "overlap", "wrong_kv")["fix"]
    finally:
        servers.decode.sabotage("behave")


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGSTOP, marks=pytest.mark.full), signal.SIGKILL]
)
def test_a_prefill_engine_that_is_lost_halfway_costs_a_prefill_elsewhere(servers, tmp_path, number):
    """The last to use these engines, as it kills one."""
    readers, pair = (servers.direct, servers.staged), Pair(servers.plain, None, servers.decode)
    by_source = "vllm:prompt_tokens_by_source_total"
    with contextlib.ExitStack() as stack:
        others = ("--prefill", readers[1].url)
        front = started(stack, proxy(tmp_path / "proxy.log", readers[0], pair.decode, *others))
        until(lambda: front.metrics()("baton_engine_healthy") == 3)
        before = pair.decode.metrics()
        with halfway(pair, front, servers.brake):
            load = front.metrics()
            (victim,) = (each for each in readers if load("baton_engine_load", url=each.url))
            os.killpg(victim.process.pid, number)
            if number == signal.SIGSTOP:
                stack.callback(os.killpg, victim.process.pid, signal.SIGCONT)
        assert front.metrics()("baton_retries_total") == 1
    until(lambda: pair.decode.metrics()("vllm:kv_cache_usage_perc") == 0)
    after = pair.decode.metrics()
    loaded, computed = (
        after(by_source, source=source) - before(by_source, source=source)
        for source in ("external_kv_transfer", "local_compute")
    )
    assert loaded == 1000 and computed < 10  # a new proxy's probe is a token or two
    assert after("vllm:baton_recomputes_total") == before("vllm:baton_recomputes_total")

"""The proxy's own trouble, or mere slowness, convicts no engine."""

import asyncio
import errno
import resource
import time

import pytest

from baton_proxy.fleet.health import _Probe
from baton_proxy.fleet.scraper import Scraper
from baton_proxy.request import recovery
from tests.support.simulated.fronts import vllm_error
from tests.support.simulated.reporting import Reporting, next_reports
from tests.support.stand_in import event
from tests.support.waiting import eventually


def verdicts(caplog):
    return [line for line in caplog.messages if " is out: " in line]


def answers_late(engine, secs):
    """With its one slot taken, so that a probe gets no token either."""

    async def behave(seen, reply):
        engine.core.clear()
        await asyncio.sleep(secs)
        engine.core.set()
        await engine.answer(seen, reply)

    engine.behave = behave


async def test_running_out_of_descriptors_puts_no_engine_out(serve, caplog):
    cluster = await serve(decode=[Reporting()], health_check_interval_secs=0.02, stall_secs=0.1)
    await cluster.ask()
    await cluster.metrics()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    answers_late(cluster.prefill, 0.6)
    asking = asyncio.create_task(cluster.ask())
    await eventually(lambda: len(cluster.prefill.seen) == 2)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        assert (await asking).status_code == 200
        for engine in cluster.proxy.fleet:
            cluster.proxy._services.legs.cut(engine, "to need a new connection")
        refusal = await cluster.ask()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (refusal.status_code, "Too many open files" in refusal.text) == (503, True)
    assert verdicts(caplog) == []
    assert (await cluster.ask()).status_code == 200


async def test_spent_ports_put_no_engine_out(serve, caplog, monkeypatch):
    await serve(health_check_interval_secs=0.02)
    tries = []

    async def fail(*args, **options):
        tries.append(args)
        raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")

    monkeypatch.setattr(type(asyncio.get_running_loop()), "create_connection", fail)
    await eventually(lambda: len(tries) > 10)
    assert verdicts(caplog) == []


async def test_a_late_loop_is_published_and_calls_no_engine_frozen_or_hung(
    serve, caplog, monkeypatch
):
    monkeypatch.setattr("baton_proxy.upstream.calls.PROBE_SECS", 0.2)
    cluster = await serve(health_check_interval_secs=0.01, stall_secs=0.3)
    await cluster.ask()
    cluster.prefill.core.clear()
    asking = asyncio.create_task(cluster.ask())
    await eventually(lambda: len(cluster.prefill.seen) == 2)
    for _ in range(8):
        time.sleep(0.25)  # noqa: ASYNC251
        await asyncio.sleep(0)
    cluster.prefill.core.set()
    assert (await asking).status_code == 200
    assert verdicts(caplog) == []
    assert (await cluster.metrics())("baton_loop_lag_seconds_sum") > 1


@pytest.mark.parametrize("has_slow_metrics", [False, True])
@pytest.mark.virtual_time
async def test_a_full_engine_that_shows_no_progress_has_time_for_long_answers(
    serve, caplog, has_slow_metrics
):
    cluster = await serve(stall_secs=0.3)
    await cluster.ask()
    if has_slow_metrics:
        cluster.decode.metrics, cluster.decode.metrics_secs = "vllm:prompt_tokens_total 1", 0.8
    answers_late(cluster.decode, 1.2)
    assert (await cluster.ask(max_tokens=400)).status_code == 200
    assert verdicts(caplog) == []


@pytest.mark.virtual_time
async def test_an_engines_first_request_may_compile_and_a_later_one_may_not_hang(serve, caplog):
    cluster = await serve(stall_secs=0.3)
    cluster.prefill.metrics = "vllm:prompt_tokens_total 0"
    answers_late(cluster.prefill, 1.2)
    assert (await cluster.ask()).status_code == 200
    assert verdicts(caplog) == []
    answers_late(cluster.prefill, 600)
    assert (await cluster.ask()).status_code == 200
    assert "hung" in verdicts(caplog)[0]


@pytest.mark.virtual_time
async def test_a_client_that_does_not_read_makes_no_engine_hung(serve, caplog):
    cluster = await serve(stall_secs=0.2)

    async def flood(seen, reply):
        cluster.decode.core.clear()
        await reply.start_stream()
        while True:
            await reply.chunk(event({"choices": [{"text": "a" * 100_000}]}))

    cluster.decode.behave = flood
    _, writer = await cluster.ask_raw(stream=True)
    await eventually(lambda: cluster.decode.seen)
    await asyncio.sleep(1.5)
    writer.close()
    assert verdicts(caplog) == []


@pytest.mark.virtual_time
async def test_a_late_error_is_not_blamed_on_the_transfer(serve, monkeypatch):
    monkeypatch.setattr(recovery, "_LOAD_SECS", 0.05)
    cluster = await serve(decode=2, decode_policy="round_robin")

    async def fail_late(seen, reply):
        await asyncio.sleep(0.1)
        await vllm_error(500, "out of memory")(seen, reply)

    cluster.decode.behave = fail_late
    answers = await asyncio.gather(*(cluster.ask() for _ in range(8)))
    assert {answer.status_code for answer in answers} == {200}
    assert (await cluster.metrics())("baton_unsplit_requests_total", reason="kv_load_failed") == 0
    assert (await cluster.workers())[cluster.decode.url]["unpaired"] == {}


async def test_a_load_that_fails_late_is_known_by_the_engines_own_count(serve, monkeypatch):
    monkeypatch.setattr(recovery, "_LOAD_SECS", 0)
    cluster = await serve([Reporting(weights="w")], [Reporting(weights="w")])
    decode = cluster.decode

    async def fail_to_load(seen, reply):
        decode.peer_loads[f"127.0.0.1:{cluster.prefill.control.port}", "stalled"] += 1
        decode.behave = decode.answer
        await vllm_error(500, "Internal server error")(seen, reply)

    decode.behave = fail_to_load
    assert (await cluster.ask()).status_code == 200
    assert (await cluster.metrics())("baton_unsplit_requests_total", reason="kv_load_failed") == 1


async def test_requests_that_fail_with_or_without_a_ticket_set_no_pair_aside(serve):
    cluster = await serve()
    cluster.decode.behave = vllm_error(500, "a bad request, really")
    assert {(await cluster.ask()).status_code for _ in range(5)} == {500}
    assert (await cluster.workers())[cluster.decode.url]["unpaired"] == {}


@pytest.mark.parametrize(("owner", "name"), [(_Probe, "_check"), (Scraper, "_scrape")])
async def test_a_background_job_that_raises_is_logged_and_begun_again(
    serve, caplog, monkeypatch, owner, name
):
    cluster = await serve(prefill=0, decode=[Reporting()], health_check_interval_secs=0.02)
    engine = cluster.known(cluster.decode)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *_: 1 / 0)
        await eventually(lambda: "ZeroDivisionError" in caplog.text)
    engine.mark_unhealthy("for the test")
    await eventually(lambda: engine.is_healthy)
    cluster.decode.running = 5
    await eventually(lambda: engine.work.others == 5)


@pytest.mark.virtual_time
async def test_an_engine_that_was_avoided_for_a_long_prefill_is_used_as_soon_as_that_ends(serve):
    cluster = await serve(prefill=0, decode=2, decode_policy="round_robin")
    slow, other = cluster.decodes
    answers_late(slow, 8)
    asking = asyncio.create_task(cluster.ask())
    await asyncio.sleep(7.5)
    for _ in range(2):
        await cluster.ask()
    assert (len(slow.seen), len(other.seen)) == (1, 2)
    await asking
    slow.behave = slow.answer
    for _ in range(2):
        await cluster.ask()
    assert (len(slow.seen), len(other.seen)) == (2, 3)


@pytest.mark.virtual_time
async def test_a_probe_for_a_token_is_not_taken_for_another_clients_request(serve):
    cluster = await serve(prefill=0, decode=[engine := Reporting()])
    answers_late(engine, 10)
    asking = asyncio.create_task(cluster.ask())
    await asyncio.sleep(7)
    assert engine.probes_for_tokens == 1
    engine.waiting = 2  # the request, and the probe
    await next_reports(engine)
    assert cluster.known(engine).work.others == 0
    engine.waiting = 3
    await next_reports(engine)
    assert cluster.known(engine).work.others == 1
    await asking

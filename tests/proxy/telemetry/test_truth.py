"""The record and the status say what really happened."""

import asyncio
import json

import pytest

from baton_proxy.fleet.engine import read_pool
from baton_proxy.formats.usage import Usage
from baton_proxy.request.transfers import Transfer
from tests.support.simulated.reporting import Reporting
from tests.support.waiting import eventually

ALL, NONE, UNTOLD = Usage(100, 100, 1), Usage(100, 0, 1), Usage(100, None, 1)


@pytest.mark.parametrize(
    ("outcomes", "usage", "verdict"),
    [
        (["ok"], None, (True, None)),
        (["checksum"], ALL, (False, "checksum")),
        (["bad_signature"], UNTOLD, (False, "bad_signature")),
        # Other requests' outcomes are among these.
        (["other_prompt", "ok"], ALL, (True, None)),
        (["other_prompt", "ok"], NONE, (False, "other_prompt")),
        (["ok", "cut"], ALL, (None, "cut")),
        # As with NixlConnector.
        ([], ALL, (True, None)),
        ([], NONE, (False, "unknown")),
        ([], UNTOLD, (None, "unknown")),
    ],
)
def test_the_verdict_claims_no_more_than_the_witnesses_show(outcomes, usage, verdict):
    transfer = Transfer((), 0, 0)
    transfer.outcomes = outcomes
    assert transfer.verdict(usage) == verdict


@pytest.fixture
async def pair(serve, caplog):
    caplog.set_level("INFO", "baton.access")
    prefill, decode = Reporting(weights="w"), Reporting(weights="w")
    decode.peers[prefill.control.port] = prefill
    cluster = await serve([prefill], [decode])

    async def logged(**fields):
        name = (await cluster.ask(**fields)).headers["x-request-id"]
        line = await eventually(lambda: next((m for m in caplog.messages if name in m), None))
        return [json.loads(line)[key] for key in ("kv_crossed", "kv_reason")]

    return cluster, logged


async def test_each_line_says_whether_kv_crossed_and_the_status_warns_while_it_does_not(pair):
    cluster, logged = pair
    assert await logged(stream=True) == [True, None]
    assert await logged(n=2) == [False, "several_choices"]
    assert (await cluster.status())["warnings"] == []
    cluster.decode.unreachable.add(cluster.prefill)
    for _ in range(4):  # the last runs unsplit, as the pair is set aside
        assert await logged() == [False, "unreachable"]
    recent, aside = (await cluster.status())["warnings"]
    assert "KV transfers failed for 4 requests" in recent and "set aside" in aside
    metrics = await cluster.metrics()
    assert [metrics("baton_handovers_total", outcome=o) for o in ("crossed", "unreachable")] == [
        1,
        3,
    ]
    for _ in range(30):
        cluster.proxy.status.sample()
    assert (await cluster.status())["warnings"] == [aside]


@pytest.mark.parametrize("ends", ["engine", "proxy"])
async def test_a_line_that_waits_for_a_reading_is_not_lost(pair, ends):
    cluster, logged = pair
    cluster.decode.metrics_secs = 600
    line = asyncio.create_task(logged())
    await eventually(lambda: cluster.proxy.status.requests)
    await cluster.stop() if ends == "proxy" else cluster.decode.kill()
    assert await line == [None, "unknown"]


async def test_a_429_is_logged_counted_and_warned_of_with_its_reason(serve):
    engine = Reporting(slots=1, weights="w")
    cluster = await serve(0, [engine], queue_size=0)
    engine.gate.clear()
    held = asyncio.create_task(cluster.ask())
    await eventually(lambda: engine.running)
    assert (await cluster.record(await cluster.ask())).refusal == "full"
    assert (await cluster.metrics())("baton_queue_refusals_total") == 1
    (warning,) = (await cluster.status())["warnings"]
    assert "Refused 1 request" in warning and "--queue-size" in warning
    engine.gate.set()
    await held


async def test_a_request_is_found_by_its_own_id_or_its_answers(serve):
    cluster = await serve()
    for name in ("Order-66-abc", "Order-66-abcd", *(f"later-{n}" for n in range(40))):
        await cluster.ask(headers={"x-request-id": name})

    async def found(text):
        return [each["request_id"] for each in (await cluster.status(request_id=text))["requests"]]

    assert await found(" order-66-ABC\n") == await found("cmpl-Order-66-abc-0") == ["Order-66-abc"]
    assert (len(await found("order")), await found("none")) == (2, [])


async def test_swapped_pools_are_not_ready_and_say_how_to_mend_it(serve, caplog):
    producer, consumer = Reporting(weights="w"), Reporting(weights="w")
    producer.more_metrics = ['baton_role{kv_role="kv_producer"} 1']
    consumer.more_metrics = ['baton_role{kv_role="kv_consumer"} 1']
    right, swapped = await serve([producer], [consumer]), await serve(0, 0)
    for pool, engine in (("prefill", consumer), ("decode", producer)):
        swapped.proxy.membership.add(read_pool(pool), engine.url)
    await eventually(lambda: all(engine.is_healthy for engine in swapped.proxy.fleet))
    assert (await right.http.get("/readiness")).status_code == 200
    answer = await swapped.http.get("/readiness")
    assert answer.status_code == 503
    assert "name it with --prefill" in answer.json()["problems"][producer.url]
    assert "name it with --decode" in (await swapped.workers())[consumer.url]["problem"]
    assert len((await swapped.status())["warnings"]) == caplog.text.count("KV cannot cross") == 2


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("/chat/completions", "/v1/chat/completions: add"),
        ("/models/", "/v1/models: add"),
        ("/v1/v1/messages", "/v1/messages: leave"),
    ],
)
async def test_a_wrong_base_url_is_answered_with_the_right_one(serve, path, meant):
    answer = await (await serve()).ask(path)
    assert (answer.status_code, meant in answer.json()["error"]["message"]) == (404, True)

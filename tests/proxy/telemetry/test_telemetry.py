"""Latency metrics, phases, and which pool is said to be the bottleneck."""

import asyncio
import json
import logging
import random

import prometheus_client
import pytest

from baton_proxy.fleet.engine import Role
from baton_proxy.fleet.pressure import Pressure
from baton_proxy.telemetry.histogram import Histogram, Histograms
from baton_proxy.telemetry.verdict import bottleneck
from tests.support.simulated.reporting import Reporting
from tests.support.simulated.writer import DONE, writes
from tests.support.stand_in import event
from tests.support.waiting import eventually

TIMINGS = ("first_token", "handover", "token_gap")


async def counts(cluster):
    metrics = await cluster.metrics()
    return [metrics(f"baton_{name}_seconds_count") for name in TIMINGS]


def test_the_histogram_is_scraped_as_the_librarys_would_be():
    bounds, chance = (0.005, 0.1, 1, 30), random.Random(0)
    theirs = prometheus_client.Histogram("h", "", ["phase"], registry=None, buckets=bounds)
    ours = Histogram(bounds)
    for amount in (*bounds, 0, *(chance.lognormvariate(-2, 3) for _ in range(500))):
        theirs.labels("p").observe(amount)
        ours.observe(amount)

    def samples(collector):
        (family,) = collector.collect()
        return [(s.name, s.labels, "created" in s.name or s.value) for s in family.samples]

    assert samples(Histograms("h", "", {"p": ours}, "phase")) == samples(theirs)


def test_a_quantile_is_of_the_rises_of_the_buckets():
    histogram = Histogram((1, 2, 4))
    assert histogram.quantile(0.5, [0] * 4) is None
    for amount in (0.5, 3, 3, 3):
        histogram.observe(amount)
    rises = histogram.counts
    assert [histogram.quantile(share, rises) for share in (0.125, 0.625, 1)] == [0.5, 3, 4]
    assert histogram.quantile(0.99, [1, 0, 3, 1]) == 4


async def test_each_gap_of_a_stream_counts_and_its_other_events_do_not(serve):
    cluster = await serve()
    token = event({"choices": [{"text": "a"}]})
    ending = event({"choices": [{"text": "z", "finish_reason": "stop"}]})
    usage = event({"choices": [], "usage": {"prompt_tokens": 1}})
    pieces = [event({"choices": [{"text": ""}]}), token, b": ping\n\n", token, token]
    turn = asyncio.Semaphore(0)

    async def behave(seen, reply):
        await reply.start_stream()
        for piece in pieces:
            await reply.chunk(piece)
            await turn.acquire()  # so that no two share a read
        await reply.chunk(ending + usage + DONE)
        await reply.chunk(b"")

    cluster.decode.behave = behave
    body = {"prompt": "Hello", "stream": True}
    async with cluster.http.stream("POST", "/v1/completions", json=body) as answer:
        async for _ in answer.aiter_raw():
            turn.release()
    assert await counts(cluster) == [1, 1, 3]


async def test_only_streams_have_a_first_token_and_only_split_ones_a_hand_over(serve):
    cluster = await serve()
    await cluster.ask()
    assert await counts(cluster) == [0, 0, 0]
    await cluster.ask(stream=True, n=2)
    assert await counts(cluster) == [1, 0, 0]
    metrics = await cluster.metrics()
    assert metrics("baton_request_seconds_count") == 2
    assert metrics("baton_prefill_tokens_total", source="cached") == 128
    assert metrics("baton_prefill_tokens_total", source="computed") == 500 - 128


async def test_a_resumed_stream_has_one_first_token_and_the_phases_of_both_tries(serve, caplog):
    caplog.set_level(logging.INFO)
    cluster = await serve(decode=2, policy="round_robin")
    writes(cluster.decodes[0], dies_after=3)
    writes(cluster.decodes[1])
    assert (await cluster.ask(stream=True, temperature=0, max_tokens=8)).text.endswith("[DONE]\n\n")
    assert (await counts(cluster))[:2] == [1, 1]
    (line,) = (json.loads(r.getMessage()) for r in caplog.records if r.name == "baton.access")
    phases = line["phases"]
    assert [each["name"] for each in phases] == ["queue", "prefill_leg", "decode_leg", "relay"] * 2
    assert [at for at, each in enumerate(phases) if each.get("cut")] == [3]
    times = [secs for each in phases for secs in (each["start"], each["start"] + each["secs"])]
    assert times == pytest.approx(sorted(times), abs=2e-6)
    assert phases[3]["start"] <= line["first_token_secs"] <= phases[4]["start"] < line["secs"]
    assert [line[f"{kind}_tokens"] for kind in ("prompt", "cached", "output")] == [2, 128, 8]


async def test_the_series_that_alerts_read_are_there_before_their_first_count(serve):
    text = (await (await serve()).http.get("/metrics")).text
    assert 'baton_unsplit_requests_total{reason="no_ticket"} 0.0' in text
    assert 'baton_requests_total{outcome="server_error",route="/v1/messages"} 0.0' in text


@pytest.mark.parametrize("slow", list(Role))
async def test_the_pool_that_requests_wait_for_is_the_bottleneck(serve, slow):
    engines = {role: Reporting(slots=2 if role is slow else 100, weights="w") for role in Role}
    cluster = await serve(*([engine] for engine in engines.values()))
    engines[slow].gate.clear()
    asks = [asyncio.create_task(cluster.ask(prompt=f"{n}")) for n in range(6)]
    pressures = cluster.proxy.metrics.pressures
    await eventually(lambda: pressures()["model", slow].waiting >= 4)
    other = Role.PREFILL if slow is Role.DECODE else Role.DECODE
    await eventually(lambda: pressures()["model", other].waiting == 0)
    for _ in range(30):
        cluster.proxy.status.sample()
    status, metrics = (await cluster.http.get("/status")).json(), await cluster.metrics()
    assert status["bottleneck"]["pool"] == slow.value
    assert metrics("baton_pool_busy_ratio", role=slow.value) == 1
    assert metrics("baton_pool_waiting_requests", role=slow.value) >= 4
    engines[slow].gate.set()
    await asyncio.gather(*asks)


@pytest.mark.parametrize(
    ("prefill", "decode", "pool", "words"),
    [
        ((0, 0, 0), (0, 0, 0), None, "No engine is ready"),
        ((0, 0, 0), (2, 1, 9), Role.PREFILL, "No prefill engine"),
        ((1, 1, 0.6), (1, 1, 3), Role.DECODE, "Decode is the bottleneck"),
        ((1, 0.85, 0.1), (1, 0.3, 0), Role.PREFILL, "85% busy"),
        ((1, 0.5, 0.4), (1, 0.7, 0), None, "Neither"),
    ],
)
def test_the_verdict(prefill, decode, pool, words):
    verdict = bottleneck({Role.PREFILL: Pressure(*prefill), Role.DECODE: Pressure(*decode)})
    assert verdict.pool is pool and words in verdict.text

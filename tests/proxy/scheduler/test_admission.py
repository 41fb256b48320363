"""The queue ahead of the prefill leg."""

import asyncio
import gc
import json
from collections import Counter

import pytest

from baton_proxy.fleet.report import Report
from baton_proxy.fleet.workload import Workload
from baton_proxy.formats.body import Body
from baton_proxy.scheduler.queue import waiting
from tests.support.simulated.reporting import Reporting
from tests.support.stand_in import StandIn
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual_time


async def full_cluster(serve, slots=2, **settings):
    """With its one decode engine's slots taken, by the requests in `asking`."""
    cluster = await serve(decode=[Reporting(slots=slots, weights="w")], **settings)
    cluster.decode.gate.clear()
    cluster.asking = []
    headers = {"authorization": "Bearer a"}
    for _ in range(slots):
        cluster.asking.append(asyncio.create_task(cluster.ask(headers=headers)))
    await eventually(lambda: cluster.decode.running == slots)
    return cluster


async def queue_up(cluster, key="a", **fields):
    queue = cluster.proxy.scheduler.waiting
    length, headers = len(queue), {"authorization": f"Bearer {key}"}
    task = asyncio.create_task(cluster.ask(headers=headers, user=key, **fields))
    cluster.asking.append(task)
    await eventually(lambda: len(queue) > length or any(each.done() for each in cluster.asking))
    return task


async def statuses(cluster):
    cluster.decode.gate.set()
    return Counter(response.status_code for response in await asyncio.gather(*cluster.asking))


async def test_requests_wait_before_their_prefill_and_no_ticket_waits(serve):
    cluster = await full_cluster(serve)
    for _ in range(10):
        await queue_up(cluster)
    assert len(cluster.prefill.seen) == 2
    assert (await cluster.metrics())("baton_queued_requests") == 10
    assert (await cluster.workers())[cluster.decode.url]["slots"] == 2
    assert await statuses(cluster) == {200: 12}
    assert cluster.decode.most_waiting == 0


async def test_a_full_queue_refuses_with_the_time_to_come_back(serve):
    cluster = await full_cluster(serve, queue_size=1)
    await queue_up(cluster)
    refused = await cluster.ask(headers={"authorization": "Bearer a"})
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, 429)
    assert int(refused.headers["retry-after"]) >= 1
    assert (await cluster.metrics())("baton_queue_refusals_total", reason="full") == 1
    assert await statuses(cluster) == {200: 3}


async def test_a_refused_request_is_freed_without_the_collector(serve):
    cluster = await full_cluster(serve, queue_size=0)
    gc.collect()
    gc.disable()
    try:
        for _ in range(5):
            assert (await cluster.ask(user="refused")).status_code == 429
        await cluster.http.get("/health")
        bodies = [each for each in gc.get_objects() if type(each) is Body]
    finally:
        gc.enable()
    assert [body.value("user") for body in bodies].count("refused") == 0
    assert await statuses(cluster) == {200: 2}


async def test_a_stream_that_waits_past_the_deadline_gets_429_and_not_200(serve):
    cluster = await full_cluster(serve, queue_timeout_secs=0.4, keep_alive_secs=0.02)
    refused = await cluster.ask(stream=True)
    assert (refused.status_code, "retry-after" in refused.headers) == (429, True)
    assert (await cluster.metrics())("baton_queue_refusals_total", reason="deadline") == 1
    assert await statuses(cluster) == {200: 2}


async def test_clients_take_turns_and_a_flood_costs_only_its_own(serve):
    cluster = await full_cluster(serve, slots=1, queue_size=5, api_key=("a", "b"))
    flood = [await queue_up(cluster, "a") for _ in range(5)]
    await queue_up(cluster, "b")
    assert (await flood[-1]).status_code == 429
    assert await statuses(cluster) == {200: 6, 429: 1}
    assert "".join(seen.body["user"] for seen in cluster.decode.seen[1:]) == "abaaa"


async def test_priority_comes_from_the_body_or_the_header_as_in_vllm(serve):
    cluster = await full_cluster(serve, slots=1)
    await queue_up(cluster, "a")
    await queue_up(cluster, "b", priority=-1)
    asking = cluster.ask(user="c", priority=7, headers={"x-vllm-priority": "-2"})
    cluster.asking.append(asyncio.create_task(asking))
    await eventually(lambda: len(cluster.proxy.scheduler.waiting) == 3)
    assert await statuses(cluster) == {200: 4}
    assert "".join(seen.body["user"] for seen in cluster.decode.seen[1:]) == "cba"


async def test_a_client_that_leaves_the_queue_costs_no_leg(serve):
    cluster = await full_cluster(serve)
    queue = cluster.proxy.scheduler.waiting
    _, writer = await cluster.ask_raw()
    await eventually(lambda: len(queue) == 1)
    writer.close()
    await eventually(lambda: len(queue) == 0)
    assert await statuses(cluster) == {200: 2}
    assert len(cluster.prefill.seen) == 2


async def test_what_needs_no_slot_and_other_models_do_not_wait(serve):
    full = Reporting("a", slots=1, weights="w")
    cluster = await serve(prefill=0, decode=[full, StandIn("b")])
    full.gate.clear()
    cluster.asking = [asyncio.create_task(cluster.ask(model="a")) for _ in range(3)]
    await eventually(lambda: len(cluster.proxy.scheduler.waiting) == 2 and full.running)
    full.behave = lambda seen, reply: reply.json({}, 200 if seen.path == "/tokenize" else 404)
    assert (await cluster.ask(model="b")).status_code == 200
    assert (await cluster.ask("/tokenize", model="a")).status_code == 200
    cluster.decodes[1].behave = full.behave
    assert (await cluster.ask(model="unheard of")).status_code == 404
    full.behave = full.answer
    assert await statuses(cluster) == {200: 3}


async def test_a_request_that_lost_its_engine_goes_first_and_is_never_refused(serve):
    doomed, other = (Reporting(slots=1, weights="w") for _ in range(2))
    cluster = await serve(decode=[doomed, other], queue_size=1, queue_timeout_secs=600)
    cluster.asking = []
    for engine in (doomed, other):
        engine.gate.clear()
        cluster.asking.append(asyncio.create_task(cluster.ask(user="early")))
        await eventually(lambda engine=engine: engine.running)
    await queue_up(cluster, "late")
    doomed.kill()
    await eventually(lambda: len(cluster.proxy.scheduler.waiting) == 2)
    other.gate.set()
    assert await statuses(cluster) == {200: 3}
    assert [seen.body["user"] for seen in other.seen] == ["early", "early", "late"]


async def test_waiting_requests_hear_at_once_that_no_engine_is_left(serve):
    cluster = await full_cluster(serve, no_prefill_fallback=True, queue_timeout_secs=600)
    await queue_up(cluster)
    cluster.decode.kill()
    assert await statuses(cluster) == {503: 3}


async def test_a_long_prompt_waits_for_kv_memory(serve):
    decode = Reporting(num_gpu_blocks=250)  # 4,000 tokens
    cluster = await serve(decode=[decode])
    decode.gate.clear()
    decode.kv_usage = 0.75
    cluster.asking = [asyncio.create_task(cluster.ask(prompt=[7] * 3000))]
    await eventually(lambda: cluster.known(decode).work.report[:1] == (1,))
    await queue_up(cluster, prompt=[8] * 3000)
    assert len(cluster.prefill.seen) == 1
    assert await statuses(cluster) == {200: 2}


async def test_a_slow_prefill_pool_is_waited_for_in_the_proxy(serve):
    cluster = await serve(prefill=[Reporting(secs=1)])
    cluster.prefill.usage = {"prompt_tokens": 2, "completion_tokens": 1}
    for _ in range(2):  # its pace is known from here on
        await cluster.ask()
    cluster.prefill.gate.clear()
    asking = [asyncio.create_task(cluster.ask()) for _ in range(6)]
    await eventually(lambda: len(cluster.proxy.scheduler.waiting) == 4)
    cluster.prefill.secs = 0
    cluster.prefill.gate.set()
    assert {response.status_code for response in await asyncio.gather(*asking)} == {200}


async def test_an_engine_without_metrics_has_no_limit(serve):
    cluster = await serve(queue_size=0)
    cluster.decode.core.clear()
    asking = [asyncio.create_task(cluster.ask()) for _ in range(40)]
    await eventually(lambda: len(cluster.decode.seen) == 40)
    cluster.decode.core.set()
    assert {response.status_code for response in await asyncio.gather(*asking)} == {200}


async def test_slots_are_learnt_from_an_engine_that_does_not_publish_them(serve):
    cluster = await serve(decode=[Reporting(slots=2)])
    cluster.decode.gate.clear()
    cluster.asking = [asyncio.create_task(cluster.ask()) for _ in range(3)]
    await eventually(lambda: cluster.known(cluster.decode).work.slots == 2)
    await queue_up(cluster)
    assert len(cluster.prefill.seen) == 3
    assert await statuses(cluster) == {200: 4}


def saturate(work, true_slots, reports):
    """Keep an engine as full as the proxy allows. Return how often a request was blocked on it."""
    blocked = 0
    for _ in range(reports):
        sent = work.slots
        work.note(Report(min(sent, true_slots), *[max(0, sent - true_slots)] * 2), own_legs=sent)
        blocked += sent > true_slots
    return blocked


def test_a_limit_that_was_learnt_too_low_recovers_and_a_right_one_is_seldom_tried():
    work = Workload()
    work.note(Report(running=3, waiting=5, blocked=5), own_legs=8)
    assert work.slots == 3
    saturate(work, true_slots=200, reports=12)
    assert 200 <= work.slots <= 201
    assert saturate(work, true_slots=200, reports=2000) < 20


def test_other_callers_take_slots_but_cannot_keep_this_one_out():
    work = Workload()
    work.note(Report(running=8, slots=8), own_legs=0)
    assert work.has_room(load=0, tokens=1)
    assert not work.has_room(load=3, tokens=1)
    work.note(Report(running=8, waiting=4, blocked=4, slots=8), own_legs=0)
    assert not work.has_room(load=0, tokens=1)
    assert [work.has_room(load, 1, insists=True) for load in (0, 3, 4)] == [True, True, False]


async def test_a_caller_that_floods_the_engines_leaves_the_proxy_half_of_each(serve):
    engine = Reporting(slots=6, weights="w")
    engine.gate.clear()
    engine.waiting += 100
    cluster = await serve(0, [engine])
    await eventually(lambda: cluster.known(engine).work.others == 100)
    asking = [asyncio.create_task(cluster.ask(prompt=f"{n}")) for n in range(5)]
    await eventually(lambda: (engine.running, len(cluster.proxy.scheduler.waiting)) == (3, 2))
    engine.gate.set()
    assert {each.status_code for each in await asyncio.gather(*asking)} == {200}


async def test_waiting_bodies_are_bounded_in_bytes(serve, monkeypatch):
    monkeypatch.setattr(waiting, "_MAX_BYTES", 80_000)
    cluster = await full_cluster(serve)
    for _ in range(3):
        await queue_up(cluster, padding=json.dumps("x" * 20_000))
    assert await statuses(cluster) == {200: 4, 429: 1}

"""Linked replicas have one queue, one set of accounts, one fleet and one status."""

import asyncio
import json
import random
import time

import pytest

from baton_proxy.replicas.peers import TICK_SECS
from baton_proxy.settings import TeamSettings
from tests.support.simulated.replicas import ADMIN
from tests.support.simulated.reporting import Reporting
from tests.support.simulated.writer import writes
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual_time


def team(name, **settings):
    return TeamSettings(name, api_key=(f"sk-{name}",), **settings)


def key(name):
    return {"authorization": f"Bearer sk-{name}"}


def held(slots=1000):
    engine = Reporting(slots=slots, weights="w")
    engine.gate.clear()
    return engine


def begin(replica, **fields):
    return asyncio.create_task(replica.ask(**fields))


async def statuses(tasks):
    return sorted(each.status_code for each in await asyncio.gather(*tasks))


async def test_one_queue_serves_the_urgent_first_whichever_replica_has_them(linked):
    group = await linked(3, prefill=0, decode=[engine := held(slots=1)])
    queue, asking = group.decider.proxy.scheduler.waiting, []
    for number, priority in enumerate([5, 9, 9, 9, 3, 2, 1]):
        asking.append(begin(group[number % 3], prompt=f"{number}", priority=priority))
        await eventually(lambda n=number: (len(engine.seen), len(queue)) == (1, n))
    for replica in group:
        await asyncio.sleep(TICK_SECS + 0.01)
        assert (await replica.metrics())("baton_pool_waiting_requests", role="decode") == 6
    engine.gate.set()
    assert await statuses(asking) == [200] * 7
    assert [seen.body["prompt"] for seen in engine.seen] == [*"0654123"]
    assert engine.most_waiting <= 0


async def test_the_queue_size_is_the_clusters(linked):
    group = await linked(3, prefill=0, decode=[engine := held(slots=1)], queue_size=2)
    asking = [begin(group[number % 3], prompt=f"{number}") for number in range(9)]
    await eventually(lambda: sum(each.done() for each in asking) == 6)
    engine.gate.set()
    assert await statuses(asking) == [200] * 3 + [429] * 6


async def test_a_peers_requests_are_in_the_books_and_each_metric_counts_them_once(linked):
    group = await linked(3, prefill=0, decode=[engine := held()], teams=(team("a"),))
    asking = [begin(group[number], headers=key("a")) for number in (0, 1, 1, 2, 2, 2)]
    await eventually(lambda: engine.running == 6)
    await asyncio.sleep(1)
    for own, replica in enumerate(group, 1):
        row, metrics = (await replica.workers())[engine.url], await replica.metrics()
        assert (row["load"], row["other_load"]) == (6, 0)
        assert metrics("baton_engine_load") == metrics("baton_team_running_requests") == own
        assert (metrics("baton_replicas"), metrics("baton_decides")) == (3, own == 1)
    engine.gate.set()
    await asyncio.gather(*asking)


@pytest.mark.parametrize("spread", [(0, 1, 2, 3), (3, 3, 3, 1), (1, 2, 0, 0)])
async def test_max_running_is_exact(linked, spread):
    group = await linked(4, prefill=0, decode=[engine := held()], teams=(team("a", max_running=4),))
    asking = [begin(group[number], headers=key("a")) for number in spread * 5]
    await eventually(lambda: sum(each.done() for each in asking) == 16)
    await eventually(lambda: engine.running == 4)
    engine.gate.set()
    assert await statuses(asking) == [200] * 4 + [429] * 16


async def test_a_client_that_stays_within_max_running_is_never_refused(linked):
    group = await linked(3, teams=(team("a", max_running=1),))
    for number in range(30):
        response = await group[number % 3].ask(headers=key("a"), stream=bool(number % 2))
        assert response.status_code == 200


async def test_a_token_limit_is_served_once(linked):
    (engine := Reporting()).usage = {"prompt_tokens": 70, "completion_tokens": 30}
    group = await linked(4, prefill=0, decode=[engine], teams=(team("a", tokens_per_minute=6000),))
    chance, began, served = random.Random(0), time.monotonic(), 0
    while time.monotonic() < began + 20:
        some = chance.choices(group, [1, 8, 2, 1], k=6)
        answers = await statuses(begin(each, headers=key("a"), max_tokens=30) for each in some)
        served += 100 * answers.count(200)
        await asyncio.sleep(0.3)
    assert served == pytest.approx(6000 + 100 * 20, rel=0.05)


async def test_a_client_that_leaves_while_it_waits_leaves_nothing_counted(linked):
    teams = (team("default", max_running=50),)
    group = await linked(2, prefill=0, decode=[engine := held(slots=1)], teams=teams)
    first = begin(group[0], headers=key("default"))
    await eventually(lambda: engine.running)
    for turns in range(40):  # at every step of the way to the decider and back
        waiter = begin(group[1], headers=key("default"))
        await asyncio.sleep(turns * 1e-5 * 2)
        waiter.cancel()
    await eventually(lambda: len(group[0].proxy.teams["default"].running) == 1)
    assert not group[0].proxy.scheduler.waiting
    engine.gate.set()
    await first


async def test_a_conversation_keeps_its_engine_on_any_replica(linked):
    group = await linked(3, prefill=0, decode=[Reporting() for _ in range(4)])
    for number in range(8):
        text, engines = f"{number} " * 3000, set()
        for turn in range(4):
            text += f"turn {turn} " * 20
            engines.add((await group[turn % 3].ask(prompt=text)).json()["choices"][0]["text"])
        assert len(engines) == 1


async def change(replica, method, engine, **more):
    body = {"url": engine.url, **more}
    return (await replica.http.request(method, "/workers", json=body, headers=ADMIN)).json()


async def test_a_drain_holds_on_all_and_ends_with_the_last_request_of_any(linked):
    group = await linked(3, prefill=0, decode=[going := held()])
    running = begin(group[2])
    await eventually(lambda: going.running)
    staying = await group[0].start(Reporting())
    await change(group[1], "POST", staying, worker_type="decode")
    assert all(each.proxy.fleet.get(staying.url) for each in group)
    await eventually(lambda: all(each.known(staying).is_healthy for each in group))
    assert "leaves once" in (await change(group[1], "DELETE", going))["message"]
    for replica in group:
        assert (await replica.workers())[going.url]["is_draining"]
        assert (await replica.ask()).json()["choices"][0]["text"] == staying.url
    going.gate.set()
    assert (await running).status_code == 200
    await eventually(lambda: not any(each.proxy.fleet.get(going.url) for each in group))
    await change(group[0], "POST", going, worker_type="auto")
    assert all(each.proxy.fleet.get(going.url).roles == {"decode"} for each in group)


async def test_a_prefill_engine_is_listed_while_a_peers_kv_is_still_to_cross(linked):
    group = await linked(2, decode=[decode := held()])
    running, prefill = begin(group[1]), group[0].prefill
    await eventually(lambda: decode.running and not group[0].known(prefill).load)
    assert "leaves once" in (await change(group[0], "DELETE", prefill))["message"]
    assert not group[0].proxy.fleet.get(prefill.url)
    assert (await group[0].workers())[prefill.url]["is_draining"]
    decode.gate.set()
    await running
    await eventually(lambda: not group[1].proxy.fleet.get(prefill.url))
    assert prefill.url not in await group[0].workers()


async def test_every_replica_shows_the_same_status_and_finds_any_request(linked):
    writes(engine := Reporting(), pause_secs=0.01)
    teams = (team("a"), team("b", tokens_per_minute=1))
    group = await linked(3, prefill=0, decode=[engine], teams=teams)
    for number in range(6):
        headers = {**key("a"), "x-request-id": f"id-{number}" + "0" * number}
        await group[number % 2].ask(stream=True, headers=headers)
    assert [(await group[1].ask(headers=key("b"))).status_code for _ in "12"] == [200, 429]
    await asyncio.sleep(2.1)
    pages = [await each.status() for each in group]
    for name in ("teams", "within_targets", "engines_wanted", "advice", "warnings", "requests"):
        assert pages[0][name] == pages[1][name] == pages[2][name]
    page = pages[2]
    assert [(row["requests"], row["refused"]) for row in page["teams"]] == [(6, 0), (2, 1)]
    assert (len(page["requests"]), page["within_targets"]["both"]) == (8, 1)
    assert "team b is over its tokens-per-minute" in page["warnings"][0]
    assert page["latency"][-1]["token_gap"][0] == pytest.approx(0.0125, abs=0.003)
    rows = [(row["decides"], row["is_this_one"]) for row in page["replicas"]]
    assert rows == [(True, False), (False, False), (False, True)]
    (found,) = (await group[2].status(request_id=" ID-10 "))["requests"]
    assert (found["request_id"], found["replica"]) == ("id-10", group[1].proxy.peers.me.name)


async def test_no_prompt_key_or_answer_passes_between_replicas(linked):
    writes(engine := Reporting(), seed=7_654_000)
    teams = (TeamSettings("a", api_key=("sk-a-client-key",), max_running=9),)
    group = await linked(2, decode=[engine], teams=teams, engine_api_key="an-engine-key")
    headers = {"authorization": "Bearer sk-a-client-key"}
    for replica in group:
        for fields in (
            {"prompt": "a confidential prompt " * 99, "stream": True, "cache_salt": "own-salt"},
            {"prompt": [123_454_321] * 99},
            {"model": "a confidential name \ud800", "max_tokens": 10**30},
        ):
            body = json.dumps({"prompt": "Hello", **fields})
            response = await replica.http.post("/v1/completions", content=body, headers=headers)
            assert response.status_code == 200
        await replica.status()
    await group.add()
    carried = b"".join(wire.carried for wire in group.wires.values())
    assert all(kind in carried for kind in (b"Submitted", b"Placed", b"Admit", b"Recall"))
    salt = engine.seen[0].body["cache_salt"].encode()
    for secret in (b"confidential", b"123454321", b" 76541", b"-key", b"own-salt", salt):
        assert secret not in carried
    assert carried.count(b"101 Switching") == 3  # no link broke on the way


async def test_nothing_passes_for_each_token(linked):
    writes(engine := Reporting())
    group = await linked(2, prefill=0, decode=[engine])
    (wire,), counts = group.wires.values(), []
    for tokens in (2, 3000):
        wire.carried.clear()
        await group[1].ask(stream=True, max_tokens=tokens)
        await group.settled()
        others = sum(
            wire.carried.count(b'["%b"' % kind) for kind in (b"Takers", b"Needs", b"Counted")
        )
        kinds = (b"Submitted", b"Decided", b"Sent", b"Output", b"Ended")
        counts.append([wire.carried.count(b'["%b"' % kind) for kind in kinds])
        assert len(wire.carried) < 1000 + 500 * others
    assert counts == [[1] * 5] * 2

"""Engines that are added and deleted by hand, and what every engine that leaves takes with it."""

import asyncio
import gc
import json
import weakref
from urllib.parse import quote

import pytest

from baton_proxy.fleet.engine import Role
from baton_proxy.fleet.membership import Membership, Sighting
from baton_proxy.fleet.registry import Fleet
from tests.support.simulated.fleets import (
    ADMIN,
    Hosts,
    answerers,
    serving,
    stream_held_on,
    until_serving,
)
from tests.support.waiting import eventually, free_port


@pytest.fixture
async def hosts():
    with Hosts() as hosts:
        yield hosts


@pytest.fixture
def start(hosts, serve):
    return lambda *pools, **more: serve(*pools, admin_key="admin", policy="round_robin", **more)


async def add(running, engine, role="decode"):
    fields = {"url": engine.url, "worker_type": role}
    return (await running.http.post("/workers", json=fields, headers=ADMIN)).raise_for_status()


async def delete(running, engine, **more):
    params = {"url": engine.url, **more}
    return (await running.http.delete("/workers", params=params, headers=ADMIN)).raise_for_status()


async def readiness(running):
    response = await running.http.get("/readiness")
    return response.status_code, [role.value for role in Role if response.json()[role.value]]


async def test_the_proxy_starts_empty_and_waits_for_its_engines(start, hosts):
    prefill, decode = await hosts.start(2)
    decode.kill()
    running = await start(0, 0)
    assert await readiness(running) == (503, [])
    answer = (await add(running, decode)).json()
    assert (answer["success"], answer["worker"]["url"]) == (True, decode.url)
    await eventually(lambda: "cannot be reached" in running.known(decode).problem)
    assert await readiness(running) == (503, [])
    assert (await running.http.get("/health")).status_code == 200
    assert (await running.ask()).status_code == 503
    await decode.start()
    await add(running, prefill, "prefill")
    await until_serving(running, prefill, decode)
    assert await readiness(running) == (200, ["prefill", "decode"])
    assert (await answerers(running, 1), len(prefill.seen)) == ({decode.url}, 1)
    await delete(running, prefill)
    async with stream_held_on(running, decode):
        await delete(running, decode)
        assert await readiness(running) == (503, [])


async def test_a_delete_drains_first_and_on_that_replica_only(start, hosts):
    going, staying = await hosts.start(2)
    here, there = await start(0, 0), await start(0, 0)
    for replica in (here, there):
        for engine in (going, staying):
            await add(replica, engine)
        await until_serving(replica, going, staying)
    async with stream_held_on(here, going):
        assert "leaves once" in (await delete(here, going)).json()["message"]
        assert await answerers(here) == {staying.url}
        worker = (await here.http.get(f"/workers/{quote(going.url, safe='')}")).json()
        assert (worker["is_draining"], worker["is_healthy"], worker["load"]) == (True, False, 1)
        assert await answerers(there) == {going.url, staying.url}
    await eventually(lambda: len(here.proxy.fleet) == 1)


async def test_adding_is_idempotent_and_calls_off_a_drain(start):
    running = await start(0, 1)
    engine = running.known(running.decode)
    async with stream_held_on(running, running.decode):
        await delete(running, running.decode)
        for _ in range(2):
            await add(running, running.decode)
        assert serving(running) == {running.decode.url}
    assert list(running.proxy.fleet) == [engine]


async def test_a_removed_engine_leaves_nothing_behind(start, hosts):
    prefill, decode = await hosts.start(2)
    running = await start(0, 0)
    await running.workers()  # the client's connection is there from now on
    tasks = len(asyncio.all_tasks())
    await add(running, prefill, "prefill")
    await add(running, decode)
    await until_serving(running, prefill, decode)
    assert await answerers(running) == {decode.url}
    await running.settled()
    records = [weakref.ref(engine) for engine in running.proxy.fleet]
    assert prefill.open_connections and decode.open_connections
    assert decode.url in (await running.http.get("/metrics")).text
    for engine in (prefill, decode):
        await delete(running, engine)
    await eventually(lambda: not (prefill.open_connections or decode.open_connections))
    await eventually(lambda: len(asyncio.all_tasks()) <= tasks)
    assert f":{hosts.port}" not in (await running.http.get("/metrics")).text

    def are_freed():
        gc.collect()
        return not any(record() for record in records)

    await eventually(are_freed)


@pytest.mark.parametrize(
    "write",
    [
        lambda url: (f"/workers/{quote(url, safe='')}", None),
        lambda url: (f"/workers/{url}/", None),
        lambda url: (f"/workers/{url.removeprefix('http://')}", None),
        lambda url: (f"/workers/?url={url.upper()}/v1", None),
        lambda url: ("/workers", "\ufeff" + json.dumps({"url": f" {url}/\n"}) + "\r\n"),
    ],
)
async def test_a_delete_names_its_engine_in_any_way(start, write):
    running = await start(1, 1)
    path, body = write(running.decode.url)
    response = await running.http.request("DELETE", path, content=body, headers=ADMIN)
    assert response.json()["message"] == f"{running.decode.url} has left."
    assert list(await running.workers()) == [running.prefill.url]
    again = await running.http.request("DELETE", path, content=body, headers=ADMIN)
    assert (again.status_code, running.decode.url in again.text) == (404, True)


async def test_a_server_in_both_pools_leaves_one_or_both(start):
    running = await start(0, 1)
    await add(running, running.decode, " Prefill\n")
    await delete(running, running.decode, worker_type="decode")
    assert [engine.role for engine in running.proxy.fleet] == [Role.PREFILL]
    await add(running, running.decode)
    await delete(running, running.decode)
    assert len(running.proxy.fleet) == 0


async def test_a_server_in_both_pools_is_one_engine_with_a_row_for_each(start, hosts):
    (host,) = await hosts.start(1)
    running = await start(0, 0)

    async def rows():
        workers = (await running.http.get("/workers")).json()["workers"]
        assert workers == (await running.http.get("/status")).json()["workers"]
        return [(w["worker_type"], w["is_healthy"], w["is_draining"], w["load"]) for w in workers]

    await add(running, host)
    await add(running, host, "prefill")
    await until_serving(running, host)
    (engine,) = running.proxy.fleet
    async with stream_held_on(running, host):
        assert await rows() == [("prefill", True, False, 0), ("decode", True, False, 1)]
        metrics = await running.metrics()
        assert [metrics("baton_engine_load", role=role.value) for role in Role] == [0, 1]
        assert [metrics("baton_pool_engines", role=role.value) for role in Role] == [1, 1]
        await delete(running, host, worker_type="decode")
        assert await rows() == [("prefill", True, False, 0), ("decode", False, True, 1)]
        assert await readiness(running) == (200, ["prefill"])
    await eventually(lambda: engine.roles == {Role.PREFILL})
    assert await rows() == [("prefill", True, False, 0)]
    assert [leg.role for leg in running.proxy.status.requests[-1].legs] == ["prefill", "decode"]


async def test_a_server_in_both_pools_that_refuses_a_prefill_leg_still_answers(start):
    running = await start(0, 1)

    async def behave(seen, reply):
        if seen.body.get("max_tokens") == 1:
            await reply.json({}, 503)
        else:
            await running.decode.answer(seen, reply)

    running.decode.behave = behave
    await add(running, running.decode, "prefill")
    assert (await running.ask()).status_code == 200
    assert len(running.decode.seen) == 2


def test_a_name_in_both_pools_moves_to_its_address_as_one_engine():
    membership, name, url = Membership(fleet := Fleet()), "http://pool:1", "http://10.0.0.1:1"
    for role in Role:
        membership.report(role.value, [Sighting(role, name)])
    (engine,) = fleet
    for role in Role:
        membership.report(role.value, [Sighting(role, url, "pool", was=name)])
        assert list(fleet.members()) == [(each, engine) for each in Role]
        assert (engine.url, engine.draining) == (url, set())


async def test_a_bad_request_is_told_its_fault_and_changes_nothing(start):
    running = await start(0, 0)
    for body, status, cause in [
        ("", 400, "`url`"),
        ("url=127.0.0.1:1", 400, "not JSON"),
        (b"\xff", 400, "not JSON"),
        ("[" * 50_000, 400, "not JSON"),
        ("[]", 400, "JSON object"),
        (" " * 70_000, 413, "65536 bytes"),
        ('{"url": 1, "worker_type": "decode"}', 400, "`url`"),
        ('{"url": "ftp://127.0.0.1", "worker_type": "decode"}', 400, "not an engine URL"),
        ('{"url": "127.0.0.1\\r\\nx: y", "worker_type": "decode"}', 400, "not an engine URL"),
        ('{"url": "127.0.0.1/\\ud800", "worker_type": "decode"}', 400, "`url`"),
        ('{"url": "me:secret@127.0.0.1:1", "worker_type": "decode"}', 400, "--engine-api-key"),
        ('{"url": "127.0.0.1:1"}', 400, "`worker_type` is missing; use prefill or decode"),
        ('{"url": "127.0.0.1:1", "worker_type": "regular"}', 400, "is 'regular'"),
    ]:
        response = await running.http.post("/workers", content=body, headers=ADMIN)
        message = response.json()["error"]["message"]
        assert (response.status_code, cause in message) == (status, True), message
        assert "secret" not in message
    assert len(running.proxy.fleet) == 0


@pytest.mark.parametrize("admin_key", ["admin", ""])
async def test_a_change_needs_the_admin_key_also_on_loopback(serve, admin_key):
    running = await serve(0, 1, admin_key=admin_key, api_key=("client",))
    fields = {"url": running.decode.url, "worker_type": "prefill"}
    routes = [("POST", "/workers"), ("DELETE", "/workers"), ("DELETE", "/workers/127.0.0.1:1")]
    for method, path in routes:
        for headers in ({}, {"authorization": "Bearer client"}, {"authorization": "Bearer"}):
            response = await running.http.request(method, path, json=fields, headers=headers)
            assert response.status_code == 401
            assert "--admin-key as a bearer token, also on loopback" in response.text
            assert ("started without one" in response.text) == (not admin_key)
    assert len(running.proxy.fleet) == 1
    remote = {"x-forwarded-for": "10.0.0.9"}
    one = await running.http.get(f"/workers/{running.decode.url}", headers=remote)
    assert one.status_code == 401


async def test_changes_move_to_the_admin_port(start):
    running = await start(0, 1, admin_port=(port := free_port()))
    path = f"/workers/{running.decode.url}"
    assert (await running.http.delete(path, headers=ADMIN)).status_code == 404
    assert (await running.http.delete(f"http://127.0.0.1:{port}{path}", headers=ADMIN)).is_success


POD = Sighting(Role.PREFILL, "http://10.0.0.1:8000")


def test_an_engine_stays_while_any_source_sees_it_or_a_lease_is_open():
    membership = Membership(fleet := Fleet())
    for source in "ab":
        membership.report(source, [POD])
    (engine,) = fleet
    engine.leases = 1
    membership.report("a", [])
    assert not engine.is_draining
    membership.report("b", [])
    assert (list(fleet), engine.is_draining) == ([engine], True)


def test_a_deleted_engine_returns_only_when_its_source_finds_it_anew():
    membership, other = Membership(fleet := Fleet()), POD._replace(url="http://10.0.0.2:8000")
    membership.report("pods", [POD])
    membership.dismiss(POD.url, [POD.role])
    membership.report("pods", [POD, other])
    assert [engine.url for engine in fleet] == [other.url]
    membership.report("pods", [])
    membership.report("pods", [POD])
    assert [engine.url for engine in fleet] == [POD.url]


def test_adding_back_a_discovered_engine_does_not_pin_it():
    membership = Membership(fleet := Fleet())
    membership.report("pods", [POD])
    membership.dismiss(POD.url, [POD.role])
    assert [membership.add(POD.role, POD.url)] == list(fleet)
    membership.report("pods", [])
    assert len(fleet) == 0

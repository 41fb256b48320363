"""Only engines that can use each other's KV are paired."""

import asyncio
from collections import Counter

import pytest

from baton_connector.wire.traits import Traits
from baton_proxy.fleet import pairs
from baton_proxy.fleet.engine import POOLS, Role
from tests.support.simulated.reporting import Reporting
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual_time


async def introduced(serve, prefill, decode, **settings):
    prefills, decodes = ([Reporting(weights=w) for w in pool] for pool in (prefill, decode))
    for engine in decodes:
        engine.peers, engine.has_stepped = {peer.control.port: peer for peer in prefills}, False
    return await serve(prefills, decodes, **settings)


def test_a_mismatch_names_both_values():
    ours = Traits({"weights": "a", "block_size": "16"})
    assert ours.mismatch(ours) is None
    assert (
        ours.mismatch(Traits({"weights": "a", "block_size": "128"}, wire_version=1))
        == "block_size is '128' on prefill and '16' on decode; "
        "wire version is '1' on prefill and '2' on decode"
    )
    hub, folder = Traits({"weights": "commit"}, "digest"), Traits({"weights": "digest"}, "digest")
    assert hub.mismatch(folder) is folder.mismatch(hub) is None
    assert hub.mismatch(Traits({"weights": "another commit"}, "digest"))


async def test_tickets_stay_among_equal_weights_from_the_first_request(serve):
    cluster = await introduced(serve, prefill="aab", decode="ab", decode_policy="round_robin")
    for _ in range(12):
        await cluster.ask()
    assert [len(engine.tickets) for engine in cluster.decodes] == [6, 6]
    assert [engine.recomputes for engine in cluster.decodes] == [0, 0]
    workers = await cluster.workers()
    why = "weights is 'b' on prefill and 'a' on decode"
    assert workers[cluster.decode.url]["unpaired"] == {cluster.prefills[2].url: why}
    assert workers[cluster.prefills[2].url]["unpaired"] == {cluster.decode.url: why}


async def test_a_ticket_never_goes_to_another_connector(serve):
    prefills, decodes = ([Reporting(weights="a"), Reporting()] for _ in range(2))
    for engine in (prefills[1], decodes[1]):
        engine.more_metrics = ["nixl_num_failed_transfers_total 0.0"]
    cluster = await serve(prefills, decodes, policy="round_robin")
    for _ in range(8):
        await cluster.ask()
    for prefill, decode in zip(prefills, decodes, strict=True):
        assert [ticket["port"] for ticket in decode.tickets] == [prefill.control.port] * 4
    why = "the connector is BatonConnector on prefill and NixlConnector on decode"
    assert (await cluster.workers())[decodes[1].url]["unpaired"] == {prefills[0].url: why}


async def test_a_decode_engine_without_a_partner_is_the_last_choice_and_runs_unsplit(serve):
    cluster = await introduced(serve, prefill="a", decode="ab")
    for _ in range(4):
        await cluster.ask()
    assert [len(engine.seen) for engine in cluster.decodes] == [4, 0]
    cluster.decode.kill()
    assert (await cluster.ask()).status_code == 200
    assert cluster.decodes[1].tickets == []
    assert (await cluster.metrics())("baton_unsplit_requests_total", reason="no_matching_engine")


async def test_a_pair_whose_transfers_fail_is_set_aside_and_tried_again(serve, monkeypatch):
    monkeypatch.setattr(pairs, "_FIRST_ASIDE_SECS", 1.5)
    cluster = await introduced(serve, prefill="aa", decode="a")
    (cut_off, _), decode = cluster.prefills, cluster.decode
    decode.unreachable.add(cut_off)
    for _ in range(6):
        await cluster.ask()
    reasons = cluster.proxy.scheduler.world.pairs.reasons
    await eventually(lambda: reasons(cluster.known(decode)))
    why = "the last 3 transfers failed: unreachable"
    assert (await cluster.workers())[decode.url]["unpaired"] == {cut_off.url: why}
    for _ in range(4):
        await cluster.ask()
    assert (len(decode.tickets), decode.recomputes) == (10, 3)
    decode.unreachable.clear()
    await eventually(lambda: not reasons(cluster.known(decode)))
    for _ in range(2):
        await cluster.ask()
    assert len(cut_off.seen) == 4
    await eventually(lambda: not cluster.proxy.scheduler.world.pairs._records)


async def test_bad_tickets_from_other_callers_set_no_pair_aside(serve):
    cluster = await introduced(serve, prefill="a", decode="a")
    decode = cluster.decode
    await cluster.ask()
    decode.peer_loads[f"127.0.0.1:{cluster.prefill.control.port}", "other_prompt"] += 50
    wanted = decode.scrapes + 2
    await eventually(lambda: decode.scrapes >= wanted)
    await cluster.ask()
    assert len(decode.tickets) == 2


async def test_failed_legs_set_a_pair_aside_where_no_metrics_tell(serve):
    cluster = await serve(prefill=2)
    bad_port = cluster.prefill.control.port

    async def fail_its_loads(seen, reply):
        ticket = (seen.body.get("kv_transfer_params") or {}).get("baton", {})
        if ticket.get("port") == bad_port:
            await reply.json({"error": {"message": "load failed"}}, 500)
        else:
            await cluster.decode.answer(seen, reply)

    cluster.decode.behave = fail_its_loads
    assert [(await cluster.ask()).status_code for _ in range(12)] == [200] * 12
    assert [len(engine.seen) for engine in cluster.prefills] == [3, 9]


@pytest.mark.parametrize("order", ["pdpd", "ppdd", "ddpp"])
async def test_a_rolling_change_of_weights_fails_no_request_and_wastes_no_prefill(serve, order):
    cluster = await introduced(serve, prefill="aa", decode="aa")
    olds = {"p": list(cluster.prefills), "d": list(cluster.decodes)}
    everyone, statuses = cluster.prefills + cluster.decodes, Counter()
    peers = {engine.control.port: engine for engine in cluster.prefills}

    async def client():
        while not done.is_set():
            statuses[(await cluster.ask(stream=True)).status_code] += 1

    done, news = asyncio.Event(), []
    for engine in cluster.decodes:
        engine.peers, engine.secs = peers, 0.01
    clients = [asyncio.create_task(client()) for _ in range(6)]
    for letter in order:
        new, old = await cluster.start(Reporting(weights="b", secs=0.01)), olds[letter].pop()
        new.peers, new.has_stepped, peers[new.control.port] = peers, False, new
        role = Role.PREFILL if letter == "p" else Role.DECODE
        known = cluster.proxy.membership.add(role, new.url)
        await eventually(lambda known=known: known.is_healthy)
        cluster.proxy.membership.dismiss(old.url, POOLS)
        await eventually(lambda role=role, old=old: not cluster.proxy.fleet.find(role, old.url))
        old.kill()
        news.append(new)
    await eventually(lambda: all(engine.seen for engine in news))
    done.set()
    await asyncio.gather(*clients)
    assert set(statuses) == {200}
    assert sum(engine.recomputes for engine in everyone + news) == 0
    assert (await cluster.metrics())("baton_retries_total") == 0
    tickets = sum(len(engine.tickets) for engine in news)
    await cluster.ask()
    assert sum(len(engine.tickets) for engine in news) == tickets + 1


async def test_a_draining_prefill_engine_stays_until_its_kv_has_been_read(serve):
    cluster = await introduced(serve, prefill="aa", decode="a")
    cluster.decode.gate.clear()
    asking = asyncio.create_task(cluster.ask())
    await eventually(lambda: cluster.decode.running)
    cluster.proxy.membership.dismiss(cluster.prefill.url, POOLS)
    assert (await cluster.workers())[cluster.prefill.url]["is_draining"]
    cluster.decode.gate.set()
    await asking
    await eventually(lambda: len(cluster.proxy.fleet) == 2)


async def test_nixl_engines_are_paired_only_if_they_load_the_model_from_one_path(serve):
    old, new, decode = engines = [Reporting() for _ in range(3)]
    for engine, root in zip(engines, ("/models/v1", "/models/v2", "/models/v2"), strict=True):
        engine.root, engine.more_metrics = root, ["nixl_num_failed_transfers_total 0"]
    cluster = await serve([old, new], [decode], policy="round_robin")
    for _ in range(4):
        await cluster.ask()
    assert (len(old.seen), len(new.seen)) == (0, 4)
    why = "--model is /models/v1 on prefill and /models/v2 on decode"
    assert (await cluster.workers())[decode.url]["unpaired"] == {old.url: why}

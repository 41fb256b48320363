"""Each data-parallel rank is an engine. `tests/models/test_ranks.py` has real ones."""

import asyncio

import pytest
import zmq

from baton_proxy.fleet.discovery import dns
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.kv_events import Subscriber
from baton_proxy.fleet.report import Report
from baton_proxy.upstream.endpoint import plain_url, split_rank
from tests.proxy.request.test_crashes import ask, assert_whole, mortal
from tests.proxy.scheduler.test_kv_events import Publishing, batch, stored
from tests.support.answers import events_of, text_of
from tests.support.simulated.fleets import ADMIN, answerers, serving, until_serving
from tests.support.simulated.ranks import Ranks, as_rank
from tests.support.simulated.reporting import Reporting, next_reports
from tests.support.simulated.sharing import Sharing
from tests.support.simulated.writer import story
from tests.support.stand_in import StandIn
from tests.support.waiting import eventually

virtual_time = pytest.mark.virtual_time


def server_of(count, kind=Reporting, first=0, **options):
    return Ranks([kind(**options) for _ in range(count)], first)


async def decoding(serve, *servers, **settings):
    cluster = await serve(0, list(servers), **settings)
    await until_serving(cluster, *(rank for each in servers for rank in each.ranks))
    return cluster


@virtual_time
@pytest.mark.parametrize("first", [0, 4])  # as on the second machine of a deployment
async def test_each_rank_has_its_own_figures_and_gets_its_own_legs(serve, first):
    server = server_of(3, first=first, slots=4, weights="same")
    cluster = await decoding(serve, server, policy="round_robin")
    server.ranks[1].kv_usage = 0.5
    await next_reports(server)
    rows = await cluster.workers()
    figures = [(rows[each.url]["slots"], rows[each.url]["kv_usage"]) for each in server.ranks]
    assert figures == [(4, 0), (4, 0.5), (4, 0)]
    assert cluster.known(server.ranks[2]).work.cache_tokens == 160_000
    assert await answerers(cluster) == {rank.url for rank in server.ranks}
    metrics = await cluster.metrics()
    assert metrics("baton_pool_engines", role="decode") == 1
    assert metrics("baton_engine_healthy", role="decode") == 3


@virtual_time
async def test_a_conversation_stays_on_its_rank_whatever_its_client_asks_for(serve):
    cluster = await decoding(serve, server := server_of(3))
    for number in range(6):
        header = {"X-data-parallel-rank": str(number)}
        response = await cluster.ask(prompt="a long story " * 500 + "b" * number, headers=header)
        assert response.status_code == 200
    assert sorted(len(rank.seen) for rank in server.ranks) == [0, 0, 6]


@virtual_time
async def test_a_server_is_scraped_once_for_all_its_ranks(serve):
    await decoding(serve, many := server_of(8))
    cluster = await serve(0, [one := Reporting()])
    before = many.scrapes, one.scrapes
    await asyncio.sleep(10)
    assert many.scrapes - before[0] == pytest.approx((one.scrapes - before[1]) / 2, rel=0.2)
    await cluster.settled()


@virtual_time
async def test_a_server_that_comes_back_with_other_ranks_is_followed(serve):
    cluster = await decoding(serve, server := server_of(3))
    all_ranks = server.ranks
    for count in (2, 1, 3):
        server.ranks = all_ranks[:count]
        urls = {rank.url for rank in server.ranks} if count > 1 else {server.url}
        await eventually(lambda urls=urls: {e.url for e in cluster.proxy.fleet} == urls)
        await eventually(lambda urls=urls: serving(cluster) == urls)
        assert len(await answerers(cluster)) <= count


@virtual_time
async def test_the_flag_is_for_servers_that_hide_their_ranks_and_have_them(serve):
    hidden, shown = server_of(3, StandIn), server_of(2)
    cluster = await serve(1, [hidden, shown], intra_node_data_parallel_size=3, policy="round_robin")
    await until_serving(cluster, cluster.prefill, *hidden.ranks, *shown.ranks)
    await asyncio.sleep(10)
    assert await answerers(cluster, 10) == {rank.url for rank in (*hidden.ranks, *shown.ranks)}


@virtual_time
async def test_a_rank_or_its_whole_server_is_drained_and_added_by_hand(serve):
    cluster = await decoding(serve, server := server_of(3), admin_key="admin")
    zero, one, two = server.ranks

    async def call(method, url):
        body = {"url": url, "worker_type": "decode"}
        return await cluster.http.request(method, "/workers", json=body, headers=ADMIN)

    for method, url, left in (
        ("DELETE", one.url, [zero, two]),
        ("DELETE", f' "{zero.url.upper()}/" ', [two]),
        ("POST", one.url, [one, two]),
        ("DELETE", server.url, []),
        ("POST", server.url, [zero, one, two]),
    ):
        assert (await call(method, url)).status_code == 200
        await until_serving(cluster, *left)
    assert (await call("DELETE", f"{server.url}@3")).status_code == 404
    for url in ("http://127.0.0.1:1@0", f"{server.url}@3"):
        assert "ranks" in (await call("POST", url)).json()["error"]["message"]


async def test_ranks_follow_their_server_from_its_name_to_its_address(serve, monkeypatch):
    addresses = ["127.0.0.1"]
    monkeypatch.setattr(dns, "look_up", lambda name: addresses)
    monkeypatch.setattr(dns, "_INTERVAL_SECS", 0.02)
    first = await serve(0, 0)
    server = await first.start(server_of(2))
    named = server.url.replace("127.0.0.1", "localhost")
    cluster = await serve(0, 0, engine=[named])
    await eventually(lambda: serving(cluster) == {f"{named}@0", f"{named}@1"})
    before = set(cluster.proxy.fleet)
    addresses = ["127.0.0.1", "127.0.0.77"]
    await until_serving(cluster, *server.ranks)
    assert before < set(cluster.proxy.fleet)


def test_only_a_server_can_be_named_as_an_engine():
    assert split_rank("Host:8000@12") == ("http://host:8000", 12)
    with pytest.raises(ValueError, match="name the server"):
        plain_url("http://host:8000@1")


@virtual_time
async def test_a_hung_rank_is_out_while_its_siblings_work(serve):
    server = server_of(2, Sharing)
    cluster = await decoding(serve, server, stall_secs=1)
    asking = ask(cluster)
    await eventually(lambda: any(rank.written > 10 for rank in server.ranks))
    hung, other = sorted(server.ranks, key=lambda rank: -rank.written)
    hung.core.clear()
    while not asking.done():
        other.stored_tokens += 1
        await asyncio.sleep(0.1)
    await assert_whole([asking])
    assert serving(cluster) == {other.url}


@virtual_time
async def test_a_stream_moves_between_the_ranks_of_one_server(serve):
    cluster = await decoding(serve, server := server_of(2, Sharing))
    asking = asyncio.create_task(cluster.ask(stream=True, max_tokens=300))
    await eventually(lambda: any(rank.written > 40 for rank in server.ranks))
    old, new = sorted(server.ranks, key=lambda rank: -rank.written)
    cluster.proxy.membership.dismiss(old.url, [Role.DECODE])
    assert text_of(events_of((response := await asking).text)) == story(300)
    assert (await cluster.record(response)).moves == 1
    assert [hint.cards for hint in new.hints] == [(old.signed_address,)]


def mortal_servers(count):
    servers = [Ranks(mortal(3)) for _ in range(count)]
    for server in servers:
        for number, rank in enumerate(server.ranks):
            rank.metrics, rank.kill = f'vllm:num_requests_running{{a="{number}"}} 0\n', server.kill
    return servers


@virtual_time
async def test_a_request_that_kills_servers_convicts_nobody_on_their_other_ranks(serve):
    cluster = await decoding(serve, *mortal_servers(4), policy="round_robin")
    asking = [ask(cluster, number) for number in range(11)]
    await asyncio.sleep(0.5)
    assert "engines failed" in (await ask(cluster, "killer", user="poison")).text
    await assert_whole(asking)
    await eventually(lambda: len(serving(cluster)) == 6)


@virtual_time
async def test_two_ranks_that_hang_together_are_one_death(serve):
    server = server_of(3, Sharing)
    cluster = await decoding(serve, server, stall_secs=1)
    asking = ask(cluster)
    for _ in range(2):
        await eventually(lambda: any(e.core.is_set() and e.written > 10 for e in server.ranks))
        next(e for e in server.ranks if e.core.is_set() and e.written > 10).core.clear()
    await assert_whole([asking])


async def test_a_lease_is_released_at_whichever_rank_ran_a_leg_that_chose_none(serve):
    server = server_of(2, Sharing)
    cluster = await serve([server], 1)
    await until_serving(cluster, *server.ranks, cluster.decode)

    async def lease_elsewhere(seen, reply):
        server.ranks[1 - int(seen.headers["x-data-parallel-rank"])].ticket_for(seen)
        await reply.until_caller_leaves()

    for rank in server.ranks:
        rank.behave = lease_elsewhere
    asking = asyncio.create_task(cluster.ask("/v1/responses", input="Hello"))
    await eventually(lambda: sum(rank.live_leases for rank in server.ranks) == 1)
    asking.cancel()
    await eventually(lambda: sum(rank.live_leases for rank in server.ranks) == 0)


async def test_each_rank_has_its_own_kv_events(serve, tmp_path):
    server, text = server_of(2, Publishing), "a" * 41
    with zmq.Context.instance().socket(zmq.XPUB) as socket:
        socket.linger = 0
        socket.bind(f"ipc://{tmp_path}/inproc_dp1")
        holder = server.ranks[1]
        holder.socket, holder.number = socket, 0
        for rank in server.ranks:
            rank.tokenizes = True
        first = await serve([server])
        source = f"{server.url}=ipc://{tmp_path}/inproc"
        cluster = await serve(like=first, kv_event_source=[source])
        await eventually(lambda: socket.poll(0))
        holder.publish(batch(stored(0, 10, list(text.encode()))))
        await eventually(lambda: len(cluster.proxy.scheduler.world.caches.blocks) == 10)
        await cluster.ask(prompt=text)
    assert [len(rank.seen) for rank in server.ranks] == [0, 1]


@pytest.mark.parametrize(
    ("url", "rank", "sources", "endpoint"),
    [
        ("h:8000@1", 5, {}, "tcp://h:5562"),
        ("h:8002", 2, {}, "tcp://h:5559"),
        ("h:8000@1", 1, {"http://h:8000": "tcp://x:7000"}, "tcp://x:7001"),
        ("h:8002", 2, {"http://h:8002": "tcp://x:7002"}, "tcp://x:7002"),
    ],
)
def test_a_rank_is_added_to_the_port_of_kv_events(url, rank, sources, endpoint):
    (engine := Engine(url, Role.DECODE)).note_report(Report(rank=rank), 0)
    assert Subscriber(sources, 5557, print)._endpoint(engine) == endpoint


class OwnPort(Reporting):
    @property
    def metrics(self):
        return as_rank(Reporting.metrics.fget(self), self.number)

    @metrics.setter
    def metrics(self, _):
        pass


@virtual_time
async def test_ranks_with_ports_of_their_own_are_one_server_and_step_together(serve):
    ranks = [OwnPort() for _ in range(3)]
    first = await serve(0, 0)
    await first.start(ranks[0])
    ranks[0].number = 0
    for rank in ranks[1:]:  # any port will do that is as far from the first as its rank is
        await first.start(rank)
    lowest = min(rank._port for rank in ranks)
    for rank in ranks:
        rank.number = rank._port - lowest
    cluster = await serve(0, [Reporting()], engine=[rank.url for rank in ranks])
    await next_reports(*ranks)
    await eventually(lambda: all(len(cluster.rank(rank).mates) == 3 for rank in ranks))
    assert len(cluster.rank(cluster.decode).mates) == 1
    assert (await cluster.metrics())("baton_pool_engines", role="both") == 1


async def test_linked_replicas_agree_on_the_ranks_and_on_their_drains(linked):
    server = server_of(3)
    first, second = replicas = await linked(2, prefill=0, decode=[server])
    for each in replicas:
        await until_serving(each, *server.ranks)
    for number, replica in enumerate([first, second, second, first]):
        await replica.ask(prompt="a long story " * 500 + "b" * number)
    (home,) = (rank for rank in server.ranks if rank.seen)
    first.proxy.membership.dismiss(home.url, [Role.DECODE])
    for each in (second, await replicas.add()):
        await until_serving(each, *(rank for rank in server.ranks if rank is not home))

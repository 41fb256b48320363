"""How replicas find each other, and prove the admin key."""

import asyncio
import contextlib
import socket
import time

import pytest
import trustme

from baton_proxy.app import Proxy
from baton_proxy.fleet.discovery import dns
from baton_proxy.replicas import link
from baton_proxy.replicas.messages import Debts
from baton_proxy.settings import Settings
from tests.support.simulated.replicas import ADMIN_KEY
from tests.support.waiting import eventually, free_port

pytestmark = pytest.mark.virtual_time


async def warnings_of(replica):
    await eventually(lambda: replica.proxy._dialler.has_tried_all)
    return " ".join((await replica.status())["warnings"])


def are_linked(*replicas):
    return all(len(each.proxy.peers.linked) == len(replicas) - 1 for each in replicas)


async def test_one_list_with_all_replicas_as_people_type_it_serves_each(serve, monkeypatch):
    monkeypatch.setattr(dns, "_SLOW_SECS", 1000)  # its thread does not run in virtual time
    ports = [free_port() for _ in range(3)]
    typed = ("127.0.0.1:{}", " HTTP://LocalHost:{}/ ", '"http://127.0.0.1:{}/v1"')
    peer = (*map(str.format, typed, ports), f"localhost:{ports[0]}")
    group = [await serve(admin_key=ADMIN_KEY, admin_port=port, peer=peer) for port in ports]
    await eventually(lambda: are_linked(*group))
    await asyncio.sleep(1)
    links = [[peer.channel for peer in each.proxy.peers.linked.values()] for each in group]
    await asyncio.sleep(5)
    for replica, own in zip(group, links, strict=True):
        assert [peer.channel for peer in replica.proxy.peers.linked.values()] == own
        assert not replica.proxy._dialler.warnings()


async def test_a_name_stands_for_all_its_addresses_as_they_come_and_go(serve, monkeypatch):
    port, addresses = free_port(), []
    monkeypatch.setattr(dns, "look_up", lambda name: list(addresses))
    monkeypatch.setattr(dns, "_INTERVAL_SECS", 0.02)
    given = {"admin_key": ADMIN_KEY, "admin_port": port, "peer": (f"replicas.test:{port}",)}
    group = [await serve(admin_host=f"127.0.0.{n}", **given) for n in (1, 2, 3)]
    warnings = group[0].proxy._dialler.warnings
    await eventually(lambda: "cannot resolve replicas.test" in warnings()[0])
    addresses += [f"127.0.0.{n}" for n in (1, 2, 3, 4)]
    await eventually(lambda: are_linked(*group))
    await eventually(lambda: [f"127.0.0.4:{port}" in each for each in warnings()] == [True])
    addresses.pop()
    await eventually(lambda: not warnings())


@pytest.mark.parametrize(
    ("theirs", "cause"),
    [
        ({"admin_key": "another-key"}, "it has another admin key"),
        ({}, "it has no admin key"),
        ({"admin_key": ADMIN_KEY, "admin_port": None}, "that is no admin address"),
    ],
)
async def test_a_peer_that_proves_no_key_is_not_linked_and_both_serve(serve, theirs, cause):
    other = await serve(**{name: value or free_port() for name, value in theirs.items()})
    own = await serve(admin_key=ADMIN_KEY, peer=(str(other.http.base_url),))
    assert cause in await warnings_of(own)
    assert not (own.proxy.peers.linked or other.proxy.peers.linked)
    assert (await own.ask()).status_code == (await other.ask()).status_code == 200


async def test_without_an_admin_key_it_serves_and_says_what_is_lost(serve, caplog):
    port = free_port()
    single = await serve(admin_port=port, peer=(f"localhost:{port}",))
    await eventually(lambda: not single.proxy._dialler.unreached)
    own = await serve(peer=(f"localhost:{port}",))
    assert "needs an --admin-key" in await warnings_of(own)
    await eventually(lambda: "its own queue" in caplog.text)
    assert (await own.ask()).status_code == 200


async def test_another_protocol_is_not_linked(serve):
    replica = await serve(admin_key=ADMIN_KEY)
    headers = {"connection": "upgrade", "upgrade": "baton-peer-0"}
    assert (await replica.http.get("/peers", headers=headers)).status_code == 426


async def test_what_is_no_replica_holds_up_no_request(serve):
    other = await asyncio.start_server(lambda _, out: out.write(b"+OK\r\n\r\n"), "127.0.0.1", 0)
    with socket.create_server(("127.0.0.1", 0)) as silent, contextlib.closing(other):
        ports = silent.getsockname()[1], other.sockets[0].getsockname()[1], free_port()
        first, peer = await serve(), tuple(f"127.0.0.1:{port}" for port in ports)
        began = time.monotonic()
        own = await serve(like=first, admin_key=ADMIN_KEY, peer=peer)
        assert (await own.http.get("/readiness")).status_code == 503
        assert (await own.ask()).status_code == 200
        assert time.monotonic() - began < 1.5
        text = await warnings_of(own)
    assert all(each in text for each in ("no answer", "as a replica does", "refused"))


@pytest.mark.parametrize("frame", [b"", b"x" * 16, b"x" * 48, b"x" * 5000, None])
async def test_a_caller_without_the_key_is_told_nothing_and_dropped(serve, frame):
    replica = await serve(admin_key=ADMIN_KEY)
    reader, writer = await asyncio.open_connection("127.0.0.1", replica.http.base_url.port)
    writer.write(
        b"GET /peers HTTP/1.1\r\nconnection: upgrade\r\nupgrade: %b\r\n\r\n" % link.PROTOCOL
    )
    await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(4 + 16)  # its nonce
    if frame is not None:
        writer.write(len(frame).to_bytes(4, "big") + frame)
    assert await asyncio.gather(reader.read(), return_exceptions=True) in ([b""], [ConnectionError])
    writer.close()


async def test_a_changed_message_breaks_the_link_and_is_not_used(linked, caplog):
    group = await linked(2)
    (wire,), used = group.wires.values(), []
    group[0].proxy.peers.handle(Debts, lambda peer, debts: used.append(debts.tokens))
    wire.alter = lambda data: data.replace(b"1111", b"9999")
    group[1].proxy.peers.tell(Debts({"a": 1111}))
    await eventually(lambda: "changed on its way" in caplog.text)
    await group.linked()
    assert not any("a" in each for each in used)


async def test_a_later_release_may_add_fields_and_any_other_message_ends_the_link(linked):
    group = await linked(2)
    (peer,), used = group[1].proxy.peers.linked.values(), []
    group[0].proxy.peers.handle(Debts, lambda peer, debts: used.append(debts.tokens))
    peer.send_line(b'["Debts",{"a":1},{},"new"]', is_urgent=True)
    await eventually(lambda: used == [{"a": 1}])
    peer.send_line(b'["Unheard"]', is_urgent=True)
    assert (await group[1].ask()).status_code == 200
    await eventually(peer.channel.closed.done)
    await group.linked()


async def test_links_follow_a_rotation_of_the_admin_key(linked, tmp_path):
    files = [tmp_path / "first", tmp_path / "second"]
    files[0].write_text("old-key\n")
    files[1].write_text("new-key\nold-key\n")
    group = await linked(1, admin_key="", admin_key_file=str(files[0]))
    await group.add(admin_key_file=str(files[1]))
    files[1].write_text("new-key\n")
    await eventually(lambda: not group[0].proxy.peers.linked)
    files[0].write_text("new-key\n")
    await group.linked()


async def test_replicas_link_over_tls_whatever_name_their_certificate_has(serve, tmp_path):
    pem = trustme.CA().issue_cert("public.example").private_key_and_cert_chain_pem
    pem.write_to_path(path := tmp_path / "proxy.pem")
    given = {"admin_key": ADMIN_KEY, "ssl_certfile": str(path), "verify": False}
    first = await serve(**given)
    second = await serve(like=first, peer=(str(first.http.base_url),), **given)
    await eventually(lambda: are_linked(first, second))
    assert (await second.ask()).status_code == 200


@pytest.mark.parametrize("typed", ["ftp://a:1", "a:99999", "http://a:1/status", "", "me:pw@a:1"])
def test_a_bad_url_is_refused_by_name(typed):
    with pytest.raises(ValueError, match=r"--peer.* is not the URL of a replica") as caught:
        Proxy(Settings(peer=(typed,), admin_key=ADMIN_KEY))
    assert "pw" not in str(caught.value)

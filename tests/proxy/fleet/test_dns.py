"""Engines behind a name. The name is `localhost`, so that dialling it reaches 127.0.0.1."""

import asyncio
import socket
import ssl
import threading

import pytest
import trustme

from baton_proxy.app import Proxy
from baton_proxy.fleet.discovery import dns
from baton_proxy.fleet.engine import Role
from baton_proxy.fleet.membership import Membership
from baton_proxy.fleet.registry import Fleet
from baton_proxy.loop.jobs import in_background
from baton_proxy.settings import Settings
from tests.support.simulated.fleets import (
    ADMIN,
    Hosts,
    answerers,
    serving,
    stream_held_on,
    until_serving,
)
from tests.support.waiting import eventually


class Resolver:
    """Answers the look-ups of discovery. The loop's own, for dialling, do not pass through it."""

    def __init__(self):
        self.addresses, self.calls, self.waiting = ["127.0.0.1"], 0, 0
        self.may_answer = threading.Event()
        self.may_answer.set()

    def __call__(self, name, port, type):
        self.calls += 1
        if not self.may_answer.is_set():
            self.waiting += 1
            self.may_answer.wait()
        if not (addresses := self.addresses):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [
            (socket.AF_INET6, type, 6, "", (each, 0, 0, int(each.startswith("fe80"))))
            if ":" in each
            else (socket.AF_INET, type, 6, "", (each, 0))
            for each in addresses
        ]

    async def give(self, *addresses):
        """Returns once the proxy has had that answer."""
        self.addresses, calls = [getattr(each, "address", each) for each in addresses], self.calls
        await eventually(lambda: self.calls > calls + 3)


class Name:
    """Takes an engine's place in `serve`, which starts nothing for it."""

    def __init__(self, url):
        self.url, self.control = url, self

    async def start(self):
        return self

    def close(self):
        pass

    kill = close


@pytest.fixture
def resolver(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", resolver := Resolver())
    monkeypatch.setattr(dns, "_INTERVAL_SECS", 0.02)
    yield resolver
    resolver.may_answer.set()


@pytest.fixture
async def hosts():
    with Hosts() as hosts:
        yield hosts


@pytest.fixture
def name(hosts):
    return Name(f"http://localhost:{hosts.port}")


@pytest.fixture
def follow(resolver, name, serve):
    return lambda **settings: serve(0, [name], policy="round_robin", **settings)


def test_named_engines_are_in_the_fleet_before_any_look_up(resolver):
    urls = ("Decode:8000/v1", "10.0.0.1:1", "http://decode:8000/", "[::1]:1")
    found = [engine.url for engine in Proxy(Settings(decode=urls)).fleet]
    assert found == ["http://decode:8000", "http://10.0.0.1:1", "http://[::1]:1"]
    assert resolver.calls == 0


@pytest.mark.parametrize(
    "addresses", [[], ["127.0.0.1"], ["::1", "127.0.0.1", "127.0.0.1"], ["::1", "fe80::1"]]
)
async def test_a_name_for_one_server_stays_a_name(resolver, hosts, name, follow, addresses):
    (host,) = await hosts.start(1)
    resolver.addresses = addresses
    running = await follow()
    await resolver.give(*addresses)
    assert list(await running.workers()) == [name.url]
    assert await answerers(running) == {host.url}


@pytest.mark.parametrize(
    ("addresses", "engines"),
    [
        (["fd00::1", "10.0.0.1", "fd00::2", "10.0.0.2"], ["10.0.0.1", "10.0.0.2"]),
        (["fd00::1", "fd00::2"], ["[fd00::1]", "[fd00::2]"]),
    ],
)
def test_only_one_ip_family_counts(resolver, addresses, engines):
    resolver.addresses, proxy = addresses, Proxy(Settings())
    dns.NameWatch(proxy.membership, Role.DECODE, "pool:1")._take(dns.look_up("pool"))
    assert [(engine.url, engine.authority) for engine in proxy.fleet] == [
        (f"http://{host}:1", b"pool:1") for host in engines
    ]


async def test_scaling_up_and_down_cuts_no_stream(resolver, hosts, name, follow):
    first, second, third = await hosts.start(3)
    running = await follow()
    await resolver.give(first)
    engine, losses = running.known(name), []
    running.proxy.fleet.on_lost.append(losses.append)
    async with stream_held_on(running, first):
        await resolver.give(third, second, first)
        assert (running.known(first), engine.takes_requests, losses) == (engine, True, [])
        await until_serving(running, first, second, third)
        assert await answerers(running) == {first.url, second.url, third.url}
        await resolver.give(second)
        assert await answerers(running) == {second.url}
        assert set(await running.workers()) == {first.url, second.url}
    await eventually(lambda: len(running.proxy.fleet) == 1)
    seen = [each for host in (first, second, third) for each in host.seen]
    assert {each.headers["host"] for each in seen} == {f"localhost:{hosts.port}"}


async def test_connections_made_by_name_do_not_outlast_it(resolver, hosts, follow):
    dialled, second, third = await hosts.start(3)
    running = await follow()
    async with stream_held_on(running, dialled):
        assert await answerers(running) == {dialled.url}  # which leaves a second one idle
        await resolver.give(second, third)
        await until_serving(running, second, third)
    assert await answerers(running) == {second.url, third.url}


async def test_each_address_must_hold_a_certificate_for_the_name(resolver, hosts, serve, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    right, wrong = (ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) for _ in range(2))
    authority.issue_cert("localhost").configure_cert(right)
    authority.issue_cert("other", "127.0.0.3").configure_cert(wrong)
    first, second, stranger = *await hosts.start(2, right), *await hosts.start(1, wrong)
    name = Name(f"https://localhost:{hosts.port}")
    running = await serve(0, [name], policy="round_robin", engine_ca_file=str(tmp_path / "ca.pem"))
    await resolver.give(first, second, stranger)
    await until_serving(running, first, second)
    assert await answerers(running) == {first.url, second.url}
    await eventually(lambda: "CERTIFICATE_VERIFY_FAILED" in running.known(stranger).problem)


async def test_a_failed_look_up_keeps_the_last_answer(resolver, hosts, follow, caplog):
    first, second = await hosts.start(2)
    running = await follow()
    await resolver.give(first, second)
    await resolver.give()
    await until_serving(running, first, second)
    (problem,) = (await running.http.get("/workers")).json()["problems"].values()
    assert "cannot resolve localhost" in problem
    assert caplog.text.count(problem) == 1
    await resolver.give(first, second)
    assert (await running.http.get("/workers")).json()["problems"] == {}


async def test_a_resolver_that_hangs_holds_nothing_up(resolver, hosts, name, serve, monkeypatch):
    monkeypatch.setattr(dns, "_SLOW_SECS", 0.1)
    (host,) = await hosts.start(1)
    resolver.may_answer.clear()
    running = await serve(0, [name])
    membership = Membership(Fleet())  # which nothing probes
    more = [dns.NameWatch(membership, Role.DECODE, f"pool-{n}").run() for n in range(40)]
    async with in_background(*more):  # than any pool of the loop has threads
        await eventually(lambda: len(membership.problems) == 40)
        assert await answerers(running) == {host.url}
        assert await asyncio.to_thread(lambda: resolver.waiting) == 41
    assert "no answer" in str(running.proxy.membership.problems)
    await running.stop()


async def test_a_deleted_name_stays_away_at_its_address(resolver, hosts, name, follow):
    first, second = await hosts.start(2)
    running = await follow(admin_key="admin")
    await resolver.give(first)
    await running.http.delete("/workers", params={"url": name.url}, headers=ADMIN)
    await resolver.give(first, second)
    await until_serving(running, second)
    assert list(await running.workers()) == [second.url]


async def test_the_name_can_be_added_and_deleted_beside_its_addresses(
    resolver, hosts, name, follow
):
    first, second = await hosts.start(2)
    running = await follow(admin_key="admin")
    await resolver.give(first, second)
    await until_serving(running, first, second)
    for method in ("POST", "DELETE"):
        fields = {"url": name.url, "worker_type": "decode"}
        (
            await running.http.request(method, "/workers", json=fields, headers=ADMIN)
        ).raise_for_status()
    assert serving(running) == {first.url, second.url}

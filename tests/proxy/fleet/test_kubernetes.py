"""The pod watch, on a real API server and under the Role that the manual gives."""

import asyncio
import contextlib
import json
import logging
import sys
from types import SimpleNamespace

import pytest

from baton_proxy.fleet.discovery import credentials, kubernetes
from tests.support.outside.kubernetes import ApiServer, Link, Namespace
from tests.support.simulated.fleets import Hosts, answerers, serving, stream_held_on, until_serving
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("kubernetes")) as server:
        server.start()
        yield server


@pytest.fixture
def pods(server):
    return Namespace(server)


@pytest.fixture
async def link(server):
    with contextlib.closing(await Link(server).start()) as link:
        yield link


@pytest.fixture
def kubeconfig(pods, link, tmp_path, monkeypatch):
    path = tmp_path / "kubeconfig"
    path.write_text(pods.kubeconfig(link.port))
    monkeypatch.setenv("KUBECONFIG", str(path))
    return path


@pytest.fixture
async def hosts():
    with Hosts() as hosts:
        yield hosts


@pytest.fixture
def discover(hosts, kubeconfig, serve):
    async def start(**settings):
        return await serve(
            0,
            0,
            service_discovery=True,
            prefill_selector=("app=llm", "role=prefill"),
            decode_selector=("app=llm,role in (decode, spare)",),
            service_discovery_port=hosts.port,
            policy="round_robin",
            **settings,
        )

    return start


async def until_problem(running, cause):
    problems = running.proxy.membership.problems
    await eventually(lambda: sum(cause in problem for problem in problems.values()) == 2)


async def test_ready_pods_with_the_labels_are_the_engines(server, pods, hosts, discover):
    prefill, decode, starting, other_app, other_namespace = await hosts.start(5)
    running = await discover()
    assert (await running.http.get("/readiness")).status_code == 503
    pods.add_pod("starting", starting.address, "decode", is_ready=False)
    pods.add_pod("no-address", None, "decode")
    pods.add_pod("other-app", other_app.address, "decode", app="other")
    Namespace(server).add_pod("decode", other_namespace.address, "decode")
    pods.add_pod("prefill", prefill.address, "prefill")
    pods.add_pod("decode", decode.address, "decode")
    await until_serving(running, prefill, decode)
    roles = {url: worker["worker_type"] for url, worker in (await running.workers()).items()}
    assert roles == {prefill.url: "prefill", decode.url: "decode"}
    assert (await running.http.get("/readiness")).status_code == 200
    assert await answerers(running, 1) == {decode.url}
    assert len(prefill.seen) == 1
    pods.set_ready("starting", True)
    await until_serving(running, prefill, decode, starting)


WAYS_TO_GO = {
    "unready": lambda pods: pods.set_ready("going", False),
    "terminating": lambda pods: pods.delete("going", grace_secs=600),
    "deleted": lambda pods: pods.delete("going", grace_secs=0),
    "relabelled": lambda pods: pods.edit("going", labels={"role": "none"}),
    "annotated": lambda pods: pods.edit("going", annotations={"baton/drain": " True\n"}),
}


@pytest.mark.parametrize("way", WAYS_TO_GO)
async def test_a_pod_that_goes_drains_on_every_replica(pods, hosts, discover, way):
    going, staying = await hosts.start(2)
    pods.add_pod("going", going.address, "decode")
    pods.add_pod("staying", staying.address, "decode")
    busy, idle = await discover(), await discover()
    for replica in (busy, idle):
        await until_serving(replica, going, staying)
    async with stream_held_on(busy, going):
        WAYS_TO_GO[way](pods)
        for replica in (busy, idle):
            await until_serving(replica, staying)
            assert await answerers(replica) == {staying.url}
        assert (await busy.workers())[going.url]["is_draining"]
        assert going.url not in await idle.workers()
    await eventually(lambda: len(busy.proxy.fleet) == 1)


@pytest.mark.parametrize("value", [None, "false"])
async def test_a_pod_returns_when_its_annotation_goes(pods, hosts, discover, value):
    (engine,) = await hosts.start(1)
    pods.add_pod("decode", engine.address, "decode")
    running = await discover()
    await until_serving(running, engine)
    pods.edit("decode", annotations={"baton/drain": "true"})
    await until_serving(running)
    pods.edit("decode", annotations={"baton/drain": value})
    await until_serving(running, engine)


@pytest.fixture
async def swap(pods, hosts, discover):
    """A proxy in front of one pod, which `swap.make` replaces with another."""

    def make():
        pods.delete("old", grace_secs=0)
        pods.add_pod("new", new.address, "decode")

    old, new = await hosts.start(2)
    pods.add_pod("old", old.address, "decode")
    running = await discover()
    await until_serving(running, old)
    return SimpleNamespace(running=running, old=old, new=new, make=make)


async def test_pods_that_change_while_the_server_is_away_are_followed(swap, link, caplog):
    running = swap.running
    async with stream_held_on(running, swap.old):
        link.drop()
        swap.make()
        await until_problem(running, f"127.0.0.1:{link.port}")
        assert await answerers(running) == {swap.old.url}
        problems = (await running.http.get("/workers")).json()["problems"]
        assert [problem in caplog.text for problem in problems.values()] == [True, True]
        link.is_up = True
        await until_serving(running, swap.new)
    await eventually(lambda: not running.proxy.membership.problems)


async def test_a_watch_that_dies_in_silence_is_replaced(swap, link):
    async with stream_held_on(swap.running, swap.old):
        link.go_silent()
        swap.make()
        await until_serving(swap.running, swap.new)


@pytest.mark.full
async def test_a_restarted_server_is_followed(swap, server):
    async with stream_held_on(swap.running, swap.old):
        server.kill()
        try:
            await until_problem(swap.running, "cannot follow")
            assert await answerers(swap.running) == {swap.old.url}
        finally:
            await asyncio.to_thread(server.revive)
        swap.make()
        await until_serving(swap.running, swap.new)


async def test_a_version_that_is_gone_leads_to_a_new_list(
    pods, hosts, discover, monkeypatch, caplog
):
    old, new = await hosts.start(2)
    pods.add_pod("old", old.address, "decode")
    watch = kubernetes.PodWatch._watch

    async def fall_behind(self, api):
        if "old" in self._pods:
            pods.delete("old", grace_secs=0)
            pods.add_pod("new", new.address, "decode")
            self._version = "1"  # from before the server's memory begins
        await watch(self, api)

    monkeypatch.setattr(kubernetes.PodWatch, "_watch", fall_behind)
    caplog.set_level(logging.INFO, kubernetes.__name__)
    running = await discover()
    await until_serving(running, new)
    assert old.url not in await running.workers()
    assert "answered 410" in caplog.text
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.full
async def test_a_quiet_watch_keeps_its_connection_and_its_version_fresh(
    server, link, discover, monkeypatch
):
    versions, watch = [], kubernetes.PodWatch._watch

    async def note_version(self, api):
        versions.append(int(self._version))
        await watch(self, api)

    monkeypatch.setattr(kubernetes.PodWatch, "_watch", note_version)
    await discover()
    await eventually(lambda: len(versions) == 2)
    elsewhere = Namespace(server)
    elsewhere.add_pod("other", None, "decode")
    newest = int(elsewhere.edit("other")["metadata"]["resourceVersion"])
    await eventually(lambda: min(versions[-2:]) >= newest)
    assert link.connections == 2


@pytest.mark.full
async def test_a_role_that_forbids_is_named_and_leaves_the_fleet_be(swap, pods, link, caplog):
    pods.allow("get")
    link.drop()
    link.is_up = True
    await until_problem(swap.running, 'cannot list resource "pods"')
    await until_problem(swap.running, "list and watch")
    swap.make()
    assert serving(swap.running) == {swap.old.url}
    pods.allow("list")  # the lists are used, and the missing verb is logged just once a pool
    await until_serving(swap.running, swap.new)
    await until_problem(swap.running, 'cannot watch resource "pods"')
    connections = link.connections
    await eventually(lambda: link.connections >= connections + 4)
    assert caplog.text.count("cannot watch") == 2
    pods.allow("list", "watch")
    await eventually(lambda: not swap.running.proxy.membership.problems)


async def test_the_proxy_starts_before_the_server_can_be_reached(pods, hosts, link, discover):
    (engine,) = await hosts.start(1)
    pods.add_pod("decode", engine.address, "decode")
    link.drop()
    running = await discover()
    await until_problem(running, "cannot follow")
    assert (await running.http.get("/health")).status_code == 200
    link.is_up = True
    await until_serving(running, engine)


async def test_the_namespace_flag_wins_over_the_context(pods, hosts, link, kubeconfig, discover):
    (engine,) = await hosts.start(1)
    pods.add_pod("decode", engine.address, "decode")
    kubeconfig.write_text("\ufeff" + pods.kubeconfig(link.port, namespace="elsewhere"))
    await until_serving(await discover(service_discovery_namespace=pods.name.upper()), engine)


@pytest.fixture(params=["pod", "token file", "plug-in"])
def token_file(request, server, pods, link, kubeconfig, tmp_path, monkeypatch):
    """Each way to sign in with a token that rotates."""
    path = tmp_path / "token"
    if request.param == "pod":
        (tmp_path / "ca.crt").write_bytes(server.authority.read_bytes())
        (tmp_path / "namespace").write_text(pods.name)
        monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path)
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(link.port))
        monkeypatch.delenv("KUBECONFIG")
    elif request.param == "token file":
        kubeconfig.write_text(pods.kubeconfig(link.port, {"tokenFile": "token"}))
    else:
        version = "client.authentication.k8s.io/v1"
        form = json.dumps(
            {"apiVersion": version, "kind": "ExecCredential", "status": {"token": "%s"}}
        )
        script = f"print({form!r} % open({str(path)!r}).read().strip())"
        plug_in = {"apiVersion": version, "command": sys.executable, "args": ["-c", script]}
        kubeconfig.write_text(pods.kubeconfig(link.port, {"exec": plug_in}))
    return path


async def test_a_new_token_is_taken_up(pods, hosts, token_file, discover, caplog):
    (engine,) = await hosts.start(1)
    pods.add_pod("decode", engine.address, "decode")
    token_file.write_text("expired-token\n")
    running = await discover()
    await until_problem(running, "answered 401")
    token_file.write_text(pods.token() + "\n")
    await until_serving(running, engine)
    assert "expired-token" not in caplog.text


@pytest.mark.full  # the server goes on trusting a token for ten seconds
@pytest.mark.parametrize("token_file", ["pod"], indirect=True)
async def test_a_token_that_ends_under_a_watch_is_replaced(
    pods, hosts, token_file, discover, caplog
):
    first, second = await hosts.start(2)
    caplog.set_level(logging.INFO, kubernetes.__name__)
    token_file.write_text(pods.token())
    pods.add_pod("first", first.address, "decode")
    running = await discover()
    await until_serving(running, first)
    pods.revoke_tokens()
    token_file.write_text(pods.token())
    await eventually(lambda: caplog.text.count("answered 401") == 2)
    pods.add_pod("second", second.address, "decode")
    await until_serving(running, first, second)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_ports_that_count_up_in_the_engines_container_are_ranks(pods, hosts, discover):
    running, first = await discover(), hosts.port
    containers = [[first + 3, first + 4], [first + 5, first + 1, first, first + 2]]
    pods.add_pod("decode", "127.0.0.9", "decode", ports=containers)
    urls = {f"http://127.0.0.9:{first + rank}" for rank in range(3)}
    await eventually(lambda: {engine.url for engine in running.proxy.fleet} == urls)

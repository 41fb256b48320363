"""`baton status`, `baton drain` and `baton add`, against a real proxy."""

import asyncio
import contextlib
import functools
import json
import time
from importlib import metadata
from types import SimpleNamespace

import pytest
import yaml
from click.testing import CliRunner

from baton_deploy import cli
from baton_deploy.commands import admin
from tests.support.engines import BATON, Server
from tests.support.simulated.reporting import Reporting
from tests.support.waiting import eventually, free_port


@pytest.fixture
async def running(tmp_path):
    """A proxy with an admin port and a team, a way to run commands, and three engines."""
    engines = [await Reporting(weights="w", slots=4).start() for _ in range(3)]
    engines[2].more_metrics = ['baton_role{kv_role="kv_producer"} 1']
    (file := tmp_path / "baton.yaml").write_text(
        f"decode: [{engines[0].url}, {engines[1].url}]\nadmin-key: sesame\n"
        f"health-check-interval-secs: 0.5\nadmin-port: {free_port()}\n"
        f"teams: {{chat: {{api-key: sk-1, max-running: 9}}}}\n"
    )
    command = [*BATON, "serve", "--config", str(file)]

    async def baton(name, *words, **variables):
        arguments, env = (
            [name, *["--proxy"] * (name == "plan"), proxy.url, *words],
            {"BATON_CONFIG": str(file), **variables},
        )
        result = await asyncio.to_thread(
            CliRunner().invoke, cli.main, arguments, env=env, catch_exceptions=False
        )
        return result.output, result.exit_code

    with contextlib.closing(Server(command, tmp_path / "log", "/readiness")) as proxy:
        await asyncio.to_thread(proxy.wait_until_ready)
        proxy.http.headers["authorization"] = "Bearer sk-1"
        yield proxy, baton, engines
    for engine in engines:
        engine.kill()
        engine.control.close()


async def test_status_shows_engines_teams_and_a_request(running):
    proxy, baton, engines = running
    body = {"prompt": "Hello", "request_id": "a b&\x1b[2J"}
    await asyncio.to_thread(proxy.http.post, "/v1/completions", json=body)
    text, code = await baton("status")
    rows = [line.split() for line in text.splitlines()]
    assert (code, rows[0]) == (0, ["Serving:", "model"]), text
    assert [engines[0].url, "decode", "ready", "idle", "0", "of", "4", "0%"] in rows
    assert ["chat", "0", "0", "of", "9"] in [row[:5] for row in rows]
    text, _ = await baton("status", "--request", "a b&", "--json")
    assert "\x1b" not in text and json.loads(text)[0]["team"] == "chat"
    text, _ = await baton("status", "--request", "a b&")
    assert "\x1b" not in text and text.startswith("No request has just that id.")
    assert "because its prompt is short." in text and "/#request=a+b%26%1B%5B2J\n" in text
    text, code = await baton("plan", "--rate=1", "--prompt-tokens=9", "--answer-tokens=9")
    assert code == 1 and "has not timed its engines yet" in text
    engines[0].health = 500
    await eventually(lambda: f"{engines[0].url} is out: /health" in proxy.log.read_text())
    text, code = await baton("status")
    assert (code, text.splitlines()[0]) == (0, "Degraded: model")
    assert text.splitlines()[1].startswith(f"1 of 2 engines is out: {engines[0].url} (")
    assert (await baton("status", "--request", "other"))[1] == 1


async def test_drain_waits_and_add_finds_each_engines_pool(running, monkeypatch):
    proxy, baton, (busy, idle, new) = running
    pauses = []
    clock = SimpleNamespace(sleep=lambda secs: pauses.append(time.sleep(secs)))
    monkeypatch.setattr(admin, "time", clock)
    assert "has left" in (await baton("drain", f"{idle.url.upper()}/v1/"))[0]
    busy.gate.clear()
    asking = asyncio.create_task(asyncio.to_thread(proxy.http.post, "/v1/completions", json={}))
    await eventually(lambda: busy.running)
    draining = asyncio.create_task(baton("drain", busy.url, "--wait"))
    await eventually(lambda: f"{busy.url} is draining" in proxy.log.read_text())
    await eventually(lambda: len(pauses) >= 2 or draining.done())  # it has looked again
    assert not draining.done()
    busy.gate.set()
    assert ((await asking).status_code, (await draining)[1]) == (200, 0)
    for engine, role in ((idle, "decode"), (new, "prefill")):
        assert f"Its role is {role}." in (await baton("add", engine.url))[0]


async def test_what_goes_wrong_is_said_with_its_fix(running):
    _, baton, (engine, _, unknown) = running
    text, code = await baton("drain", engine.url, BATON_ADMIN_KEY="wrong")
    assert (code, "give the right key with --admin-key" in text) == (1, True)
    assert "is no engine of this proxy" in (await baton("drain", unknown.url))[0]
    text, code = await baton("check", BATON_CONFIG="", BATON_ADMIN_PORT="1")
    assert (code, "Checking the proxy" in text) == (1, True)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["status", "ftp://a"], "is not a proxy's URL"),
        (["status", "127.0.0.1:1"], "cannot be reached"),
        (["add", "127.0.0.1:1", "ftp://a"], "is not an engine URL"),
    ],
)
def test_bad_arguments_are_named(words, cause):
    result = CliRunner().invoke(cli.main, words, catch_exceptions=False)
    assert result.exit_code and cause in result.output


async def test_a_drain_waits_for_another_replicas_request_and_status_lists_both(running, tmp_path):
    _, baton, (going, *_) = running
    admin_url = f"127.0.0.1:{yaml.safe_load((tmp_path / 'baton.yaml').read_text())['admin-port']}"
    command = [*BATON, "serve", "--decode", going.url, "--admin-key", "sesame", "--peer", admin_url]
    with contextlib.closing(Server(command, tmp_path / "other", "/readiness")) as other:
        await asyncio.to_thread(other.wait_until_ready)
        going.gate.clear()
        post = functools.partial(other.http.post, "/v1/completions", json={"prompt": "Hello"})
        asking = asyncio.create_task(asyncio.to_thread(post))
        await eventually(lambda: going.running)
        release = metadata.version("baton-pd")
        rows = [line.split()[1:] for line in (await baton("status"))[0].splitlines()]
        assert ["(this", "one)", "decides", release, "0"] in rows and [
            "relays",
            release,
            "1",
        ] in rows
        draining = asyncio.create_task(baton("drain", going.url, "--wait"))
        assert not (await asyncio.wait([draining], timeout=1.5))[0]
        going.gate.set()
        assert (await asking).status_code == 200
        assert (await draining)[0].endswith("has left.\n")
        assert (await asyncio.to_thread(other.http.get, "/workers")).json()["workers"] == []

"""Holds docs/from-vllm-router.md to both projects' real command lines, routes and metrics."""

import asyncio
import contextlib
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from click.testing import CliRunner

from baton_deploy import cli
from baton_deploy.commands import serve
from baton_deploy.commands.router_flags import ADVICE
from baton_proxy.routing.policy import policy_names
from tests.support.engines import ROOT, proxy
from tests.support.outside.peers import vllm_router
from tests.support.stand_in import StandIn

PAGE = (ROOT / "docs/from-vllm-router.md").read_text()
PEERS = Path(sys.prefix, "peers")
OURS = {name: option for option in cli.serve.params for name in option.opts}

_DESCRIBE = """
import argparse, json
from vllm_router.router_args import RouterArgs
RouterArgs.add_cli_args(parser := argparse.ArgumentParser(add_help=False))
print(json.dumps({name: {"default": each.default, "choices": each.choices}
                  for each in parser._actions for name in each.option_strings}))
"""


def rows(heading):
    """Each row of the table under a heading, as each cell's words in backticks."""
    section = PAGE.split(f"# {heading}\n")[1].split("\n#")[0]
    lines = [line for line in section.splitlines() if line.startswith("| `")]
    assert lines
    return [[re.findall("`(.*?)`", cell) for cell in line.split("|")[1:-1]] for line in lines]


def column(heading, index):
    return [word for row in rows(heading) for word in row[index]]


def with_the_router(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.check_output(command, env={"PYTHONPATH": str(PEERS)}, text=True)


@pytest.fixture(scope="module")
def theirs():
    return json.loads(with_the_router(_DESCRIBE))


@pytest.fixture
async def both(tmp_path):
    """Clients of the router and of the proxy, which stand before the same two engines."""

    async def answer(seen, reply):
        await reply.json({})

    async with contextlib.AsyncExitStack() as stack:
        prefill, decode = engines = await StandIn().start(), await StandIn().start()
        for engine in engines:
            engine.behave = answer
            stack.callback(engine.control.close)
            stack.callback(engine.kill)
        router = vllm_router(tmp_path / "router.log", prefill.url, decode.url)
        stack.push_async_callback(asyncio.to_thread, router.close)
        ours = proxy(tmp_path / "proxy.log", prefill, decode)
        stack.push_async_callback(asyncio.to_thread, ours.close)
        for server in (router, ours):
            await asyncio.to_thread(server.wait_until_ready)
        clients = [httpx.AsyncClient(base_url=each.url, timeout=60) for each in (router, ours)]
        yield [await stack.enter_async_context(client) for client in clients]


def test_the_page_is_about_the_installed_release():
    (release,) = re.findall(r"vllm-router (\d[\d.]*) ", PAGE)
    assert (PEERS / f"vllm_router-{release}.dist-info").is_dir()


def test_each_of_the_router_s_flags_is_listed_once(theirs):
    tables = ("The same name", "Another name", "Leave out")
    assert sorted(flag for table in tables for flag in column(table, 0)) == sorted(theirs)


def test_flags_of_one_name_have_the_defaults_that_are_given(theirs):
    for flags, there, here, _ in rows("The same name"):
        assert set(flags) <= set(OURS)
        if there or here:
            (flag,) = flags
            assert there == [str(theirs[flag]["default"])]
            assert (here or ["None"]) == [str(OURS[flag].default).removesuffix(".0")]


def test_only_the_api_key_has_changed_its_meaning():
    moved = {*column("Another name", 0), *column("Leave out", 0)}
    assert moved & set(OURS) == {"--api-key"}


def test_each_flag_that_is_offered_instead_exists():
    offered = [*column("Another name", 1), *column("Another name", 2), *column("Leave out", 1)]
    offered += column("Policies", 2)
    assert {word.split()[0] for word in offered if word.startswith("--")} <= set(OURS)


def test_each_policy_has_a_counterpart(theirs):
    assert sorted(column("Policies", 0)) == sorted(theirs["--policy"]["choices"])
    assert set(column("Policies", 1)) <= set(policy_names())


def test_the_example_says_the_same_to_both(monkeypatch):
    commands = re.findall(r"^ +(?:vllm-router|baton serve) (.*)", PAGE.replace("\\\n", ""), re.M)
    for_router, for_baton = map(shlex.split, commands)
    parse = (
        "import json, sys; from vllm_router.launch_router import parse_router_args; "
        "print(json.dumps(vars(parse_router_args(sys.argv[1:]))))"
    )
    there, calls = json.loads(with_the_router(parse, *for_router)), []
    monkeypatch.setattr(serve, "run", calls.append)
    assert CliRunner().invoke(cli.serve, for_baton).exit_code == 0
    (here,) = calls
    assert [url for url, _ in there["prefill_urls"]] == list(here.prefill)
    assert (there["decode_urls"], there["api_key"]) == (list(here.decode), here.engine_api_key)


async def test_the_routes_and_metrics_are_where_the_page_says(both):
    router, ours = both

    async def status(client, route):
        return (await client.request(*route.split())).status_code

    for there, here, _ in rows("Routes"):
        for route in there:
            assert await status(router, route) not in (404, 405), route
            is_ours = route in (*column("Routes", 1), "GET /health")
            assert is_ours or await status(ours, route) == 404, route
        for route in here:
            assert await status(ours, route) not in (404, 405), route

    page = (await ours.get("/metrics")).text
    for name in (name for name in column("Metrics", 1) if name.startswith("baton_")):
        assert f"# TYPE {name} " in page


def test_the_router_s_metrics_exist():
    # It shows a metric only once that has moved, so the names are read from its code.
    (library,) = PEERS.glob("vllm_router_rs*.so")
    code = library.read_bytes()
    assert [name for name in column("Metrics", 0) if name.encode() not in code] == []


def test_each_flag_that_is_not_taken_gets_advice(theirs):
    assert set(ADVICE) == set(theirs) - {*OURS, "--worker-urls"}
    assert set(re.findall(r"--[a-z-]+", " ".join(ADVICE.values()))) <= set(OURS)
    result = CliRunner().invoke(cli.serve, ["--prometheus-port=29000"])
    assert (result.exit_code, "use --admin-port" in result.output) == (2, True)

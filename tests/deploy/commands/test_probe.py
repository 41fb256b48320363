"""`baton probe` against a stand-in. `test_engine_life.py` has it against real engines."""

import asyncio
import contextlib

import pytest
from click.testing import CliRunner

from baton_deploy import cli
from baton_deploy.commands import probe
from tests.support.simulated.ranks import Ranks
from tests.support.simulated.reporting import Reporting
from tests.support.stand_in import StandIn

WORK = "vllm:generation_tokens_total %d\n"


@pytest.fixture
async def stand_in(monkeypatch):
    monkeypatch.setattr(probe, "_POLL_SECS", 0.01)
    monkeypatch.setattr(probe, "_QUIET_SECS", 0.05)
    stand_in = await StandIn().start()
    stand_in.metrics = WORK % 0
    with contextlib.closing(stand_in.control):
        yield stand_in
        stand_in.kill()


async def verdict(stand_in, patience_secs=60, *flags, **variables):
    port = stand_in.url.rpartition(":")[2]
    arguments = ["probe", "--port", port, "--patience-secs", str(patience_secs), *flags]
    variables = {"VLLM_HOST_IP": None, "VLLM_API_KEY": None, **variables}
    result = await asyncio.to_thread(CliRunner().invoke, cli.main, arguments, env=variables)
    return result.exit_code, result.output.partition(f":{port} ")[2].strip()


async def test_an_idle_engine_is_asked_for_a_token_with_its_key(stand_in):
    stand_in.key = "key"
    assert await verdict(stand_in, VLLM_API_KEY="key") == (0, "generated a token.")


async def test_an_engine_that_steps_need_not_answer(stand_in):
    stand_in.core.clear()
    probing, tokens = asyncio.create_task(verdict(stand_in)), 0
    while not probing.done():
        stand_in.metrics = WORK % (tokens := tokens + 1)
        await asyncio.sleep(0.01)
    assert probing.result() == (0, "is at work.")


@pytest.mark.parametrize("fault", ["core", "front", 429, 500, 503])
async def test_an_engine_with_no_progress_and_no_token_is_hung(stand_in, fault):
    if isinstance(fault, int):
        stand_in.token_status = fault
    else:
        getattr(stand_in, fault).clear()
    assert await verdict(stand_in, 1) == (1, "is hung: it made no progress in 1 s.")


async def test_an_engine_that_fails_its_health_is_down(stand_in):
    stand_in.health, stand_in.token_status = 503, 500
    assert await verdict(stand_in) == (1, "is down: /health answered 503.")


async def test_an_engine_that_refuses_the_request_is_not_restarted_for_it(stand_in):
    stand_in.token_status = 401
    status, output = await verdict(stand_in)
    assert (status, "cannot be tested: it refuses with 401" in output) == (0, True)


async def test_every_rank_behind_the_port_must_pass(stand_in):
    server = await Ranks([Reporting(), Reporting()]).start()
    arguments = ["probe", "--port", server.url.rpartition(":")[2], "--patience-secs", "2"]

    async def probed():
        invoke = CliRunner(env={"VLLM_HOST_IP": None}).invoke
        probing = asyncio.create_task(asyncio.to_thread(invoke, cli.main, arguments))
        while not probing.done():
            server.ranks[0].stored_tokens += 1
            await asyncio.sleep(0.01)
        return probing.result()

    with contextlib.closing(server.control):
        assert (await probed()).exit_code == 0
        server.ranks[1].core.clear()
        result = await probed()
        server.kill()
    assert result.exit_code == 1 and "@1 is hung" in result.output


async def test_every_port_must_pass(stand_in):
    second = StandIn()
    with contextlib.closing(second.control):
        while True:  # until the next port is free
            with contextlib.suppress(OSError):
                second._port = stand_in._port + 1
                await second.start()
                break
            stand_in.kill()
            stand_in._port = 0
            await stand_in.start()
        assert (await verdict(stand_in, 60, "--ports", "2"))[0] == 0
        second.kill()
        assert (await verdict(stand_in, 60, "--ports", "2"))[0] == 1

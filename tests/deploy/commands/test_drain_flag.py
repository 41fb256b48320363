"""`baton engine --drain-secs`. `test_engine_life.py` has what it does to real engines."""

import pytest
from click.testing import CliRunner

from baton_deploy import cli
from baton_deploy.commands import engine, up


@pytest.fixture
def start(monkeypatch):
    def invoke(*flags, **variables):
        given = []
        monkeypatch.setattr(engine, "run", lambda *arguments: given.extend(arguments[3]))
        arguments = ["engine", "--role", "decode", "--model", "model", *flags]
        return given, CliRunner().invoke(cli.main, arguments, env=variables).output

    return invoke


def test_vllm_gets_whole_seconds_before_the_users_own_flags(start):
    assert start() == start("--drain-secs", "0") == ([], "")
    assert start(BATON_DRAIN_SECS="0.2\n") == (["--shutdown-timeout", "1"], "")
    flags, _ = start("--drain-secs", "60", "--", "--shutdown-timeout=5")
    assert flags == ["--shutdown-timeout", "60", "--shutdown-timeout=5"]


@pytest.mark.parametrize("secs", ["-1", "nan", "inf"])
def test_a_time_that_is_none_is_refused(start, secs):
    assert f"{secs} is not a number of seconds" in start(f"--drain-secs={secs}")[1]


def test_the_engines_of_baton_up_do_not_take_the_proxys_variable(monkeypatch):
    monkeypatch.setenv("BATON_DRAIN_SECS", "60")
    monkeypatch.setenv("BATON_LEASE_SECS", "60")
    environment = up._engine_environment("")
    assert (environment["BATON_LEASE_SECS"], environment.get("BATON_DRAIN_SECS")) == ("60", None)

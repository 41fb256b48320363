"""How `baton up` ends. `test_install.py` has the runs in which it serves."""

import contextlib
import re
import signal

import pytest

from tests.support.deployed.up import Up
from tests.support.engines import BATON
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.full]


def test_an_engine_that_cannot_start_is_named_with_its_reason(tmp_path):
    with contextlib.closing(Up(BATON, tmp_path, "--", "--max-model-len", "999999")) as up:
        assert up.wait_for_exit() == 1
        assert re.search(r"Engine (prefill|decode)-0 failed to start \(exit status 1\)", up.output)
        assert "max_model_len (999999) is greater" in up.output
        assert up.survivors() == []


def test_when_one_engine_dies_in_its_start_the_others_are_stopped(tmp_path):
    with contextlib.closing(Up(BATON, tmp_path)) as up:
        up.wait_for("waiting for")
        assert up.http.get("/health").status_code == 200
        assert up.http.get("/readiness").status_code == 503
        until(lambda: up.engine("kv_consumer")).kill()
        assert up.wait_for_exit() == 1
        assert "Engine decode-0 failed to start (killed by SIGKILL)" in up.output
        assert up.survivors() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_engine_outlives_a_start_that_is_cut_short(tmp_path, number):
    with contextlib.closing(Up(BATON, tmp_path)) as up:
        up.wait_for("waiting for")
        up.process.send_signal(number)
        assert up.wait_for_exit() == (0 if number == signal.SIGINT else -number)
        until(lambda: not up.survivors())
        assert "Traceback" not in up.output


def test_engines_that_refuse_the_proxy_are_not_waited_for_and_nohup_is_obeyed(tmp_path):
    with contextlib.closing(Up(("nohup", *BATON), tmp_path, "--", "--api-key", "unknown")) as up:
        up.wait_for("waiting for")
        up.process.send_signal(signal.SIGHUP)
        assert up.wait_for_exit() == 1
        assert "started, but /v1/models answered 401; check --engine-api-key" in up.output
        assert up.survivors() == []

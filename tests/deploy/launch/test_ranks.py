"""Real data-parallel engines in both of vLLM's modes, under `baton up` and `baton engine`."""

import contextlib
import json
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from baton_deploy.launch.process import reserve_ports
from tests.deploy.launch.test_guard import lives
from tests.support.deployed.up import Up
from tests.support.engines import BATON, NEVER_REFUSE, ROOT, STORY, baton_engine, on_path, prose
from tests.support.outside.peers import nixl_over_tcp
from tests.support.real.experts import save_moe_model
from tests.support.real.models import save_model
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.full]

RANKS = ("-dp", "2", "--worker-extension-cls", "tests.support.real.gathering.Gathering")
PORTS = ("--data-parallel-size-local", "2", "--data-parallel-multi-port-external-lb")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_moe_model(tmp_path_factory.mktemp("moe"))


@pytest.fixture(autouse=True)
def quick_start(monkeypatch):
    for folder in (ROOT, ROOT / "tests/support/forking"):
        monkeypatch.setenv("PYTHONPATH", on_path(folder)["PYTHONPATH"])
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def all_publish_events(up):
    """A rank's events begin when it has stored a block."""
    bodies = [{"prompt": prose(random.random(), 300), "max_tokens": 8} for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        for answer in pool.map(lambda body: up.http.post("/v1/completions", json=body), bodies):
            answer.raise_for_status()
    return all(each["follows_kv_events"] for each in up.http.get("/workers").json()["workers"])


@pytest.mark.parametrize(("connector", "mode"), [("baton", ()), ("baton", PORTS), ("nixl", PORTS)])
def test_up_serves_from_every_rank_and_leaves_no_process(model, tmp_path, connector, mode):
    flags = ("--model", model, "--connector", connector, "--kv-events", "--min-prefill-tokens", "0")
    flags += (*NEVER_REFUSE, "--", *RANKS, *mode, "--enable-expert-parallel")
    with contextlib.closing(Up(BATON, tmp_path, *flags, **nixl_over_tcp())) as up:
        up.wait_for("Serving on")
        assert re.search(r"[1-9]\d+ tokens crossed as [1-9][\d,]+ bytes", up.output), up.output
        workers = up.http.get("/workers").json()["workers"]
        assert [each["is_healthy"] for each in workers] == [True] * 4
        assert sum("@" in each["url"] for each in workers) == (0 if mode else 4)
        until(lambda: all_publish_events(up), limit_secs=120)
        up.process.send_signal(signal.SIGINT)
        assert (up.wait_for_exit(), up.survivors()) == (0, [])


@contextlib.contextmanager
def engine_with(mode, model, log, *flags):
    own = [str(each.getsockname()[1]) for each in reserve_ports(2)]
    ports = ("--data-parallel-supervisor-port", own[0], "--data-parallel-rpc-port", own[1])
    engine = baton_engine(log, "both", *RANKS, *mode, *ports, model=model, flags=flags)
    with contextlib.closing(engine):
        engine.wait_until_ready()
        until(lambda: not mode or "Started DPSupervisor" in log.read_text())
        yield engine


@pytest.mark.parametrize(("is_dense", "mode"), [(True, ()), (False, ()), (False, PORTS)])
def test_a_stream_outlives_sigterm_though_the_other_rank_is_idle(model, tmp_path, is_dense, mode):
    model = save_model(tmp_path / "dense", "full", context=4096) if is_dense else model
    body = {"prompt": STORY, "stream": True, "ignore_eos": True, "max_tokens": 1000}
    with engine_with(mode, model, tmp_path / "log", "--drain-secs", "300") as engine:
        with engine.http.stream("POST", "/v1/completions", json=body) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            engine.process.terminate()
            *_, last, done = (line.removeprefix("data: ") for line in lines)
        assert "draining in-flight requests count=1" in engine.log.read_text()
        assert (json.loads(last)["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert engine.process.wait(60) == 0


@pytest.mark.parametrize("victim", ["supervisor", "rank"])
def test_no_process_outlives_one_that_is_killed(model, tmp_path, victim):
    with engine_with(PORTS, model, tmp_path / "log") as engine:
        family = psutil.Process(engine.process.pid).children(recursive=True)
        assert sum("Worker" in each.name() for each in family) == 2
        rank = next(each for each in family if "APIServer" in each.name())
        (rank if victim == "rank" else engine.process).kill()
        until(lambda: not any(map(lives, family)), limit_secs=120)
        assert engine.process.wait() != 0

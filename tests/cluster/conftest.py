import signal

import pytest

from tests.support.cluster import TOOL_FLAGS, run_cluster


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """One plain, one prefill and one decode engine, shared by every test in this folder."""
    logs = tmp_path_factory.mktemp("cluster")
    # Tests count the tokens that an engine computes, and a silent one is asked for a token.
    patient = ("--stall-secs", "3600")
    with run_cluster(
        logs,
        decode_flags=("--max-num-seqs", "16"),
        lease_secs=10,
        flags=TOOL_FLAGS,
        proxy_flags=patient,
    ) as running:
        yield running
    assert running.prefill.process.returncode == 0
    assert running.decode.process.returncode in (0, -signal.SIGKILL)  # by `test_deaths.py`
    for engine in (running.prefill, running.decode):
        assert "baton_connector/" not in engine.log.read_text(), "a traceback names the connector"


@pytest.fixture
def sabotaged(cluster):
    yield cluster
    cluster.prefill.sabotage("behave")
    cluster.decode.sabotage("behave")

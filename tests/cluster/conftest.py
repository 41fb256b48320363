import contextlib

import pytest

from tests.support import engines
from tests.support.cluster import Cluster


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """One plain, one prefill and one decode engine, shared by every test in this folder."""
    logs = tmp_path_factory.mktemp("cluster")
    with contextlib.ExitStack() as stack:

        def run(server):
            return stack.enter_context(contextlib.closing(server))

        plain = run(engines.plain_engine(logs / "plain.log"))
        prefill = run(engines.baton_engine(logs / "prefill.log", "prefill", lease_secs=10))
        decode = run(engines.baton_engine(logs / "decode.log", "decode", "--max-num-seqs", "16"))
        for engine in (plain, prefill, decode):
            engine.wait_until_ready()
        proxy = run(engines.proxy(logs / "proxy.log", prefill, decode)).wait_until_ready()
        yield Cluster(plain, prefill, decode, proxy)
    for engine in (prefill, decode):
        assert engine.process.returncode == 0
        assert "baton_connector/" not in engine.log.read_text(), "a traceback names the connector"


@pytest.fixture
def sabotaged(cluster):
    yield cluster
    cluster.prefill.sabotage("behave")
    cluster.decode.sabotage("behave")

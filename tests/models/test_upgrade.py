"""Real engines and proxies of the last release with wire version 1, beside today's."""

import contextlib
import subprocess

import pytest

from tests.support.cluster import Cluster, assert_same, complete
from tests.support.engines import BATON, NEVER_REFUSE, ROOT, Server, baton_engine, started
from tests.support.real.models import save_model
from tests.support.real.pools import IN_CHUNKS, Engines, Pair, hint_for, ready
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.full, pytest.mark.timeout(1800)]

RELEASED = "d34d077"
PACKAGES = ("proxy", "connector", "deploy")


@contextlib.contextmanager
def release(folder):
    """Have the processes that start meanwhile run the code in a folder, if one is given."""
    with pytest.MonkeyPatch.context() as patch:
        if folder:
            patch.setenv("PYTHONPATH", ":".join(str(folder / each) for each in PACKAGES))
        yield


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.check_output(["git", "archive", RELEASED, *PACKAGES], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


@pytest.fixture(scope="module")
def engines(tmp_path_factory, released):
    folder = tmp_path_factory.mktemp("upgrade")
    model, found = save_model(folder / "model", "sliding"), {}
    with Engines(folder) as stack:
        found["plain"] = stack.plain(model)
        for name in ("old", "new", "new too"):
            flags = ("--kv-transport", "tcp")
            flags += ("--kv-host", "127.0.0.1", "--kv-host", "127.0.0.2") * (name != "old")
            with release(released if name == "old" else None):
                log = folder / f"{name}.log"
                engine = baton_engine(log, "both", *IN_CHUNKS, model=model, flags=flags)
            found[name] = stack.enter_context(contextlib.closing(engine))
        for engine in ready(*found.values()):
            complete(engine, [5, 6])  # after which it publishes its traits
        yield found


@pytest.fixture(params=["old proxy", "new proxy"])
def front(request, released, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(prefill, decode):
            command = [*BATON, "serve", "--prefill", prefill.url, "--decode", decode.url]
            command += ["--min-prefill-tokens", "0", *NEVER_REFUSE]
            with release(released if request.param == "old proxy" else None):
                server = Server(command, tmp_path / "proxy.log", "/readiness", decode.model)
            return started(stack, server)

        yield start


@pytest.mark.parametrize("names", [("old", "new"), ("new", "old")])
def test_engines_of_two_wire_versions_serve_unsplit(engines, front, names):
    plain, (prefill, decode) = engines["plain"], (engines[name] for name in names)
    proxy, prompt = front(prefill, decode), Pair(plain, prefill, decode).fresh(600)
    until(lambda: "wire version" in proxy.http.get("/workers").text)
    with Cluster(plain, prefill, decode, proxy).watch() as work:
        assert_same(complete(proxy, prompt), complete(plain, prompt))
    assert (work.loaded, work.sent_bytes, work.recomputes()) == (0, 0, 0)


def test_either_proxy_splits_between_new_engines(engines, front, request):
    pair = Pair(engines["plain"], engines["new"], engines["new too"])
    proxy, prompt = front(pair.prefill, pair.decode), pair.fresh(600)
    pair.prefill.sabotage("compute_slowly")
    with pair.watch() as work:
        assert_same(complete(proxy, prompt), complete(pair.plain, prompt))
    pair.prefill.sabotage("behave")
    assert (work.loaded >= 599, work.recomputes()) == (True, 0)
    assert (work.early_bytes > 0) == (request.node.callspec.params["front"] == "new proxy")
    assert "comes by TCP, encrypted" in pair.decode.log.read_text()


@pytest.mark.parametrize("names", [("old", "new"), ("new", "old")])
def test_a_router_that_pairs_them_anyway_gets_right_answers(engines, names):
    pair = Pair(engines["plain"], *(engines[name] for name in names))
    prompt, before = pair.fresh(300), pair.decode.metrics()
    for params in (pair.ticket(prompt), hint_for(pair.prefill)):
        pair.decode.http.post("/reset_prefix_cache").raise_for_status()
        answer = complete(pair.decode, prompt, kv_transfer_params=params)
        assert_same(answer, complete(pair.plain, prompt))

    def rise(name, **labels):
        return pair.decode.metrics()(name, **labels) - before(name, **labels)

    until(lambda: rise("vllm:baton_fetches_total") == 1)
    assert rise("vllm:baton_fetches_total", outcome="loaded") == 0
    assert rise("vllm:baton_recomputes_total", reason="unknown_version") == 1
    assert rise("vllm:baton_received_bytes_total") == 0

"""vllm-router in front of our engines, and our proxy in front of NixlConnector's."""

import contextlib

import pytest

from baton_proxy.fleet.report import read_report
from tests.support.answers import COMPLETIONS, SPLIT_ROUTES, request_for
from tests.support.cluster import Cluster, assert_same, complete
from tests.support.engines import plain_engine, prose, proxy
from tests.support.outside.peers import nixl_engine, vllm_router
from tests.support.real.differential import compare
from tests.support.real.models import save_model
from tests.support.waiting import until

pytestmark = pytest.mark.engines


def test_vllm_router_can_drive_our_engines(cluster, tmp_path):
    prompt = prose("vllm-router", 150)
    urls = (cluster.prefill.url, cluster.decode.url)
    with contextlib.closing(vllm_router(tmp_path / "log", *urls, cluster.plain.model)) as router:
        router.wait_until_ready()
        with cluster.watch() as work:
            answer = complete(router, prompt)
    assert_same(answer, complete(cluster.plain, prompt))
    assert work.computed <= 1 < work.loaded


@pytest.mark.full
def test_the_proxy_serves_nixl_engines(tmp_path):
    model = save_model(tmp_path / "model", "full", context=4096)
    with contextlib.ExitStack() as stack:
        engines = [plain_engine(tmp_path / "plain.log", model)]
        engines += [nixl_engine(tmp_path / r, r, model) for r in ("kv_producer", "kv_consumer")]
        for engine in engines:
            stack.callback(engine.close)
        _, prefill, decode = (engine.wait_until_ready() for engine in engines)
        assert read_report(decode.http.get("/metrics").content).connectors == {"NixlConnector"}
        front = stack.enter_context(contextlib.closing(proxy(tmp_path / "log", prefill, decode)))
        cluster = Cluster(*engines, front.wait_until_ready())
        for path in SPLIT_ROUTES:
            bodies = [
                request_for(path, model, prose(f"{path}{s}", 200), stream=s) for s in (False, True)
            ]
            assert compare(cluster, path, bodies) == [200, 200]
        # Split, the first would get wrong text, the second kill an engine and the third pin blocks.
        awkward = [
            {"prompt": ["a b", "c d"]},
            {"prompt_logprobs": 0},
            {"n": 2, "temperature": 1, "seed": 1},
        ]
        bodies = [request_for(COMPLETIONS, model, "The river", **fields) for fields in awkward]
        assert compare(cluster, COMPLETIONS, bodies) == [200] * 3
        by_source = "vllm:prompt_tokens_by_source_total"
        assert decode.metrics()(by_source, source="external_kv_transfer") > 8 * 200
        until(lambda: prefill.metrics()("vllm:kv_cache_usage_perc") == 0)
        assert prefill.metrics()("vllm:nixl_num_kv_expired_reqs_total") == 0

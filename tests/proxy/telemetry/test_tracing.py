"""Spans reach a collector, and each engine is told which one is its parent."""

import subprocess
import sys

import pytest

from baton_proxy.app import Proxy
from baton_proxy.settings import Settings
from tests.support.outside.collector import Collector, attributes
from tests.support.simulated.writer import writes
from tests.support.waiting import free_port

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
CLIENTS = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=a"}
ROOT = "POST /v1/completions"


@pytest.fixture
def collector():
    with Collector() as running:
        yield running


@pytest.mark.parametrize(
    "endpoint", ["{grpc}", "grpc://{grpc}", "HTTP://{grpc}/", "http://{http}/v1/traces/"]
)
async def test_each_phase_is_a_span_of_the_clients_trace(serve, collector, endpoint):
    endpoint = endpoint.format(grpc=collector.grpc_address, http=collector.http_address)
    cluster = await serve(otlp_traces_endpoint=endpoint)
    await cluster.ask(stream=True, prompt="hush", headers=CLIENTS)
    assert cluster.proxy.status.requests[0].trace_id == TRACE
    await cluster.stop()  # which sends what is left
    *phases, root = collector.spans
    assert [span.name for span in phases] == ["queue", "prefill_leg", "decode_leg", "relay"]
    assert (root.name, root.parent_span_id.hex()) == (ROOT, PARENT)
    assert {span.trace_id.hex() for span in collector.spans} == {TRACE}
    assert {span.parent_span_id for span in phases} == {root.span_id}
    for engine, span in ((cluster.prefill, phases[1]), (cluster.decode, phases[2])):
        headers = engine.seen[0].headers
        assert headers["traceparent"] == f"00-{TRACE}-{span.span_id.hex()}-01"
        assert headers["tracestate"] == "vendor=a"
        assert attributes(span)["baton.engine"] == engine.url
    assert attributes(root)["http.response.status_code"] == 200
    assert collector.services == {"baton-proxy"} and "hush" not in str(collector.spans)


async def test_the_span_of_a_leg_that_failed_says_why(serve, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "HTTP/protobuf\n")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    cluster = await serve(
        decode=2, policy="round_robin", otlp_traces_endpoint=collector.http_address
    )
    writes(cluster.decodes[0], dies_after=2)
    writes(cluster.decodes[1])
    await cluster.ask(stream=True, temperature=0, headers={"traceparent": "not one"})
    await cluster.stop()
    broken, whole = collector.named("relay")
    assert "closed the connection" in broken.status.message and not whole.status.code
    (root,) = collector.named(ROOT)
    assert attributes(root)["baton.resumed"] == "replayed" and not root.parent_span_id
    assert collector.services == {"mine"}


async def test_a_trace_that_the_client_does_not_sample_is_passed_on_as_such(serve, collector):
    cluster = await serve(otlp_traces_endpoint=collector.grpc_address)
    await cluster.ask(headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
    await cluster.stop()
    _, trace, _, flags = cluster.decode.seen[0].headers["traceparent"].split("-")
    assert (trace, flags, collector.spans) == (TRACE, "00", [])


async def test_a_collector_that_is_down_fails_no_request(serve):
    cluster = await serve(otlp_traces_endpoint=f"127.0.0.1:{free_port()}")
    assert (await cluster.ask()).status_code == 200


async def test_without_tracing_the_clients_headers_reach_both_engines(serve):
    cluster = await serve()
    await cluster.ask(headers=CLIENTS)
    for engine in (cluster.prefill, cluster.decode):
        assert CLIENTS.items() <= engine.seen[0].headers.items()


def test_without_tracing_the_library_is_not_loaded_and_with_it_its_absence_is_named():
    code = """
import sys
sys.modules["opentelemetry"] = None
from baton_deploy.cli import main
from baton_proxy.app import Proxy, Settings
Proxy(Settings())
main(["serve", "--decode", "127.0.0.1:1", "--otlp-traces-endpoint", "127.0.0.1:1"])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 2 and "`tracing` extra" in done.stderr


@pytest.mark.parametrize("endpoint", ["ftp://127.0.0.1", "127.0.0.1:port", "http://", "[::1"])
def test_an_endpoint_that_is_no_url_is_refused(endpoint):
    with pytest.raises(ValueError, match="--otlp-traces-endpoint is"):
        Proxy(Settings(otlp_traces_endpoint=endpoint))

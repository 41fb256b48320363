"""One trace runs through the proxy and both real engines."""

import contextlib

import pytest

from tests.support.engines import baton_engine, proxy, started
from tests.support.outside.collector import Collector
from tests.support.real.models import save_model
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.full]


def test_each_engines_span_is_a_child_of_its_leg(tmp_path):
    model = save_model(tmp_path / "model", "full")
    with Collector() as collector, contextlib.ExitStack() as stack:
        flags = ("--otlp-traces-endpoint", f"http://{collector.grpc_address}")
        engines = [
            stack.enter_context(
                contextlib.closing(baton_engine(tmp_path / role, role, *flags, model=model))
            )
            for role in ("prefill", "decode")
        ]
        for engine in engines:
            engine.wait_until_ready()
        front = started(stack, proxy(tmp_path / "proxy", *engines, *flags))
        body = {"prompt": [5, 6, 7], "max_tokens": 3, "stream": True}
        front.http.post("/v1/completions", json=body).raise_for_status()

        def children(leg):
            parents = {(span.trace_id, span.span_id) for span in collector.named(leg)}
            return [s.name for s in collector.spans if (s.trace_id, s.parent_span_id) in parents]

        for leg in ("prefill_leg", "decode_leg"):
            assert until(lambda leg=leg: children(leg), limit_secs=60) == ["llm_request"]

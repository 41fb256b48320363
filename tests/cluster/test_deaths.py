"""A real decode engine hangs, comes back, and is killed, beside the shared cluster's."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.answers import (
    CHAT,
    COMPLETIONS,
    SPLIT_ROUTES,
    assert_alike,
    observe,
    request_for,
)
from tests.support.cluster import assert_same, complete, leave_at_random
from tests.support.engines import STORY, proxy, started
from tests.support.waiting import until

pytestmark = pytest.mark.engines


def stream_through(server, path, body, on_output):
    """Calls `on_output` once, when the answer is under way."""
    with server.http.stream("POST", path, json=body) as response:
        data, has_called = b"", False
        for part in response.iter_bytes():
            data += part
            if data.count(b"data:") > 6 and not has_called:
                has_called = True
                on_output()
    return httpx.Response(response.status_code, headers=response.headers, content=data)


def test_clients_that_leave_at_random_moments_leave_no_block_pinned(cluster):
    leave_at_random(cluster, count=100, mean_secs=0.5)


def test_streams_outlive_a_hung_core_and_a_killed_engine(cluster, tmp_path):
    """The last to use the cluster, as it kills an engine. A fourth would hardly fit in memory."""
    with contextlib.ExitStack() as stack:
        # It is the only decode engine, so the prefill engine must finish its streams.
        victim = cluster.decode
        front = started(
            stack, proxy(tmp_path / "proxy.log", cluster.prefill, victim, "--stall-secs", "8")
        )
        children = psutil.Process(victim.process.pid).children()
        (core,) = (child for child in children if "EngineCore" in child.name())

        def is_in():
            return front.metrics()("baton_engine_healthy", role="decode")

        def assert_unbroken(requests, fault):
            """All are under way when the fault comes."""
            barrier = threading.Barrier(len(requests), action=fault, timeout=120)
            with ThreadPoolExecutor(len(requests)) as pool:
                ours = list(pool.map(lambda r: stream_through(front, *r, barrier.wait), requests))
                theirs = list(
                    pool.map(lambda r: cluster.plain.http.post(r[0], json=r[1]), requests)
                )
            for answer, reference in zip(ours, theirs, strict=True):
                assert_alike(observe(answer), observe(reference))

        def story(path, **fields):
            return path, request_for(path, victim.model, STORY, limit=40, stream=True, **fields)

        until(is_in)
        assert_unbroken([story(CHAT)], core.suspend)
        assert (victim.http.get("/health").status_code, is_in()) == (200, 0)
        core.resume()
        until(is_in, limit_secs=120)

        # To the proxy the last is sampling, yet only one token can be drawn.
        requests = [*map(story, SPLIT_ROUTES), story(COMPLETIONS, temperature=1, top_p=1e-6)]
        assert_unbroken(requests, lambda: os.killpg(victim.process.pid, signal.SIGKILL))
        metrics = front.metrics()
        assert metrics("baton_stream_resumes_total", how="replayed") == 5
        assert metrics("baton_stream_resumes_total", how="continued") == 1
        assert metrics("baton_unsplit_requests_total", reason="no_decode_engine") == 6

        # The same dead engine as the whole prefill pool, and then as both pools.
        other = started(stack, proxy(tmp_path / "other.log", victim, cluster.plain))
        assert_same(complete(other, STORY), complete(cluster.plain, STORY))
        empty = stack.enter_context(
            contextlib.closing(proxy(tmp_path / "empty.log", victim, victim))
        )
        empty.wait_until_ready("/health")
        refusal = empty.http.post(COMPLETIONS, json={"prompt": STORY})
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")

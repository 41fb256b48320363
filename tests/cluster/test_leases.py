"""Leases and loads on real engines: nothing waits for a transfer, and every block comes back."""

import contextlib
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import assert_same, complete
from tests.support.waiting import until

pytestmark = pytest.mark.engines


def is_loading(cluster):
    metrics = cluster.decode.metrics()
    return metrics("vllm:num_requests_waiting_by_reason", reason="deferred") == 1


@contextlib.contextmanager
def client_that_leaves(server, **body):
    data = json.dumps(body).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nhost: test\r\ncontent-type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as sock:
        sock.sendall(head + b"content-length: %d\r\n\r\n" % len(data) + data)
        yield sock


def test_decode_serves_others_during_a_transfer(sabotaged):
    prompt = sabotaged.plain.tokens("slow", 1400)  # half a minute of KV, at the slowed pace
    sabotaged.prefill.sabotage("send_slowly")
    with sabotaged.watch() as work, ThreadPoolExecutor() as pool:
        loading = pool.submit(complete, sabotaged.proxy, prompt)
        until(lambda: is_loading(sabotaged), limit_secs=120)
        other = complete(sabotaged.decode, [5], max_tokens=8, ignore_eos=True)
        assert len(other.logprobs) == 8
        assert is_loading(sabotaged)
        # Longer than a lease, which decode must therefore have renewed.
        time.sleep(11)
        assert is_loading(sabotaged)
        sabotaged.prefill.sabotage("behave")
        answer = loading.result()
    assert_same(answer, complete(sabotaged.plain, prompt))
    assert (work.loaded, work.recomputes()) == (1400, 0)


def test_a_client_that_leaves_during_the_load_frees_both_engines(sabotaged):
    prompt = sabotaged.plain.tokens("leaves loading", 600)
    sabotaged.prefill.sabotage("send_slowly")
    with sabotaged.watch() as work, client_that_leaves(sabotaged.proxy, prompt=prompt):
        until(lambda: is_loading(sabotaged), limit_secs=120)
    assert work.received_bytes == 0
    sabotaged.prefill.sabotage("behave")
    # The half-written blocks did not enter decode's prefix cache.
    with sabotaged.watch() as work:
        answer = complete(sabotaged.proxy, prompt)
    assert_same(answer, complete(sabotaged.plain, prompt))
    assert work.loaded == 600


def test_a_client_that_leaves_during_prefill_frees_its_lease(cluster):
    complete(cluster.proxy, [5, 6], max_tokens=1)  # the proxy now knows the control address
    prompt = cluster.plain.tokens("leaves early", 600)
    with cluster.watch() as work:
        with client_that_leaves(cluster.proxy, prompt=prompt):
            time.sleep(1)
        complete(cluster.prefill, [5], max_tokens=1)  # answered after the prefill has ended
    assert work.received_bytes == 0


def test_a_ticket_that_nobody_brings_expires_and_then_costs_a_recompute(cluster):
    prompt = cluster.plain.tokens("expires", 200)
    with cluster.watch(expired=1):
        ticket = cluster.ticket(prompt)
        until(lambda: cluster.prefill.metrics()("vllm:kv_cache_usage_perc") > 0)
    with cluster.watch() as work:
        answer = complete(cluster.decode, prompt, kv_transfer_params=ticket)
    assert_same(answer, complete(cluster.plain, prompt))
    assert (work.computed, work.recomputes(reason="lease_gone")) == (200, 1)


def test_a_ticket_works_once_for_any_router(cluster):
    prompt = cluster.plain.tokens("spent", 100)
    reference = complete(cluster.plain, prompt)
    with cluster.watch() as work:
        ticket = cluster.ticket(prompt)
        assert_same(complete(cluster.decode, prompt, kv_transfer_params=ticket), reference)
    assert work.loaded == 100
    with cluster.watch() as work:
        assert_same(complete(cluster.decode, prompt, kv_transfer_params=ticket), reference)
    assert (work.computed, work.recomputes(reason="lease_gone")) == (100, 1)


@pytest.mark.parametrize(
    ("last_token", "extra", "reason"),
    [
        (7, {}, "other_prompt"),
        (6, {"cache_salt": "another tenant"}, "other_prompt"),
        (6, {"prompt_logprobs": 0}, "needs_logits"),
    ],
)
def test_a_refused_ticket_is_released_and_recomputed(cluster, last_token, extra, reason):
    start = cluster.plain.tokens("refused", 99)
    prompt = [*start, last_token]
    with cluster.watch() as work:
        ticket = cluster.ticket([*start, 6])
        answer = complete(cluster.decode, prompt, kv_transfer_params=ticket, **extra)
    assert_same(answer, complete(cluster.plain, prompt))
    assert (work.computed, work.received_bytes, work.recomputes(reason=reason)) == (100, 0, 1)


def test_a_request_that_decode_rejects_frees_its_lease(cluster):
    with cluster.watch() as work:
        body = {"prompt": [5, 6], "max_tokens": 5000, "kv_transfer_params": cluster.ticket([5, 6])}
        assert cluster.decode.http.post("/v1/completions", json=body).status_code == 400
    assert work.recomputes() == 0


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ({"kv_transfer_params": {"do_remote_prefill": True}}, "malformed"),
        ({"vllm_xargs": {"kv_transfer_params": "text"}}, "malformed"),
        ({"kv_transfer_params": {"baton": {"version": 99}}}, "unknown_version"),
    ],
)
def test_an_unreadable_ticket_costs_a_recompute(cluster, extra, reason):
    with cluster.watch() as work:
        answer = complete(cluster.decode, [5, 6, 7], **extra)
    assert_same(answer, complete(cluster.plain, [5, 6, 7]))
    assert work.recomputes(reason=reason) == 1


def test_idle_engines_take_no_step(sabotaged):
    def steps():
        return [
            e.sabotage("count_steps")[0]["steps"] for e in (sabotaged.prefill, sabotaged.decode)
        ]

    at_first = steps()
    with sabotaged.watch():
        complete(sabotaged.proxy, [5, 6, 8])
    time.sleep(1)
    when_idle = steps()
    assert all(now > then for now, then in zip(when_idle, at_first, strict=True))
    time.sleep(2)
    assert steps() == when_idle

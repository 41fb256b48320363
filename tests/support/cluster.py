"""A split cluster beside one plain engine, and the ways in which the two are compared."""

import contextlib
import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from tests.support.answers import TOLERANCE
from tests.support.engines import MODEL, Server, baton_engine, plain_engine, proxy
from tests.support.waiting import until

TOOL_FLAGS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")


class Answer(NamedTuple):
    text: str
    logprobs: list


def complete(server, prompt, max_tokens=6, **extra_body):
    choice = server.client.completions.create(
        model=server.model,
        prompt=prompt,
        max_tokens=max_tokens,
        temperature=0,
        logprobs=1,
        extra_body=extra_body,
    ).choices[0]
    return Answer(choice.text, choice.logprobs.token_logprobs)


def assert_same(answer, reference):
    assert reference.logprobs
    assert answer.logprobs == pytest.approx(reference.logprobs, abs=TOLERANCE)
    assert answer.text == reference.text


class Work:
    """How the engines' own metrics moved during a `Cluster.watch`."""

    def read(self, before, after):
        def rise(role, name, **labels):
            return after[role](name, **labels) - before[role](name, **labels)

        by_source = "vllm:prompt_tokens_by_source_total"
        self.computed = rise("decode", by_source, source="local_compute")
        self.cached = rise("decode", by_source, source="local_cache_hit")
        self.loaded = rise("decode", by_source, source="external_kv_transfer")
        self.received_bytes = rise("decode", "vllm:baton_received_bytes_total")
        self.shm_bytes = rise("decode", "vllm:baton_shm_bytes_total")
        self.early_bytes = rise("decode", "vllm:baton_early_bytes_total")
        self.sent_bytes = rise("prefill", "vllm:baton_sent_bytes_total")
        self.expired = rise("prefill", "vllm:baton_expired_leases_total")
        self.recomputes = lambda **why: rise("decode", "vllm:baton_recomputes_total", **why)


class Cluster(NamedTuple):
    plain: Server
    prefill: Server
    decode: Server
    proxy: Server

    @contextlib.contextmanager
    def watch(self, expired=0):
        """Measure a block of requests. After it, every block must be back on both engines."""
        work, before = Work(), self._scrape()
        yield work
        work.read(before, until(self._scrape_if_idle, limit_secs=120))
        assert work.expired == expired

    def ticket(self, prompt):
        return self.prefill.ticket(prompt)

    def _scrape(self):
        return {"prefill": self.prefill.metrics(), "decode": self.decode.metrics()}

    def _scrape_if_idle(self):
        scrapes = self._scrape()
        gauges = ("kv_cache_usage_perc", "num_requests_waiting", "baton_live_leases")
        busy = any(scrape(f"vllm:{name}") for scrape in scrapes.values() for name in gauges)
        return None if busy else scrapes


def leave_at_random(cluster, count, mean_secs):
    """Clients hang up in every phase. No block may stay pinned, and no count be off."""
    complete(cluster.proxy, [5, 6], max_tokens=1)  # the proxy now knows the control address

    def leave(number):
        body = {"prompt": [number + 5] * 9, "max_tokens": 4000, "ignore_eos": True}
        data = json.dumps({**body, "stream": number % 2 == 0}).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nhost: test\r\ncontent-type: application/json\r\n"
        with socket.create_connection(("127.0.0.1", cluster.proxy.http.base_url.port)) as sock:
            sock.sendall(head + b"content-length: %d\r\n\r\n%b" % (len(data), data))
            time.sleep(random.Random(number).expovariate(1 / mean_secs))

    # No lease may expire, and answers that ran on would outlast the wait for idle engines.
    with cluster.watch(expired=0) as work, ThreadPoolExecutor(6) as pool:
        list(pool.map(leave, range(count)))
    until(lambda: cluster.proxy.metrics()("baton_engine_load") == 0)
    return work


@contextlib.contextmanager
def run_cluster(logs, model=MODEL, decode_flags=(), lease_secs=30, flags=(), proxy_flags=()):
    """`flags` go to all three engines."""
    with contextlib.ExitStack() as stack:

        def run(server):
            return stack.enter_context(contextlib.closing(server))

        def engine(role, own_flags):
            log = logs / f"{role}.log"
            return run(
                baton_engine(log, role, *flags, *own_flags, model=model, lease_secs=lease_secs)
            )

        plain = run(plain_engine(logs / "plain.log", model, flags=flags))
        prefill, decode = engine("prefill", ()), engine("decode", decode_flags)
        for server in (plain, prefill, decode):
            server.wait_until_ready()
        front = run(proxy(logs / "proxy.log", prefill, decode, *proxy_flags)).wait_until_ready()
        yield Cluster(plain, prefill, decode, front)

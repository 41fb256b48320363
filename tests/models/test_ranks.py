"""The proxy in front of real data-parallel ranks, in both of vLLM's modes."""

import contextlib
import json

import httpx
import pytest
from click.testing import CliRunner

from baton_deploy import cli
from tests.support.answers import events_of, text_of
from tests.support.cluster import assert_same, complete
from tests.support.deployed.checking import report
from tests.support.engines import (
    BATON,
    NEVER_REFUSE,
    Server,
    baton_engine,
    plain_engine,
    prose,
    started,
)
from tests.support.metrics import Scrape
from tests.support.real.experts import save_moe_model
from tests.support.real.models import CONTEXT, save_model
from tests.support.waiting import free_port, until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800)]

EXPERTS = ("--worker-extension-cls", "tests.support.real.gathering.Gathering")
EXPERTS += ("--enable-expert-parallel",)
OWN_PORTS = ("--data-parallel-size-local", "2", "--data-parallel-multi-port-external-lb")


class Ranks:
    """Two two-way ranks of one server behind a proxy, and a plain engine."""

    def __init__(self, stack, folder, model, *flags):
        self.has_own_ports, events = OWN_PORTS[-1] in flags, f"ipc://{folder}/inproc"
        flags += ("-dp", "2", "--max-model-len", str(CONTEXT))
        flags += ("--data-parallel-supervisor-port", str(free_port()))
        flags += ("--data-parallel-rpc-port", str(free_port()))
        published = {"enable_kv_cache_events": True, "endpoint": events}
        flags += ("--kv-events-config", json.dumps(published))
        self.plain = plain_engine(folder / "plain.log", model, CONTEXT)
        stack.callback(self.plain.close)
        self.server = started(
            stack, baton_engine(folder / "ranks.log", "both", *flags, model=model)
        )
        url, self.port = self.server.url, self.server.http.base_url.port
        if self.has_own_ports:
            self.urls = [url, f"http://127.0.0.1:{self.port + 1}"]
            sources = {url: events, self.urls[1]: f"{events}_dp1"}
        else:
            self.urls, sources = [f"{url}@0", f"{url}@1"], {url: events}
        command = [*BATON, "serve", *NEVER_REFUSE, "--admin-key", "admin"]
        for each, source in sources.items():
            command += ["--engine", each, "--kv-event-source", f"{each}={source}"]
        self.proxy = started(stack, Server(command, folder / "proxy.log", "/readiness", model))
        self.proxy.http.headers["authorization"] = "Bearer admin"
        self.plain.wait_until_ready()
        self.until_serving(*self.urls)

    def workers(self):
        return {each["url"]: each for each in self.proxy.http.get("/workers").json()["workers"]}

    def until_serving(self, *urls):
        until(
            lambda: {url for url, w in self.workers().items() if w["is_healthy"]} == set(urls), 60
        )

    def change(self, method, url):
        body = {"url": url, "worker_type": "both"}
        self.proxy.http.request(method, "/workers", json=body).raise_for_status()

    def tokens(self, source):
        """The prompt tokens of each rank, by its own count."""
        pages = (
            httpx.get(f"{url.partition('@')[0]}/metrics", trust_env=False) for url in self.urls
        )
        name = "vllm:prompt_tokens_by_source_total"
        return [Scrape(p.text)(name, source=source, engine=str(n)) for n, p in enumerate(pages)]

    def rises(self, source, action):
        before = self.tokens(source)
        action()
        return [now - then for now, then in zip(self.tokens(source), before, strict=True)]

    def check(self, prompt):
        assert_same(complete(self.proxy, prompt), complete(self.plain, prompt))


@pytest.fixture(
    scope="module",
    params=[
        "dense",
        pytest.param("experts", marks=pytest.mark.full),
        pytest.param("experts with a port each", marks=pytest.mark.full),
    ],
)
def ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    if request.param == "dense":
        model, flags = str(save_model(folder / "model", "full")), ()
    else:
        model, flags = (
            save_moe_model(folder / "model"),
            EXPERTS + OWN_PORTS * ("port" in request.param),
        )
    with contextlib.ExitStack() as stack:
        yield Ranks(stack, folder, model, *flags)


def test_each_conversation_stays_on_the_rank_that_has_it(ranks):
    prompts = [ranks.plain.tokens(f"turns {number}", 800) for number in range(4)]
    computed = ranks.rises("local_compute", lambda: [ranks.check(each[:700]) for each in prompts])
    assert min(computed) >= 700
    for prompt in (*prompts[:2], *reversed(prompts[2:])):
        assert sorted(ranks.rises("local_cache_hit", lambda p=prompt: ranks.check(p))) == [0, 640]
    rows = ranks.workers().values()
    assert all(row["follows_kv_events"] for row in rows) and len({r["server"] for r in rows}) == 1


def test_a_route_that_ignores_the_rank_fetches_its_conversation_from_the_other(ranks):
    text = prose("responses", 600)

    def turn(number):
        body = {"input": text + " and so on" * number, "max_output_tokens": 4, "temperature": 0}
        answers = (
            e.http.post("/v1/responses", json=body).json() for e in (ranks.proxy, ranks.plain)
        )
        ours, expected = (each["output"][0]["content"][0]["text"] for each in answers)
        assert ours == expected

    turn(0)
    computed = ranks.rises("local_compute", lambda: [turn(number) for number in range(1, 5)])
    assert sum(computed) < 4 * 160 and (min(computed) > 0 or ranks.has_own_ports)


def test_a_stream_moves_to_the_other_rank_with_its_kv(ranks):
    body = {"prompt": ranks.plain.tokens("moving", 500), "max_tokens": 400, "stream": True}
    body |= {"temperature": 0, "ignore_eos": True}
    before, text = ranks.tokens("external_kv_transfer"), ""
    with ranks.proxy.http.stream("POST", "/v1/completions", json=body) as response:
        for number, line in enumerate(response.iter_lines()):
            text += f"{line}\n"
            if number == 4:
                (old,) = (url for url, row in ranks.workers().items() if row["load"])
                ranks.change("DELETE", old)
    new = 1 - ranks.urls.index(old)
    assert ranks.tokens("external_kv_transfer")[new] - before[new] >= 384
    assert ranks.proxy.metrics()("baton_stream_moves_total", outcome="moved") == 1
    ranks.change("POST", old)
    ranks.until_serving(*ranks.urls)
    expected = ranks.plain.http.post("/v1/completions", json=body).text
    assert text_of(events_of(text)) == text_of(events_of(expected))


def test_the_probe_and_the_check_cover_every_rank(ranks):
    arguments = ["probe", "--port", str(ranks.port), "--ports", str(1 + ranks.has_own_ports)]
    result = CliRunner().invoke(cli.main, arguments, env={"VLLM_HOST_IP": "127.0.0.1"})
    assert (result.exit_code, len(result.output.splitlines())) == (0, 2), result.output
    found = report(ranks.proxy.url, "--admin-key", "admin")
    assert found["ok"], found
    pairs = {(each["prefill"], each["decode"]) for each in found["pairs"]}
    if not ranks.has_own_ports:  # and without a proxy, which would have named the ranks
        assert [e["url"] for e in report("--engine", ranks.server.url)["engines"]] == ranks.urls
    assert pairs == {(*ranks.urls,), (*reversed(ranks.urls),)}

"""The shipped dashboard and alert rules, against a real Prometheus that scrapes real engines."""

import json
import math
import re

import pytest

from tests.support.engines import prose
from tests.support.outside.prometheus import DASHBOARD, prometheus
from tests.support.waiting import until

pytestmark = pytest.mark.engines

SELECTOR = re.compile(r"(?<![\w:])(?:up\b|(?:vllm:|baton_|process_)\w+)(?:\{[^}]*\})?")
STREAMS, TOKENS = 2, 6


@pytest.fixture(scope="module")
def watched(cluster, tmp_path_factory):
    """Prometheus, once it has seen one prompt streamed twice."""
    servers = {"proxy": cluster.proxy, "prefill": cluster.prefill, "decode": cluster.decode}
    with prometheus(tmp_path_factory.mktemp("prometheus"), **servers) as server:
        (began,) = server.values("baton_first_token_seconds_count")
        body = {"prompt": prose("watched", 140), "max_tokens": TOKENS, "ignore_eos": True}
        with cluster.watch():
            for _ in range(STREAMS):
                cluster.proxy.http.post("/v1/completions", json={**body, "stream": True})
        now = server.ask("query", query="time()")["result"][0]
        until(lambda: min(server.values("timestamp(up)")) > now)
        assert server.values("baton_first_token_seconds_count") == [began + STREAMS]
        yield server


def in_grafanas_place(query):
    query = query.replace("$__rate_interval", "5m").replace("$__range", "1h")
    query = query.replace("$namespace", ".*")
    assert "$" not in query
    return query


def assert_selects_series(server, query):
    selectors = SELECTOR.findall(query)
    assert selectors, query
    for selector in selectors:
        assert server.values(selector), f"{selector} matches nothing"


def test_every_panel_draws_numbers_with_the_labels_that_its_legend_names(watched):
    panels = [p for p in json.loads(DASHBOARD.read_text())["panels"] if p["type"] != "row"]
    assert len(panels) > 20
    for panel in panels:
        for target in panel["targets"]:
            query = in_grafanas_place(target["expr"])
            assert_selects_series(watched, query)
            series = watched.ask("query", query=query)["result"]
            assert series, query
            for each in series:
                assert math.isfinite(float(each["value"][1])), query
                assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(each["metric"])


def test_the_panels_show_what_happened(watched):
    panels = {panel["title"]: panel for panel in json.loads(DASHBOARD.read_text())["panels"]}

    def shown(title, index=0):
        return watched.values(in_grafanas_place(panels[title]["targets"][index]["expr"]))

    assert shown("Prefill engines") == shown("Decode engines") == [1]
    assert shown("Server errors") == [0] and not any(shown("Recomputes"))
    assert 0.4 < shown("Prefix cache hits")[0] < 0.5  # one block of the second prompt
    assert shown("Cached share by team") == pytest.approx(shown("Prefix cache hits"))
    assert len(shown("Tokens used")) == 3 and min(shown("Tokens used")) >= STREAMS * TOKENS
    assert shown("KV moved")[0] > 0
    assert shown("Hand-over") < shown("TTFT", 1)


def test_every_alert_reads_real_series_and_is_quiet_on_a_healthy_cluster(watched):
    (group,) = watched.ask("rules")["groups"]
    assert len(group["rules"]) > 10
    for rule in group["rules"]:
        assert (rule["health"], rule["state"]) == ("ok", "inactive"), rule
        assert_selects_series(watched, rule["query"])
        assert watched.values(rule["query"]) == []

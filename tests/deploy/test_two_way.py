"""The chart and the Compose files for engines without fixed roles."""

import functools

import pytest
from click.testing import CliRunner

from baton_deploy import cli
from baton_deploy.commands import engine, serve
from baton_proxy.fleet.discovery.selectors import read_selector
from baton_proxy.fleet.engine import BOTH
from tests.support.deployed.chart import (
    TWO_WAY,
    as_parsed,
    check_promql,
    open_ports,
    refusal,
    render,
)
from tests.support.deployed.compose import CPU, FOLDER, config

COMPOSE = (*CPU, FOLDER / "compose.two-way.yaml")


@functools.cache
def chart():
    scaling = {"prometheusUrl": "http://p:9090", "both": {"maxReplicas": 9}}
    more = {name: {"enabled": True} for name in ("networkPolicy", "lmcache")}
    return render({**TWO_WAY, **more, "autoscaling": scaling})


@pytest.fixture
def parse(monkeypatch):
    calls = []
    for module in (engine, serve):
        monkeypatch.setattr(module, "run", lambda *arguments: calls.append(arguments))

    def parse(arguments, variables):
        result = CliRunner().invoke(cli.main, arguments, env=variables)
        assert result.exit_code == 0, result.output
        return calls.pop()

    return parse


def test_the_charts_proxy_finds_its_engines_and_has_the_targets(tmp_path):
    names = {each["metadata"]["name"] for each in chart().all("Deployment")}
    assert names == {"baton-proxy", "baton-both", "baton-lmcache"}
    settings = as_parsed(chart(), "proxy", serve, tmp_path).settings
    started = as_parsed(chart(), "both", engine, tmp_path)
    assert (settings.first_token_target_ms, settings.token_gap_target_ms) == (2000, 250)
    wanted = {tuple(term.split("=")) for term in read_selector(settings.selector).split(",")}
    assert wanted <= chart().pod("both")["metadata"]["labels"].items()
    assert started.role is BOTH and started.offload.server


def test_engines_reach_each_others_kv_and_nobody_else_does():
    callers = ("both", "proxy", "stranger")
    assert [open_ports(chart(), "both", each) for each in callers] == [
        {5600, 5601},
        {8000, 5600},
        set(),
    ]
    assert open_ports(chart(), "lmcache", "both") == {5555}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"pools": ["prefill"]}, "pools must have both, or else prefill and decode"),
        ({"autoscaling": {"both": {"maxReplicas": 3}}}, "pools lacks both"),
        ({"targets": {"tokenGapMs": "250ms"}}, "/targets/tokenGapMs"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(values, cause):
    assert cause in refusal(values)


@pytest.mark.parametrize(
    ("values", "engines"),
    [("4+0x20", 4), ("4+0x16 6+0x3", 8), ("6+0x16 4+0x3", 4), ("_x17 5+0x3", 5)],
    ids=["steady", "growing", "shrinking", "new"],
)
def test_the_autoscaler_asks_ahead_for_the_time_that_an_engine_takes(tmp_path, values, engines):
    (trigger,) = chart()["ScaledObject", "baton-both"]["spec"]["triggers"]
    name = 'baton_engines_wanted{namespace="baton", pod="baton-proxy-5d-a", role="both"}'
    check_promql(tmp_path, {name: values}, {trigger["metadata"]["query"]: [{"value": engines}]})


@pytest.mark.parametrize("more", [[], [FOLDER / "compose.two-way.rbln.yaml"]], ids=["cpu", "rbln"])
def test_compose_runs_two_such_engines_and_no_pool(parse, more):
    services = config([*COMPOSE, *more], [], BATON_TOKEN_GAP_TARGET_MS="90")["services"]
    proxy = services.pop("proxy")
    (settings,) = parse(proxy["command"], proxy["environment"])
    assert (settings.engine, settings.prefill, settings.decode) == (("http://engine:8000",), (), ())
    assert (settings.first_token_target_ms, settings.token_gap_target_ms) == (None, 90)
    assert {parse(each["command"], each["environment"])[0] for each in services.values()} == {BOTH}
    assert sum(each["scale"] for each in services.values()) == 2
    assert len({str(each.get("devices")) for each in services.values()}) == len(services)

"""The proxy's settings, where both the chart and its user give some."""

import pytest

from baton_deploy.commands import serve
from baton_proxy.server.keys import Keys
from tests.support.deployed.chart import SECRET, TWO_WAY, as_parsed, refusal, render


@pytest.fixture
def settings_of(tmp_path):
    """Returns the settings of a proxy's pod, given the chart's values and the Secret's entries."""

    def start(values, secret=SECRET):
        return as_parsed(render(values), "proxy", serve, tmp_path, secret=secret).settings

    return start


@pytest.mark.parametrize(
    ("named", "entries", "key"),
    [
        ("", {}, ""),
        ("", {"admin-key": "found\n"}, "found"),
        ("admin", {"admin-key": "found"}, "admin"),
    ],
    ids=["none", "by-default", "named"],
)
def test_replicas_get_the_admin_key_if_the_secret_has_one(settings_of, named, entries, key):
    settings = settings_of({"secret": {"adminKeyKey": named}}, SECRET | entries)
    assert (Keys(settings).for_admins(), settings.peer) == (key, ("http://baton-peers:9000",))


def test_a_single_replica_looks_for_its_successor_only_if_it_is_sure_of_a_key(settings_of):
    single = {"proxy": {"replicas": 1}}
    assert not settings_of(single).peer
    assert settings_of(single | {"secret": {"adminKeyKey": "admin"}}).peer


@pytest.mark.parametrize(
    ("own", "peers"),
    [
        ({"flags": ["--peer", "http://own:9000"]}, ("http://own:9000",)),
        ({"env": {"BATON_PEER": "http://own:9000"}}, ("http://own:9000",)),
        ({"config": {"peer": ["http://own:9000"]}}, ("http://own:9000",)),
        ({"config": "--Peer: http://own:9000"}, ("http://own:9000",)),
        ({"env": {"BATON_PEER": ""}}, ()),
    ],
)
def test_an_operators_own_peers_replace_the_charts(settings_of, own, peers):
    assert settings_of({"proxy": own}).peer == peers


@pytest.mark.parametrize(
    "own",
    [
        {"config": {"first-token-target-ms": 700}},
        {"config": "--First_Token_Target_MS: 700"},
        {"env": {"BATON_FIRST_TOKEN_TARGET_MS": 700}},
        {"flags": ["--first-token-target-ms", 700]},
    ],
)
def test_an_operators_own_target_replaces_that_of_the_two_way_values(settings_of, own):
    settings = settings_of(TWO_WAY | {"proxy": own})
    assert (settings.first_token_target_ms, settings.token_gap_target_ms) == (700, 250)


@pytest.mark.parametrize(
    "own", [{"config": {"public-metrics": False}}, {"env": {"BATON_PUBLIC_METRICS": False}}]
)
def test_an_operator_can_put_the_metrics_behind_the_admin_key(settings_of, own):
    assert settings_of({}).public_metrics and not settings_of({"proxy": own}).public_metrics


def test_a_setting_that_agrees_with_the_chart_or_that_it_leaves_alone_is_taken(settings_of):
    own = {"token-gap-target-ms": 90, "service-discovery": True, "selector": "app=more"}
    own["otlp-traces-endpoint"] = "http://own:4317"
    settings = settings_of({"targets": {"tokenGapMs": 90}, "proxy": {"config": own}})
    assert (settings.token_gap_target_ms, settings.service_discovery) == (90, True)
    assert (settings.selector, settings.otlp_traces_endpoint) == (("app=more",), "http://own:4317")


# With these values, the chart passes every setting that it can.
ALL_PASSED = {
    "model": "first",
    "models": {"a": {"model": "a", "pools": ["both"], "targets": {"tokenGapMs": 50}}},
    "targets": {"firstTokenMs": 900, "tokenGapMs": 90},
    "secret": {"adminKeyKey": "admin", "engineKeyKey": "engine"},
    "kvEvents": True,
    "otlpTracesEndpoint": "http://collector:4317",
}


def test_no_setting_that_the_chart_passes_hides_the_operators_own(settings_of):
    passed = settings_of(ALL_PASSED | {"proxy": {"config": {"queue-size": 1}}}).overrides
    assert len(passed) > 15
    for name in passed - {"peer", "public_metrics", "expect_model"}:  # which give way
        key, variable = name.replace("_", "-"), f"BATON_{name.upper()}"
        in_file = refusal(ALL_PASSED | {"proxy": {"config": {f"--{name}": "other"}}})
        assert "proxy.config cannot set" in in_file and f"{key}: " in in_file
        own = {"config": {"queue-size": 1}, "env": {variable: "other"}}
        assert f"proxy.env cannot set {variable}: " in refusal(ALL_PASSED | {"proxy": own})

"""The chart's `models`: what each inherits, and what keeps them apart."""

import json

import pytest

from baton_deploy.commands import engine, serve
from baton_proxy.settings import Targets
from tests.support.deployed.chart import (
    AWKWARD_NAME,
    SEVERAL,
    as_parsed,
    check_promql,
    open_ports,
    refusal,
    render,
)

OFF = {"enabled": False}


@pytest.fixture(scope="module")
def objects():
    return render(SEVERAL)


def served(objects):
    """Each Deployment's model."""
    return {
        deployment["metadata"]["name"]: variable["value"]
        for deployment in objects.all("Deployment")
        for variable in deployment["spec"]["template"]["spec"]["containers"][0].get("env", ())
        if variable["name"] == "BATON_MODEL"
    }


@pytest.mark.parametrize(
    ("values", "deployments"),
    [
        ({"models": {"a": {"model": "A"}, "b": {"model": "B"}}}, {"a-both": "A", "b-both": "B"}),
        ({"model": "A", "models": {"b": {"model": "B"}}}, {"both": "A", "b-both": "B"}),
        ({"model": "A", "models": {"a": {}, "b": {"model": "B"}}}, {"both": "A", "b-both": "B"}),
        (
            {"model": "A", "models": {"a": {"model": "A"}, "b": {"model": "B", **OFF}}},
            {"both": "A"},
        ),
        (
            {"model": "A", "models": {"a": {"model": "A", **OFF}, "b": {"model": "B"}}},
            {"b-both": "B"},
        ),
        (
            {
                "model": "A",
                "models": {"b": {"model": "A", "both": {"vllmFlags": ["--served-model-name=B"]}}},
            },
            {"both": "A", "b-both": "A"},
        ),
    ],
    ids=["only-entries", "one-more", "inherited", "repeated", "retired", "same-weights"],
)
def test_the_top_level_model_runs_if_it_is_given_and_keeps_its_names(values, deployments):
    expected = {f"baton-{name}": model for name, model in deployments.items()}
    assert served(render({"pools": ["both"], **values})) == expected


def test_moving_values_into_the_top_level_models_entry_changes_nothing_of_it():
    own = {"engines": {"vllmFlags": ["--served-model-name", "x"]}, "decode": {"npus": 2}}
    moved = render({"model": "A", "weightsId": "1", "models": {"a": own}})
    assert moved == render({"model": "A", "weightsId": "1", **own})


def test_a_model_inherits_what_it_leaves_out(objects, tmp_path):
    first, chat = (as_parsed(objects, part, engine, tmp_path) for part in ("decode", "chat/both"))
    names = ("SHARED", "CHANGED", "TZ", "HF_HUB_OFFLINE")
    assert [first.env.get(name) for name in names] == ["1", "1", "UTC", None]
    assert [chat.env.get(name) for name in names] == ["1", "2", "Asia/Seoul", "1"]
    assert list(chat.vllm_flags[-4:]) == ["--max-model-len", "2048", "-dp", "2"]
    assert "-dp" not in first.vllm_flags
    assert "--drain-secs=40" in objects.container("chat/both")["args"]

    def weights(part):
        (volume,) = (v for v in objects.pod(part)["spec"]["volumes"] if v["name"] == "weights")
        return volume.keys() - {"name"}

    assert (weights("fast/decode"), weights("chat/both")) == (
        {"persistentVolumeClaim"},
        {"hostPath"},
    )


def test_a_models_own_value_for_all_pools_beats_the_top_levels_for_one(objects):
    least = {
        each["metadata"]["name"]: each["spec"]["minReplicaCount"]
        for each in objects.all("ScaledObject")
    }
    expected = {"decode": 2, "123-decode": 2, "fast-decode": 3, "chat-both": 1}
    assert least == {f"baton-{name}": replicas for name, replicas in expected.items()}


def test_a_weights_id_reaches_the_engine_and_does_not_pass_to_other_weights(objects, tmp_path):
    parts = ("prefill", "decode", "123/decode", "chat/both")
    ids = [as_parsed(objects, p, engine, tmp_path).settings.get("weights_id") for p in parts]
    assert ids == ["first: 1", "first: 1", "numbered", None]


def test_each_model_offloads_as_it_says_and_to_its_own_server(objects, tmp_path):
    def offload(part):
        return as_parsed(objects, part, engine, tmp_path).offload

    assert {part for part in objects.pods() if "lmcache" in part} == {"lmcache", "chat/lmcache"}
    for part, server in (("prefill", "lmcache"), ("chat/both", "chat/lmcache")):
        service = objects["Service", offload(part).server.host]
        assert objects.selected_by({"matchLabels": service["spec"]["selector"]}) == {server}
    assert objects.container("chat/lmcache")["args"][-2:] == ["--offload-gb=1", "--offload-dir=/kv"]
    assert (offload("123/prefill").server, offload("fast/prefill")) == (None, None)


@pytest.mark.parametrize("kind", ["Deployment", "PodDisruptionBudget", "NetworkPolicy"])
def test_each_selector_has_the_pods_of_its_own_object_and_no_others(objects, kind):
    for each in objects.all(kind):
        (part,) = objects.selected_by(each["spec"].get("selector") or each["spec"]["podSelector"])
        assert each["metadata"]["name"] == f"baton-{part.replace('/', '-')}"
    parts = [p for p in objects.pods() if kind != "PodDisruptionBudget" or "lmcache" not in p]
    assert len(objects.all(kind)) == len(parts)


def test_the_pods_of_one_model_cannot_reach_those_of_another(objects):
    parts = objects.pods().keys() - {"proxy"}
    reached = {(a, b) for a in parts for b in parts if open_ports(objects, b, a)}
    assert {a.rpartition("/")[0] == b.rpartition("/")[0] for a, b in reached} == {True}
    assert {("123/decode", "123/prefill"), ("chat/both", "chat/lmcache")} < reached


def test_the_pod_monitor_scrapes_every_port_of_every_model(objects):
    spec = objects["PodMonitor", "baton"]["spec"]
    names = [each["port"] for each in spec["podMetricsEndpoints"]]
    assert objects.selected_by(spec["selector"]) == objects.pods().keys()
    for part in objects.pods().keys() - {"proxy"}:
        ports = {each["name"]: each["containerPort"] for each in objects.container(part)["ports"]}
        scraped = [ports[name] for name in names if name in ports]
        assert scraped == sorted(open_ports(objects, part, "prometheus"))
    assert len(names) == 4


def test_the_proxy_gets_each_models_targets_under_the_name_that_it_serves(objects, tmp_path):
    settings = as_parsed(objects, "proxy", serve, tmp_path).settings
    assert settings.first_token_target_ms == 3000
    assert Targets.by_model(settings) == {
        "org/chat": (3, 0.09),
        AWKWARD_NAME.casefold(): (1000, 0.05),
    }
    assert {"org/first", "org/chat", AWKWARD_NAME} <= set(settings.expect_model)


def test_each_pool_is_scaled_by_its_own_models_series(objects, tmp_path):
    wanted = {
        "baton-decode": ("org/first", "decode", 2),
        "baton-123-decode": ("s3://bucket/numbered", "decode", 3),
        "baton-fast-decode": (AWKWARD_NAME, "decode", 4),
        "baton-chat-both": ("org/chat", "both", 5),
    }
    series, expected = {}, {}
    for name, (model, role, engines) in wanted.items():
        labels = f'namespace="baton", pod="baton-proxy-5d-a", model={json.dumps(model)}'
        series[f'baton_engines_wanted{{{labels}, role="{role}"}}'] = f"{engines}+0x20"
        spec = objects["ScaledObject", name]["spec"]
        assert spec["scaleTargetRef"] == {"name": name}
        expected[spec["triggers"][0]["metadata"]["query"]] = [{"value": engines}]
    check_promql(tmp_path, series, expected)


def test_only_the_model_with_targets_is_scaled_by_them():
    models = {
        "a": {"model": "A", "targets": {"tokenGapMs": 90}},
        "b": {"model": "B", "autoscaling": {"decode": {"targetBusy": 0.5}}},
    }
    objects = render({"models": models, "autoscaling": SEVERAL["autoscaling"]})
    a, b = (
        each["spec"]["triggers"][0]["metadata"]["query"] for each in objects.all("ScaledObject")
    )
    assert "baton_engines_wanted" in a and "baton_engines_wanted" not in b
    assert b.count('model="B"') == 3 and "/ 0.5" in b and b.endswith("/ 8")


def test_the_longest_name_still_makes_an_autoscaler_that_keda_takes():
    values = {"models": {"m" * 49: {"model": "A"}}, "autoscaling": SEVERAL["autoscaling"]}
    (scaled,) = render(values).all("ScaledObject")
    assert len(scaled["spec"]["advanced"]["horizontalPodAutoscalerConfig"]["name"]) <= 63


ALIAS = {"engines": {"vllmFlags": ["--served-model-name", "B", "A"]}}


@pytest.mark.parametrize(
    ("models", "top", "cause"),
    [
        ({"Qwen/Qwen3": {"model": "A"}}, {}, '"Qwen/Qwen3" in models also names Kubernetes'),
        ({"qwen2.5": {"model": "A"}}, {}, "only lower-case letters, digits and dashes"),
        ({"m" * 50: {"model": "A"}}, {}, "has 50 characters, and this release's name leaves room"),
        ({"a": "A"}, {}, "/models/a"),
        ({"a": {}}, {}, "models.a needs a model"),
        ({"a": {"model": "A", "replicas": 2}}, {}, "'replicas' not allowed"),
        ({"a": {"model": "A", "proxy": {}}}, {}, "'proxy' not allowed"),
        ({"a": {"model": "A", "lmcache": {"disk": {"size": 1}}}}, {}, "'size' not allowed"),
        ({"a": {"model": "A", "decode": {"npus": "two"}}}, {}, "/models/a/decode/npus"),
        ({"a": {"model": "A"}, "b": {"model": "a/"}}, {}, 'models.b both serve the name "a"'),
        ({"a": {"model": "A", **OFF}}, {}, "no entry of models is enabled"),
        ({"b": {"model": "B", **ALIAS}}, {"model": "A"}, "top-level model and models.b both serve"),
        ({"b": {"model": "C"}}, {"model": "D", **ALIAS}, 'both serve the name "B"'),
        ({"a": {}, "b": {}}, {"model": "A"}, "both stand for the top-level model"),
        ({"a": {"model": "A", "pools": ["decode"]}}, {}, "in models.a, pools must have both"),
        (
            {"a": {"model": "A", "decode": {"vllmFlags": ["--port=1"]}}},
            {},
            "in models.a, the decode pool's vllmFlags cannot set --port",
        ),
        (
            {"a": {"model": "A", "autoscaling": {"both": {"maxReplicas": 2}}}},
            {},
            "in models.a, autoscaling.both has maxReplicas, but pools lacks both",
        ),
        (
            {"b": {"model": "B"}},
            {"model": "A", "engines": {"env": {"BATON_WEIGHTS_ID": "v1"}}},
            'have the same weights id, "v1"',
        ),
        ({"a": {"model": "A"}}, {"weightsId": "v1"}, "move it into an entry of models"),
        ({"typo": OFF}, {"model": "A"}, "models.typo is disabled and names no model"),
        ({}, {"model": ""}, "/model"),
    ],
)
def test_a_bad_model_is_refused_with_its_cause(models, top, cause):
    assert cause in refusal({"models": models, **top})

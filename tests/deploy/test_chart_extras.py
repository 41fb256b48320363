"""What the chart adds on request: NIXL and its network device, a route, and the usual values."""

import pytest

from baton_deploy.commands import engine
from tests.support.deployed.chart import (
    AWKWARD,
    REFERENCE,
    SEVERAL,
    as_parsed,
    open_ports,
    refusal,
    render,
)

EPHEMERAL = {*range(32768, 61000)}
NIXL = {"connector": "nixl"}


@pytest.fixture(scope="module")
def objects():
    return render(SEVERAL)


def test_each_models_engines_get_its_connector(objects, tmp_path):
    parts = ("decode", "fast/prefill", "fast/decode")
    started = [as_parsed(objects, part, engine, tmp_path) for part in parts]
    assert [each.connector for each in started] == ["baton", "nixl", "nixl"]
    assert {each.settings["port"] for each in started} == {5600}


def test_nixls_ports_are_open_between_its_engines_and_their_http_ports_are_not(objects):
    http = {8000, 8001, 8002}
    for caller in ("fast/prefill", "fast/decode"):
        assert open_ports(objects, "fast/prefill", caller) == {5600} | EPHEMERAL
        assert open_ports(objects, "fast/decode", caller) == {5600, 5601, 5602} | EPHEMERAL
    assert open_ports(objects, "fast/decode", "proxy") == {5557, 5558, 5559} | http
    assert open_ports(objects, "fast/decode", "prometheus") == http
    assert not open_ports(objects, "fast/decode", "stranger")


def test_an_engine_claims_its_network_device_and_may_lock_memory(objects):
    pod, container = objects.pod("fast/decode"), objects.container("fast/decode")
    assert pod["metadata"]["annotations"] == {"k8s.v1.cni.cncf.io/networks": "networks/roce"}
    assert pod["spec"]["resourceClaims"] == [{"name": "nic", "resourceClaimTemplateName": "nic"}]
    assert container["resources"]["claims"] == [{"name": "nic"}]
    assert container["resources"]["limits"] == {"rdma/hca": 1}
    rules = {"allowPrivilegeEscalation": False}
    assert container["securityContext"] == rules | {"capabilities": {"add": ["IPC_LOCK"]}}
    assert objects.container("decode")["securityContext"] == rules


def test_a_network_device_adds_to_what_the_operator_asks_for():
    rules = {"capabilities": {"add": ["SYS_NICE"], "drop": ["ALL"]}, "runAsNonRoot": False}
    engines = {"npus": 1, "nicResource": "rdma/hca", "securityContext": rules}
    engines["resources"] = {"limits": {"rdma/hca": 2}}
    objects = render({"engines": engines, "decode": {"nicLocksMemory": False}})
    prefill, decode = (objects.container(role) for role in ("prefill", "decode"))
    assert prefill["resources"]["limits"] == {"rdma/hca": 2, "rebellions.ai/npu": 1}
    assert prefill["securityContext"] == decode["securityContext"] | {
        "capabilities": {"add": ["SYS_NICE", "IPC_LOCK"], "drop": ["ALL"]}
    }
    assert decode["securityContext"].items() >= rules.items()


def test_one_claim_for_npus_and_network_is_made_once():
    container = render(REFERENCE).container("decode")
    assert container["resources"]["claims"] == [{"name": "npus"}]
    assert container["resources"]["limits"].keys() == {"cpu", "memory"}


def test_the_route_leads_to_the_clients_port_and_cuts_no_stream():
    def rule(**more):
        objects = render({"service": {"port": 80}, "httpRoute": SEVERAL["httpRoute"] | more})
        (found,) = objects["HTTPRoute", "baton"]["spec"]["rules"]
        (port,) = objects["Service", "baton"]["spec"]["ports"]
        assert found["backendRefs"] == [{"name": "baton", "port": port["port"]}]
        return found

    assert rule()["timeouts"] == rule(timeout=None)["timeouts"] == {"request": "0s"}
    assert rule(timeout="1h30m")["timeouts"] == {"request": "1h30m"}
    assert "timeouts" not in rule(timeout="")


def test_common_labels_are_on_every_object_and_pod_and_in_no_selector(objects):
    for each in (*objects.values(), *objects.pods().values()):
        labels, is_own = each["metadata"]["labels"], each["metadata"].get("name") == "notes"
        assert (labels["example.com/team"], labels["tier"]) == ("1", "own" if is_own else "true")
    plain = render(SEVERAL | {"commonLabels": {}})
    for key, each in objects.items():
        if key[0] == "Deployment":
            assert each["spec"]["selector"] == plain[key]["spec"]["selector"]
        else:
            assert each.get("spec") == plain[key].get("spec")


def test_pods_get_their_account_runtime_and_init_containers(objects):
    names = ("serviceAccountName", "runtimeClassName", "automountServiceAccountToken")
    engines, proxy = (objects.pod(part)["spec"] for part in ("chat/both", "proxy"))
    assert [engines.get(name) for name in names] == ["engines", "rbln", False]
    assert [proxy.get(name) for name in names] == ["baton-proxy", "gvisor", None]
    assert objects.pod("lmcache")["spec"]["runtimeClassName"] == "rbln"
    assert engines["initContainers"] == proxy["initContainers"]
    assert engines["initContainers"] == SEVERAL["engines"]["initContainers"]


def test_extra_objects_keep_their_text(objects):
    assert objects["ConfigMap", "notes"]["data"] == {"note": f"{AWKWARD}\n---\nkind: Pod"}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"engines": {"connector": "mooncake"}}, "/engines/connector"),
        ({"decode": NIXL}, "prefill pool's connector is baton and the decode pool's is nixl"),
        ({"engines": NIXL, "lmcache": {"enabled": True}}, "set lmcache.enabled to false"),
        (
            {"engines": NIXL, "prefill": {"env": {"BATON_OFFLOAD_SERVER": "a:1"}}},
            "leave out BATON_OFFLOAD_SERVER",
        ),
        ({"engines": NIXL, "weightsId": "v1"}, "nixl, which takes no weightsId"),
        ({"engines": NIXL | {"env": {"VLLM_NIXL_SIDE_CHANNEL_PORT": 1}}}, "expects 5600"),
        ({"engines": {"env": {"BATON_CONNECTOR": "nixl"}}}, "set engines.connector"),
        ({"weightsId": "a", "decode": {"env": {"BATON_WEIGHTS_ID": "b"}}}, "weightsId is set too"),
        (
            {
                "engines": {
                    "nicNetwork": "a",
                    "podAnnotations": {"k8s.v1.cni.cncf.io/networks": "b"},
                }
            },
            "name all networks in one of them",
        ),
        ({"decode": {"vllmFlags": ["-dp", "four"]}}, 'give "four" as a parallel size'),
        ({"decode": {"vllmFlags": ["-tp=0"]}}, 'give "0" as a parallel size'),
        ({"decode": {"vllmFlags": ["-dpm"]}}, "vLLM needs at least 2 in the pod"),
        ({"decode": {"vllmFlags": ["-dpm", "-dpl=4"]}}, "--data-parallel-size of 1 and 4 in"),
        ({"decode": {"npus": 2, "vllmFlags": ["-dp=8", "-dpl=4"]}}, "4 ranks, and its npus is 2"),
        ({"kvEvents": True, "decode": {"vllmFlags": ["-dp=44"]}}, "the connector's port 5600"),
        ({"httpRoute": {"enabled": True}}, "needs httpRoute.parentRefs"),
        ({"httpRoute": {"timeout": "1 hour"}}, "/httpRoute/timeout"),
        ({"httpRoute": {"hostnames": ["https://a.example"]}}, "/httpRoute/hostnames/0"),
        ({"commonLabels": {"app.kubernetes.io/name": "a"}}, "which the chart sets itself"),
        ({"commonLabels": {"team": "two words"}}, "/commonLabels/team"),
        ({"extraObjects": [{"kind": "Pod"}]}, "/extraObjects/0"),
        ({"engines": {"initContainers": [{"name": "a"}]}}, "missing property 'image'"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(values, cause):
    assert cause in refusal(values)

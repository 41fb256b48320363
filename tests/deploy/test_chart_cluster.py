"""The chart and the overlays on a real API server. The tests play the kubelet."""

import base64
import contextlib
import copy
import json
import re
import subprocess
import time
from urllib.parse import urlsplit

import pytest

from baton_deploy.commands import serve
from baton_proxy.fleet.discovery.selectors import read_selector
from tests.support.deployed.chart import (
    CHART,
    OVERLAYS,
    REFERENCE,
    SEVERAL,
    TWO_WAY,
    VALUES,
    Objects,
    as_parsed,
    as_started,
    examples_in,
    render,
    tool,
)
from tests.support.engines import ROOT
from tests.support.outside.gateway import http_route_definition
from tests.support.outside.kubernetes import ApiServer, Release
from tests.support.outside.programs import program
from tests.support.waiting import until

STRICT = ("--server-side", "--validate=strict", "--dry-run=server", "--warnings-as-errors")
# An upgrade from this commit's chart, which took one model, must restart no engine.
EARLIER = "0b3ff17"

# The fields of the two operators' resources that the chart uses, with their types.
CUSTOM = {
    ("monitoring.coreos.com", "v1", "PodMonitor"): {
        "selector": {
            "matchLabels": dict,
            "matchExpressions": [{"key": str, "operator": str, "values": [str]}],
        },
        "podMetricsEndpoints": [
            {
                **dict.fromkeys(("port", "path", "interval"), str),
                "honorLabels": bool,
                "relabelings": [{"action": str, "sourceLabels": [str], "targetLabel": str}],
            }
        ],
    },
    ("keda.sh", "v1alpha1", "ScaledObject"): {
        "scaleTargetRef": {"name": str},
        "minReplicaCount": int,
        "maxReplicaCount": int,
        "advanced": {
            "horizontalPodAutoscalerConfig": {
                "name": str,
                "behavior": {
                    "scaleDown": {
                        "stabilizationWindowSeconds": int,
                        "policies": [{"type": str, "value": int, "periodSeconds": int}],
                    }
                },
            }
        },
        "triggers": [
            {"type": str, "metricType": str, "metadata": dict, "authenticationRef": {"name": str}}
        ],
    },
}


def schema(shape):
    if isinstance(shape, dict):
        return {"type": "object", "properties": {key: schema(shape[key]) for key in shape}}
    if isinstance(shape, list):
        return {"type": "array", "items": schema(shape[0])}
    if shape is dict:
        return {"type": "object", "additionalProperties": schema(str)}
    return {"type": {str: "string", int: "integer", bool: "boolean"}[shape]}


def stand_in(group, version, kind, spec):
    plural = f"{kind.lower()}s"
    served = {"name": version, "served": True, "storage": True}
    served["schema"] = {"openAPIV3Schema": schema({"spec": spec})}
    names = {"kind": kind, "plural": plural}
    return {
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": [served]},
    }


def define(server, definition):
    server.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    spec = definition["spec"]
    path = f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}"
    until(lambda: server.http.get(path).is_success)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    with ApiServer(folder) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        server.start()
        for name, spec in CUSTOM.items():
            define(server, stand_in(*name, spec))
        define(server, http_route_definition())
        yield server


@pytest.fixture
def release(server):
    return Release(server)


@pytest.mark.parametrize("values", [*VALUES, "several", "reference"])
def test_the_chart_passes_strict_validation(release, values):
    # The longest name that Helm allows, and one that YAML would read as false.
    name = {"everything": "a" * 53, "several": "a" * 53, "otherwise": "n"}.get(values, "baton")
    longest = {"m" * 16: {"model": "long"}}  # that such a release leaves room for
    more = {"several": SEVERAL | {"models": SEVERAL["models"] | longest}, "reference": REFERENCE}
    objects = render((VALUES | more)[values], release=name, namespace=release.namespace)
    result = release.tool("kubectl", "apply", *STRICT, "-f", "-", given=objects.text)
    assert result.returncode == 0, result.stderr
    assert len(result.stdout.splitlines()) == len(objects)


def test_strict_validation_refuses_a_misspelt_field(release):
    text = render(VALUES["everything"], namespace=release.namespace).text
    text = text.replace("preStop", "prestop").replace("honorLabels", "honourLabels")
    result = release.tool("kubectl", "apply", *STRICT, "-f", "-", given=text)
    assert ("prestop" in result.stderr, "honourLabels" in result.stderr) == (True, True)


@pytest.mark.parametrize(
    ("written", "spoilt", "field"),
    [
        ('request: "0s"', 'request: "0"', "timeouts.request"),
        ("timeouts:", "timeout:", "timeout"),
        ("PathPrefix", "Prefix", "path.type"),
        ("sectionName:", "section:", "section"),
    ],
)
def test_the_gateways_definition_refuses_a_spoilt_route(release, written, spoilt, field):
    text = render({"httpRoute": SEVERAL["httpRoute"]}, namespace=release.namespace).text
    result = release.tool("kubectl", "apply", *STRICT, "-f-", given=text.replace(written, spoilt))
    assert result.returncode != 0 and field in result.stderr


def test_the_reference_walkthrough_installs(server, release, tmp_path):
    files = [CHART / "values-reference.yaml"]
    for name, text in examples_in("reference-deployment.md").items():
        files.append(tmp_path / name)
        files[-1].write_text(text)
    result = release.tool(
        "helm", "install", "baton", CHART, *(f"--values={each}" for each in files)
    )
    assert result.returncode == 0, result.stderr
    release.objects = Objects(release.tool("helm", "get", "manifest", "baton"))
    assert release.objects.all("HTTPRoute")
    templates = f"/apis/resource.k8s.io/v1/namespaces/{release.namespace}/resourceclaimtemplates"
    for role in ("prefill", "decode"):
        pod = server.call("GET", release.add_pod(role, "10.1.0.1"))
        (claim,) = pod["spec"]["resourceClaims"]
        template = server.call("GET", f"{templates}/{claim['resourceClaimTemplateName']}")
        requests = template["spec"]["spec"]["devices"]["requests"]
        assert [each["exactly"]["count"] for each in requests] == [4, 1]


def test_the_proxys_selectors_find_the_engines_of_every_model_and_nothing_else(
    server, release, tmp_path
):
    for name in ("rbln", "gvisor"):
        body = {"metadata": {"name": name}, "handler": name}
        server.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", body)
    notes = release.install(SEVERAL)
    pods = release.objects.pods()
    for label in ("name", "instance"):
        pods[f"stranger/{label}"] = stranger = copy.deepcopy(pods["fast/decode"])
        stranger["metadata"]["labels"][f"app.kubernetes.io/{label}"] = "another"
    for part, pod in pods.items():
        pod["metadata"]["name"] = part.replace("/", ".")
        server.call("POST", f"{release.path}/pods?fieldValidation=Strict", pod)

    def found(selector):
        query = {"labelSelector": read_selector(selector)}
        items = server.http.get(f"{release.path}/pods", params=query).json()["items"]
        return {each["metadata"]["name"].replace(".", "/") for each in items}

    settings = as_parsed(release.objects, "proxy", serve, tmp_path).settings
    assert found(settings.selector) == {"chat/both"}
    assert found(settings.prefill_selector) == {"prefill", "fast/prefill", "123/prefill"}
    assert found(settings.decode_selector) == {"decode", "fast/decode", "123/decode"}
    assert len(re.findall(r"deploy/baton-(\w+-)?(prefill|decode|both)", notes)) == 7


@pytest.fixture(scope="module")
def earlier_chart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    command = ["git", "-C", ROOT, "archive", f"{EARLIER}:deploy/helm/baton"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {EARLIER}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.mark.parametrize(
    ("name", "reuses"),
    [("default", True), ("everything", True), ("otherwise", False), ("two-way", False)],
)
def test_neither_an_upgrade_nor_another_model_restarts_an_engine(
    server, release, earlier_chart, name, reuses
):
    def upgrade(chart, values, *flags):
        command = ["upgrade", "--install", "baton", chart, "--values", "-", *flags]
        result = release.tool("helm", *command, given=json.dumps(values))
        assert result.returncode == 0, result.stderr
        path = f"/apis/apps/v1/namespaces/{release.namespace}/deployments"
        found = {each["metadata"]["name"]: each for each in server.call("GET", path)["items"]}
        del found["baton-proxy"]
        for each in found.values():
            del each["spec"]["replicas"]  # a scaled pool's is set by its first upgrade
        return {name: (each["metadata"]["uid"], each["spec"]) for name, each in found.items()}

    def change(more):
        return upgrade(CHART, more, "--reuse-values") if reuses else upgrade(CHART, values | more)

    values = (VALUES | {"two-way": VALUES["rbln"] | TWO_WAY})[name]
    before = upgrade(earlier_chart, values)
    assert before and change({}) == before
    if not reuses:  # a model that is only the chart's default would make way for the others
        values = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"} | values
    second = {"model": "org/second", "pools": ["both"], "lmcache": {"enabled": False}}
    after = change({"models": {"second": second}})
    assert after.pop("baton-second-both") and after == before
    entries = {"first": {"targets": {"tokenGapMs": 90}}, "second": second | {"enabled": False}}
    assert change({"models": entries}) == before


def test_the_overlays_pass_strict_validation(server, release):
    server.call("POST", "/api/v1/namespaces", {"metadata": {"name": "baton"}})
    for overlay in ("cpu", "rbln"):
        result = release.tool("kubectl", "apply", *STRICT, "-n", "baton", "-k", OVERLAYS / overlay)
        assert result.returncode == 0, result.stderr
        assert result.stdout.count("deployment.apps/") == 3


def test_the_proxy_is_restricted_and_engines_need_more_only_for_a_host_path(server, release):
    def admits(level, values, component):
        labels = {"pod-security.kubernetes.io/enforce": level}
        server.call("PATCH", release.path, {"metadata": {"labels": labels}})
        pod = {"metadata": {"name": "pod"}, "spec": render(values).pod(component)["spec"]}
        path = f"{release.path}/pods?dryRun=All&fieldValidation=Strict"
        return lambda: server.http.post(path, json=pod).is_success

    until(admits("baseline", {}, "decode"))
    on_the_host = admits("baseline", VALUES["rbln"], "decode")
    until(lambda: not on_the_host())  # so the level is in force
    unrestricted = admits("restricted", {}, "decode")
    until(lambda: not unrestricted())
    assert admits("restricted", {}, "proxy")()


def test_an_upgrade_leaves_the_secret_and_unchanged_pods_alone(server, release):
    notes = release.install({})
    assert re.findall(r"--from-literal=(.*?)=", notes) == ["kv-secret", "api-key", "admin-key"]
    secret = {"metadata": {"name": "baton"}, "stringData": {"kv-secret": "a", "api-key": "b"}}
    secret = server.call("POST", f"{release.path}/secrets", secret)
    release.install({"proxy": {"flags": ["--queue-size", 5]}, "podMonitor": {"enabled": True}})
    assert server.call("GET", f"{release.path}/secrets/baton") == secret
    items = server.call("GET", f"/apis/apps/v1/namespaces/{release.namespace}/deployments")["items"]
    generations = {each["metadata"]["name"]: each["metadata"]["generation"] for each in items}
    assert generations == {"baton-proxy": 2, "baton-prefill": 1, "baton-decode": 1}


def test_the_notes_say_what_replicas_lose_without_an_admin_key_and_add_one(server, release):
    secret = {"metadata": {"name": "baton"}, "stringData": {"kv-secret": "a", "api-key": "b"}}
    server.call("POST", f"{release.path}/secrets", secret)
    assert "decides alone" not in release.install({"proxy": {"replicas": 1}})
    assert "decides alone" not in release.install({"secret": {"adminKeyKey": "admin-key"}})
    notes = release.install({"proxy": {"replicas": 3}})
    assert "decides alone" in notes and "3 times its limit" in notes
    for line in re.findall(r"^  kubectl (.* (?:patch|restart) .*)", notes, re.M):
        words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line}"], text=True)
        result = release.tool("kubectl", *words.splitlines())
        assert result.returncode == 0, result.stderr
    entries = server.call("GET", f"{release.path}/secrets/baton")["data"]
    lengths = {name: len(base64.b64decode(value)) for name, value in entries.items()}
    assert lengths == {"kv-secret": 1, "api-key": 1, "admin-key": 64}
    assert deployment(server, release, "baton-proxy")["spec"]["template"]["metadata"]["annotations"]


@contextlib.contextmanager
def endpoint_controller(server, folder):
    kubeconfig = folder / "kubeconfig.json"
    kubeconfig.write_text(server.kubeconfig(server.port, {"token": "root"}, "default"))
    command = [program("kube-controller-manager"), f"--kubeconfig={kubeconfig}", "--secure-port=0"]
    with subprocess.Popen([*command, "--controllers=endpointslice", "--leader-elect=false"]) as run:
        try:
            yield
        finally:
            run.kill()


def test_the_peers_name_has_proxies_that_are_starting_or_stopping(server, tmp_path):
    """Under the controller whose EndpointSlices the cluster's DNS answers from."""
    release = Release(server, "a" * 53)
    release.install({})
    peer = urlsplit(as_started(release.objects.pod("proxy"), tmp_path).env["BATON_PEER"])
    server.call("POST", "/api/v1/nodes", {"metadata": {"name": "node"}})
    _, starting, stopping = (release.add_pod("proxy", f"10.1.0.{n}") for n in (1, 2, 3))
    release.add_pod("decode", "10.1.0.4")
    unready = [{"type": "Ready", "status": "False"}]
    server.call("PATCH", f"{starting}/status", {"status": {"conditions": unready}})
    server.call("DELETE", stopping)

    def published(service):
        path = f"/apis/discovery.k8s.io/v1/namespaces/{release.namespace}/endpointslices"
        slices = server.call("GET", f"{path}?labelSelector=kubernetes.io/service-name={service}")
        return {
            (endpoint["addresses"][0], port["port"])
            for each in slices["items"]
            for endpoint in each["endpoints"] or ()
            for port in each["ports"]
            if endpoint["conditions"]["ready"]
        }

    with endpoint_controller(server, tmp_path):
        assert until(lambda: published(peer.hostname), 120) == {
            (f"10.1.0.{n}", peer.port) for n in (1, 2, 3)
        }
        clients = peer.hostname.removesuffix("-peers")
        assert until(lambda: published(clients)) == {("10.1.0.1", 8000)}


def test_the_proxys_account_may_do_nothing_else(release):
    release.install({})
    as_proxy = {"KUBECONFIG": str(release.proxy_kubeconfig())}

    def rights(*flags):
        return set(
            tool("kubectl", "auth", "can-i", "--list", *flags, **as_proxy).stdout.split("\n")
        )

    def words(lines):
        return {" ".join(line.split()) for line in lines}

    assert words(rights()) - words(rights("-n", "default")) == {"pods [] [] [list watch]"}


def deployment(server, release, name):
    return server.call("GET", f"/apis/apps/v1/namespaces/{release.namespace}/deployments/{name}")


def test_turning_autoscaling_on_keeps_a_pools_engines(server, release):
    scaling = {"prometheusUrl": "http://p:9090", "decode": {"maxReplicas": 8}}
    release.install({"decode": {"replicas": 3}})
    release.install({"autoscaling": scaling})
    assert deployment(server, release, "baton-decode")["spec"]["replicas"] == 3
    assert release.tool("kubectl", "scale", "deploy/baton-decode", "--replicas=6").returncode == 0
    release.install({"autoscaling": scaling, "drainSecs": 60})
    assert deployment(server, release, "baton-decode")["spec"]["replicas"] == 6


def test_two_engines_on_npus_roll_one_at_a_time(server, release):
    """Under Kubernetes' own controllers. A pod of these is gone as soon as it is deleted."""
    values = VALUES["rbln"] | TWO_WAY
    path = f"{release.path}/pods"

    def pods():
        query = "labelSelector=app.kubernetes.io/component=both"
        return {each["metadata"]["name"] for each in server.call("GET", f"{path}?{query}")["items"]}

    def make_ready(name, since):
        conditions = [{"type": "Ready", "status": "True", "lastTransitionTime": since}]
        server.call("PATCH", f"{path}/{name}/status", {"status": {"conditions": conditions}})

    assert "an upgrade is\nan outage" in release.install(VALUES["rbln"])
    assert "outage" not in release.install(values)
    with contextlib.closing(release.controllers()):
        old = until(lambda: len(found := pods()) == 2 and found, 120)
        for name in old:
            make_ready(name, "2020-01-01T00:00:00Z")
        until(
            lambda: (
                deployment(server, release, "baton-both")["status"].get("availableReplicas") == 2
            )
        )
        release.install(values | {"drainSecs": 60})
        (new,) = until(lambda: pods() - old)
        make_ready(new, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()))
        time.sleep(2)  # for which the proxies may not have taken it in
        assert (len(pods() & old), len(pods())) == (1, 2)
        make_ready(new, "2020-01-01T00:00:00Z")
        until(lambda: not pods() & old and len(pods()) == 2, 120)

"""The Helm chart and the overlays, rendered, and their containers as a kubelet would start them."""

import inspect
import json
import os
import re
import subprocess
import textwrap
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import yaml
from click.testing import CliRunner

from baton_connector.wire.signing import SECRET_FILE_VARIABLE
from baton_deploy import cli
from tests.support.engines import ROOT
from tests.support.outside.programs import program

CHART = ROOT / "deploy/helm/baton"
OVERLAYS = ROOT / "deploy/kubernetes/overlays"
TWO_WAY = yaml.safe_load((CHART / "values-two-way.yaml").read_text())
REFERENCE = yaml.safe_load((CHART / "values-reference.yaml").read_text())
RBLN = yaml.safe_load((CHART / "values-rbln.yaml").read_text())
SECRET = {"kv-secret": "kv", "api-key": "client", "admin": "admin", "engine": "engine"}
AWKWARD = "a: \"b\" #c 'd' $(VLLM_HOST_IP) $$ {{ .e }} \\ é\n- f"
AWKWARD_NAME = f"{AWKWARD.splitlines()[0]} g=1,2"

_NEAR = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"team": "1"}}}
_PLACE = {
    "nodeSelector": {"npu": "true"},
    "tolerations": [{"key": "npu", "operator": "Exists"}],
    "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [_NEAR]}},
    "priorityClassName": "high",
    "podLabels": {"team": "1"},
    "podAnnotations": {"note": AWKWARD},
}
_POD = {
    **_PLACE,
    "env": {"NOTE": AWKWARD, "COUNT": 1000000, "POD": {"fieldRef": {"fieldPath": "status.podIP"}}},
    "envFrom": [{"configMapRef": {"name": "more"}}],
    "topologySpreadConstraints": [{**_NEAR, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}],
    "volumes": [{"name": "more", "emptyDir": {}}],
    "volumeMounts": [{"name": "more", "mountPath": "/more"}],
}
EVERYTHING = {
    "model": "/models/a model",
    "secret": {"name": "123", "adminKeyKey": "admin", "engineKeyKey": "engine"},
    "drainSecs": 600,
    "timeZone": "Asia/Seoul",
    "weights": {"claim": "weights", "readOnly": True},
    "compileCache": {"hostPath": "/var/cache/a: b"},
    "kvEvents": True,
    "otlpTracesEndpoint": "http://127.0.0.1:4317",
    "imagePullSecrets": ["registry"],
    "engines": {**_POD, "npus": 1, "vllmFlags": ["--max-model-len", 1000000, "-tp", 1]},
    "prefill": {
        "replicas": 2,
        "npus": 4,
        "npuResource": "rebellions.ai/ATOM",
        "vllmFlags": ["--tensor_parallel_size=2", "-dp", 2, "--chat-template", AWKWARD],
        "env": {"BATON_LEASE_SECS": 45.5},
        "maxUnavailable": "25%",
    },
    "decode": {"npuClaimTemplate": "npus", "nodeSelector": {}, "tolerations": []},
    "proxy": {
        **_POD,
        "flags": ["--policy", "round_robin", "--max-payload-size", 100000000],
        "config": {"teams": {"default": {"tokens-per-minute": 2000000}}},
        "configSecret": "teams",
    },
    "service": {"type": "LoadBalancer", "port": 80, "annotations": {"note": AWKWARD}},
    "lmcache": {**_PLACE, "enabled": True, "memoryGb": 0.5, "disk": {"claim": "kv", "gb": 100}},
    "networkPolicy": {"clients": [{"podSelector": {"matchLabels": {"app": "client"}}}]},
    "ingress": {
        "enabled": True,
        "className": "nginx",
        "host": "*.example.com",
        "tlsSecret": "tls",
        "annotations": {"note": AWKWARD},
    },
    "podMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "autoscaling": {
        "prometheusUrl": "http://prometheus.monitoring:9090",
        "authenticationRef": "prometheus",
        "prefill": {"maxReplicas": 4},
        "decode": {"maxReplicas": 8},
    },
}
# The other side of each choice that EVERYTHING makes.
OTHERWISE = {
    "secret": {"apiKeyKey": "", "hubTokenKey": ""},
    "drainSecs": 1,
    "otlpTracesEndpoint": "http://127.0.0.1:4318/v1/traces",
    "weights": {"hostPath": "/data/models"},
    "compileCache": {"claim": "compiled"},
    "engines": {"startupSecs": 60, "hungSecs": 30},
    "proxy": {"host": "::"},
    "lmcache": {"enabled": True, "shared": False, "disk": {"hostPath": "/data/kv"}},
    "networkPolicy": {"monitoring": []},
}
VALUES = {"default": {}, "rbln": RBLN, "everything": EVERYTHING, "otherwise": OTHERWISE}

_INIT = {"name": "prepare", "image": "busybox", "args": ["echo", AWKWARD]}
_ROUTE = {
    "enabled": True,
    "parentRefs": [{"name": "public", "namespace": "gateways", "sectionName": "https"}],
    "hostnames": ["*.example.com", "example.com"],
    "annotations": {"note": AWKWARD},
}
# The top-level model, and three that differ from it in all that a model can.
SEVERAL = {
    "model": "org/first",
    "weightsId": "first: 1",
    "kvEvents": True,
    "commonLabels": {"example.com/team": "1", "tier": "true"},
    "targets": {"firstTokenMs": 3000},
    "weights": {"claim": "weights"},
    "engines": {
        "vllmFlags": ["--max-model-len", 2048],
        "env": {"SHARED": 1, "CHANGED": 1},
        "serviceAccountName": "engines",
        "runtimeClassName": "rbln",
        "initContainers": [_INIT],
    },
    "decode": {"replicas": 2},
    "proxy": {"runtimeClassName": "gvisor", "initContainers": [_INIT]},
    "lmcache": {"enabled": True, "memoryGb": 1, "runtimeClassName": "rbln"},
    "autoscaling": {"prometheusUrl": "http://p:9090", "decode": {"maxReplicas": 8}},
    "podMonitor": {"enabled": True},
    "httpRoute": _ROUTE,
    "extraObjects": [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "engines"}},
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "notes", "labels": {"tier": "own"}},
            "data": {"note": f"{AWKWARD}\n---\nkind: Pod"},
        },
    ],
    "models": {
        "chat": {
            "model": "org/chat/",
            "pools": ["both"],
            "targets": {"tokenGapMs": 90},
            "weights": {"hostPath": "/data", "readOnly": True},
            "drainSecs": 40,
            "timeZone": "Asia/Seoul",
            "both": {"vllmFlags": ["-dp", 2], "env": {"CHANGED": 2}},
            "lmcache": {"disk": {"claim": "kv"}},
            "autoscaling": {"both": {"maxReplicas": 5}},
        },
        "fast": {
            "model": "org/fast",
            "targets": {"firstTokenMs": 1000000, "tokenGapMs": 50},
            "engines": {
                "connector": "nixl",
                "replicas": 3,
                "vllmFlags": ["--served_model_name", AWKWARD_NAME, "alias"],
                "nicResource": "rdma/hca",
                "nicNetwork": "networks/roce",
            },
            "decode": {"vllmFlags": ["-dp=3", "-dpm"], "nicClaimTemplate": "nic"},
            "lmcache": {"enabled": False},
        },
        "123": {
            "model": "s3://bucket/numbered",
            "weightsId": "numbered",
            "lmcache": {"shared": False},
            "autoscaling": {"decode": {"targetBusy": 0.5}},
        },
    },
}


def tool(name, *arguments, given="", **variables):
    command = [program(name), *map(str, arguments)]
    environment = {**os.environ, "KUBECONFIG": os.devnull, **variables}
    return subprocess.run(command, input=given, env=environment, capture_output=True, text=True)


def template(values, release="baton", namespace="baton", chart=CHART):
    flags = ["--namespace", namespace, "--values", "-"]
    return tool("helm", "template", release, chart, *flags, given=json.dumps(values))


def render(values, **names):
    return Objects(template(values, **names))


class Objects(dict):
    """By kind and name."""

    def __init__(self, result):
        assert result.returncode == 0, result.stderr
        self.text = result.stdout
        for each in filter(None, yaml.safe_load_all(self.text)):
            self[each["kind"], each["metadata"]["name"]] = each

    def all(self, kind):
        return [each for each in self.values() if each["kind"] == kind]

    def pods(self):
        """By component, or as `model/component` for an entry of `models`."""
        found = {}
        for deployment in self.all("Deployment"):
            labels = (pod := deployment["spec"]["template"])["metadata"]["labels"]
            words = (labels.get("baton/model"), labels["app.kubernetes.io/component"])
            found["/".join(filter(None, words))] = pod
        assert len(found) == len(self.all("Deployment"))
        return found

    def pod(self, part):
        return self.pods()[part]

    def container(self, part):
        (container,) = self.pod(part)["spec"]["containers"]
        return container

    def selected_by(self, selector):
        """The parts whose pods a label selector matches."""

        def matches(labels):
            terms = selector.get("matchExpressions", ())
            assert {term["operator"] for term in terms} <= {"In"}
            is_in = all(labels.get(term["key"]) in term["values"] for term in terms)
            return is_in and selector["matchLabels"].items() <= labels.items()

        return {part for part, pod in self.pods().items() if matches(pod["metadata"]["labels"])}


def examples_in(page):
    """The YAML files of a page of the manual, by the name in their first line."""
    text = (ROOT / "docs" / page).read_text()
    found = re.findall(r"```yaml\n *# (\S+)\n(.*?) *```", text, re.S)
    return {name: textwrap.dedent(body) for name, body in found}


def refusal(values, **names):
    result = template(values, **names)
    assert result.returncode != 0
    return result.stderr


def open_ports(objects, part, caller):
    """Those that the policies open to a part's pods, a client, Prometheus or a stranger."""
    outsiders = {"client": {"app": "client"}, "stranger": {}, "prometheus": {}}
    labels = outsiders[caller] if caller in outsiders else objects.pod(caller)["metadata"]["labels"]
    namespace = {"kubernetes.io/metadata.name": "monitoring" if caller == "prometheus" else "baton"}

    def admits(peer):
        ((kind, selector),) = peer.items()
        found = {"podSelector": labels, "namespaceSelector": namespace}[kind]
        return selector["matchLabels"].items() <= found.items()

    specs = [policy["spec"] for policy in objects.all("NetworkPolicy")]
    (spec,) = (each for each in specs if part in objects.selected_by(each["podSelector"]))
    rules = [r for r in spec["ingress"] if not r.get("from") or any(map(admits, r["from"]))]
    ports = [port for rule in rules for port in rule["ports"]]
    return {n for each in ports for n in range(each["port"], each.get("endPort", each["port"]) + 1)}


def check_promql(folder, series, expected, at="20m"):
    """`series` have a value a minute, and `expected` has the samples that each query must give."""
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    cases = [{"expr": q, "eval_time": at, "exp_samples": found} for q, found in expected.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": cases}
    (path := folder / "test.yaml").write_text(yaml.safe_dump({"tests": [test]}))
    result = tool("promtool", "test", "rules", path)
    assert result.returncode == 0, result.stdout + result.stderr


class Start(NamedTuple):
    args: list
    env: dict


def as_started(pod, root, address="127.0.0.1", files=(), is_contained=False, secret=SECRET):
    """Its arguments and variables, with the Secret's files written and the mounts under `root`.

    `files` are those of its projected volumes, by name. Paths lead there, unless `is_contained`.
    """
    (container,) = pod["spec"]["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container.get("volumeMounts", ())}
    for volume in pod["spec"].get("volumes", ()):
        folder = root / mounts[volume["name"]].lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        for item in volume.get("secret", {}).get("items", ()):
            (folder / item["path"]).write_text(secret[item["key"]])
        for name, text in dict(files).items() if "projected" in volume else ():
            (folder / name).write_text(text)
    env = {}

    def expand(text):
        text = re.sub(r"\$\$|\$\((\w+)\)", lambda m: env[m[1]] if m[1] else "$", text)
        for path in () if is_contained else mounts.values():
            text = re.sub(f"(^|=)(?={path}(/|$))", lambda m: f"{m[1]}{root}", text)
        return text

    for variable in container.get("env", ()):
        match variable.get("valueFrom"):
            case None:
                value = expand(variable["value"])
            case {"fieldRef": {"fieldPath": "status.podIP"}}:
                value = address
            case {"resourceFieldRef": {"resource": "requests.cpu"}}:
                value = str(container["resources"]["requests"]["cpu"])
            case {"secretKeyRef": {"key": key, "optional": True}} if key not in secret:
                continue
            case source:
                value = secret[source["secretKeyRef"]["key"]]
        env[variable["name"]] = value
    return Start([expand(word) for word in container["args"]], env)


def as_parsed(objects, part, module, folder, arguments=None, **pod):
    """What the real command of a part's container hands to `module.run`, by parameter name."""
    files = {name: text for m in objects.all("ConfigMap") for name, text in m["data"].items()}
    start = as_started(objects.pod(part), folder, files=files, **pod)
    signature = inspect.signature(module.run)
    with mock.patch.object(module, "run") as run:
        result = CliRunner().invoke(cli.main, arguments or start.args, env=start.env)
    assert result.exit_code == 0, result.output
    # A misspelt variable would be ignored.
    known = {option.envvar for option in cli.main.commands[start.args[0]].params}
    assert {n for n in start.env if n.startswith("BATON_")} <= {*known, SECRET_FILE_VARIABLE}
    given = signature.bind(*run.call_args.args, **run.call_args.kwargs)
    given.apply_defaults()
    return SimpleNamespace(**given.arguments, env=start.env)

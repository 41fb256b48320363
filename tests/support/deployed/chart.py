"""The Helm chart and the overlays, rendered, and their containers as a kubelet would start them."""

import json
import os
import re
import subprocess
from typing import NamedTuple

import yaml

from tests.support.engines import ROOT
from tests.support.outside.programs import program

CHART = ROOT / "deploy/helm/baton"
OVERLAYS = ROOT / "deploy/kubernetes/overlays"
RBLN = yaml.safe_load((CHART / "values-rbln.yaml").read_text())
SECRET = {"kv-secret": "kv", "api-key": "client", "admin": "admin", "engine": "engine"}
AWKWARD = "a: \"b\" #c 'd' $(VLLM_HOST_IP) $$ {{ .e }} \\ é\n- f"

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


def tool(name, *arguments, given="", **variables):
    command = [program(name), *map(str, arguments)]
    environment = {**os.environ, "KUBECONFIG": os.devnull, **variables}
    return subprocess.run(command, input=given, env=environment, capture_output=True, text=True)


def template(values, release="baton", namespace="baton"):
    flags = ["--namespace", namespace, "--values", "-"]
    return tool("helm", "template", release, CHART, *flags, given=json.dumps(values))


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

    def pod(self, component):
        templates = [each["spec"]["template"] for each in self.all("Deployment")]
        label = "app.kubernetes.io/component"
        (pod,) = (each for each in templates if each["metadata"]["labels"][label] == component)
        return pod

    def container(self, component):
        (container,) = self.pod(component)["spec"]["containers"]
        return container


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

"""The Helm chart and the overlays, rendered, and their containers as a kubelet would start them."""

import contextlib
import json
import os
import random
import re
import signal
import subprocess
from typing import NamedTuple

import httpx
import yaml

from tests.support.engines import BATON, ROOT
from tests.support.outside.programs import program
from tests.support.waiting import until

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


def as_started(pod, root, address="127.0.0.1", files=()):
    """Its arguments and variables, with the Secret's files written and the mounts under `root`.

    `files` are those of its projected volumes, by name.
    """
    (container,) = pod["spec"]["containers"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container.get("volumeMounts", ())}
    for volume in pod["spec"].get("volumes", ()):
        folder = root / mounts[volume["name"]].lstrip("/")
        folder.mkdir(parents=True, exist_ok=True)
        for item in volume.get("secret", {}).get("items", ()):
            (folder / item["path"]).write_text(SECRET[item["key"]])
        for name, text in dict(files).items() if "projected" in volume else ():
            (folder / name).write_text(text)
    env = {}

    def expand(text):
        text = re.sub(r"\$\$|\$\((\w+)\)", lambda m: env[m[1]] if m[1] else "$", text)
        for path in mounts.values():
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
            case {"secretKeyRef": {"key": key, "optional": True}} if key not in SECRET:
                continue
            case source:
                value = SECRET[source["secretKeyRef"]["key"]]
        env[variable["name"]] = value
    return Start([expand(word) for word in container["args"]], env)


def pod_address():
    """On loopback, and so unusual that the pods' own ports are free there."""
    return "127." + ".".join(str(random.SystemRandom().randint(2, 254)) for _ in range(3))


class Container:
    """As a process at an address of its own. `variables` win over the pod's."""

    def __init__(self, pod, root, **variables):
        self.address, (self.spec,) = pod_address(), pod["spec"]["containers"]
        root.mkdir()
        args, env = as_started(pod, root, self.address)
        args = [word.replace("--host=0.0.0.0", f"--host={self.address}") for word in args]
        self.log, self._env = root / "log", {**os.environ, **env, **variables}
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [*BATON, *args], env=self._env, stdout=log, stderr=log, start_new_session=True
            )

    def url(self, port_name):
        (port,) = (each for each in self.spec["ports"] if each["name"] == port_name)
        return f"http://{self.address}:{port['containerPort']}"

    def exec(self, *args):
        return subprocess.run([*BATON, *args], env=self._env, capture_output=True, text=True)

    def passes(self, probe_name):
        assert self.process.poll() is None, self.log.read_text()[-6000:]
        match self.spec[probe_name]:
            case {"exec": {"command": ["baton", *args]}}:
                return self.exec(*args).returncode == 0
            case {"httpGet": {"path": path, "port": port}}:
                with contextlib.suppress(httpx.TransportError):
                    return httpx.get(self.url(port) + path, trust_env=False).is_success
        return False

    def wait_for(self, probe_name):
        until(lambda: self.passes(probe_name), limit_secs=600)

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

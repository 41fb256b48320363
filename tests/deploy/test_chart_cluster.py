"""The chart and the overlays on a real API server. The tests play the kubelet."""

import asyncio
import contextlib
import json
import re

import httpx
import pytest

from tests.support.deployed.chart import OVERLAYS, VALUES, Container, pod_address, render, tool
from tests.support.engines import STORY, prose
from tests.support.metrics import Scrape
from tests.support.outside.kubernetes import ApiServer, Release
from tests.support.simulated.fleets import Host
from tests.support.waiting import until

STRICT = ("--server-side", "--validate=strict", "--dry-run=server", "--warnings-as-errors")
CLIENT = {"authorization": "Bearer client"}

# The fields of the two operators' resources that the chart uses, with their types.
CUSTOM = {
    ("monitoring.coreos.com", "v1", "PodMonitor"): {
        "selector": {"matchLabels": dict},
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
                "behavior": {
                    "scaleDown": {
                        "stabilizationWindowSeconds": int,
                        "policies": [{"type": str, "value": int, "periodSeconds": int}],
                    }
                }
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


def define(server, group, version, kind, spec):
    plural = f"{kind.lower()}s"
    served = {"name": version, "served": True, "storage": True}
    served["schema"] = {"openAPIV3Schema": schema({"spec": spec})}
    names = {"kind": kind, "plural": plural}
    definition = {
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": [served]},
    }
    server.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    until(lambda: server.http.get(f"/apis/{group}/{version}/{plural}").is_success)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    with ApiServer(folder) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        server.start()
        for name, spec in CUSTOM.items():
            define(server, *name, spec)
        yield server


@pytest.fixture
def release(server):
    return Release(server)


@pytest.mark.parametrize("values", VALUES)
def test_the_chart_passes_strict_validation(release, values):
    # The longest name that Helm allows, and one that YAML would read as false.
    name = {"everything": "a" * 53, "otherwise": "n"}.get(values, "baton")
    objects = render(VALUES[values], release=name, namespace=release.namespace)
    result = release.tool("kubectl", "apply", *STRICT, "-f", "-", given=objects.text)
    assert result.returncode == 0, result.stderr
    assert len(result.stdout.splitlines()) == len(objects)


def test_strict_validation_refuses_a_misspelt_field(release):
    text = render(VALUES["everything"], namespace=release.namespace).text
    text = text.replace("preStop", "prestop").replace("honorLabels", "honourLabels")
    result = release.tool("kubectl", "apply", *STRICT, "-f", "-", given=text)
    assert ("prestop" in result.stderr, "honourLabels" in result.stderr) == (True, True)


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
    assert re.findall(r"--from-literal=(.*?)=", notes) == ["kv-secret", "api-key"]
    secret = {"metadata": {"name": "baton"}, "stringData": {"kv-secret": "a", "api-key": "b"}}
    secret = server.call("POST", f"{release.path}/secrets", secret)
    release.install({"proxy": {"flags": ["--queue-size", 5]}, "podMonitor": {"enabled": True}})
    assert server.call("GET", f"{release.path}/secrets/baton") == secret
    items = server.call("GET", f"/apis/apps/v1/namespaces/{release.namespace}/deployments")["items"]
    generations = {each["metadata"]["name"]: each["metadata"]["generation"] for each in items}
    assert generations == {"baton-proxy": 2, "baton-prefill": 1, "baton-decode": 1}


def start_proxy(stack, release, folder):
    variables = {"KUBECONFIG": str(release.proxy_kubeconfig())}
    proxy = Container(release.objects.pod("proxy"), folder / "proxy", **variables)
    stack.enter_context(contextlib.closing(proxy)).wait_for("startupProbe")
    proxy.http = stack.enter_context(httpx.Client(trust_env=False, timeout=300))
    return proxy


def serving(proxy):
    fleet = proxy.http.get(f"{proxy.url('admin')}/workers").json()
    assert not fleet["problems"]
    workers = [each for each in fleet["workers"] if each["is_healthy"] and not each["is_draining"]]
    return {each["url"]: each["worker_type"] for each in workers}


async def test_the_proxy_follows_its_own_pods_under_the_shipped_role(server, release, tmp_path):
    prefill, decode, stranger = [await Host(pod_address(), 8000).start() for _ in range(3)]

    def follow(stack):
        release.install({})
        proxy = start_proxy(stack, release, tmp_path)
        assert (proxy.passes("livenessProbe"), proxy.passes("readinessProbe")) == (True, False)
        path = release.add_pod("decode", stranger.address)
        labels = {"app.kubernetes.io/instance": "another"}
        server.call("PATCH", path, {"metadata": {"labels": labels}})
        release.add_pod("prefill", prefill.address)
        path = release.add_pod("decode", decode.address)
        until(lambda: serving(proxy) == {prefill.url: "prefill", decode.url: "decode"})
        assert proxy.passes("readinessProbe")

        url, body = proxy.url("http"), {"model": "model", "prompt": prose(0, 200)}
        assert proxy.http.post(f"{url}/v1/completions", json=body).status_code == 401
        answer = proxy.http.post(f"{url}/v1/completions", json=body, headers=CLIENT)
        assert (answer.json()["choices"][0]["text"], len(prefill.seen)) == (decode.url, 1)
        for route in ("/metrics", "/workers", "/status"):
            assert proxy.http.get(url + route, headers=CLIENT).status_code == 404
        # As from Prometheus's pod. The autoscaler's series must be there.
        remote = {"x-forwarded-for": "10.0.0.9"}
        scrape = Scrape(proxy.http.get(f"{proxy.url('admin')}/metrics", headers=remote).text)
        queries = json.dumps(render(VALUES["everything"]).all("ScaledObject"))
        names = sorted(set(re.findall(r"baton_\w+", queries)))
        assert [scrape(name, role="prefill") for name in names] == [0, 1, 0]

        server.call("DELETE", path)
        until(lambda: serving(proxy) == {prefill.url: "prefill"})

    with contextlib.ExitStack() as stack:
        for host in (prefill, decode, stranger):
            stack.callback(host.control.close)
            stack.callback(host.kill)
        await asyncio.to_thread(follow, stack)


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


@pytest.mark.full
@pytest.mark.engines
def test_the_charts_own_commands_serve_and_a_deleted_pod_drains(server, release, tmp_path):
    from huggingface_hub.constants import HF_HUB_CACHE

    release.install({"drainSecs": 300, "engines": {"resources": {"requests": {"cpu": 1}}}})
    # The weights that are here already, and no port beyond loopback.
    variables = {"HF_HUB_CACHE": HF_HUB_CACHE, "GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as stack:
        pools, paths = {}, {}
        for role in ("prefill", "decode"):
            pools[role] = Container(release.objects.pod(role), tmp_path / role, **variables)
            stack.callback(pools[role].close)
        proxy, decode = start_proxy(stack, release, tmp_path), pools["decode"]
        for role, engine in pools.items():
            engine.wait_for("startupProbe")
            assert engine.passes("livenessProbe")
            paths[role] = release.add_pod(role, engine.address)
        until(lambda: len(serving(proxy)) == 2)
        checked = proxy.exec("check", proxy.url("http"))  # as the notes say, with no key or port
        assert checked.returncode == 0, checked.stdout + checked.stderr

        def loaded_tokens():
            scrape = Scrape(proxy.http.get(f"{decode.url('engine')}/metrics").text)
            return scrape("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")

        before = loaded_tokens()
        body = {"prompt": f"{prose(0, 300)} {STORY}", "max_tokens": 150, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        url = f"{proxy.url('http')}/v1/completions"
        with proxy.http.stream("POST", url, json=body, headers=CLIENT) as response:
            events = (line[6:] for line in response.iter_lines() if line.startswith("data: "))
            next(events), next(events)
            assert loaded_tokens() - before >= 300
            server.call("DELETE", paths["decode"])
            until(lambda: len(serving(proxy)) == 1)  # what the preStop wait is for
            decode.process.terminate()
            *_, usage, done = events
        assert (json.loads(usage)["usage"]["completion_tokens"], done) == (150, "[DONE]")
        assert decode.process.wait(120) == 0
        assert "draining in-flight requests count=1" in decode.log.read_text()
        scrape = Scrape(proxy.http.get(f"{proxy.url('admin')}/metrics").text)
        assert scrape("baton_retries_total") == 0

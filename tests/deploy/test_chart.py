"""What the chart renders, what it refuses, and that the overlays are the same."""

import functools
import re
import subprocess
import sys

import pytest
import yaml

from tests.support.deployed.chart import (
    CHART,
    OVERLAYS,
    VALUES,
    Objects,
    check_promql,
    examples_in,
    open_ports,
    refusal,
    render,
    tool,
)
from tests.support.engines import ROOT
from tests.support.outside.programs import program

POOLS = ("prefill", "decode")


@functools.cache
def chart(name):
    return render(VALUES[name])


def test_the_chart_lints_and_has_the_packages_version():
    result = tool("helm", "lint", "--strict", CHART)
    assert result.returncode == 0, result.stdout
    version = re.search(r'^version = "(.*)"', (ROOT / "pyproject.toml").read_text(), re.M)[1]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    images = [chart("default").container(part)["image"] for part in ("proxy", *POOLS)]
    assert {image.partition(":")[2] for image in images} == {version}
    assert chart("rbln").container("decode")["image"] == f"baton-engine:{version}-rbln"


def test_every_value_is_in_the_manual():
    manual = " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs/kubernetes.md").read_text()))
    words = set(re.findall(r"\w+", manual))
    for name, value in yaml.safe_load((CHART / "values.yaml").read_text()).items():
        assert {name, *(value if isinstance(value, dict) else ())} <= words


def test_the_generated_manifests_are_the_charts(tmp_path):
    folder = OVERLAYS.parent
    flags = ["--helm", program("helm"), "--output", tmp_path]
    subprocess.run([sys.executable, folder / "generate.py", *flags], check=True)

    def files(root):
        return {path.relative_to(root): path.read_text() for path in root.rglob("generated.yaml")}

    assert files(folder) == files(tmp_path), "run deploy/kubernetes/generate.py"


@pytest.mark.parametrize(("overlay", "values"), [("cpu", "default"), ("rbln", "rbln")])
def test_an_overlay_builds_to_what_the_chart_renders(overlay, values):
    expected = render(VALUES[values])
    for each in expected.values():
        del each["metadata"]["labels"]["helm.sh/chart"]
        del each["metadata"]["labels"]["app.kubernetes.io/managed-by"]
    expected["RoleBinding", "baton-proxy"]["subjects"][0]["namespace"] = "baton"
    assert Objects(tool("kubectl", "kustomize", OVERLAYS / overlay)) == expected


def test_the_manuals_own_overlay_and_values_work(tmp_path):
    manual = (ROOT / "docs/kubernetes.md").read_text()
    for name, text in examples_in("kubernetes.md").items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    shipped = [CHART / "values-rbln.yaml", CHART / "values-two-way.yaml"]
    files = [*shipped, *sorted(tmp_path.glob("*.yaml"))]
    charted = Objects(
        tool("helm", "template", "baton", CHART, *(f"--values={each}" for each in files))
    )
    patched = Objects(tool("kubectl", "kustomize", tmp_path / "site"))
    assert (len(charted.all("ScaledObject")), len(charted.all("PodMonitor"))) == (2, 1)
    (volume,) = charted.pod("proxy")["spec"]["volumes"]
    made = set(re.findall(r"--from-literal=(.*?)=", manual))
    assert "admin-key" in {item["key"] for item in volume["secret"]["items"]} <= made
    assert {"both", "coder/prefill", "coder/decode", "embed/both"} < charted.pods().keys()
    assert charted.all("HTTPRoute")
    for objects, roles in ((charted, ["both"]), (patched, POOLS)):
        for role in roles:
            container = objects.container(role)
            assert container["image"] == "registry.example.com/baton-engine:0.1.0-rbln"
            model = {"name": "BATON_MODEL", "value": "Qwen/Qwen3-0.6B"}
            assert model in container["env"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"drainSec": 5}, "'drainSec' not allowed"),
        ({"prefill": {"replica": 2}}, "'replica' not allowed"),
        ({"decode": {"npus": "two"}}, "/decode/npus"),
        ({"drainSecs": 0}, "/drainSecs"),
        ({"secret": {"kvSecretKey": ""}}, "/secret/kvSecretKey"),
        ({"secret": {"name": None}}, "missing property 'name'"),
        ({"engines": {"vllmFlags": "--seed 1"}}, "want array"),
        ({"engines": {"vllmFlags": ["--seed 1"]}}, '"--seed 1" as one word'),
        ({"decode": {"vllmFlags": ["--shutdown_timeout=5"]}}, "set drainSecs"),
        ({"prefill": {"vllmFlags": ["--port", 1]}}, "prefill pool's vllmFlags cannot set --port"),
        ({"decode": {"env": {"TZ": "Asia/Seoul"}}}, "set timeZone"),
        ({"engines": {"env": {"BATON_OFFLOAD_SERVER": "a:1"}}}, "prefill.env alone"),
        ({"engines": {"npus": 2, "vllmFlags": ["-tp", 2, "-pp=2"]}}, "4 ranks, and its npus is 2"),
        ({"engines": {"maxUnavailable": 0}}, "/engines/maxUnavailable"),
        ({"proxy": {"env": {"BATON_API_KEY": "a"}}}, "put it in the Secret"),
        ({"proxy": {"podLabels": {"app.kubernetes.io/name": "a"}}}, "finds its pods by"),
        ({"weights": {"readOnly": True}}, "needs weights.claim"),
        ({"lmcache": {"enabled": True, "disk": {"gb": 1}}}, "set lmcache.disk.claim"),
        ({"networkPolicy": {"monitoring": [{}]}}, "/networkPolicy/monitoring/0"),
        ({"ingress": {"enabled": True}}, "needs ingress.host"),
        ({"autoscaling": {"decode": {"maxReplicas": 2}}}, "needs autoscaling.prometheusUrl"),
        ({"decode": {"replicas": 3}, "autoscaling": {"decode": {"maxReplicas": 2}}}, "is 3"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(values, cause):
    assert cause in refusal(values)


def test_no_secret_is_rendered_and_a_second_rendering_is_the_same():
    assert not chart("everything").all("Secret")
    assert render(VALUES["everything"]).text == chart("everything").text


def test_a_pool_replaces_what_both_share_and_asks_for_its_own_npus():
    objects = chart("everything")
    prefill, decode = (objects.pod(role)["spec"] for role in POOLS)
    assert (prefill["nodeSelector"], len(prefill["tolerations"])) == ({"npu": "true"}, 1)
    assert not decode.keys() & {"nodeSelector", "tolerations"}
    assert objects.container("prefill")["resources"]["limits"] == {"rebellions.ai/ATOM": 4}
    assert "limits" not in objects.container("decode")["resources"]
    assert decode["resourceClaims"][0]["resourceClaimTemplateName"] == "npus"
    assert chart("rbln").container("decode")["resources"]["limits"] == {"rebellions.ai/npu": 1}


@pytest.mark.parametrize(("values", "surge"), [("default", 1), ("rbln", 0), ("everything", 0)])
@pytest.mark.parametrize("role", POOLS)
def test_an_engine_has_time_to_compile_and_surges_only_without_npus(values, surge, role):
    spec = chart(values)["Deployment", f"baton-{role}"]["spec"]
    probe = chart(values).container(role)["startupProbe"]
    assert spec["strategy"]["rollingUpdate"]["maxSurge"] == surge
    assert probe["periodSeconds"] * probe["failureThreshold"] >= 7200
    assert spec["progressDeadlineSeconds"] > 7200
    assert ("replicas" in spec) is (values != "everything")  # or an upgrade would undo the scaling
    volumes = {volume["name"]: volume for volume in spec["template"]["spec"]["volumes"]}
    mounts = {m["mountPath"]: m["name"] for m in chart(values).container(role)["volumeMounts"]}
    assert volumes[mounts["/dev/shm"]]["emptyDir"]["medium"] == "Memory"


def test_each_port_is_open_to_those_that_need_it_and_no_others():
    objects, parts = chart("everything"), ("proxy", *POOLS, "lmcache")
    control, data = {5600, 5603}, {5601, 5602, 5604, 5605}  # two copies of two ranks
    assert {
        (caller, component): ports
        for component in parts
        for caller in (*parts, "client", "prometheus", "stranger")
        if (ports := open_ports(objects, component, caller))
    } == {
        ("client", "proxy"): {8000},
        ("proxy", "proxy"): {9000},
        ("proxy", "prefill"): {8000, 5557, 5558, *control},
        ("proxy", "decode"): {8000, 5557, 5600},
        **{(caller, "prefill"): control | data for caller in POOLS},
        **{(caller, "decode"): {5600, 5601} for caller in POOLS},
        ("prefill", "lmcache"): {5555},
        ("prometheus", "proxy"): {9000},
        ("prometheus", "prefill"): {8000},
        ("prometheus", "decode"): {8000},
    }


def test_an_empty_list_of_peers_opens_the_clients_port_alone():
    ports = [open_ports(chart("otherwise"), part, "stranger") for part in ("proxy", *POOLS)]
    assert ports == [{8000}, set(), set()]


def test_the_ingress_leads_to_the_clients_port_alone():
    objects = chart("everything")
    (path,) = objects["Ingress", "baton"]["spec"]["rules"][0]["http"]["paths"]
    backend = path["backend"]["service"]
    (port,) = objects["Service", backend["name"]]["spec"]["ports"]
    numbers = {each["name"]: each["containerPort"] for each in objects.container("proxy")["ports"]}
    assert (port["name"], numbers[port["targetPort"]]) == (backend["port"]["name"], 8000)


def test_peers_have_a_service_that_nothing_exposes_and_a_port_that_is_always_open():
    objects = chart("everything")  # whose clients' Service is a load balancer, with annotations
    service = objects["Service", "baton-peers"]
    assert (service["spec"]["clusterIP"], service["spec"].get("type")) == ("None", None)
    assert "annotations" not in service["metadata"]
    assert service["spec"]["ports"] == [{"name": "peers", "port": 9000, "targetPort": "admin"}]
    assert 9000 in open_ports(chart("otherwise"), "proxy", "proxy")


def test_the_pod_monitor_scrapes_each_pod_once_and_gives_it_its_role():
    objects, scraped = chart("everything"), []
    spec = objects["PodMonitor", "baton"]["spec"]
    for part in ("proxy", *POOLS, "lmcache"):
        labels = objects.pod(part)["metadata"]["labels"]
        assert spec["selector"]["matchLabels"].items() <= labels.items()
        meta = {"__meta_kubernetes_pod_label_" + re.sub(r"\W", "_", k): labels[k] for k in labels}
        ports = {each["name"]: each["containerPort"] for each in objects.container(part)["ports"]}
        for endpoint in (each for each in spec["podMetricsEndpoints"] if each["port"] in ports):
            added = {r["targetLabel"]: meta[r["sourceLabels"][0]] for r in endpoint["relabelings"]}
            scraped.append((added["role"], ports[endpoint["port"]], endpoint["honorLabels"]))
    assert scraped == [("proxy", 9000, True), ("prefill", 8000, True), ("decode", 8000, True)]


def test_the_autoscalers_query_counts_the_engines_that_a_pool_needs(tmp_path):
    def gauges(pod, role, **values):
        labels = f'{{namespace="baton", pod="{pod}", role="{role}"}}'
        return {f"baton_pool_{name}{labels}": f"{value}+0x20" for name, value in values.items()}

    def expect(role, engines):
        (trigger,) = chart("everything")["ScaledObject", f"baton-{role}"]["spec"]["triggers"]
        return {f"round(100 * ({trigger['metadata']['query']}))": [{"value": 100 * engines}]}

    series = gauges("baton-proxy-of-another-proxy-5d-a", "decode", waiting_requests=1000)
    for pod in ("baton-proxy-5d-a", "baton-proxy-5d-b"):
        series |= gauges(pod, "prefill", engines=4, busy_ratio=0.35, waiting_requests=0)
        series |= gauges(pod, "decode", engines=4, busy_ratio=1, waiting_requests=16)
    check_promql(tmp_path, series, expect("prefill", 2) | expect("decode", 5 + 2))


def test_a_settings_file_passes_as_it_is_and_replaces_no_pod(tmp_path):
    (file := tmp_path / "baton.yaml").write_text("# {{ é }}\nteams: {a: {api-key: ${A_KEY}}}\n")
    flags = ["--set-file", f"proxy.config={file}", "--set", "proxy.configSecret=teams"]
    objects = Objects(tool("helm", "template", "baton", CHART, "--namespace", "baton", *flags))
    assert objects.all("ConfigMap")[0]["data"] == {"baton.yaml": file.read_text()}
    other = render({"proxy": {"config": {"queue-size": 1}, "configSecret": "teams"}})
    assert other.pod("proxy") == objects.pod("proxy")
    assert "proxy.config cannot set --port" in refusal({"proxy": {"config": "port: 1"}})


@pytest.mark.parametrize("file", ["values-rbln.yaml", "values-gpu.yaml"])
def test_npus_are_reserved_used_and_reachable_by_one_value(file):
    values = yaml.safe_load((CHART / file).read_text())
    values["engines"]["npus"] = 4
    objects = render(values)
    engine = objects.container("prefill")
    assert list(engine["resources"]["limits"].values()) == [4]
    assert {"name": "BATON_NPUS", "value": "4"} in engine["env"]
    assert open_ports(objects, "prefill", "decode") == {5600, 5601, 5602, 5603, 5604}

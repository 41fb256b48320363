"""The Compose files, as `docker-compose config` reads them. No engine and no Docker runs."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from baton_deploy import cli
from baton_deploy.commands import engine, offload_server, serve
from baton_proxy.fleet.engine import Role
from tests.support import vendor
from tests.support.deployed.compose import (
    CPU,
    FOLDER,
    RBLN,
    SECRET,
    config,
    run_config,
    seconds,
)
from tests.support.engines import ROOT
from tests.support.outside.programs import program
from tests.support.stand_in import StandIn

EVERY_PROFILE = ["*"]
both = pytest.mark.parametrize("files", [CPU, RBLN], ids=["cpu", "rbln"])


def services(files=CPU, profiles=EVERY_PROFILE, **variables):
    return config(files, profiles, **variables)["services"]


def engines(services):
    return {name: each for name, each in services.items() if "--role" in (each["command"] or ())}


@pytest.fixture
def parse(monkeypatch):
    """What the real command line hands on, for a service's command and environment."""
    calls = []
    for module in (engine, offload_server, serve):
        monkeypatch.setattr(module, "run", lambda *arguments: calls.append(arguments))

    def parse(service):
        result = CliRunner().invoke(cli.main, service["command"], env=service["environment"])
        assert result.exit_code == 0, result.output
        return calls.pop()

    return parse


@both
@pytest.mark.parametrize(
    ("profiles", "added"),
    [([], []), (["lmcache"], ["lmcache"]), (["monitoring"], ["prometheus", "grafana"])],
)
def test_the_secret_is_all_that_it_needs(files, profiles, added):
    assert set(services(files, profiles)) == {"proxy", "prefill", "decode", *added}


@both
@pytest.mark.parametrize("variables", [{}, {"BATON_KV_SECRET": ""}])
def test_a_missing_secret_is_named(files, variables):
    result = run_config(files, **variables)
    assert result.returncode != 0
    assert re.search("BATON_KV_SECRET .* openssl rand", result.stderr)


@both
def test_only_engines_get_the_secret(files):
    found = services(files)
    holders = {name for name in found if SECRET["BATON_KV_SECRET"] in json.dumps(found[name])}
    assert holders == set(engines(found))


@both
def test_only_the_proxy_can_be_published_beyond_loopback(files):
    def published(profiles, **variables):
        return {
            name: [(port["host_ip"], port["published"], port["target"]) for port in each["ports"]]
            for name, each in services(files, profiles, **variables).items()
            if "ports" in each
        }

    assert published([]) == {"proxy": [("127.0.0.1", "8000", 8000)]}
    assert published(EVERY_PROFILE, BATON_PUBLISH="0.0.0.0:80") == {
        "proxy": [("0.0.0.0", "80", 8000)],
        "grafana": [("127.0.0.1", "3000", 3000)],
    }


@both
def test_only_prefill_engines_can_reach_lmcache(files):
    project = config(files, EVERY_PROFILE)
    found = project["services"]
    (network,) = found.pop("lmcache")["networks"]
    assert project["networks"][network]["internal"]
    neighbours = {name for name in found if network in found[name]["networks"]}
    assert neighbours == {name for name in found if name.startswith("prefill")}


@both
def test_each_image_is_built_once_under_this_release_s_tag(files):
    found = services(files).values()
    built = [each for each in found if "build" in each]
    version, suffix = metadata.version("baton-pd"), "-rbln" * (files == RBLN)
    tags = [f"baton-engine:{version}{suffix}", f"baton-proxy:{version}"]
    assert sorted(each["image"] for each in built) == tags
    assert {each["image"] for each in found if "baton" in each["image"]} == set(tags)
    for each in built:
        assert each["build"]["context"] == str(ROOT)
        dockerfile = (ROOT / each["build"]["dockerfile"]).read_text()
        assert all(f"ARG {name}=" in dockerfile for name in each["build"].get("args", ()))


@both
def test_every_command_and_environment_parses(files, parse):
    found = services(files, BATON_OFFLOAD_SERVER="lmcache:5555")
    (settings,) = parse(found["proxy"])
    urls = {(each.role, each.url) for each in serve.build_proxy(settings).fleet}
    assert (settings.api_key, settings.admin_key, settings.otlp_traces_endpoint) == ((), "", "")
    _, listens_on = parse(found["lmcache"])
    for name, service in engines(found).items():
        role, _, _, flags, offload, *_ = parse(service)
        port = flags[flags.index("--port") + 1]
        names = [name, *(service["networks"]["default"] or {}).get("aliases", ())]
        assert urls & {(role, f"http://{each}:{port}") for each in names}
        if role is Role.PREFILL:
            assert offload.server == ("lmcache", listens_on.port)
        else:
            assert offload is None


def test_an_operator_s_flags_reach_their_own_pool(parse):
    found = services(
        BATON_MODEL="/models/mine",
        BATON_MODELS_DIR="/data",
        BATON_VLLM_FLAGS="--max-model-len 8192",
        BATON_DECODE_FLAGS="""--hf-overrides '{"a": 1}'""",
        BATON_PROXY_FLAGS="--policy random",
        BATON_API_KEY="one,two",
    )
    (settings,) = parse(found["proxy"])
    assert (settings.policy, settings.api_key) == ("random", ("one", "two"))
    for name, own in {"prefill": (), "decode": ("--hf-overrides", '{"a": 1}')}.items():
        _, model, _, flags, offload, *_ = parse(found[name])
        assert flags[flags.index("--max-model-len") + 1 :] == ("8192", *own)
        assert (model, offload) == ("/models/mine", None)
        assert ("/data", "/models") in [(v["source"], v["target"]) for v in found[name]["volumes"]]


@both
@pytest.mark.parametrize(("variables", "secs"), [({}, 60), ({"BATON_DRAIN_SECS": "900"}, 900)])
def test_one_value_sets_the_drain_and_docker_s_patience(files, variables, secs, parse):
    found = services(files, **variables)
    assert parse(found["proxy"])[0].drain_secs == secs
    for service in engines(found).values():
        flags = parse(service)[3]
        assert flags[flags.index("--shutdown-timeout") + 1] == str(secs)
    for service in (found["proxy"], *engines(found).values()):
        assert seconds(service["stop_grace_period"]) == secs + 60


@both
def test_weights_and_compiled_models_are_on_volumes(files):
    for service in engines(services(files)).values():
        kept = [each["target"] for each in service["volumes"] if each["type"] == "volume"]
        for name in ("HF_HOME", "VLLM_CACHE_ROOT"):
            assert any(Path(service["environment"][name]).is_relative_to(each) for each in kept)


def test_each_rbln_engine_has_its_own_npu_and_time_to_compile():
    found = engines(services(RBLN))
    devices = sorted(device["source"] for each in found.values() for device in each["devices"])
    assert devices == [f"rebellions.ai/npu={number}" for number in range(len(found))]
    for service in found.values():
        assert seconds(service["healthcheck"]["start_period"]) >= 2 * 3600
        assert service["healthcheck"]["test"]
        assert "OMP_NUM_THREADS" not in service["environment"]
    (device,) = services(RBLN, BATON_DECODE_NPU="5")["decode"]["devices"]
    assert device["source"] == "rebellions.ai/npu=5"


@pytest.mark.parametrize("name", ["prefill", "decode", "prefill-2", "decode-2"])
def test_compose_refuses_to_put_two_engines_on_one_npu(tmp_path, name):
    (scaled := tmp_path / "scaled.yaml").write_text(json.dumps({"services": {name: {"scale": 2}}}))
    result = run_config([*RBLN, scaled], EVERY_PROFILE, **SECRET)
    assert (result.returncode, "must be unique" in result.stderr) == (1, True)
    if "-" not in name:
        assert services([*CPU, scaled])[name]["scale"] == 2


def test_prometheus_accepts_its_files_where_they_are_mounted(tmp_path):
    project = config(CPU, ["monitoring"])
    service = project["services"]["prometheus"]
    for volume in service["volumes"]:
        if volume["type"] == "bind":
            (tmp_path / Path(volume["target"]).name).symlink_to(volume["source"])
    for each in service["configs"]:
        content = project["configs"][each["source"]]["content"]
        (tmp_path / Path(each["target"]).name).write_text(content)
    command = [program("promtool"), "check", "config", tmp_path / "prometheus.yaml"]
    assert re.search(r"SUCCESS: [1-9]\d* rules", subprocess.check_output(command, text=True))


def test_grafana_is_given_the_dashboard_and_this_prometheus():
    found = services()
    grafana, prometheus = found["grafana"], found["prometheus"]
    mounted = {Path(each["target"]): Path(each["source"]) for each in grafana["volumes"]}

    def provisioned(kind):
        (path,) = (path for path in mounted if path.match(f"/etc/grafana/provisioning/{kind}/*"))
        return yaml.safe_load(mounted[path].read_text())

    (source,) = provisioned("datasources")["datasources"]
    port = source["url"].removeprefix("http://prometheus:")
    assert f"--web.listen-address=0.0.0.0:{port}" in prometheus["command"]
    assert set(grafana["networks"]) <= set(prometheus["networks"])
    scraping = yaml.safe_load((FOLDER / "prometheus.yaml").read_text())["global"]
    assert source["jsonData"]["timeInterval"] == scraping["scrape_interval"]
    (provider,) = provisioned("dashboards")["providers"]
    home = Path(grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert str(home.parent) == provider["options"]["path"]
    assert json.loads(mounted[home].read_text())["panels"]


@pytest.mark.parametrize(("status", "exit_status"), [(200, 0), (503, 1)])
async def test_the_health_check_reads_the_status(status, exit_status):
    engine = await StandIn().start()
    engine.health, port = status, engine.url.rpartition(":")[2]
    *_, script = services()["decode"]["healthcheck"]["test"]
    command = [sys.executable, "-c", script.replace("8000", port)]
    check = await asyncio.create_subprocess_exec(*command, env={"http_proxy": "http://127.0.0.1:1"})
    assert await check.wait() == exit_status
    engine.kill()
    engine.control.close()


def test_metrics_are_private_and_a_new_admin_key_replaces_prometheus(parse):
    assert not parse(services()["proxy"])[0].public_metrics
    flags = ("--hash", "prometheus")
    hashes = {
        run_config(CPU, ["monitoring"], flags, **SECRET, BATON_ADMIN_KEY=key).stdout
        for key in "aab"
    }
    assert len(hashes) == 2


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("more", [["rbln"], ["two-way", "two-way.rbln"]], ids=["pools", "two-way"])
def test_one_variable_gives_each_engine_its_npus_and_has_it_use_them(parse, more, count):
    files = [*CPU, *(FOLDER / f"compose.{name}.yaml" for name in more)]
    found = engines(services(files, BATON_NPUS=str(count))).values()
    groups = [[int(each["source"].partition("=")[2]) for each in s["devices"]] for s in found]
    assert sorted(groups) == [list(range(n * count, (n + 1) * count)) for n in range(len(found))]
    assert {parse(service)[5] for service in found} == {count}


@pytest.mark.parametrize("more", [["gpu"], ["two-way", "two-way.gpu"]], ids=["pools", "two-way"])
def test_each_gpu_engine_has_its_own_gpu(parse, more):
    found = engines(services([*CPU, *(FOLDER / f"compose.{name}.yaml" for name in more)])).values()
    wanted = [each["deploy"]["resources"]["reservations"]["devices"] for each in found]
    assert sorted(device["device_ids"] for (device,) in wanted) == [["0"], ["1"]]
    assert all(parse(each) and "OMP_NUM_THREADS" not in each["environment"] for each in found)
    (build,) = (each["build"] for each in found if "build" in each)
    assert build["args"]["BASE_IMAGE"].startswith("vllm/vllm-openai:")


@pytest.mark.parametrize("more", [["rbln"], ["two-way", "two-way.rbln"]], ids=["pools", "two-way"])
def test_the_default_base_on_rbln_holds_a_tested_release(more):
    found = engines(services([*CPU, *(FOLDER / f"compose.{name}.yaml" for name in more)])).values()
    (base,) = (each["build"]["args"]["BASE_IMAGE"] for each in found if "build" in each)
    assert base.rpartition(":")[2] in vendor.PRE_RELEASES


def test_the_manual_lists_every_variable():
    text = "".join(file.read_text() for file in FOLDER.glob("*.yaml"))
    used = set(re.findall(r"(?<!\$)\$\{(\w+)[:-]", text))
    table = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/deployment.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"`((?:BATON|HF)_\w+)`", " ".join(table))) == used


def test_the_manual_s_settings_are_read_as_they_are_meant(tmp_path, parse):
    manual = (ROOT / "docs/deployment.md").read_text()
    script = textwrap.dedent(
        re.search(r" +cd deploy/compose\n +\(umask.*?END\n +```", manual, re.S)[0]
    )
    shutil.copytree(FOLDER, tmp_path / "deploy/compose", ignore=shutil.ignore_patterns(".env"))
    script = script.replace("```", f"{program('docker-compose')} config --format json")
    path = {"PATH": os.environ["PATH"]}
    output = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=path)
    found = json.loads(output)["services"]
    assert {"grafana", "prometheus"} < set(found)
    assert found["engine"]["devices"] != found["engine-2"]["devices"]
    assert parse(found["engine"])[3][-2:] == ("--max-model-len", "8192")
    (settings,) = parse(found["proxy"])
    assert (len(settings.admin_key), settings.public_metrics) == (64, False)
    assert settings.peer == ("http://proxy:8000",)
    assert (tmp_path / "deploy/compose/.env").stat().st_mode & 0o077 == 0


def test_the_proxy_takes_a_folder_with_a_settings_file(parse, tmp_path):
    assert parse(services()["proxy"])[0].config == ""
    (tmp_path / "baton.yaml").write_text("teams: {chat: {api-key-file: chat.keys}}")
    (tmp_path / "chat.keys").write_text("sk-1")
    proxy = services(BATON_CONFIG_DIR=str(tmp_path))["proxy"]
    (mount,), variables = proxy["volumes"], proxy["environment"]
    assert (mount["source"], mount["read_only"]) == (str(tmp_path), True)
    variables["BATON_CONFIG"] = variables["BATON_CONFIG"].replace(mount["target"], mount["source"])
    assert [team.name for team in parse(proxy)[0].teams] == ["chat"]


@pytest.mark.parametrize("more", [[], [FOLDER / "compose.two-way.yaml"]], ids=["pools", "two-way"])
@pytest.mark.parametrize(
    ("variables", "peers"),
    [
        ({}, ("http://proxy:8000",)),
        ({"BATON_ADMIN_KEY": "a"}, ("http://proxy:8000",)),
        ({"BATON_PEER": "http://a:1,http://b:1"}, ("http://a:1", "http://b:1")),
        ({"BATON_ADMIN_KEY": "a", "BATON_PEER": ""}, ()),
    ],
)
def test_the_proxy_s_replicas_are_each_other_s_peers(parse, more, variables, peers):
    (settings,) = parse(services([*CPU, *more], **variables)["proxy"])
    assert (settings.peer, settings.port, settings.admin_port) == (peers, 8000, 0)


@both
def test_the_manual_s_replicas_each_have_a_port(files, tmp_path):
    manual = (ROOT / "docs/deployment.md").read_text()
    publish, count = re.search(r"BATON_PUBLISH=([\d.:-]+).*\n.*--scale proxy=(\d)", manual).groups()
    scaled = tmp_path / "scaled.yaml"
    scaled.write_text(json.dumps({"services": {"proxy": {"scale": int(count)}}}))
    (port,) = services([*files, scaled], BATON_PUBLISH=publish)["proxy"]["ports"]
    first, last = map(int, port["published"].split("-"))
    assert (last - first + 1, port["target"]) == (int(count), 8000)


def test_prometheus_reads_each_replica_once_and_still_sees_when_none_is_left():
    jobs = yaml.safe_load((FOLDER / "prometheus.yaml").read_text())["scrape_configs"]
    (each,) = (job for job in jobs if job.get("dns_sd_configs", [{}])[0].get("names") == ["proxy"])
    (fixed,) = (job for job in jobs if "static_configs" in job)
    assert each["honor_labels"] and each["authorization"] == fixed["authorization"]
    assert [rule["action"] for rule in fixed["metric_relabel_configs"]] == ["drop"]

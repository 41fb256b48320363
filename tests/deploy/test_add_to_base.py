"""The Dockerfiles' own steps, run against throwaway Python environments. No image is built."""

import json
import os
import re
import stat
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from tests.support.deployed.dockerfile import Dockerfile, context, is_in_context

from tests.support.deployed.compose import Stack, config
from tests.support.deployed.networks import Loopback
from tests.support.engines import ROOT

PROXY, ENGINE = (Dockerfile(ROOT / f"deploy/docker/{n}.Dockerfile") for n in ("proxy", "engine"))
# Builds that no index has, from wheel files that are gone, as in a real image.
VENDORS = {"vllm": "0.24.0+cpu", "torch": "2.11.0+vendor"}


def site_of(environment):
    (site,) = environment.glob("lib/python*/site-packages")
    return site


def make_base(folder, made_up=VENDORS, real=(), with_pip=True):
    flags = [] if with_pip else ["--without-pip"]
    subprocess.run([sys.executable, "-m", "venv", *flags, folder], check=True)
    if real:
        subprocess.run([folder / "bin/pip", "install", "--quiet", *real], check=True)
    for name, version in made_up.items():
        (site_of(folder) / f"{name}.py").touch()
        (info := site_of(folder) / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (info / "RECORD").write_text(f"{name}.py,,\n{info.name}/METADATA,,\n")
        origin = {"url": f"file:///gone/{name}-{version}-py3-none-any.whl", "archive_info": {}}
        (info / "direct_url.json").write_text(json.dumps(origin))
    return folder


def files_of(environment):
    """Enough of each file to see that it was replaced, also by an equal one."""
    files = (path for path in environment.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {(path, path.stat().st_mtime_ns, path.stat().st_size) for path in files}


def packages(environment):
    names = (path.name for path in site_of(environment).glob("*.dist-info"))
    return {name.partition("-")[0].lower() for name in names}


def build_engine(tmp_path, base, **arguments):
    try:
        ENGINE.build(tmp_path / "image", base, **arguments)
    except subprocess.CalledProcessError as error:
        return error.output
    return None


def check_that_it_serves(scripts, folder):
    with Loopback(folder) as network, Stack(config(), network, folder) as stack:
        stack.variables["PATH"] = scripts
        network.join("prefill", "decode")
        stack.start("proxy").wait_until_healthy()


def test_a_builder_gets_the_source_and_nothing_else():
    sent = context()
    assert {"pyproject.toml", "README.md", "proxy/baton_proxy/app.py"} <= set(sent)
    listed = ["git", "ls-files", "*/baton_*/*"]
    assert set(subprocess.check_output(listed, cwd=ROOT, text=True).split()) <= set(sent)
    private = ("deploy/compose/.env", ".git/config", ".venv/pyvenv.cfg", "weights.safetensors")
    for name in (*private, "proxy/baton_proxy/__pycache__/app.pyc", "tests/conftest.py"):
        assert not is_in_context(name)


def test_both_images_run_baton_and_the_proxy_s_is_not_root():
    assert [json.loads(each.last("ENTRYPOINT")) for each in (PROXY, ENGINE)] == [["baton"]] * 2
    assert PROXY.last("USER") == "10001:10001"


def test_the_default_base_is_the_vllm_that_is_tested():
    (version,) = re.findall(r"^vllm.cpu==(.*)", (ROOT / "constraints.txt").read_text(), re.M)
    assert ENGINE.steps[0] == ["ARG", f"BASE_IMAGE=vllm/vllm-openai-cpu:v{version}"]


@pytest.mark.parametrize(("made_up", "missing"), [({}, "vllm"), (VENDORS, "pip")])
def test_a_base_that_cannot_work_is_named(tmp_path, made_up, missing):
    base = make_base(tmp_path / "base", made_up, with_pip=False)
    assert re.search(f"has no {missing}.*BASE_IMAGE", build_engine(tmp_path, base))


@pytest.mark.full
def test_the_proxy_s_image_is_small_has_no_torch_and_serves(tmp_path):
    image = tmp_path / "image"
    variables = PROXY.build(image, make_base(tmp_path / "base", {}))
    assert [path.relative_to(image) for path in image.glob("*/*")] == [Path("opt/baton")]
    installed = packages(image / "opt/baton")
    assert "baton_pd" in installed
    assert not installed & {"torch", "vllm", "numpy", "lmcache", "pip"}
    assert sum(size for *_, size in files_of(image)) < 200e6
    assert all(path.stat().st_mode & stat.S_IROTH for path in image.rglob("*"))  # for its user
    tracing = "import baton_proxy.telemetry.tracing, opentelemetry.exporter.otlp.proto.grpc"
    subprocess.run(["python3", "-c", tracing], env=variables, cwd="/", check=True)
    check_that_it_serves(variables["PATH"], tmp_path)


@pytest.mark.full
def test_a_base_with_the_oldest_versions_keeps_every_file(tmp_path):
    declared = (ROOT / "pyproject.toml").read_text().partition("dependencies = [")[2]
    floors = re.findall(r'"(.*)>=(.*)"', declared.partition("]")[0])
    oldest = [f"{name}=={version}" for name, version in floors]
    base = make_base(tmp_path / "base", {**VENDORS, "lmcache": "0.5.7+vendor"}, oldest)
    before, had = files_of(base), packages(base)
    assert build_engine(tmp_path, base) is None
    assert before < files_of(base)
    assert packages(base) - had == {"baton_pd"}
    assert not list((tmp_path / "image").glob("*/*"))
    check_that_it_serves(f"{base}/bin", tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("old", ["click==8.0.4", "starlette==0.20.4"], ids=["own", "indirect"])
def test_a_base_that_conflicts_fails_the_build_untouched(tmp_path, old):
    base = make_base(tmp_path / "base", real=[old])
    before = files_of(base)
    output = build_engine(tmp_path, base)
    assert f"(constraint) {old}" in output
    assert "will not replace" in output
    assert files_of(base) == before


@pytest.mark.full
def test_lmcache_can_be_left_out_and_its_failure_says_how(tmp_path):
    base = make_base(tmp_path / "base")
    (first := tmp_path / "first").mkdir()
    assert "--build-arg LMCACHE=" in build_engine(first, base, LMCACHE="lmcache<0")
    assert build_engine(tmp_path, base, LMCACHE="") is None
    assert "lmcache" not in packages(base)


@pytest.mark.full
def test_beside_a_real_vllm_it_adds_the_connector_and_lmcache(tmp_path):
    # The tests' own packages are lent from outside the environment, where pip changes nothing.
    base, lent = make_base(tmp_path / "base", {}, with_pip=False), tmp_path / "lent"
    not_vllm_s = "baton|^(lmcache|aiofiles|nvtx|sortedcontainers|kubernetes|xxhash)"
    lent.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.search(not_vllm_s, path.name):
            (lent / path.name).symlink_to(path)
    (site_of(base) / "lent.pth").write_text(str(lent))
    assert build_engine(tmp_path, base) is None
    added = {"baton_pd", "kubernetes_asyncio", "xxhash"}
    assert packages(base) == added | {"lmcache", "aiofiles", "nvtx", "sortedcontainers"}
    use = """
import lmcache.v1.multiprocess.server, baton_connector.vllm_adapter.offload, vllm.plugins
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
vllm.plugins.load_general_plugins()
KVConnectorFactory.get_connector_class_by_name("BatonConnector")
"""
    quiet = {**os.environ, "LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1"}
    subprocess.run([base / "bin/python", "-c", use], cwd="/", env=quiet, check=True)

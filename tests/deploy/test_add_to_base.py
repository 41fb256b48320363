"""The engine image's install step, on throwaway Python environments that stand for odd bases."""

import contextlib
import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.engines import ROOT, Server

pytestmark = pytest.mark.slow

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


def add_to(base, lmcache="lmcache>=0.5.7,<0.6"):
    """What it says if it fails."""
    command = ["python3", ROOT / "deploy/docker/add_to_base.py", ROOT, lmcache]
    variables = {**os.environ, "PATH": f"{base}/bin:{os.defpath}"}
    result = subprocess.run(command, env=variables, cwd=base, capture_output=True, text=True)
    return result.stdout + result.stderr if result.returncode else None


def test_the_default_base_is_the_vllm_that_is_tested():
    (version,) = re.findall(r"^vllm.cpu==(.*)", (ROOT / "constraints.txt").read_text(), re.M)
    dockerfile = (ROOT / "deploy/docker/engine.Dockerfile").read_text()
    assert f"\nARG BASE_IMAGE=vllm/vllm-openai-cpu:v{version}\n" in dockerfile


@pytest.mark.parametrize(("made_up", "missing"), [({}, "vllm"), (VENDORS, "pip")])
def test_a_base_that_cannot_work_is_named(tmp_path, made_up, missing):
    base = make_base(tmp_path / "base", made_up, with_pip=False)
    assert re.search(f"has no {missing}.*BASE_IMAGE", add_to(base))


@pytest.mark.full
def test_a_base_with_the_oldest_versions_keeps_every_file(tmp_path):
    declared = (ROOT / "pyproject.toml").read_text().partition("dependencies = [")[2]
    floors = re.findall(r'"(.*)>=(.*)"', declared.partition("]")[0])
    oldest = [f"{name}=={version}" for name, version in floors]
    base = make_base(tmp_path / "base", {**VENDORS, "lmcache": "0.5.7+vendor"}, oldest)
    before, had = files_of(base), packages(base)
    assert add_to(base) is None
    assert before < files_of(base)
    assert packages(base) - had == {"baton_pd"}
    command = [base / "bin/baton", "serve", "--decode", "127.0.0.1:1"]
    with contextlib.closing(Server(command, tmp_path / "log")) as proxy:
        proxy.wait_until_ready()


@pytest.mark.full
@pytest.mark.parametrize("old", ["click==8.0.4", "starlette==0.20.4"], ids=["own", "indirect"])
def test_a_base_that_conflicts_fails_the_build_untouched(tmp_path, old):
    base = make_base(tmp_path / "base", real=[old])
    before = files_of(base)
    output = add_to(base)
    assert f"(constraint) {old}" in output
    assert "will not replace" in output
    assert files_of(base) == before


@pytest.mark.full
def test_lmcache_can_be_left_out_and_its_failure_says_how(tmp_path):
    base = make_base(tmp_path / "base")
    assert "--build-arg LMCACHE=" in add_to(base, "lmcache<0")
    assert add_to(base, "") is None
    assert "lmcache" not in packages(base)

"""Builds the real Dockerfiles with buildah, on bases that are assembled here, with no registry."""

import hashlib
import inspect
import json
import os
import re
import ssl
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.support.engines import ROOT
from tests.support.outside.programs import program

FOLDER = Path(sys.prefix, "images")  # it keeps the bases from run to run
PYTHON_BASE, PROMETHEUS = "docker.io/library/python:3.11-slim", "prom/prometheus:v3.5.0"
_PATH = "/usr/local/bin:/usr/sbin:/usr/bin"
_DEBIAN = "python3,python3-pip,python3-venv,ca-certificates,libnuma1,libgomp1"
# What the tests' environment has, and an image of vLLM's does not.
_NOT_VLLMS = re.compile(r"baton|^(lmcache|aiofiles|nvtx|sortedcontainers|kubernetes|xxhash|\.)")


def buildah(*words):
    settings = {"CONTAINERS_STORAGE_CONF": "storage.conf", "CONTAINERS_CONF": "containers.conf"}
    variables = {**os.environ, **{name: str(FOLDER / file) for name, file in settings.items()}}
    command = [program("buildah"), *map(str, words)]
    result = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]
    return result.stdout.strip()


def build(dockerfile, tag, context=ROOT):
    authorities = Path(ssl.get_default_verify_paths().cafile).resolve()  # for pip's index
    flags = ["--isolation=chroot", "--pull-never", "--format=docker"]
    flags += [f"--volume={authorities}:/etc/ssl/certs/ca-certificates.crt:ro"]
    return buildah("build", *flags, "--file", dockerfile, "--tag", tag, context)


def settings_of(image):
    return json.loads(buildah("inspect", "--type=image", image))["Docker"]["config"]


def assemble_bases():
    """Under the names that the Dockerfiles and Compose ask for."""
    assert os.geteuid() == 0, "images are built and run as root"
    assert sys.version_info[:2] == (3, 11), "the base takes its vLLM from a Python 3.11 environment"
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "storage.conf").write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{FOLDER}/store"\nrunroot = "{FOLDER}/run"\n'
    )
    (FOLDER / "containers.conf").write_text(
        '[containers]\ncgroups = "disabled"\n[engine]\nevents_logger = "file"\nlock_type = "file"\n'
    )
    buildah("rm", "--all")
    if (done := FOLDER / _recipe()).exists():
        return
    buildah("rmi", "--all", "--force")
    for outdated in FOLDER.glob("?" * len(done.name)):
        outdated.unlink()
    dockerfile = (ROOT / "deploy/docker/engine.Dockerfile").read_text()
    vllm = re.search(r"^ARG BASE_IMAGE=(.*)", dockerfile, re.M)[1]
    _assemble(PYTHON_BASE, "scratch", _add_debian, f"--env=PATH={_PATH}")
    _assemble(f"docker.io/{vllm}", PYTHON_BASE, _add_vllm, f"--env=PATH=/opt/venv/bin:{_PATH}")
    _assemble(f"docker.io/{PROMETHEUS}", PYTHON_BASE, _add_prometheus, "--user=65534:65534")
    done.touch()


def _recipe():
    steps = map(inspect.getsource, (_add_debian, _add_vllm, _add_prometheus))
    parts = (*steps, _DEBIAN, _NOT_VLLMS.pattern, (ROOT / "constraints.txt").read_text())
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def _assemble(name, base, fill, *settings):
    container = buildah("from", "--pull-never", base)
    fill(Path(buildah("mount", container)))
    buildah("config", *settings, container)
    buildah("commit", "--quiet", "--rm", "--format=docker", container, name)


def _run(*words):
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]


def _add_debian(root):
    _run(program("debootstrap"), "--variant=minbase", f"--include={_DEBIAN}", "bookworm", root)
    _run("chroot", root, "apt-get", "clean")


def _add_vllm(root):
    _run("chroot", root, "python3", "-m", "venv", "--without-pip", "/opt/venv")
    packages = Path(sysconfig.get_path("purelib")).iterdir()
    wanted = [path for path in packages if not _NOT_VLLMS.search(path.name)]
    _run("cp", "-a", *wanted, root / "opt/venv/lib/python3.11/site-packages")


def _add_prometheus(root):
    _run("cp", program("prometheus"), root / "usr/bin")
    _run("install", "-d", "-o", "65534", root / "prometheus")

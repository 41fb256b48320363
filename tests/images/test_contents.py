"""What the built images hold."""

import contextlib
import signal
import subprocess

import pytest

from tests.support.deployed import images
from tests.support.deployed.containers import Container, Spec
from tests.support.engines import ROOT
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.full]


@pytest.fixture
def start(network, tmp_path, built):
    with contextlib.ExitStack() as stack:

        def start(name, *words, entrypoint=None):
            image = next((each for each in built if name in each), name)
            spec = Spec(image, list(words), {}, [], entrypoint)
            container = Container(spec, network, address := network.join(), tmp_path / address)
            return stack.enter_context(contextlib.closing(container))

        yield start


def packages(container, folder):
    found = container.root.glob(f"{folder}/lib/python*/site-packages/*.dist-info")
    return {path.stem.lower() for path in found}


def test_a_builder_gets_the_source_and_nothing_else(start, tmp_path):
    (file := tmp_path / "Dockerfile").write_text(f"FROM {images.PYTHON_BASE}\nCOPY . /src\n")
    images.build(file, "context")
    folder = start("context", "sleep", "600").root / "src"
    sent = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    source = subprocess.check_output(
        ["git", "ls-files", "*/baton_*/*"], cwd=ROOT, text=True
    ).split()
    others = {"pyproject.toml", "README.md", "constraints.txt", "deploy/docker/add_to_base.py"}
    assert sent == {*source, *others}


def test_the_proxys_image_is_small_and_has_no_torch(start):
    proxy = start("baton-proxy", "serve", "--admin-key", "key")
    names = {each.partition("-")[0] for each in packages(proxy, "opt/baton")}
    assert "baton_pd" in names and not names & {"torch", "vllm", "numpy", "lmcache", "pip"}
    assert sum(path.lstat().st_size for path in (proxy.root / "opt").rglob("*")) < 200e6
    tracing = "import baton_proxy.telemetry.tracing, opentelemetry.exporter.otlp.proto.grpc"
    assert proxy.exec("python3", "-c", tracing).returncode == 0
    until(lambda: "listening on http://0.0.0.0:8000" in proxy.log.read_text())
    assert proxy.exec("id", "-u").stdout == "10001\n"


def test_the_engines_image_adds_to_its_base_and_replaces_nothing(start):
    (base,) = (
        name
        for name in images.buildah("images", "--format={{.Name}}:{{.Tag}}").split()
        if "vllm" in name
    )
    before, after = (
        packages(start(name, "600", entrypoint=["sleep"]), "opt/venv")
        for name in (base, "baton-engine")
    )
    assert before < after
    added = {"baton_pd", "kubernetes_asyncio", "xxhash", "lmcache", "aiofiles", "nvtx"}
    assert {each.partition("-")[0] for each in after - before} == {*added, "sortedcontainers"}


def test_an_engine_that_is_its_containers_first_process_can_be_stopped_while_it_starts(start):
    engine = start("baton-engine", "engine", "--role", "both", "--model", "/nowhere")
    until(lambda: "BATON_KV_SECRET is not set" in engine.log.read_text(), 120)
    assert engine.stop(10) == 128 + signal.SIGTERM

"""Baton as users get it: from a wheel or a git URL, in an environment outside the checkout."""

import asyncio
import contextlib
import email
import functools
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import httpx
import pytest

from tests.support.deployed.up import Up
from tests.support.engines import ROOT
from tests.support.stand_in import StandIn
from tests.support.waiting import eventually, free_port, until


def run(*command, cwd="/"):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-coz", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository)  # by way of the sdist
    (built,) = folder.glob("*.whl")
    return built


def install(python, source, folder):
    run(python, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--no-compile", source)
    return folder


@pytest.fixture(scope="session")
def installs(wheel, repository, tmp_path_factory):
    sources = {"wheel": wheel, "git": f"git+{repository.as_uri()}"}
    return functools.cache(
        lambda name: install(sys.executable, sources[name], tmp_path_factory.mktemp(name))
    )


@pytest.fixture
def python_3_10():
    python = Path(sys.prefix, "python3.10/bin/python3.10")
    assert python.exists(), "run `make programs`"
    return python


async def check_that_it_serves(venv):
    prefill, decode, port = await StandIn().start(), await StandIn().start(), free_port()
    arguments = ["serve", "--port", str(port), "--prefill", prefill.url, "--decode", decode.url]
    arguments += ["--min-prefill-tokens", "0"]
    process = await asyncio.create_subprocess_exec(venv / "bin/baton", *arguments, cwd="/")
    may_finish = asyncio.Event()

    async def answer_late(seen, reply):
        await may_finish.wait()
        await decode.answer(seen, reply)

    decode.behave = answer_late
    transport = httpx.AsyncHTTPTransport(retries=8)
    try:
        async with httpx.AsyncClient(transport=transport, timeout=60) as http:
            url = f"http://127.0.0.1:{port}/v1/completions"
            asking = asyncio.create_task(http.post(url, json={"prompt": "Hello"}))
            await eventually(lambda: decode.seen, limit_secs=60)
            process.terminate()  # a request in flight still gets its answer
            await asyncio.sleep(0.5)
            may_finish.set()
            assert (await asking).json()["choices"][0]["text"] == decode.url
        assert "baton" in decode.seen[0].body["kv_transfer_params"]
        assert await process.wait() in (0, -signal.SIGTERM)
    finally:
        if process.returncode is None:
            process.kill()
        for engine in (prefill, decode):
            engine.kill()
            engine.control.close()


def test_the_wheel_declares_its_extras_and_needs_no_engine(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = email.message_from_bytes(
            archive.read(next(name for name in names if name.endswith("/METADATA")))
        )
    assert (metadata["Name"], metadata["Requires-Python"]) == ("baton-pd", ">=3.10")
    assert {"vllm", "lmcache", "rbln", "tracing"} <= set(metadata.get_all("Provides-Extra"))
    always = [line for line in metadata.get_all("Requires-Dist") if "extra ==" not in line]
    assert not [line for line in always if re.match("torch|vllm|rebel|lmcache", line)]
    packages = {name.split("/")[0] for name in names if ".dist-info/" not in name}
    assert packages == {"baton_proxy", "baton_connector", "baton_deploy"}


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
async def test_serve_runs_with_neither_torch_nor_vllm(installs, source):
    assert not re.search("torch|vllm", run(installs(source) / "bin/pip", "list"))
    await check_that_it_serves(installs(source))


@pytest.mark.parametrize("command", ["up --port 0", "engine --role decode --model m"])
def test_a_missing_vllm_gets_one_sentence(installs, command):
    baton = installs("wheel") / "bin/baton"
    result = subprocess.run([baton, *command.split()], capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "vLLM is not installed" in line) == (1, True)


IMPORT_EVERYTHING = """
import importlib, pathlib, py_compile, sys
assert sys.version_info[:2] == (3, 10)
for package in ("baton_proxy", "baton_connector", "baton_deploy"):
    folder = pathlib.Path(importlib.import_module(package).__file__).parent
    for file in folder.rglob("*.py"):
        parts = file.relative_to(folder.parent).with_suffix("").parts
        text = file.read_text()
        needs_vllm = "vllm_adapter" in parts or ".vllm_adapter" in text or "from vllm." in text
        if (needs_vllm and package == "baton_connector") or "__main__" in parts:
            py_compile.compile(file, doraise=True)
        else:
            print(importlib.import_module(".".join(parts).removesuffix(".__init__")).__name__)
"""


async def test_the_wheel_imports_and_serves_on_python_3_10(python_3_10, wheel, tmp_path):
    venv = install(python_3_10, f"{wheel}[tracing]", tmp_path / "venv")
    assert "baton_connector.transfer.receiver" in run(venv / "bin/python", "-c", IMPORT_EVERYTHING)
    await check_that_it_serves(venv)


@contextlib.contextmanager
def serving(venv, folder, *flags, **variables):
    """Run `baton up` after lending the environment the vLLM that the tests have."""
    (site,) = venv.glob("lib/python*/site-packages")
    lent = site / "lent-vllm.pth"
    lent.write_text(sysconfig.get_path("purelib"))
    try:
        where = "import baton_connector; print(baton_connector.__file__)"
        assert run(venv / "bin/python", "-c", where).startswith(str(site))
        with contextlib.closing(Up([venv / "bin/baton"], folder, *flags, **variables)) as up:
            up.wait_for("Serving on")
            yield up
    finally:
        lent.unlink()


@pytest.mark.engines
def test_up_from_the_wheel_shows_a_transfer_and_stops_at_ctrl_c(installs, tmp_path):
    with serving(installs("wheel"), tmp_path, "--race") as up:
        assert re.search(r"waiting for .*prefill-0 is ready.*Answer: \w", up.output, re.DOTALL)
        read = re.search(r"prefill +[\d,]+ ms +read (\d+) prompt tokens", up.output)[1]
        assert f" ms   {read} tokens crossed as 5,898,240 bytes of KV" in up.output
        assert re.search(r"decode +[1-9][\d,]* ms +wrote [1-9]", up.output)
        gaps = re.findall(
            r"(Unsplit|Through Baton).*longest gap is [\d.]+ m?s\n  \|.*\|", up.output
        )
        assert gaps == ["Unsplit", "Through Baton"]
        assert up.output.index("longest gap") < up.output.index(f"page is at {up.http.base_url}")
        assert up.http.get("/readiness").status_code == 200
        curl = shlex.split(re.search(r"curl .*", up.output)[0])
        assert '"finish_reason":"' in run(*curl, "--fail")
        up.process.send_signal(signal.SIGINT)
        assert up.wait_for_exit() == 0
        assert up.survivors() == []
        assert "Traceback" not in up.output


@pytest.mark.engines
@pytest.mark.full
def test_up_from_git_honours_variables_outlives_an_engine_and_stops_at_sigterm(installs, tmp_path):
    keys = {"BATON_API_KEY": "client", "BATON_ENGINE_API_KEY": "engine"}
    with serving(installs("git"), tmp_path, BATON_KV_EVENTS="1", **keys) as up:
        assert "bytes of KV" in up.output
        long = {"prompt": [7] * 200, "max_tokens": 1}
        up.http.post("/v1/completions", json=long, headers={"authorization": "Bearer client"})
        assert up.http.get("/workers").status_code == 401
        status = [sys.executable, "-m", "baton_deploy", "status", "--json", str(up.http.base_url)]

        def workers():
            return json.loads(subprocess.check_output(status))["workers"]

        until(lambda: all(each["follows_kv_events"] for each in workers()))
        body, key = {"prompt": "Hello", "max_tokens": 2}, {"authorization": "Bearer client"}
        assert up.http.post("/v1/completions", json=body).status_code == 401
        up.engine("kv_producer").kill()
        assert up.http.post("/v1/completions", json=body, headers=key).status_code == 200
        up.wait_for("Engine prefill-0 has stopped")
        until(lambda: up.http.get("/readiness").status_code == 503)
        up.process.terminate()
        assert up.wait_for_exit() == 0
        assert up.survivors() == []

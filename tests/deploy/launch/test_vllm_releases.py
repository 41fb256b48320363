"""`baton engine` under the real servers of vLLM's oldest and newest releases."""

import os
import subprocess

import pytest

from baton_deploy.launch import releases
from tests.support import vendor
from tests.support.deployed.launching import launch
from tests.support.engines import BATON
from tests.support.releases import NEWEST_SOURCE, variables

OLD, NEW = "openai/api_server.py", "launchers/api_server/entry.py"


@pytest.fixture
def vllm_with(tmp_path, monkeypatch):
    def make(files):
        for name, text in files.items():
            (file := tmp_path / "vllm/entrypoints" / name).parent.mkdir(parents=True)
            file.write_text(text)
        monkeypatch.setattr(releases, "_folder", lambda: tmp_path / "vllm")

    return make


@pytest.mark.parametrize("file", [OLD, NEW])
def test_either_server_is_enough(vllm_with, file):
    vllm_with({file: 'if __name__ == "__main__": main()'})
    assert releases.server_module() == f"vllm.entrypoints.{file[:-3].replace('/', '.')}"


def test_a_vllm_with_no_server_to_run_is_named(vllm_with, tmp_path):
    vllm_with({NEW: "def main(): ..."})
    output = launch("--model", tmp_path).output
    assert "has no server that Baton can start: neither vllm.entrypoints.launchers" in output


def oldest(folder):
    """The vendor's oldest release brings it, with a plug-in that must stay off."""
    for name in ("vllm", "gguf"):
        (folder / name).symlink_to(vendor.install("0.11.0") / name)
    return {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}


def newest(folder):
    (folder / "meteorjson.py").touch()  # its server imports this, and uses it only for requests
    return variables(NEWEST_SOURCE)


@pytest.mark.full
@pytest.mark.parametrize("release", [oldest, newest])
def test_vllms_server_reads_every_flag_and_gets_as_far_as_the_model(release, tmp_path):
    environment = {**os.environ, **release(tmp_path)}
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), environment["PYTHONPATH"]])
    (tmp_path / "config.json").write_text("{}")
    command = [*BATON, "engine", "--role", "decode", "--model", tmp_path, "--drain-secs", "7"]
    result = subprocess.run(
        [*command, "--", "--host", "127.0.0.1", "--port", "0"],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert "'shutdown_timeout': 7" in result.stdout + result.stderr

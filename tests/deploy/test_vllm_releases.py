"""`baton engine` under the real servers of vLLM's oldest and newest releases."""

import os
import subprocess

import pytest

from baton_deploy.launch import releases
from tests.support import vendor
from tests.support.engines import BATON
from tests.support.launching import launch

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


@pytest.mark.full
@pytest.mark.parametrize("release", vendor.RELEASES)
def test_vllms_server_reads_every_flag_and_gets_as_far_as_the_model(release, tmp_path):
    (tmp_path / "vllm").symlink_to(vendor.install(release) / "vllm")
    (tmp_path / "config.json").write_text("{}")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    command = [*BATON, "engine", "--role", "decode", "--model", tmp_path, "--drain-secs", "7"]
    result = subprocess.run(
        [*command, "--", "--host", "127.0.0.1", "--port", "0"],
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert "'shutdown_timeout': 7" in result.stdout + result.stderr

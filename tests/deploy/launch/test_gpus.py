"""`baton engine` and `baton up` on machines that seem to have GPUs."""

import json
import os
import subprocess

import click
import pytest

from baton_deploy.launch import gpus
from baton_deploy.launch.cpu import CPU_ENVIRONMENT
from baton_deploy.launch.gpus import Gpus
from tests.support.deployed import nvml
from tests.support.deployed.launching import launch
from tests.support.engines import BATON

CUDA = "CUDA_VISIBLE_DEVICES"


def share_out(num_engines, count, listed="", flags=()):
    variables = {CUDA: listed} if listed else {}
    shares = Gpus("cuda", CUDA, listed, count).share_out(num_engines, flags, variables)
    return [(share.variables[CUDA], share.memory) for share in shares]


@pytest.mark.parametrize(
    ("count", "listed", "flags", "shares"),
    [
        (8, "", [], ["0", "1"]),
        (8, "", ["-tp", "2"], ["0,1", "2,3"]),
        (8, "", ["--pipeline_parallel_size=2", "-dp=2"], ["0,1,2,3", "4,5,6,7"]),
        (8, "", ["-dp", "8", "-dpl", "1", "-pcp", "2", "-dpb", "mp"], ["0,1", "2,3"]),
        (2, " 5, 3,\n", [], ["5", "3"]),
        (2, "GPU-8932f937,GPU-0aa1", [], ["GPU-8932f937", "GPU-0aa1"]),
        (1, "MIG-41b3,MIG-GPU-8932/1/0", [], ["MIG-41b3", "MIG-GPU-8932/1/0"]),
        (4, "2-5", ["-tp", "2"], ["2,3", "4,5"]),
        (None, "0.0,0.1", [], ["0.0", "0.1"]),
    ],
)
def test_engines_get_devices_of_their_own_and_all_their_memory(count, listed, flags, shares):
    assert share_out(2, count, listed, flags) == [(share, None) for share in shares]


def test_engines_share_devices_only_when_they_must():
    assert share_out(2, 1) == [("0", 0.42)] * 2
    assert share_out(3, 2) == [("0", 0.42), ("1", None), ("0", 0.42)]
    assert share_out(3, 3, flags=["-tp", "2"]) == [("0,1", 0.28)] * 3
    assert share_out(2, 1, "1,99") == [("1", 0.42)] * 2
    assert share_out(2, 1, flags=["--gpu-memory-utilization=0.1"]) == [("0", 0.1)] * 2


@pytest.mark.parametrize(
    ("count", "listed", "flags", "cause"),
    [
        (1, "", ["-tp", "2"], "needs 2 of vLLM's cuda devices, one for each rank, and there are 1"),
        (0, "-1", [], "there are 0 with CUDA_VISIBLE_DEVICES='-1'"),
        (None, "", [], "list them in CUDA_VISIBLE_DEVICES"),
        (1, "", ["--gpu-memory-utilization", "0.9"], "cannot each take 90% of its memory"),
        (1, "", ["--device_memory_utilization", "0.5"], "cannot each take 50% of its memory"),
        (2, "", ["--device-ids", "1"], "set CUDA_VISIBLE_DEVICES instead"),
        (2, "", ["-tp", "0"], "invalid size value: '0'"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_fix(count, listed, flags, cause):
    with pytest.raises(click.ClickException, match=cause):
        share_out(2, count, listed, flags)


def test_both_of_rocms_variables_agree():
    _, second = Gpus("rocm", CUDA, "2,3", 2).share_out(2, [], {"HIP_VISIBLE_DEVICES": "2,3"})
    assert second.variables == {CUDA: "3", "HIP_VISIBLE_DEVICES": "3"}


def test_a_cpu_build_is_known_without_the_cost_of_asking(monkeypatch):
    monkeypatch.delattr(subprocess, "run")
    assert gpus.find_gpus() is None


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def pretend(num_gpus):
        for name in (*CPU_ENVIRONMENT, CUDA):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PYTHONPATH", nvml.environment(tmp_path, num_gpus)["PYTHONPATH"])
        monkeypatch.syspath_prepend(tmp_path)

    return pretend


def test_where_vllm_finds_cuda_an_engine_keeps_vllms_defaults(machine, tmp_path):
    machine(2)
    output, command, variables = launch("--model", tmp_path)
    assert "on NVIDIA H100 (cuda), with vLLM's defaults" in output
    assert not {"--dtype", "--enforce-eager", "--max-model-len"} & set(command)
    assert not CPU_ENVIRONMENT.keys() & variables.keys()


@pytest.mark.full
def test_vllm_counts_only_the_devices_that_the_variable_leaves(machine, monkeypatch):
    machine(4)
    monkeypatch.setenv(CUDA, "3,1,7")
    assert gpus.find_gpus() == Gpus("cuda", CUDA, "3,1,7", 2, "NVIDIA H100")


@pytest.mark.full
def test_a_cuda_build_with_no_gpu_is_refused_unless_it_is_told_to_use_the_cpu(machine, tmp_path):
    machine(0)
    assert "vLLM finds no device" in launch("--model", tmp_path).output
    assert "--enforce-eager" in launch("--model", tmp_path, VLLM_TARGET_DEVICE="cpu").command


PLUG_IN = """
from vllm.platforms.interface import Platform, PlatformEnum

class Other(Platform):
    _enum, device_name, device_type = PlatformEnum.OOT, "other", "other"
"""


@pytest.mark.full
def test_a_plug_in_takes_over_a_cpu_build_and_need_tell_little(tmp_path, monkeypatch):
    (tmp_path / "other_platform.py").write_text(PLUG_IN)
    (tmp_path / "other.py").write_text("def find(): return 'other_platform.Other'")
    (build := tmp_path / "other-1.dist-info").mkdir()
    (build / "METADATA").write_text("Name: other\nVersion: 1\n")
    (build / "entry_points.txt").write_text("[vllm.platform_plugins]\nother = other:find\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)
    shares = gpus.find_gpus().share_out(2, [], {})
    assert [(share.variables, share.memory) for share in shares] == [({}, 0.42)] * 2


PLATFORMS = """
class current_platform:
    device_name = device_type = "cuda"
    device_control_env_var = "CUDA_VISIBLE_DEVICES"
    is_cpu = lambda: False
    device_count = lambda: 2
"""
SERVER = """
import http.server, json, os, sys, time

def tell(event):
    with open(os.environ["EVENTS"], "a") as events:
        print(json.dumps([event, sys.argv, dict(os.environ)]), file=events)

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404 if self.path == "/metrics" else 200)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "model"}]}')

if __name__ == "__main__":
    tell("starts")
    time.sleep(1)
    tell("is ready")
    http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


def made_up_vllm(folder, platforms):
    """With no `openai.api_server`, as from 0.37 on. Returns the variables that find it."""
    server = folder / "vllm/entrypoints/launchers/api_server/entry.py"
    server.parent.mkdir(parents=True)
    server.write_text(SERVER)
    (folder / "vllm/__init__.py").touch()
    (folder / "vllm/platforms.py").write_text(platforms)
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    return {"PYTHONPATH": path, "EVENTS": str(folder / "events"), "TMPDIR": str(folder)}


def up(variables, *flags):
    command = [*BATON, "up", "--port", "0", "--model", "s3://bucket/model", "--weights-id", "v1"]
    result = subprocess.run([*command, *flags], env=variables, capture_output=True, text=True)
    return result.stdout + result.stderr


def test_up_starts_engines_that_share_a_gpu_in_turn(tmp_path):
    output = up(made_up_vllm(tmp_path, PLATFORMS), "--decode-count", "2")
    assert "prefill-0 gets 42% of the memory of device 0\n  decode-0 gets device 1\n" in output
    assert "Starting 3 vLLM engines on cuda;" in output
    assert "decode-1 is ready" in output
    events = {"0": [], "1": []}
    for line in (tmp_path / "events").read_text().splitlines():
        event, flags, variables = json.loads(line)
        events[variables[CUDA]].append(event)
        assert ("--gpu-memory-utilization 0.42" in " ".join(flags)) is (variables[CUDA] == "0")
        assert '"weights_id": "v1"' in " ".join(flags)
        assert not {"OMP_NUM_THREADS", *CPU_ENVIRONMENT} & variables.keys()
    assert events == {"0": ["starts", "is ready"] * 2, "1": ["starts", "is ready"]}


def test_a_vllm_that_fails_to_tell_its_platform_is_quoted(tmp_path):
    output = up(made_up_vllm(tmp_path, "raise ImportError('libcuda.so.1 is missing')"))
    assert "vLLM failed to find its platform" in output
    assert "ImportError: libcuda.so.1 is missing" in output

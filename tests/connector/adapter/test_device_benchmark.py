"""`bench.kv_device` is how users check a device, so it must run anywhere and be able to fail."""

import subprocess
import sys

import pytest
import torch

from bench import kv_device
from tests.support.engines import ROOT

# As on a machine that has nothing but torch and Baton.
WITHOUT_OTHERS = """
import runpy, sys
sys.modules.update(dict.fromkeys(["vllm", "tests", "pytest", "numpy", "transformers"]))
runpy.run_module("bench.kv_device", run_name="__main__", alter_sys=True)
"""


def test_it_needs_only_torch_and_baton():
    command = [sys.executable, "-c", WITHOUT_OTHERS, "--tokens=128", "--rounds=1"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.endswith("Every byte of every load was right.\n"), result.stderr
    assert ("finds no GPU" in result.stdout) != torch.cuda.is_available()


@pytest.mark.parametrize("block", [0, 1])
def test_one_wrong_bit_fails_it(block):
    cache = kv_device.Cache(kv_device.LAYOUTS["gpu"], 32, 32, seed=0)
    cache.fill()
    cache.tensors[7].view(torch.int16)[block, 3, 2, 1] ^= 1
    with pytest.raises(SystemExit, match="layer 7 has wrong bytes"):
        cache.check_and_clear(32)

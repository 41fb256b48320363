"""The connector under each vendor release's own code. Two releases cannot share a process."""

import subprocess
import sys

import pytest

from tests.support import vendor
from tests.support.engines import ROOT


@pytest.mark.parametrize("release", vendor.RELEASES)
def test_the_vendors_scheduler_allocation_and_hooks(release):
    # With no plug-in the platform stays the CPU.
    environment = vendor.environment(release, VLLM_PLUGINS="", STAND_IN_NPUS="RBLN-CR03")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/rbln/checks.py"]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-2000:]

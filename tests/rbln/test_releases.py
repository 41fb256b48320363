"""The connector under each vendor release's own code. Two releases cannot share a process."""

import json
import subprocess
import sys

import pytest

from tests.support import vendor
from tests.support.engines import MODEL, ROOT


@pytest.mark.parametrize("release", vendor.RELEASES)
def test_the_vendors_scheduler_allocation_and_hooks(release):
    # With no plug-in the platform stays the CPU.
    environment = vendor.environment(release, VLLM_PLUGINS="", STAND_IN_NPUS="RBLN-CR03")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "--show-capture=no",
        "tests/rbln/checks.py",
    ]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-2000:]


@pytest.mark.full
@pytest.mark.parametrize("release", vendor.RELEASES)
def test_the_vendors_plug_in_takes_the_path_that_builds_connectors(release, tmp_path):
    command = [sys.executable, "tests/rbln/configure.py", MODEL]
    environment = vendor.environment(
        release, STAND_IN_NPUS="RBLN-CR03", VLLM_CACHE_ROOT=str(tmp_path)
    )
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-5000:]
    assert "is not stable" not in result.stdout + result.stderr
    scheduler, sizes, unknown_flags = json.loads(result.stdout.splitlines()[-1])
    assert scheduler.startswith("vllm_rbln.v1.core.rbln_scheduler.")
    assert (sizes, unknown_flags) == ([1024, 128, 8], ["--enable-prompt-tokens-details"])

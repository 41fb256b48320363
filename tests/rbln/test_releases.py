"""The connector under each vendor release's own code. Two releases cannot share a process."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from baton_deploy.launch.offload import NO_USAGE_REPORTS
from tests.offload.server import CacheServer
from tests.support import releases, vendor
from tests.support.engines import MODEL, ROOT

NEWEST, *OLDER = EVERY = [*vendor.RELEASES, *vendor.PRE_RELEASES]


def run_checks(release, file, **variables):
    # With no plug-in the platform stays the CPU.
    environment = vendor.environment(
        release, VLLM_PLUGINS="", STAND_IN_NPUS="RBLN-CR03", **variables
    )
    releases.run_tests(environment, f"tests/rbln/{file}")


@pytest.mark.parametrize(
    "release", [NEWEST, *(pytest.param(each, marks=pytest.mark.full) for each in OLDER)]
)
def test_the_vendors_scheduler_allocation_and_hooks(release):
    run_checks(release, "checks.py")


@pytest.mark.full
@pytest.mark.parametrize("release", [each for each in EVERY if each != "0.11.0"])  # no stages
def test_the_shapes_of_the_vendors_reference_deployment(release):
    run_checks(release, "reference_checks.py")


@pytest.mark.full
@pytest.mark.parametrize("release", vendor.REFUSED)
def test_a_release_that_can_give_wrong_kv_does_not_start(release):
    run_checks(release, "refused_checks.py")


@pytest.mark.full
@pytest.mark.parametrize("release", EVERY)
def test_lmcaches_rbln_back_end_under_the_vendors_code(release, tmp_path):
    with contextlib.closing(CacheServer(tmp_path)) as server:
        port = str(server.wait_until_ready().address.port)
        run_checks(release, "offload_checks.py", LMCACHE_PORT=port, **NO_USAGE_REPORTS)


@pytest.mark.full
@pytest.mark.parametrize("release", EVERY)
def test_the_vendors_plug_in_takes_the_path_that_builds_connectors(release, tmp_path):
    command = [sys.executable, "tests/rbln/configure.py", MODEL]
    environment = vendor.environment(
        release, STAND_IN_NPUS="RBLN-CR03", VLLM_CACHE_ROOT=str(tmp_path)
    )
    environment["PYTHONPATH"] += f"{os.pathsep}{vendor.LMCACHE_STAND_IN}"
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-5000:]
    assert "is not stable" not in result.stdout + result.stderr
    scheduler, sizes, unknown_flags, lmcache = json.loads(result.stdout.splitlines()[-1])
    assert lmcache == "lmcache_rbln.integration.vllm.connector"  # by the vendor's registry
    assert scheduler.startswith("vllm_rbln.v1.core.rbln_scheduler.")
    assert sizes == [1024, 128, 8]
    assert [flag for flag in unknown_flags if flag.startswith("--")] == [  # the HTTP server's
        "--enable-prompt-tokens-details",
        "--disable-access-log-for-endpoints",
    ]

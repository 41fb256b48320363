"""Runs vLLM's supervisor of a server for each data-parallel rank, as only `vllm serve` would."""

import argparse
import os
import sys
from importlib import metadata
from typing import Any

import uvloop

from baton_deploy.launch.ask_vllm import parse_flags, serve_module

_NPUS = "RBLN_VISIBLE_DEVICES"


def main() -> int:
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # as `vllm serve` does
    flags = parse_flags()
    serve_module().ServeSubcommand().validate(flags)
    if any(each.version.startswith("0.12.0") for each in metadata.distributions(name="vllm-rbln")):
        _module()._run_vllm_dp_server = _run_on_own_npus
    supervisor = _module().DPSupervisor(flags)
    uvloop.run(supervisor.run())
    return any(server.exitcode for server in supervisor._processes)  # vLLM's would exit with 0


def _module() -> Any:
    return sys.modules[serve_module().run_dp_supervisor.__module__]  # it moved in vLLM 0.29


def _run_on_own_npus(flags: argparse.Namespace) -> None:
    """Run a rank's server. vllm-rbln 0.12.0 ignores --device-ids, and gives all the first NPUs."""
    pool = os.environ.get(_NPUS, "").replace(",", " ").split()
    os.environ[_NPUS] = ",".join(pool[int(n)] if pool else str(n) for n in flags.device_ids)
    flags.device_ids = None
    _module()._run_vllm_dp_server(flags)  # vLLM's own again, since this process was spawned


if __name__ == "__main__":
    sys.exit(main())

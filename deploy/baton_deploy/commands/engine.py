"""`baton engine`: chooses vLLM's flags and environment for a role, then becomes vLLM."""

import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

import click

from baton_connector.wire.signing import NO_SECRET_WARNING, SECRET_FILE_VARIABLE, SECRET_VARIABLE
from baton_deploy.commands.offload_server import OwnServer
from baton_deploy.launch import cpu, flags, gpus, machine, model, rbln, releases
from baton_deploy.launch.choices import Choices
from baton_deploy.launch.guard import guarded
from baton_deploy.launch.offload import QUIET, Child, Offload
from baton_proxy.fleet.engine import BOTH, KV_ROLES, Pool, Role


def run(
    role: Pool,
    model_name: str,
    connector: Mapping[str, object],
    vllm_flags: Sequence[str],
    offload: Offload | None,
    devices: int | None,
) -> NoReturn:
    if offload and role is Role.DECODE:
        raise click.UsageError(
            "only prefill engines offload, and those with --role both: a decode engine runs few "
            "prefills. Leave out the --offload flags and their variables"
        )
    machine.check_vllm()
    if not any(os.environ.get(n, "").strip() for n in (SECRET_VARIABLE, SECRET_FILE_VARIABLE)):
        click.echo(f"Warning: {NO_SECRET_WARNING}.", err=True)
    weights_id = str(connector.get("weights_id", ""))
    model.check_identity(model_name, weights_id, vllm_flags)
    kind = "two-way" if role is BOTH else role.value
    npus = rbln.find_npus()
    hardware = npus or gpus.find_gpus()
    vllm_flags, variables = spread(devices, hardware, vllm_flags, os.environ)
    if npus:
        choices = npus.choose(role, model_name, vllm_flags, variables)
        click.echo(f"Starting a {kind} engine on {npus}: {choices.summary}", err=True)
        warn_if_too_large(npus, model_name, vllm_flags, variables)
    elif hardware:
        choices = Choices(flags=(), environment={})
        click.echo(f"Starting a {kind} engine on {hardware}, with vLLM's defaults", err=True)
    else:
        choices = cpu.choose(model_name)
    offload = _start_offloading(offload, npus, vllm_flags) if offload else None
    lmcache = offload.child(choices.block_tokens, weights_id) if offload else None
    if role is Role.DECODE:  # the other roles lend unasked
        connector = {"lends_cache": True, **connector}
    command = vllm_command(role, model_name, connector, vllm_flags, choices, lmcache)
    environment = {
        "VLLM_RPC_BASE_PATH": machine.socket_folder(),
        **choices.environment,
        **variables,
    }
    if lmcache:
        environment = {**QUIET, **environment, **lmcache.environment}
    with guarded():
        os.execve(command[0], command, environment)


def spread(
    devices: int | None,
    hardware: rbln.Npus | gpus.Gpus | None,
    vllm_flags: Sequence[str],
    variables: Mapping[str, str],
) -> tuple[Sequence[str], dict[str, str]]:
    """Return the flags and variables that spread an engine over `devices`, if that is given."""
    more: dict[str, str] = {}
    if devices and isinstance(hardware, rbln.Npus):
        vllm_flags, more = hardware.spread(devices, vllm_flags, variables)
    elif devices and hardware:
        vllm_flags = flags.with_ranks_for(devices, vllm_flags)
        flags.check_use(devices, flags.num_ranks(flags.read_flags(vllm_flags)))
    elif devices:
        click.echo("Warning: --npus is ignored, since vLLM finds no NPU or GPU.", err=True)
    return vllm_flags, {**variables, **more}


def warn_if_too_large(
    npus: rbln.Npus, model_name: str, vllm_flags: Sequence[str], variables: Mapping[str, str]
) -> None:
    if lack := npus.lack_of_memory(model_name, vllm_flags, variables):
        click.echo(f"Warning: {lack}.", err=True)


def drain_flags(drain_secs: float) -> list[str]:
    """Return the flags that keep vLLM stepping after SIGTERM while it has requests or leases."""
    return ["--shutdown-timeout", str(math.ceil(drain_secs))] if drain_secs else []


def _start_offloading(
    offload: Offload, npus: rbln.Npus | None, vllm_flags: Sequence[str]
) -> Offload:
    offload.check(npus, vllm_flags)
    if offload.needs_server(npus):
        server = OwnServer(offload)  # it stays this process's child when this becomes vLLM
        if not server.has_started():
            raise click.ClickException("The engine was not started, since LMCache's server failed.")
        return server.offload
    return offload


def vllm_command(
    role: Pool,
    model_name: str,
    connector: Mapping[str, object],
    vllm_flags: Sequence[str],
    choices: Choices,
    lmcache: Child | None = None,
) -> list[str]:
    transfer = {
        "kv_connector": "BatonConnector",
        "kv_role": KV_ROLES[role],
        "kv_load_failure_policy": "recompute" if choices.recomputes else "fail",
        "kv_connector_extra_config": dict(connector),
    }
    if lmcache:
        transfer = {
            **transfer,
            "kv_connector": "MultiConnector",
            "kv_connector_extra_config": {"connectors": [transfer, lmcache.entry]},
        }
    return [
        *(sys.executable, "-m", releases.server_module()),
        *("--model", model_name),
        *("--kv-transfer-config", json.dumps(transfer)),
        *choices.flags,
        "--enable-prompt-tokens-details",
        # Each proxy replica reads the metrics several times a second.
        *("--disable-access-log-for-endpoints", "/health,/metrics,/v1/models"),
        *vllm_flags,
    ]

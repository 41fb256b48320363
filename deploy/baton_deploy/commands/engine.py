"""`baton engine`: chooses vLLM's flags and environment for a role, then becomes vLLM."""

import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

import click

from baton_connector.wire.rbln import MIXED_CACHES
from baton_connector.wire.signing import NO_SECRET_WARNING, SECRET_FILE_VARIABLE, SECRET_VARIABLE
from baton_deploy.commands.offload_server import OwnServer
from baton_deploy.launch import cpu, flags, gpus, machine, model, nixl, rbln, releases, supervisor
from baton_deploy.launch.choices import Choices
from baton_deploy.launch.facts import Facts, find_facts
from baton_deploy.launch.guard import guarded
from baton_deploy.launch.offload import QUIET, Child, Offload
from baton_proxy.fleet.engine import BOTH, KV_ROLES, Pool, Role

CONNECTORS = BATON, NIXL, NONE = "baton", "nixl", "none"


def run(
    role: Pool,
    model_name: str,
    settings: Mapping[str, object],
    vllm_flags: Sequence[str],
    offload: Offload | None,
    devices: int | None,
    connector: str = BATON,
) -> NoReturn:
    if offload and role is Role.DECODE:
        raise click.UsageError(
            "only prefill engines offload, and those with --role both: a decode engine runs few "
            "prefills. Leave out the --offload flags and their variables"
        )
    machine.check_vllm()
    npus = rbln.find_npus()
    facts, connector = choose_connector(connector, model_name, settings, vllm_flags, offload, npus)
    if connector == NONE and role is Role.PREFILL:
        click.echo("Warning: without a connector, a prefill engine has nothing to do.", err=True)
    kind = "two-way" if role is BOTH else role.value
    hardware = npus or gpus.find_gpus()
    vllm_flags, variables = spread(devices, hardware, vllm_flags, os.environ)
    if npus:
        choices = npus.choose(role, model_name, vllm_flags, variables, facts)
        click.echo(f"Starting a {kind} engine on {npus}: {choices.summary}", err=True)
        warn_if_too_large(npus, model_name, vllm_flags, variables)
    elif hardware:
        choices = Choices(flags=(), environment={})
        click.echo(f"Starting a {kind} engine on {hardware}, with vLLM's defaults", err=True)
    else:
        choices = cpu.choose(facts.context)
    environment = {"VLLM_RPC_BASE_PATH": machine.socket_folder(), **choices.environment}
    environment |= variables
    lmcache, entry = None, dict[str, object]()
    if connector == NIXL:
        entry = nixl.entry(settings, npus)
        environment |= nixl.side_channel(settings, flags.read_flags(vllm_flags), variables)
    elif connector == BATON:
        if not any(os.environ.get(n, "").strip() for n in (SECRET_VARIABLE, SECRET_FILE_VARIABLE)):
            click.echo(f"Warning: {NO_SECRET_WARNING}.", err=True)
        if role is Role.DECODE:  # the other roles lend unasked
            settings = {"lends_cache": True, **settings}
        if offload:
            offload = _start_offloading(offload, npus, vllm_flags)
            lmcache = offload.child(choices.block_tokens, str(settings.get("weights_id", "")))
            environment = {**QUIET, **environment, **lmcache.environment}
    other = None if connector == BATON else entry
    command = vllm_command(role, model_name, settings, vllm_flags, choices, lmcache, other)
    with guarded():
        os.execve(command[0], command, environment)


def choose_connector(
    wanted: str,
    model_name: str,
    settings: Mapping[str, object],
    vllm_flags: Sequence[str],
    offload: Offload | None,
    npus: rbln.Npus | None,
) -> tuple[Facts, str]:
    """Return what is known of the model, and the connector that it gets, if it can have one."""
    if offload and wanted != BATON:
        raise click.UsageError(
            f"offloading needs BatonConnector; leave out --connector {wanted}, or the --offload "
            "flags and their variables"
        )
    is_old = npus is not None and not npus.is_at_least(0, 12)
    facts = find_facts(model_name, vllm_flags, must_ask=is_old)
    why = f"{facts.no_kv} has no KV to move" if facts.no_kv else ""
    if is_old and facts.mixes_caches and wanted == BATON:
        why = why or MIXED_CACHES
    if why and wanted != NONE and not flags.replaces_connector(vllm_flags):
        click.echo(f"{model_name} runs unsplit, with no connector or offloading: {why}.", err=True)
        return facts, NONE
    if wanted == NIXL:
        nixl.check(settings)
    elif wanted == BATON:
        model.check_identity(model_name, str(settings.get("weights_id", "")), vllm_flags)
    return facts, wanted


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
    settings: Mapping[str, object],
    vllm_flags: Sequence[str],
    choices: Choices,
    lmcache: Child | None = None,
    other: Mapping[str, object] | None = None,
) -> list[str]:
    """`other` has another connector's fields in place of Baton's. Empty, there is no connector."""
    entry = {"kv_connector": "BatonConnector", "kv_connector_extra_config": dict(settings)}
    transfer = {
        **(entry if other is None else other),
        "kv_role": KV_ROLES[role],
        "kv_load_failure_policy": "recompute" if choices.recomputes else "fail",
    }
    if lmcache:
        transfer = {
            **transfer,
            "kv_connector": "MultiConnector",
            "kv_connector_extra_config": {"connectors": [transfer, lmcache.entry]},
        }
    own_flags = [
        *(("--kv-transfer-config", json.dumps(transfer)) if "kv_connector" in transfer else ()),
        *choices.flags,
        "--enable-prompt-tokens-details",
        # Each proxy replica reads the metrics several times a second.
        *("--disable-access-log-for-endpoints", "/health,/metrics,/v1/models"),
    ]
    has_ports = flags.read_flags(vllm_flags).data_parallel_multi_port_external_lb
    return [
        *(sys.executable, "-m", supervisor.__name__ if has_ports else releases.server_module()),
        *("--model", model_name),
        *flags.leave_to_config(own_flags, vllm_flags),
        *vllm_flags,
    ]

"""`baton engine`: chooses vLLM's flags and environment for a role, then becomes vLLM."""

import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

import click

from baton_deploy.commands.offload_server import OwnServer
from baton_deploy.launch import machine, model, rbln
from baton_deploy.launch.choices import Choices
from baton_deploy.launch.offload import QUIET, Child, Offload
from baton_deploy.launch.process import stop_with_parent as stop_with_parent
from baton_proxy.fleet.engine import Role

_KV_ROLES = {Role.PREFILL: "kv_producer", Role.DECODE: "kv_consumer"}
_CPU_CONTEXT_TOKENS = 4096

CPU_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",  # GiB. Unset, one engine takes most of the machine's memory
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or every engine on the machine binds the same cores
    # Even an eager engine compiles two sampling helpers on first use, which stalls it for half a
    # minute and needs a C++ compiler.
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_NO_USAGE_STATS": "1",
}


def run(
    role: Role,
    model_name: str,
    connector: Mapping[str, object],
    vllm_flags: Sequence[str],
    offload: Offload | None = None,
) -> NoReturn:
    if offload and role is not Role.PREFILL:
        raise click.UsageError(
            "only prefill engines offload: on a decode engine, LMCache and BatonConnector would "
            "compete to load one request. Leave out the --offload flags and their variables"
        )
    machine.check_vllm()
    if npus := rbln.find_npus():
        choices = npus.choose(role, model_name, vllm_flags, os.environ)
        click.echo(f"Starting a {role.value} engine on {npus}: {choices.summary}", err=True)
    else:
        choices = _cpu_choices(model_name)
    lmcache = _start_offloading(offload, npus, choices, vllm_flags) if offload else None
    command = vllm_command(role, model_name, connector, vllm_flags, choices, lmcache)
    environment = {**choices.environment, **os.environ}
    if lmcache:
        environment = {**QUIET, **environment, **lmcache.environment}
    os.execve(command[0], command, environment)


def drain_flags(drain_secs: float) -> list[str]:
    """From 0.22 on, vLLM steps for this long while it has a request, or blocks under a lease."""
    return ["--shutdown-timeout", str(math.ceil(drain_secs))] if drain_secs else []


def _start_offloading(
    offload: Offload, npus: rbln.Npus | None, choices: Choices, vllm_flags: Sequence[str]
) -> Child:
    offload.check(npus, vllm_flags)
    if offload.needs_server(npus):
        server = OwnServer(offload)  # it stays this process's child when this becomes vLLM
        if not server.has_started():
            raise click.ClickException("The engine was not started, since LMCache's server failed.")
        offload = server.offload
    return offload.child(choices.block_tokens)


def vllm_command(
    role: Role,
    model_name: str,
    connector: Mapping[str, object],
    vllm_flags: Sequence[str],
    choices: Choices | None = None,
    lmcache: Child | None = None,
) -> list[str]:
    choices = choices or _cpu_choices(model_name)
    transfer = {
        "kv_connector": "BatonConnector",
        "kv_role": _KV_ROLES[role],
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
        # Not `vllm serve`, which fails with the community CPU build.
        *(sys.executable, "-m", "vllm.entrypoints.openai.api_server"),
        *("--model", model_name),
        *("--kv-transfer-config", json.dumps(transfer)),
        *choices.flags,
        "--enable-prompt-tokens-details",
        # Each proxy replica reads the metrics several times a second.
        *("--disable-access-log-for-endpoints", "/health,/metrics,/v1/models"),
        *vllm_flags,
    ]


def _cpu_choices(model_name: str) -> Choices:
    context = min(_CPU_CONTEXT_TOKENS, model.context_tokens(model_name) or _CPU_CONTEXT_TOKENS)
    flags = ("--dtype", "float32", "--max-model-len", str(context), "--enforce-eager")
    return Choices(flags, CPU_ENVIRONMENT)

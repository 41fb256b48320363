"""`baton engine`: chooses vLLM's flags and environment for a role, then becomes vLLM."""

import ctypes
import json
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

import click

from baton_deploy import machine, model, rbln
from baton_deploy.choices import Choices
from baton_proxy.fleet.engine import Role

_KV_ROLES = {Role.PREFILL: "kv_producer", Role.DECODE: "kv_consumer"}
_CPU_CONTEXT_TOKENS = 4096
_PR_SET_PDEATHSIG = 1

CPU_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",  # GiB. Unset, one engine takes most of the machine's memory
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or every engine on the machine binds the same cores
    # Even an eager engine compiles two sampling helpers on first use, which stalls it for half a
    # minute and needs a C++ compiler.
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_NO_USAGE_STATS": "1",
}


def run(
    role: Role, model_name: str, connector: Mapping[str, object], vllm_flags: Sequence[str]
) -> NoReturn:
    machine.check_vllm()
    if npus := rbln.find_npus():
        choices = npus.choose(role, model_name, vllm_flags, os.environ)
        click.echo(f"Starting a {role.value} engine on {npus}: {choices.summary}", err=True)
    else:
        choices = _cpu_choices(model_name)
    command = vllm_command(role, model_name, connector, vllm_flags, choices)
    os.execve(command[0], command, {**choices.environment, **os.environ})


def vllm_command(
    role: Role,
    model_name: str,
    connector: Mapping[str, object],
    vllm_flags: Sequence[str],
    choices: Choices | None = None,
) -> list[str]:
    choices = choices or _cpu_choices(model_name)
    transfer = {
        "kv_connector": "BatonConnector",
        "kv_role": _KV_ROLES[role],
        "kv_load_failure_policy": "recompute" if choices.recomputes else "fail",
        "kv_connector_extra_config": dict(connector),
    }
    return [
        # Not `vllm serve`, which fails with the community CPU build.
        *(sys.executable, "-m", "vllm.entrypoints.openai.api_server"),
        *("--model", model_name),
        *("--kv-transfer-config", json.dumps(transfer)),
        *choices.flags,
        "--enable-prompt-tokens-details",
        *vllm_flags,
    ]


def _cpu_choices(model_name: str) -> Choices:
    context = min(_CPU_CONTEXT_TOKENS, model.context_tokens(model_name) or _CPU_CONTEXT_TOKENS)
    flags = ("--dtype", "float32", "--max-model-len", str(context), "--enforce-eager")
    return Choices(flags, CPU_ENVIRONMENT)


def stop_with_parent(parent_pid: int) -> None:
    """Have Linux send this process SIGTERM when its parent ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != parent_pid:  # it ended while this process was starting
        sys.exit(1)

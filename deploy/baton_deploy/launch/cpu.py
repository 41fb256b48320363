"""What an engine needs on CPUs, where vLLM's defaults assume that it has the machine to itself."""

from collections.abc import Mapping

import click

from baton_deploy.launch import machine
from baton_deploy.launch.choices import Choices

_CONTEXT_TOKENS = 4096

CPU_ENVIRONMENT = {
    "VLLM_CPU_KVCACHE_SPACE": "1",  # GiB. Unset, one engine takes most of the machine's memory
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or every engine on the machine binds the same cores
    # Even an eager engine compiles two sampling helpers on first use, which stalls it for half a
    # minute and needs a C++ compiler.
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_NO_USAGE_STATS": "1",
}


def choose(model_context: int | None) -> Choices:
    context = min(_CONTEXT_TOKENS, model_context or _CONTEXT_TOKENS)
    flags = ("--dtype", "float32", "--max-model-len", str(context), "--enforce-eager")
    return Choices(flags, CPU_ENVIRONMENT)


def share_out(num_engines: int, variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for each of `num_engines` engines that share this machine's cores."""
    threads = str(max(1, machine.cores() // num_engines))
    return {**CPU_ENVIRONMENT, "OMP_NUM_THREADS": threads, **variables}


def cache_bytes(variables: Mapping[str, str]) -> int:
    gib = variables["VLLM_CPU_KVCACHE_SPACE"]
    try:
        return int(gib) * machine.GIB
    except ValueError:
        raise click.ClickException(
            f"VLLM_CPU_KVCACHE_SPACE is {gib!r}, and vLLM needs a whole number of GiB."
        ) from None

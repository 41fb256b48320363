"""Reads the few of the user's vLLM flags that Baton's choices depend on."""

import argparse
import re
from collections.abc import Callable, Sequence

import click

_PARALLELISMS = {"tensor": "-tp", "pipeline": "-pp", "data": "-dp", "prefill-context": "-pcp"}


def read_flags(vllm_flags: Sequence[str]) -> argparse.Namespace:
    """Parse the flags in either of vLLM's spellings. As for vLLM, the last of two wins."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)

    def add(name: str, *more: str, kind: Callable[[str], object], default: object = None) -> None:
        spellings = (f"--{name}", *more)
        underscored = (each[:2] + each[2:].replace("-", "_") for each in spellings)
        parser.add_argument(*dict.fromkeys((*spellings, *underscored)), type=kind, default=default)

    add("block-size", kind=size)
    for name in ("max-num-seqs", "rbln-num-devices-per-local-rank"):
        add(name, kind=int)
    for name, short in _PARALLELISMS.items():
        add(f"{name}-parallel-size", short, kind=size, default=1)
    add("data-parallel-size-local", "-dpl", kind=int)
    add("gpu-memory-utilization", "--device-memory-utilization", kind=float)
    add("max-num-batched-tokens", kind=tokens)
    add("max-model-len", kind=context)
    for name in ("model", "device-ids"):
        add(name, kind=str, default="")
    for name in ("model-impl", "load-format"):
        add(name, kind=str.lower)
    parser.add_argument("--disable-sliding-window", "--disable_sliding_window", action="store_true")
    try:
        return parser.parse_known_args(vllm_flags)[0]
    except argparse.ArgumentError as error:
        raise click.UsageError(f"among vLLM's flags, {error}") from None


def size(text: str) -> int:
    """Parse a positive integer. argparse shows this function's name in its error."""
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def tokens(text: str) -> int:
    """Parse a count of tokens. For vLLM, 1k is 1,000 and 1K is 1,024."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])", text.strip(), re.IGNORECASE):
        number, suffix = match.groups()
        power = "kmgt".index(suffix.lower()) + 1
        return int(float(number) * 1000**power if suffix.islower() else int(number) * 1024**power)
    return size(text)


def context(text: str) -> int | None:
    """Parse --max-model-len. None means that vLLM is to choose."""
    return None if text.strip().lower() in ("-1", "auto") else tokens(text)


def num_ranks(given: argparse.Namespace) -> int:
    """Return how many ranks one engine has on this machine."""
    replicas = given.data_parallel_size_local or given.data_parallel_size
    each = given.tensor_parallel_size * given.pipeline_parallel_size
    return int(replicas * each * given.prefill_context_parallel_size)


def with_ranks_for(devices: int, vllm_flags: Sequence[str]) -> list[str]:
    """Add the tensor-parallel size that uses so many devices, unless one is given."""
    tensor = devices // num_ranks(read_flags(vllm_flags))
    is_given = read_flags(["-tp", "2", *vllm_flags]) == read_flags(["-tp", "3", *vllm_flags])
    more = [] if is_given or tensor < 2 else ["--tensor-parallel-size", str(tensor)]
    return [*more, *vllm_flags]


def check_use(devices: int, used: int) -> None:
    if used > devices:
        raise click.UsageError(
            f"vLLM's flags and variables need {used} devices, and --npus is {devices}"
        )
    if used < devices:
        click.echo(
            f"Warning: vLLM's flags and variables use {used} of the {devices} --npus.", err=True
        )


def replaces_connector(vllm_flags: Sequence[str]) -> bool:
    return any(flag.replace("_", "-").startswith("--kv-transfer-config") for flag in vllm_flags)

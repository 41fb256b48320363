"""Reads the few of the user's vLLM flags that Baton's choices depend on."""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import yaml

_Parse = Callable[[str], object]
_SWITCH = {"action": "store_true"}
_PARALLELISMS = {"tensor": "-tp", "pipeline": "-pp", "data": "-dp", "prefill-context": "-pcp"}


def read_flags(vllm_flags: Sequence[str], defaults: Sequence[str] = ()) -> argparse.Namespace:
    """Parse the flags in either of vLLM's spellings. As for vLLM, the last of two wins."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)

    def add(name: str, *more: str, kind: _Parse | None = None, default: object = None) -> None:
        spellings = (f"--{name}", *more)
        underscored = (each[:2] + each[2:].replace("-", "_") for each in spellings)
        how: dict[str, Any] = {"type": kind, "default": default} if kind else _SWITCH
        parser.add_argument(*dict.fromkeys((*spellings, *underscored)), **how)

    add("block-size", kind=size)
    for name in ("max-num-seqs", "rbln-num-devices-per-local-rank"):
        add(name, kind=int)
    for name, short in _PARALLELISMS.items():
        add(f"{name}-parallel-size", short, kind=size, default=1)
    for name, short in (("size-local", "-dpl"), ("rank", "-dpn"), ("start-rank", "-dpr")):
        add(f"data-parallel-{name}", short, kind=int)
    add("data-parallel-multi-port-external-lb", "-dpm")
    add("gpu-memory-utilization", "--device-memory-utilization", kind=float)
    add("max-num-batched-tokens", kind=tokens)
    add("max-model-len", kind=context)
    for name in ("model", "device-ids"):
        add(name, kind=str, default="")
    for name in ("model-impl", "load-format"):
        add(name, kind=str.lower)
    add("disable-sliding-window")
    try:
        return parser.parse_known_args([*defaults, *with_config(vllm_flags)])[0]
    except argparse.ArgumentError as error:
        raise click.UsageError(f"among vLLM's flags, {error}") from None


def with_config(vllm_flags: Sequence[str]) -> list[str]:
    """Return the flags behind those of their --config file, which is how vLLM reads them.

    This is for Baton's own reading. vLLM gets the file, which may hold a key.
    """
    if "--config" not in vllm_flags:
        return list(vllm_flags)
    path = [*vllm_flags, ""][vllm_flags.index("--config") + 1]
    try:
        config = yaml.safe_load(Path(path).read_text("utf-8"))
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise click.UsageError(f"vLLM's --config {path!r} cannot be read: {error}") from None
    if not isinstance(config, dict) or not path.endswith((".yaml", ".yml")):
        raise click.UsageError(
            f"vLLM's --config {path!r} must be a .yaml file with lines such as `dtype: bfloat16`"
        )
    config.pop("model", None)  # --model wins
    words = []
    for name, value in config.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            text = json.dumps(value, default=str) if isinstance(value, dict) else value
            words.append(f"--{name}={text}")
    return [*words, *vllm_flags]


def names_in(vllm_flags: Sequence[str]) -> set[str]:
    """Return the long names of the flags that are given, as in "max-model-len"."""
    found = (re.match(r"--(?:no[-_])?([\w-]+)", word) for word in with_config(vllm_flags))
    return {match[1].replace("_", "-") for match in found if match}


def leave_to_config(own_flags: Sequence[str], vllm_flags: Sequence[str]) -> list[str]:
    """Drop those of Baton's flags that the user's --config file sets, since flags beat a file."""
    words = with_config(vllm_flags)
    in_file, kept, name = names_in(words[: len(words) - len(vllm_flags)]), [], ""
    for word in own_flags:
        name = word[2:] if word.startswith("--") else name
        if name not in in_file:
            kept.append(word)
    return kept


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


def local_ranks(given: argparse.Namespace) -> range:
    """Return the numbers of an engine's data-parallel ranks on this machine."""
    if given.data_parallel_rank is not None:
        return range(given.data_parallel_rank, given.data_parallel_rank + 1)
    first = given.data_parallel_start_rank or 0
    return range(first, first + max(1, given.data_parallel_size_local or given.data_parallel_size))


def num_ranks(given: argparse.Namespace) -> int:
    """Return how many ranks one engine has on this machine."""
    each = given.tensor_parallel_size * given.pipeline_parallel_size
    return int(len(local_ranks(given)) * each * given.prefill_context_parallel_size)


def with_ranks_for(devices: int, vllm_flags: Sequence[str]) -> list[str]:
    """Add the tensor-parallel size that uses so many devices, unless one is given."""
    tensor = devices // num_ranks(read_flags(vllm_flags))
    is_given = read_flags(vllm_flags, ["-tp", "2"]) == read_flags(vllm_flags, ["-tp", "3"])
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
    return "kv-transfer-config" in names_in(vllm_flags)

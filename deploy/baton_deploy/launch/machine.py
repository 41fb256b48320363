"""Checks that this machine can run engines, before minutes are spent finding out."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
import psutil

from baton_deploy.launch import ask_vllm as asking
from baton_deploy.launch import releases

GIB = 1 << 30

_ASK_SECS = 300
# The three processes of an engine, less weights and KV cache.
_ENGINE_BASE_BYTES = 2 * GIB
# A Unix socket's path holds about 104 bytes, and vLLM's names take 37 of them.
_MAX_SOCKET_FOLDER_BYTES = 64
_CGROUP_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def check_vllm() -> None:
    releases.server_module()


def ask_vllm(task: str, *vllm_flags: str) -> Any:
    """Return what `ask_vllm.py` prints. `task` completes the error's "vLLM failed to"."""
    command = [sys.executable, "-m", asking.__name__, *vllm_flags]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_ASK_SECS
        )
    except subprocess.TimeoutExpired:
        raise click.ClickException(
            f"vLLM did not {task} in {_ASK_SECS} s; check the device's driver."
        ) from None
    for line in result.stdout.splitlines():
        if line.startswith(asking.MARK):
            return json.loads(line.removeprefix(asking.MARK))
    log_tail = "\n".join(f"    {line}" for line in result.stderr.splitlines()[-10:])
    raise click.ClickException(
        f"vLLM failed to {task} (exit status {result.returncode}):\n{log_tail}"
    )


def check_memory(num_engines: int, cache_bytes: int, weights_bytes: int, offload_gb: float) -> None:
    """Raise unless the host has enough memory. On a GPU, the KV cache and weights take none."""
    needed = num_engines * (_ENGINE_BASE_BYTES + cache_bytes + weights_bytes) + offload_gb * GIB
    available = _available_bytes()
    if needed > available:
        raise click.ClickException(
            f"{num_engines} engines{' and offloading' if offload_gb else ''} need about "
            f"{needed / GIB:.1f} GiB of memory and {available / GIB:.1f} GiB is available; free "
            f"some, or use fewer engines{' or a smaller model' if weights_bytes else ''}."
        )


def check_offload_memory(gb: float) -> None:
    if gb * GIB > (available := _available_bytes()):
        raise click.ClickException(
            f"Offloading is to use {gb:g} GiB of memory and {available / GIB:.1f} GiB is "
            "available; free some, or lower --offload-gb."
        )


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def socket_folder() -> str:
    """Return the temporary folder, unless its path leaves no room for the name of a socket."""
    folder = tempfile.gettempdir()
    return folder if len(os.fsencode(folder)) <= _MAX_SOCKET_FOLDER_BYTES else "/tmp"


def _available_bytes() -> int:
    limits = [path.read_text().strip() for path in _CGROUP_LIMITS if path.is_file()]
    return min([psutil.virtual_memory().available, *(int(x) for x in limits if x.isdigit())])

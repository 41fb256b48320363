"""Finds and shares out GPUs, which here means any of vLLM's devices but CPUs and RBLN's NPUs.

An engine on them keeps vLLM's own defaults.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import click
import msgspec

from baton_deploy.launch import machine, releases
from baton_deploy.launch.flags import num_ranks, read_flags

# Of a GPU that engines share. vLLM takes 92% for one engine, and each more has a context to fit.
_SHARED_PERCENT = 85
_HIP_VARIABLE = "HIP_VISIBLE_DEVICES"


class Share(NamedTuple):
    """What one engine of `baton up` gets."""

    devices: tuple[str, ...]
    variables: Mapping[str, str]
    memory: float | None  # its part of their memory, if other engines use them too

    def __str__(self) -> str:
        part = f"{self.memory:.0%} of the memory of " if self.memory else ""
        return f"{part}device{'s' * (len(self.devices) > 1)} {','.join(self.devices)}"

    def flags(self) -> list[str]:
        return ["--gpu-memory-utilization", str(self.memory)] if self.memory else []


@dataclass(frozen=True)
class Gpus:
    kind: str  # vLLM's name for the platform
    variable: str  # that chooses among them, if there is one
    listed: str  # its value
    count: int | None = None
    name: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.kind})" if self.name else self.kind

    def share_out(
        self, num_engines: int, vllm_flags: Sequence[str], variables: Mapping[str, str]
    ) -> list[Share]:
        """Give each engine devices of its own while there are enough, and then share them."""
        given, devices = read_flags(vllm_flags), self._devices()
        if given.device_ids:
            raise click.UsageError(
                f"--device-ids would give every engine the same devices; set {self.variable} "
                "instead, and they are shared out"
            )
        ranks = num_ranks(given)
        if len(devices) < ranks:
            under = f" with {self.variable}={self.listed!r}" if self.variable in variables else ""
            fix = "lower the parallel sizes" if devices else "check the driver and that variable"
            raise click.ClickException(
                f"An engine needs {ranks} of vLLM's {self.kind} devices, one for each rank, and "
                f"there are {len(devices)}{under}; {fix}."
            )
        # With no variable to choose by, every engine takes the first devices.
        num_groups = len(devices) // ranks if self.variable else 1
        names = [self.variable] if self.variable else []
        if self.kind == "rocm" and _HIP_VARIABLE in variables:  # vLLM refuses two that differ
            names.append(_HIP_VARIABLE)
        shares = []
        for group in (index % num_groups for index in range(num_engines)):
            own = tuple(devices[group * ranks : (group + 1) * ranks])
            num_sharing = len(range(group, num_engines, num_groups))
            memory = _memory(num_sharing, given.gpu_memory_utilization)
            shares.append(Share(own, dict.fromkeys(names, ",".join(own)), memory))
        return shares

    def _devices(self) -> list[str]:
        devices: list[str] = []
        for entry in self.listed.replace(",", " ").split():
            span = re.fullmatch(r"(\d{1,3})-(\d{1,3})", entry)  # as XPU's variable allows
            devices += map(str, range(int(span[1]), int(span[2]) + 1)) if span else [entry]
        devices = list(dict.fromkeys(devices))
        # CUDA counts only one MIG instance for a process, however many are named.
        if devices and (self.count is None or devices[0].upper().startswith("MIG-")):
            return devices
        if self.count is None and self.variable:
            raise click.ClickException(
                f"vLLM cannot count its {self.kind} devices; list them in {self.variable}."
            )
        count = 1 if self.count is None else self.count
        # A list ends at the first entry that names no device.
        return devices[:count] or [str(index) for index in range(count)]


def find_gpus() -> Gpus | None:
    """Ask vLLM for its GPUs, which takes as long as importing torch. None if it runs on CPUs."""
    if releases.runs_only_on_cpu():
        return None
    found = machine.ask_vllm("find its platform")
    if found.pop("is_cpu"):
        return None
    if not found["kind"]:
        raise click.ClickException(
            "vLLM finds no device, and is not built for CPUs; check the driver and the container's "
            "devices, or use an environment with a CPU vLLM."
        )
    return msgspec.convert(found, Gpus)


def _memory(num_engines: int, asked: float | None) -> float | None:
    if num_engines == 1:
        return None
    memory = _SHARED_PERCENT // num_engines / 100 if asked is None else asked
    if not 0 < memory * num_engines < 1:
        raise click.ClickException(
            f"{num_engines} engines must share a device, and cannot each take {memory:.0%} of its "
            "memory; leave out --gpu-memory-utilization or lower it, or use fewer engines."
        )
    return memory

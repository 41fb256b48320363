"""What an engine needs on Rebellions NPUs: a release that can work, its switches and devices."""

import argparse
import importlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec

import click

from baton_connector.wire.rbln import SPANS_BLOCKS, WRONG_WITH_WINDOWS, precedes_0_12
from baton_deploy.launch import fit, model
from baton_deploy.launch.choices import Choices
from baton_deploy.launch.facts import Facts
from baton_deploy.launch.flags import check_use, num_ranks, read_flags, with_ranks_for
from baton_deploy.launch.rbln_sizes import choose_sizes, sliding_window
from baton_proxy.fleet.engine import BOTH, Pool, Role

_ATOM_PREFIX = "RBLN-CA"
_RELEASE_FOR_ATOM = "vllm-rbln 0.11.2.post1"
_MODEL_PATH = "VLLM_RBLN_USE_VLLM_MODEL"
_DEVICE_TENSORS = "VLLM_RBLN_USE_DEVICE_TENSOR"
_NPUS_PER_RANK = ("VLLM_RBLN_NUM_DEVICES_PER_LOCAL_RANK", "VLLM_RBLN_TP_SIZE")  # and its old name

# A prefill engine runs one prompt at a time, and needs more only to stand in for decode.
# A two-way engine decodes as a decode engine does, and its prefills need no further slots.
_MAX_SEQS = {Role.PREFILL: 4, Role.DECODE: 8, BOTH: 8}


@dataclass(frozen=True)
class Npus:
    version: str  # of vllm-rbln
    chip: str

    def __str__(self) -> str:
        return f"{self.chip} with vllm-rbln {self.version}"

    def choose(
        self,
        role: Pool,
        model_name: str,
        vllm_flags: Sequence[str],
        variables: Mapping[str, str],
        facts: Facts,
    ) -> Choices:
        environment = {"VLLM_ENGINE_READY_TIMEOUT_S": "9600"}  # the model compiles first
        if facts.no_kv:  # the path that builds a connector refuses a model that has no chunks
            return Choices((), environment, summary="the vendor's default model path and sizes")
        given = read_flags(vllm_flags)
        given.max_model_len = given.max_model_len or facts.context
        if precedes_0_12(self.version) and sliding_window(model_name, given):
            raise click.ClickException(WRONG_WITH_WINDOWS.format(self.version))
        may_span = self.chip.upper() == SPANS_BLOCKS and self.is_at_least(0, 12)
        block, chunk, follows_chunk = choose_sizes(role, model_name, given, may_span)
        advice = f"; give the other engines --block-size {block} too" if follows_chunk else ""
        seqs = given.max_num_seqs or max(_MAX_SEQS[role], given.pipeline_parallel_size)
        flags = ["--block-size", block, "--max-num-batched-tokens", chunk, "--max-num-seqs", seqs]
        if num_ranks(given) > 1:  # where they meet
            environment |= dict.fromkeys(("RBLN_ROOT_IP", "RBLN_LOCAL_IP"), "127.0.0.1")
        # On the vendor's default path the connector is never built, and nothing says so.
        _check_on(variables, _MODEL_PATH, "no KV connector is built")
        if self.is_at_least(0, 12):
            flags += ["--model-impl", "vllm"]
            # The vendor calls its own default, asynchronous scheduling in one process, unstable.
            flags += ["--distributed-executor-backend", "mp"]
            if given.model_impl not in (None, "vllm"):
                raise click.ClickException(
                    f"With --model-impl {given.model_impl}, vllm-rbln builds no KV connector; "
                    "leave the flag out."
                )
        else:
            environment[_MODEL_PATH] = "1"
            if facts.mixes_caches:  # which these releases refuse with their sub-block cache
                environment["VLLM_RBLN_SUB_BLOCK_CACHE"] = "0"
        if self.is_at_least(0, 11, 1):  # only 0.11.0 lets a connector reach meta tensors
            _check_on(variables, _DEVICE_TENSORS, "the connector cannot reach the KV cache")
            environment[_DEVICE_TENSORS] = "1"
        if facts.takes_media and self.is_at_least(0, 11, 1) and not self.is_at_least(0, 12, 1):
            flags += ["--language-model-only"]  # they run no encoder, and would ignore an image
            advice += "; text only, since this release runs no encoder beside a connector"
        return Choices(
            [str(flag) for flag in flags],
            environment,
            recomputes=self.resumes_after_loads(),
            summary=f"block size {block}, chunk size {chunk}, max_num_seqs {seqs}{advice}",
            block_tokens=block,
        )

    @property
    def is_atom(self) -> bool:
        return self.chip.upper().startswith(_ATOM_PREFIX)

    def spread(
        self, count: int, vllm_flags: Sequence[str], variables: Mapping[str, str]
    ) -> tuple[Sequence[str], dict[str, str]]:
        """Return the flags and extra variables with which an engine uses `count` NPUs.

        A rank can have several ATOMs, but only one REBEL.
        """
        if not _npu_name(count - 1):
            raise click.ClickException(
                f"--npus is {count}, and fewer NPUs are visible; check the container's devices."
            )
        more = {}
        if not self.is_atom:
            vllm_flags = with_ranks_for(count, vllm_flags)
        elif variables.keys().isdisjoint(_NPUS_PER_RANK):
            more[_NPUS_PER_RANK[0]] = str(max(1, count // num_ranks(read_flags(vllm_flags))))
        given = read_flags(vllm_flags)
        check_use(count, num_ranks(given) * _npus_per_rank({**variables, **more}, given))
        return vllm_flags, more

    def lack_of_memory(
        self, model_name: str, vllm_flags: Sequence[str], variables: Mapping[str, str]
    ) -> str | None:
        given = read_flags(vllm_flags)
        ranks = given.tensor_parallel_size * given.pipeline_parallel_size
        npus, config = ranks * _npus_per_rank(variables, given), model.text_config(model_name)
        return fit.lack_of_memory(self.is_atom, npus, model.stored_bytes(model_name), config, given)

    def resumes_after_loads(self) -> bool:
        """Whether a prefill can go on after a load. 0.11.0 batches such a request as a decode."""
        return self.is_at_least(0, 11, 2)

    def share_out(
        self, num_engines: int, vllm_flags: Sequence[str], variables: Mapping[str, str]
    ) -> list[dict[str, str]]:
        """Return, for each engine, the variable that gives it NPUs of its own."""
        given = read_flags(vllm_flags)
        per_rank = _npus_per_rank(variables, given)
        # Before 0.12 an entry names a rank's whole group: entry 1 is NPUs 4 to 7, at 4 a rank.
        names, per_entry = ["RBLN_DEVICES"], per_rank
        if self.is_at_least(0, 12):
            names, per_entry = ["RBLN_VISIBLE_DEVICES", "RBLN_DEVICES"], 1
        each = num_ranks(given) * per_rank // per_entry
        needed = num_engines * each
        if name := next((name for name in names if variables.get(name, "").strip()), None):
            entries, source = _read_entries(name, variables[name]), f"{name} names"
        else:
            entries = [n for n in range(needed) if _npu_name((n + 1) * per_entry - 1)]
            source = "this machine has"
        if len(entries) < needed:
            raise click.ClickException(
                f"{num_engines} engines need {needed * per_entry} NPUs of their own, and {source} "
                f"{len(entries) * per_entry}; use fewer engines or ranks."
            )
        return [
            {names[0]: ",".join(map(str, entries[first : first + each]))}
            for first in range(0, needed, each)
        ]

    def is_at_least(self, *release: int) -> bool:
        return tuple(map(int, re.findall(r"\d+", self.version)[:3])) >= release


def find_npus() -> Npus | None:
    """Find the NPUs, or None without vllm-rbln. With it, vLLM cannot run on CPUs."""
    if find_spec("vllm_rbln") is None:
        return None
    chip = _npu_name(0)
    if not chip:
        raise click.ClickException(
            "vllm-rbln is installed, but no NPU is visible; check the driver and the container's "
            "devices, or use an environment with a CPU vLLM."
        )
    npus = Npus(metadata.version("vllm-rbln"), chip)
    is_atom = npus.is_atom
    if not npus.is_at_least(0, 11) or (is_atom and npus.is_at_least(0, 12)):
        raise click.ClickException(
            f"BatonConnector cannot run on {npus}; install "
            f"{_RELEASE_FOR_ATOM if is_atom else 'vllm-rbln 0.12'}."
        )
    return npus


def _npu_name(index: int) -> str:
    try:
        rebel = importlib.import_module("rebel")
    except ImportError as error:
        raise click.ClickException(
            f"vllm-rbln is installed, but rebel-compiler cannot be imported ({error}); install it "
            "from the vendor's portal."
        ) from None
    return str(rebel.get_npu_name(index) or "").strip()


def _check_on(variables: Mapping[str, str], name: str, otherwise: str) -> None:
    if variables.get(name, "1").lower() not in ("1", "true"):  # as the vendor reads it
        raise click.ClickException(f"With {name}={variables[name]!r}, {otherwise}; unset it.")


def _npus_per_rank(variables: Mapping[str, str], given: argparse.Namespace) -> int:
    if given.rbln_num_devices_per_local_rank:
        return int(given.rbln_num_devices_per_local_rank)
    name = next((name for name in _NPUS_PER_RANK if name in variables), "")
    text = variables.get(name, "1").strip()
    if not text.isdecimal() or not int(text):
        raise click.ClickException(f"{name} is {text!r}, and must be a number of NPUs.")
    return int(text)


def _read_entries(name: str, text: str) -> list[int]:
    entries = text.replace(",", " ").split()
    if not all(entry.isdecimal() for entry in entries):
        raise click.ClickException(f"{name} is {text!r}, and must list NPUs like 0,1,2.")
    return list(dict.fromkeys(map(int, entries)))

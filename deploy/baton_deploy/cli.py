"""The commands and their flags. What each one does is in a module of its own."""

import math
import os
from collections.abc import Callable
from typing import Any

import click

from baton_connector.wire.address import Address
from baton_deploy.commands import engine as engine_command
from baton_deploy.commands import offload_server as server_command
from baton_deploy.commands import probe as probe_command
from baton_deploy.commands import serve as serve_command
from baton_deploy.commands import up as up_command
from baton_deploy.commands.admin import add, drain, status
from baton_deploy.commands.check import check
from baton_deploy.commands.options import (
    BeforeVllm,
    ServeCommand,
    Text,
    UpCommand,
    Word,
    option,
    proxy_options,
    read_settings,
)
from baton_deploy.commands.plan import plan
from baton_deploy.commands.variables import typos
from baton_deploy.launch import init, process
from baton_deploy.launch.offload import DEFAULT_GB, DEFAULT_PORT, Offload, read_offload
from baton_proxy.fleet.discovery.sources import SOURCE_SETTINGS, can_find_engines
from baton_proxy.fleet.engine import BOTH, POOLS, Pool, Role, read_pool

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_CHOSEN_BY_UP = (*SOURCE_SETTINGS, "kv_events_port", "kv_event_source")
_DAY_SECS = 86400
_COUNT = click.IntRange(min=1)
_MODEL_HELP = "A model on the Hugging Face hub, a folder, or a URL such as s3://bucket/model."


def _apart(context: click.Context, argument: click.Parameter, words: list[str]) -> tuple[str, ...]:
    """Split --config=FILE, which vLLM would take and ignore."""
    parts = (word.split("=", 1) if word.startswith("--config=") else [word] for word in words)
    return tuple(word for each in parts for word in each)


def _gib(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and value >= 0):
        raise click.BadParameter(f"{value} is not a number of GiB.")
    return value


def _secs(context: click.Context, option: click.Parameter, value: float) -> float:
    if not 0 <= value <= _DAY_SECS:  # unlike click's range, this refuses NaN
        raise click.BadParameter(f"{value:g} is not a number of seconds from 0 to {_DAY_SECS}.")
    return value


def _ms(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and value > 0):
        raise click.BadParameter(f"{value:g} is not a number of milliseconds above 0.")
    return value


def _offload_options(command: Callable[..., None]) -> Callable[..., None]:
    size = {"type": float, "callback": _gib, "metavar": "GIB"}
    memory = (
        f"Keep prefill's KV in so much host memory, with LMCache; {DEFAULT_GB:g} with a folder."
    )
    limit = "The most that the folder holds; by default half of the free space."
    command = option("offload_disk_gb", help=limit, **size)(command)
    command = option("offload_dir", type=Text(), help="Also keep it in this folder.")(command)
    return option("offload_gb", help=memory, **size)(command)


_vllm_flags = click.argument("vllm_flags", nargs=-1, metavar="[-- VLLM_FLAGS]", callback=_apart)
_connector = option(
    "connector",
    type=Word(engine_command.CONNECTORS),
    default=engine_command.BATON,
    help="What moves KV between engines. nixl can use RDMA, and with none nothing is split.",
)
_weights_id = option(
    "weights_id", type=Text(), help="Names the weights, alike on every engine. A URL needs it."
)
_npus = option(
    "npus", type=_COUNT, help="NPUs or GPUs that an engine spreads its model over; by default 1."
)
_offload_server = option(
    "offload_server", type=Text(), help="Or keep it in the running LMCache server at HOST:PORT."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="baton-pd")
def main() -> None:
    """Serve a language model from split prefill and decode pools of vLLM engines."""
    init.fork_if_pid_1()
    for typo in typos(os.environ, main.commands.values()):
        click.echo(f"Warning: {typo}", err=True)


@main.command(cls=ServeCommand)
@click.option("--dry-run", is_flag=True, help="Only check the settings and their file, and exit.")
@proxy_options()
def serve(dry_run: bool, **values: Any) -> None:
    """Run the proxy in front of engines that run elsewhere."""
    settings = read_settings(values)
    if not can_find_engines(settings):
        raise click.UsageError(
            "name the engines with --engine URL, or --prefill URL and --decode URL, find them with "
            "--service-discovery, or give an --admin-key to add them by POST /workers"
        )
    (serve_command.check if dry_run else serve_command.run)(settings)


@main.command(cls=UpCommand)
@option("model", type=Text(), default=DEFAULT_MODEL, help=_MODEL_HELP)
@_npus
@_connector
@_weights_id
@option("engine_count", type=_COUNT, help="Engines without a fixed role to start.")
@option("prefill_count", type=_COUNT, help="Prefill engines; 1 unless --engine-count is given.")
@option("decode_count", type=_COUNT, help="Decode engines; likewise.")
@option(
    "race", is_flag=True, help="First time a stream beside a long prompt, with and without Baton."
)
@_offload_options
@_offload_server
@proxy_options(*_CHOSEN_BY_UP)
@_vllm_flags
def up(
    model: str,
    npus: int | None,
    connector: str,
    weights_id: str | None,
    engine_count: int | None,
    prefill_count: int | None,
    decode_count: int | None,
    race: bool,
    vllm_flags: tuple[str, ...],
    **values: Any,
) -> None:
    """Run a whole cluster on this machine: the engines and the proxy."""
    counts: dict[Pool, int] = {
        Role.PREFILL: prefill_count or int(not engine_count),
        Role.DECODE: decode_count or int(not engine_count),
        **({BOTH: engine_count} if engine_count else {}),
    }
    offload = read_offload(values)
    settings = read_settings(values, *_CHOSEN_BY_UP)
    name = _model_name(model)
    up_command.run(
        settings, name, counts, vllm_flags, offload, weights_id or "", npus, connector, race
    )


@main.command(cls=BeforeVllm)
@option(
    "role",
    type=Word([role.value for role in POOLS]),
    required=True,
    help="The pool that the engine belongs to. With both, the proxy decides what it does.",
)
@option("model", type=Text(), required=True, help=_MODEL_HELP)
@click.option("--host", type=Text(), help="Address that it serves HTTP on; by default, all.")
@click.option("--port", type=click.IntRange(1, 65535), help="Its HTTP port; by default 8000.")
@_npus
@_connector
@_weights_id
@option(
    "kv_host",
    type=Text(),
    multiple=True,
    help="Address that it serves KV on. Give one for each link, or a network such as 10.1.0.0/16.",
)
@option(
    "kv_port", type=click.IntRange(0, 65535), help="Its first KV port; ranks take the next few."
)
@option("lease_secs", type=click.FloatRange(0.1, 86400), help="How long unclaimed KV is held.")
@option("staging_mb", type=click.IntRange(min=1), help="Host memory that a rank stages KV in.")
@option(
    "copy_stall_ms",
    type=float,
    callback=_ms,
    help="How long copies of KV may hold up the engine's streams in one step; by default 20.",
)
@option(
    "kv_transport",
    type=Word(["auto", "tcp", "shm"]),
    help="How KV crosses. The default, auto, is shared memory on one host and else TCP.",
)
@option(
    "kv_connections",
    type=click.IntRange(1, 64),
    help="Connections that a rank spreads a large load over; by default one a core, up to 8.",
)
@option(
    "no_kv_encryption",
    is_flag=True,
    help="Send KV in the clear, on a trusted network, to and from engines that also have this.",
)
@option(
    "drain_secs",
    type=float,
    default=0.0,
    callback=_secs,
    help="How long requests and leases may run on after SIGTERM. 0 aborts them.",
)
@_offload_options
@_offload_server
@click.option("--stop-with-parent", type=int, hidden=True)
@_vllm_flags
def engine(
    role: str,
    model: str,
    host: str | None,
    port: int | None,
    npus: int | None,
    connector: str,
    drain_secs: float,
    stop_with_parent: int | None,
    vllm_flags: tuple[str, ...],
    **values: Any,
) -> None:
    """Run one vLLM engine with a KV connector. Flags after -- go to vLLM, and win over Baton's."""
    given = {name: values[f"kv_{name}"] for name in ("port", "transport", "connections")}
    given["host"] = ",".join(values["kv_host"]) or None
    given["encryption"] = False if values["no_kv_encryption"] else None
    given |= {name: values[name] for name in ("lease_secs", "staging_mb", "copy_stall_ms")}
    given["weights_id"] = values["weights_id"] or None
    settings = {name: value for name, value in given.items() if value is not None}
    if stop_with_parent is not None:
        process.stop_with_parent(stop_with_parent)
    address = {"--host": (host or "").strip("[]"), "--port": port}
    flags = [word for name, value in address.items() if value for word in (name, str(value))]
    vllm_flags = (*flags, *engine_command.drain_flags(drain_secs), *vllm_flags)
    name, offload = _model_name(model), read_offload(values)
    engine_command.run(read_pool(role), name, settings, vllm_flags, offload, npus, connector)


@main.command()
@click.option(
    "--host",
    type=Text(),
    default="127.0.0.1",
    envvar="VLLM_HOST_IP",
    show_default=True,
    show_envvar=True,
    help="The engine's address.",
)
@click.option("--port", type=click.IntRange(1, 65535), default=8000, show_default=True)
@click.option(
    "--ports",
    type=_COUNT,
    default=1,
    show_default=True,
    help="How many ports to test, counting up from --port, for an engine with a port for each "
    "data-parallel rank.",
)
@click.option(
    "--patience-secs",
    type=click.IntRange(1, _DAY_SECS),
    default=100,
    show_default=True,
    help="How long the engine may go without progress.",
)
def probe(host: str, port: int, ports: int, patience_secs: int) -> None:
    """Exit with 1 if an engine is down or hung. It signs in with VLLM_API_KEY."""
    probe_command.run(Address(host.strip("[]"), port), patience_secs, ports)


@main.command("offload-server")
@_offload_options
@click.option("--host", type=Text(), default="127.0.0.1", show_default=True, help="To listen on.")
@click.option("--port", type=click.IntRange(1, 65535), default=DEFAULT_PORT, show_default=True)
@click.option("--stop-with-parent", type=int, hidden=True)
def offload_server(host: str, port: int, stop_with_parent: int | None, **values: Any) -> None:
    """Run an LMCache server for prefill engines to share."""
    if stop_with_parent is not None:
        process.stop_with_parent(stop_with_parent)
    server_command.run(read_offload(values) or Offload(), Address(host, port))


for command in (check, plan, status, drain, add):
    main.add_command(command)


def _model_name(typed: str) -> str:
    # Clients must send the name exactly, so it should not depend on a completed trailing slash.
    return os.path.expanduser(typed.rstrip("/") or typed)  # noqa: PTH111  Path would drop "./"

"""The commands and their flags. What each one does is in a module of its own."""

import os
from typing import Any

import click

from baton_deploy import engine as engine_command
from baton_deploy import serve as serve_command
from baton_deploy import up as up_command
from baton_deploy.options import Text, option, proxy_options, read_settings
from baton_proxy.fleet.engine import Role

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_MODEL_HELP = "A model on the Hugging Face hub, or a folder."
_vllm_flags = click.argument("vllm_flags", nargs=-1, metavar="[-- VLLM_FLAGS]")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="baton-pd")
def main() -> None:
    """Serve a language model from split prefill and decode pools of vLLM engines."""


@main.command()
@proxy_options()
def serve(**values: Any) -> None:
    """Run the proxy in front of engines that run elsewhere."""
    settings = read_settings(values)
    if not settings.prefill and not settings.decode:
        raise click.UsageError("name the engines with --prefill URL and --decode URL")
    serve_command.run(settings)


@main.command()
@option("model", type=Text(), default=DEFAULT_MODEL, help=_MODEL_HELP)
@option("prefill_count", type=click.IntRange(min=1), default=1, help="Prefill engines to start.")
@option("decode_count", type=click.IntRange(min=1), default=1, help="Decode engines to start.")
@proxy_options("prefill", "decode")
@_vllm_flags
def up(
    model: str, prefill_count: int, decode_count: int, vllm_flags: tuple[str, ...], **values: Any
) -> None:
    """Run a whole cluster on this machine: both pools and the proxy."""
    counts = {Role.PREFILL: prefill_count, Role.DECODE: decode_count}
    up_command.run(read_settings(values), _model_name(model), counts, vllm_flags)


@main.command()
@option(
    "role",
    type=click.Choice([role.value for role in Role], case_sensitive=False),
    required=True,
    help="The pool that the engine belongs to.",
)
@option("model", type=Text(), required=True, help=_MODEL_HELP)
@option("kv_host", type=Text(), help="Address that a prefill engine serves KV on.")
@option("kv_port", type=click.IntRange(0, 65535), help="Its control port; ranks take the next few.")
@option("lease_secs", type=click.FloatRange(0.1, 86400), help="How long unclaimed KV is held.")
@option("staging_mb", type=click.IntRange(min=1), help="Host memory that a rank stages KV in.")
@click.option("--stop-with-parent", type=int, hidden=True)
@_vllm_flags
def engine(
    role: str,
    model: str,
    kv_host: str | None,
    kv_port: int | None,
    lease_secs: float | None,
    stop_with_parent: int | None,
    vllm_flags: tuple[str, ...],
    staging_mb: int | None = None,
) -> None:
    """Run one vLLM engine with BatonConnector. Flags after -- go to vLLM, and win over Baton's."""
    given = {"host": kv_host, "port": kv_port, "lease_secs": lease_secs, "staging_mb": staging_mb}
    connector = {name: value for name, value in given.items() if value is not None}
    if stop_with_parent is not None:
        engine_command.stop_with_parent(stop_with_parent)
    engine_command.run(Role(role), _model_name(model), connector, vllm_flags)


def _model_name(typed: str) -> str:
    # Clients must send the name exactly, so it should not depend on a completed trailing slash.
    return os.path.expanduser(typed.rstrip("/") or typed)  # noqa: PTH111  Path would drop "./"

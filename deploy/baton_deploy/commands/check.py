"""The flags of `baton check`. Those that `baton serve` has too keep their variables."""

import asyncio
import dataclasses
import math
import sys
import time
from typing import Any

import click
from click.core import ParameterSource

from baton_deploy.check import output
from baton_deploy.check.findings import Results
from baton_deploy.check.run import run_checks
from baton_deploy.check.sizing import Workload
from baton_deploy.check.targets import Targets
from baton_deploy.commands.access import admin_options, read_access
from baton_deploy.commands.options import File, Text, option
from baton_proxy.fleet.engine import BOTH, Pool, Role
from baton_proxy.settings import flag
from baton_proxy.upstream.endpoint import plain_url

_QUIET_SECS = 5.0
_FLAGS: dict[Pool, str] = {Role.PREFILL: "prefill", Role.DECODE: "decode", BOTH: "engine"}
_SIZE_FLAGS = ("prompt_tokens", "answer_tokens", "concurrency", "costs")


def _secs(context: click.Context, option: click.Parameter, value: float) -> float:
    if not (math.isfinite(value) and value > 0):
        raise click.BadParameter(f"{value:g} is not a number of seconds above 0.")
    return value


@click.command()
@click.argument("proxy_url", type=Text(), required=False)
@option(
    "prefill", type=Text(), multiple=True, help="A prefill engine's URL. Repeat it for several."
)
@option("decode", type=Text(), multiple=True, help="A decode engine's URL. Repeat it for several.")
@option("engine", type=Text(), multiple=True, help="A two-way engine's URL. Repeat it for several.")
@click.option("--model", type=Text(), default="", help="The model; by default each pair's first.")
@option("api_key", type=Text(), multiple=True, help="Key for requests through the proxy.")
@option("api_key_file", type=Text(), default="", help="File whose first key is sent to the proxy.")
@admin_options
@option("port", type=Text(), default="8000", help="The clients' port, if the URL has the admin's.")
@option("engine_api_key", type=Text(), default="", help="Key sent to engines.")
@option(
    "engine_api_key_file", type=Text(), default="", help="File whose first key is sent to engines."
)
@option("engine_ca_file", type=Text(), default="", help="PEM authorities of https engines.")
@click.option(
    "--timeout-secs",
    "--timeout",
    type=float,
    default=120.0,
    callback=_secs,
    show_default=True,
    help="How long one request may take.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of tables.")
@click.option("--size", is_flag=True, help="Also time one engine, for `baton plan`.")
@click.option(
    "--prompt-tokens",
    type=click.IntRange(4, 1 << 24),
    default=1000,
    show_default=True,
    help="A typical prompt's length, for --size.",
)
@click.option(
    "--answer-tokens",
    type=click.IntRange(1, 1 << 24),
    default=200,
    show_default=True,
    help="A typical answer's length, for --size.",
)
@click.option(
    "--concurrency",
    type=click.IntRange(1, 4096),
    default=16,
    show_default=True,
    help="The most requests that --size decodes at once.",
)
@click.option(
    "--costs",
    type=File(),
    default="baton-costs.json",
    show_default=True,
    help="The file in which --size saves the engine's costs.",
)
def check(model: str, as_json: bool, size: bool, **values: Any) -> None:
    """Prove that KV crosses between every pair of engines, and that the answers are right.

    Give a proxy's URL, or engines with --engine, --prefill and --decode. Exits with 1 if a check
    fails.
    """
    if not size and (stray := [name for name in _SIZE_FLAGS if _is_typed(name)]):
        raise click.UsageError(f"{flag(stray[0])} is for --size; add that")
    work = Workload(*(values[name] for name in _SIZE_FLAGS)) if size else None
    try:
        targets = _read_targets(values)
    except ValueError as error:
        raise click.UsageError(output.printable(str(error))) from None
    results = asyncio.run(_run(targets, model, work))
    click.echo(output.as_json(results) if as_json else output.as_text(results))
    sys.exit(0 if results.is_ok else 1)


async def _run(targets: Targets, model: str, work: Workload | None) -> Results:
    """Run the checks, and report progress on standard error every few seconds."""
    began = told_at = time.monotonic()

    def tell(progress: str) -> None:
        nonlocal told_at
        told_at = time.monotonic()
        click.echo(f"[{told_at - began:3.0f} s] {output.printable(progress)}", err=True)

    checking = asyncio.create_task(run_checks(targets, model, work, tell))
    while not (await asyncio.wait([checking], timeout=1))[0]:
        if time.monotonic() - told_at >= _QUIET_SECS:
            tell("Still checking")
    return checking.result()


def _is_typed(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def _read_targets(values: dict[str, Any]) -> Targets:
    has_proxy = values["proxy_url"] is not None
    # In the proxy's container the variables are set in any case.
    if has_proxy and any(map(_is_typed, _FLAGS.values())):
        raise ValueError("give a proxy's URL, or --engine, --prefill and --decode, but not both")
    engines = [(r, plain_url(url)) for r, name in _FLAGS.items() for url in values[name] if url]
    roles = {role for role, _ in engines}
    if not (has_proxy or BOTH in roles or roles == set(Role)):
        raise ValueError(
            "give a proxy's URL, as in `baton check localhost:8000`, or engines of both pools "
            "with --prefill URL and --decode URL, or two-way ones with --engine URL"
        )
    return dataclasses.replace(read_access(values, values["timeout_secs"]), engines=engines)

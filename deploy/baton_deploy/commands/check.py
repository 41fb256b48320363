"""The flags of `baton check`. Those that `baton serve` has too keep their variables."""

import asyncio
import math
import sys
from typing import Any

import click
import httpx
from click.core import ParameterSource

from baton_deploy.check import output
from baton_deploy.check.pairs.sizing import DEFAULT_CONCURRENCY, Workload
from baton_deploy.check.run import run_checks
from baton_deploy.check.targets import Targets
from baton_deploy.commands.options import Text, option, read_settings
from baton_proxy.fleet.engine import BOTH, Pool, Role
from baton_proxy.server.keys import Keys
from baton_proxy.settings import flag
from baton_proxy.upstream.endpoint import plain_url, tls_context

_ANY_HOST = ("", "0.0.0.0", "::")
_FLAGS: dict[Pool, str] = {Role.PREFILL: "prefill", Role.DECODE: "decode", BOTH: "engine"}
_SIZE_FLAGS = ("prompt_tokens", "answer_tokens", "concurrency")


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
@option("admin_key", type=Text(), default="", help="Key for the proxy's admin routes.")
@option("admin_key_file", type=Text(), default="", help="File whose first key opens those routes.")
@option("admin_port", type=click.IntRange(0, 65535), help="Port of the admin routes, if another.")
@option("admin_host", type=Text(), default="", help="Address of the admin routes, if another.")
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
@click.option("--size", is_flag=True, help="Also time both roles under load, and advise a ratio.")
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
    default=DEFAULT_CONCURRENCY,
    show_default=True,
    help="The most requests that --size decodes at once.",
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
    results = asyncio.run(run_checks(targets, model, work, _tell))
    click.echo(output.as_json(results) if as_json else output.as_text(results))
    sys.exit(0 if results.is_ok else 1)


def _tell(progress: str) -> None:
    if sys.stderr.isatty():
        click.echo(f"{output.printable(progress)} ...", err=True)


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
    proxy_url, admin_url = _proxy_urls(values) if has_proxy else ("", "")
    keys = Keys(read_settings({name: value for name, value in values.items() if "_key" in name}))
    return Targets(
        proxy_url=proxy_url,
        admin_url=admin_url,
        engines=engines,
        client_key=keys.for_clients(),
        admin_key=keys.for_admins(),
        engine_key=keys.for_engines(),
        engine_trust=tls_context(values["engine_ca_file"]),
        timeout_secs=values["timeout_secs"],
    )


def _proxy_urls(values: dict[str, Any]) -> tuple[str, str]:
    """Where its clients go, and where its admins. The URL may be either."""
    typed, admin_port = values["proxy_url"], values["admin_port"]
    if "@" in typed:  # not repeated, since it may hold a password
        raise ValueError("the proxy's URL holds a user or password; use --api-key and --admin-key")
    try:
        url = plain_url(typed)
    except ValueError:
        raise ValueError(
            f"{typed!r} is not a proxy's URL; write it like http://10.0.0.5:8000, with no path"
        ) from None
    if not admin_port:
        return url, url
    if httpx.URL(url).port == admin_port:
        # Read only here: Kubernetes sets BATON_PORT to a URL beside a Service named baton.
        return _moved(url, "", values["port"], "--port"), url
    return url, _moved(url, values["admin_host"], str(admin_port), "--admin-host")


def _moved(url: str, host: str, port: str, blamed_flag: str) -> str:
    old = httpx.URL(url)
    try:
        new = old.copy_with(host=old.host if host in _ANY_HOST else host, port=int(port))
        return plain_url(str(new))
    except (httpx.InvalidURL, ValueError):
        raise ValueError(f"{blamed_flag} cannot be {host or port!r}") from None

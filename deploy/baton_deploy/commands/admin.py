"""`baton status`, `baton drain` and `baton add`: the status page and `/workers`, in a terminal."""

import asyncio
import json
import sys
import time
from typing import Any, TypeVar
from urllib.parse import urlencode

import click
import msgspec

from baton_deploy.check.calls import Refusal, new_client
from baton_deploy.check.findings import Fault
from baton_deploy.check.output import printable
from baton_deploy.check.targets import Targets
from baton_deploy.commands import status_text
from baton_deploy.commands.access import admin_options, read_access
from baton_deploy.commands.options import Text, Word
from baton_proxy.fleet.engine import POOLS
from baton_proxy.upstream.endpoint import covers, plain_engine_url

_T = TypeVar("_T")
_TIMEOUT_SECS = 30.0
_POLL_SECS = 0.25
_ROLES = Word([pool.value for pool in POOLS])


class _Change(msgspec.Struct):
    message: str
    worker: status_text.Worker


class _Workers(msgspec.Struct):
    workers: list[status_text.Worker]


def _engine_url(context: click.Context, argument: click.Parameter, typed: str) -> str:
    try:
        return plain_engine_url(typed)
    except ValueError as error:
        raise click.BadParameter(printable(str(error))) from None


_proxy = click.argument("proxy_url", type=Text())
_engine = click.argument("engine_url", type=Text(), callback=_engine_url)


@click.command()
@_proxy
@click.option(
    "--request", "request_id", type=Text(), default="", help="Explain the request with this id."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of text.")
@admin_options
def status(request_id: str, as_json: bool, **values: Any) -> None:
    """Show a cluster's state, engines, teams and replicas, or explain one request.

    Exits with 1 if it cannot serve, or has no record of the request.
    """
    admin, query = Admin(values), urlencode({"request_id": request_id}, errors="replace")
    page = admin.call("GET", f"/status?{query}" if request_id else "/status", dict[str, Any])
    if request_id and page.get("requests") == []:
        raise click.ClickException(
            "No replica has a record of that request. Each keeps its open ones and the last few "
            "thousand that have ended; the access log has them all."
        )
    if as_json:
        click.echo(json.dumps(page.get("requests") if request_id else page, indent=2))
        sys.exit(0 if page.get("ready") or request_id else 1)
    try:
        state = msgspec.convert(page, status_text.Status)
    except msgspec.ValidationError as error:
        cause = f"That is no status of this release of Baton ({error}); try --json."
        raise click.ClickException(printable(cause)) from None
    if not request_id:
        click.echo(status_text.as_text(state))
        sys.exit(0 if state.ready else 1)
    texts = [] if state.is_exact_match else ["No request has just that id. These ids contain it."]
    for each in state.requests:
        link = f"{admin.url}/#{urlencode({'request': each.request_id})}"
        texts.append(status_text.request_as_text(each, link))
    click.echo("\n\n".join(texts))


@click.command()
@_proxy
@_engine
@click.option("--role", type=_ROLES, help="Take it out of this pool alone, if it is in two.")
@click.option("--wait", is_flag=True, help="Return only once it is safe to stop the engine.")
@admin_options
def drain(engine_url: str, role: str | None, wait: bool, **values: Any) -> None:
    """Have all replicas give an engine no new requests, and drop it once its last has ended."""
    admin = Admin(values)
    change = admin.call("DELETE", "/workers", _Change, {"url": engine_url, "worker_type": role})
    click.echo(printable(change.message))

    def rows() -> list[status_text.Worker]:
        workers = admin.call("GET", "/workers", _Workers).workers
        return [w for w in workers if covers(engine_url, w.url) and role in (None, w.worker_type)]

    if wait and (left := rows()):
        while left:
            if not all(row.is_draining for row in left):
                raise click.ClickException(f"{engine_url} has been added again.")
            time.sleep(_POLL_SECS)
            left = rows()
        click.echo(f"{engine_url} has left.")


@click.command()
@_proxy
@_engine
@click.option("--role", type=_ROLES, help="By default, the pool that it was in or was started for.")
@admin_options
def add(engine_url: str, role: str | None, **values: Any) -> None:
    """Give all replicas an engine, for as long as any of them runs. This also undoes a drain."""
    body = {"url": engine_url, "worker_type": role or "auto"}
    change = Admin(values).call("POST", "/workers", _Change, body)
    click.echo(printable(f"{change.message} Its role is {change.worker.worker_type}."))


class Admin:
    def __init__(self, values: dict[str, Any]) -> None:
        try:
            self._targets: Targets = read_access(values, _TIMEOUT_SECS)
        except ValueError as error:
            raise click.UsageError(printable(str(error))) from None
        self.url = self._targets.admin_url

    def call(
        self, method: str, path: str, shape: type[_T], body: dict[str, Any] | None = None
    ) -> _T:
        async def ask() -> _T:
            async with new_client(self._targets.proxy_trust) as client:
                return await self._targets.servers(client).admin.ask(path, shape, body, method)

        try:
            return asyncio.run(ask())
        except Fault as fault:
            if isinstance(fault, Refusal) and fault.code == 404:
                fault.fix = "see `baton status`, and give the proxy's --admin-port if it has one"
            elif fault.cause == "wrong_key" and method != "GET":
                fault.fix += ", which the proxy must have been started with"
            cause = f"{fault.detail.rstrip('.')}. To mend it, {fault.fix}."
            raise click.ClickException(printable(cause)) from None

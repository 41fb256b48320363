"""How a command reaches a running proxy: its URLs and keys, by the variables of `baton serve`."""

from collections.abc import Callable
from typing import Any, TypeVar

import click
import httpx

from baton_connector.wire.address import is_loopback
from baton_deploy.check.targets import Targets
from baton_deploy.commands.options import Text, is_given, option, read_settings
from baton_proxy.server.keys import Keys
from baton_proxy.server.own_user import ask_for_key
from baton_proxy.upstream.endpoint import plain_url, tls_context

_F = TypeVar("_F", bound=Callable[..., Any])
_ANY_HOST = ("", "0.0.0.0", "::")
_OPTIONS = (
    option("admin_key", type=Text(), default="", help="Key for the proxy's admin routes."),
    option("admin_key_file", type=Text(), default="", help="File whose first key is that one."),
    option("admin_port", type=click.IntRange(0, 65535), help="Port of those routes, if another."),
    option("admin_host", type=Text(), default="", help="Their address, if another."),
    option("config", type=Text(), default="", help="The proxy's settings file, to find these in."),
)


def admin_options(command: _F) -> _F:
    for each in reversed(_OPTIONS):
        command = each(command)
    return command


def read_access(values: dict[str, Any], timeout_secs: float) -> Targets:
    """Read the proxy's URLs and keys into `Targets` with no engines. Raises `ValueError`."""
    names = [name for name in values if "_key" in name or name in ("config", "engine_ca_file")]
    settings = read_settings({name: values[name] for name in names})
    keys, urls = Keys(settings), ("", "")
    if values["proxy_url"] is not None:
        port = values["port"] if is_given("port") else str(settings.port)
        admin_port = values["admin_port"] if is_given("admin_port") else settings.admin_port
        admin_host = values["admin_host"] or settings.admin_host
        urls = _proxy_urls(values["proxy_url"], port, admin_host, admin_port)
    return Targets(
        *urls,
        engines=[],
        client_key=keys.for_clients(),
        admin_key=keys.for_admins() or _own_users_key(urls[1]),
        engine_key=keys.for_engines(),
        engine_trust=tls_context(settings.engine_ca_file),
        timeout_secs=timeout_secs,
    )


def _own_users_key(admin_url: str) -> str:
    url = httpx.URL(admin_url)
    is_here = is_loopback(url.host) or url.host in _ANY_HOST
    return ask_for_key(url.port) if is_here and url.port else ""


def _proxy_urls(typed: str, port: str, admin_host: str, admin_port: int) -> tuple[str, str]:
    """Return the proxy's URL for clients and its URL for admins. `typed` may be either."""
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
        return _moved(url, "", port, "--port"), url
    return url, _moved(url, admin_host, str(admin_port), "--admin-host")


def _moved(url: str, host: str, port: str, blamed_flag: str) -> str:
    old = httpx.URL(url)
    try:
        new = old.copy_with(host=old.host if host in _ANY_HOST else host, port=int(port))
        return plain_url(str(new))
    except (httpx.InvalidURL, ValueError):
        raise ValueError(f"{blamed_flag} cannot be {host or port!r}") from None

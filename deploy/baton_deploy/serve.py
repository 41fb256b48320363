"""`baton serve`: the proxy alone."""

import contextlib
import errno
import logging
import resource
import socket
from collections.abc import Callable

import click
import uvicorn

from baton_connector.wire.address import Address
from baton_proxy.app import Proxy
from baton_proxy.fleet.registry import Fleet
from baton_proxy.settings import Settings

logger = logging.getLogger("baton")


def run(settings: Settings) -> None:
    prepare_process(logging.INFO)
    server = uvicorn.Server(build_proxy(settings).server_config())
    with listen(settings) as listener:
        logger.info("listening on http://%s", Address(*listener.getsockname()[:2]))
        # uvicorn raises the signal again once it has drained.
        with contextlib.suppress(KeyboardInterrupt):
            server.run([listener])
    check_started(server)


def check_started(server: uvicorn.Server) -> None:
    if not server.started:
        raise click.ClickException("The proxy failed to start; the log above has the cause.")


def build_proxy(settings: Settings, is_ready: Callable[[Fleet], bool] = Fleet.has_healthy) -> Proxy:
    try:
        return Proxy(settings, is_ready)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def prepare_process(log_level: int) -> None:
    logging.basicConfig(level=log_level, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("httpx").setLevel(logging.WARNING)  # it logs every probe
    # A stream takes two descriptors, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def listen(settings: Settings) -> socket.socket:
    address = Address(settings.host.strip("[]"), settings.port)
    try:
        return socket.create_server(
            address, family=socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise click.ClickException(
                f"Port {address.port} is already in use; stop what holds it, or choose another "
                "with --port."
            ) from None
        raise click.ClickException(f"Cannot listen on {address}: {error.strerror}.") from None

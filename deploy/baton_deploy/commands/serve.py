"""`baton serve`: the proxy alone. No other file of this package touches uvicorn."""

import contextlib
import errno
import gc
import logging
import resource
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

import click
import uvicorn

from baton_connector.wire.address import Address
from baton_proxy.app import Proxy
from baton_proxy.fleet.discovery.sources import without_pods
from baton_proxy.fleet.registry import Fleet
from baton_proxy.server.own_user import offer_key
from baton_proxy.settings import Settings
from baton_proxy.telemetry import access
from baton_proxy.telemetry.log_handler import BackgroundLogHandler

logger = logging.getLogger("baton")

_GC_OBJECTS = 50_000
_FINAL_ERRORS_SECS = 1  # for the errors of requests that outlasted the drain


class _ServerWithUserKey(uvicorn.Server):
    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        with contextlib.ExitStack() as stack:
            if sockets and isinstance(proxy := self.config.app, Proxy):
                port = sockets[0].getsockname()[1]
                if offer := await offer_key(port, proxy.keys.for_own_user):
                    stack.callback(offer.close)
            await super().serve(sockets)


class Server(_ServerWithUserKey):
    """Runs a `Proxy.server_config()` with its admin port, and drains with the listeners open.

    uvicorn alone would close them first, and `/readiness` could not say what is going on.
    """

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        assert isinstance(config.app, Proxy)
        self._proxy, settings = config.app, config.app.settings
        host, port = settings.admin_host or settings.host, settings.admin_port
        self._admin_listeners = [_listen(host, port, "--admin-port")] if port else []

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([*(sockets or ()), *self._admin_listeners])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        settings = self._proxy.settings
        await self._proxy.drain.run(
            settings.shutdown_delay_secs, settings.drain_secs, lambda: self.force_exit
        )
        self.config.timeout_graceful_shutdown = _FINAL_ERRORS_SECS
        await super().shutdown(sockets)


class EmbeddedServer(_ServerWithUserKey):
    """The server inside `baton up`. It leaves signals to its caller, which has engines to stop."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    def stop(self) -> None:
        self.should_exit = True

    def hurry_if_stopping(self) -> None:
        self.force_exit = self.should_exit


def run(settings: Settings) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    prepare_process(logging.INFO)
    proxy = build_proxy(settings)
    signal.signal(signal.SIGHUP, lambda *_: proxy.config.ask())
    server = Server(proxy.server_config())
    with listen(settings) as listener:
        logger.info("listening on %s://%s", settings.scheme, Address(*listener.getsockname()[:2]))
        # uvicorn raises the signal again once it has drained.
        with contextlib.suppress(KeyboardInterrupt):
            server.run([listener])
    check_started(server)


def check(settings: Settings) -> None:
    """Make all the checks of a start that need no port, no engine and no cluster."""
    try:
        build_proxy(without_pods(settings))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    click.echo(f"The settings are valid{f', with {settings.config}' if settings.config else ''}.")


def check_started(server: uvicorn.Server) -> None:
    if not server.started:
        raise click.ClickException("The proxy failed to start; the log above has the cause.")


def build_proxy(settings: Settings, is_ready: Callable[[Fleet], bool] = Fleet.has_healthy) -> Proxy:
    if settings.log_level:
        logging.getLogger().setLevel(settings.log_level.upper())
    try:
        return Proxy(settings, is_ready)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def prepare_process(log_level: int) -> None:
    layout = "%(asctime)s %(levelname)s %(message)s"
    logging.basicConfig(
        level=log_level, format=layout, handlers=[BackgroundLogHandler(_own(sys.stderr))]
    )
    logging.getLogger("httpx").setLevel(logging.WARNING)  # it logs every probe
    logging.getLogger("httpcore").setLevel(logging.WARNING)
    # The access log has standard output to itself, so that all of that is JSON.
    access.logger.handlers, access.logger.propagate = [access.Lines(_own(sys.stdout))], False
    # By default the collector walks all that the imports made, and every open stream, several times
    # a second under load, and finds next to nothing: requests are freed as they end.
    gc.freeze()
    gc.set_threshold(_GC_OBJECTS)
    # A stream takes two descriptors, and the usual soft limit is 1,024.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _own(stream: TextIO) -> TextIO:
    """Reopen a standard stream. Python aborts at exit if a thread is stuck in the original."""
    return open(stream.fileno(), "w", encoding="utf-8", errors="backslashreplace", closefd=False)


def listen(settings: Settings) -> socket.socket:
    return _listen(settings.host, settings.port, "--port")


def _listen(host: str, port: int, flag: str) -> socket.socket:
    address = Address(host.strip("[]"), port)
    try:
        return socket.create_server(
            address, family=socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise click.ClickException(
                f"Port {address.port} is already in use; stop what holds it, or choose another "
                f"with {flag}."
            ) from None
        raise click.ClickException(f"Cannot listen on {address}: {error.strerror}.") from None

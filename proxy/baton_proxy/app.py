"""The one place that wires the proxy's parts together."""

import contextlib
from collections.abc import AsyncIterator, Callable

import uvicorn
from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from baton_connector.wire.client import LeaseClient
from baton_proxy.api.admin import add_admin_routes
from baton_proxy.api.keys import Keys
from baton_proxy.api.routes import ROUTES
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.health import watch_health
from baton_proxy.fleet.registry import Fleet
from baton_proxy.relay.caller import Caller
from baton_proxy.relay.client import PooledClient
from baton_proxy.relay.exchange import Exchange
from baton_proxy.relay.services import Services
from baton_proxy.routing.policy import make_policy
from baton_proxy.routing.router import Router
from baton_proxy.settings import Settings
from baton_proxy.telemetry.metrics import Metrics


class Proxy:
    """The ASGI application. Inference routes bypass FastAPI, which serves all the others."""

    def __init__(
        self, settings: Settings, is_ready: Callable[[Fleet], bool] = Fleet.has_healthy
    ) -> None:
        """Raises `ValueError` for a setting that cannot work."""
        self.settings = settings
        self.fleet = Fleet(
            [Engine(url, Role.PREFILL) for url in settings.prefill]
            + [Engine(url, Role.DECODE) for url in settings.decode]
        )
        self.metrics = Metrics(self.fleet)
        self._keys = Keys(settings)
        policies = {
            Role.PREFILL: make_policy(settings.prefill_policy or settings.policy),
            Role.DECODE: make_policy(settings.decode_policy or settings.policy),
        }
        self._router = Router(self.fleet, policies)
        self._admin = FastAPI(lifespan=self._lifespan, openapi_url=None)
        add_admin_routes(
            self._admin, self.fleet, self._keys, self.metrics, is_ready, settings.public_metrics
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope["path"] = scope["path"].rstrip("/") or "/"
            if (route := ROUTES.get(scope["path"])) is not None:
                await Exchange(self._services, route, Caller(scope, receive, send)).run()
                return
        await self._admin(scope, receive, send)

    def server_config(self) -> uvicorn.Config:
        return uvicorn.Config(
            self,
            host=self.settings.host,
            port=self.settings.port,
            loop="uvloop",
            http="httptools",
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,  # or a header could make a remote caller look local
            timeout_graceful_shutdown=self.settings.drain_secs,
        )

    @contextlib.asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        settings = self.settings
        with (
            contextlib.closing(PooledClient()) as legs,
            contextlib.closing(LeaseClient()) as leases,
        ):
            self._services = Services(
                settings, self._keys, self._router, legs, leases, self.metrics
            )
            async with watch_health(
                self.fleet, settings.engine_api_key, settings.health_check_interval_secs
            ):
                yield

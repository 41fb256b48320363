"""Adds the routes that the proxy answers itself: probes, models and metrics."""

import contextlib
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from baton_proxy.fleet.adapters import LOAD, UNLOAD
from baton_proxy.fleet.engine import Role
from baton_proxy.fleet.registry import Fleet
from baton_proxy.formats import errors
from baton_proxy.server.keys import Keys
from baton_proxy.settings import Settings
from baton_proxy.teams.team import Teams
from baton_proxy.telemetry.metrics import Metrics

ADMIN_PATHS = ("/workers", "/metrics", "/status", "/", LOAD, UNLOAD)  # these move to --admin-port
PROBE_PATHS = ("/health", "/readiness")  # these are on both ports


def is_admin_path(path: str) -> bool:
    return path in ADMIN_PATHS or path.startswith("/workers/")


def add_admin_routes(
    app: FastAPI,
    fleet: Fleet,
    keys: Keys,
    metrics: Metrics,
    teams: Teams,
    is_ready: Callable[[], bool],
    settings: Callable[[], Settings],
) -> None:
    def check_admin(request: Request, is_on_both_ports: bool = False) -> None:
        peer_host = request.client.host if request.client else ""
        keys.check_admin(peer_host, request.headers, is_on_both_ports)

    @app.exception_handler(errors.ApiError)
    async def refuse(request: Request, error: errors.ApiError) -> Response:
        return Response(error.body, error.status, error.headers, "application/json")

    @app.get("/health")
    async def health() -> Response:
        return Response()

    @app.get("/readiness")
    @app.get("/health_generate")
    @app.api_route("/ping", methods=["GET", "POST"])
    async def readiness(request: Request) -> Response:
        ready = is_ready()
        pools = {role.value: fleet.has_healthy(role) for role in Role}
        causes = {} if ready else {e.url: e.role_mismatch for e in fleet if e.role_mismatch}
        more = {}
        if causes:
            with contextlib.suppress(errors.ApiError):  # they name engines
                check_admin(request, is_on_both_ports=True)
                more = {"problems": causes}
        return JSONResponse({"ready": ready, **pools, **more}, 200 if ready else 503)

    @app.get("/v1/models")
    async def models(request: Request) -> dict[str, Any]:
        header = dict(request.headers.raw).get
        team = keys.check_client(header(b"authorization", b""), header(b"x-api-key", b""))
        if not fleet.has_healthy():
            raise errors.no_engine()
        cards = [card for card in fleet.models() if teams[team].settings.may_call(card["id"])]
        return {"object": "list", "data": cards}

    @app.get("/metrics")
    async def scrape(request: Request) -> Response:
        given, shown = settings(), metrics.registry
        try:
            if given.admin_port not in (0, request.scope["server"][1]):
                raise errors.not_found()
            if not given.public_metrics:
                check_admin(request)
        except errors.ApiError:
            if not given.public_load_metrics:
                raise
            (shown := CollectorRegistry()).register(metrics.load)
        return Response(generate_latest(shown), media_type=CONTENT_TYPE_LATEST)

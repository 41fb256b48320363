"""`/workers`: the engines, as this replica sees them."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request

from baton_proxy.api.keys import Keys
from baton_proxy.fleet.engine import Engine
from baton_proxy.fleet.membership import Membership
from baton_proxy.fleet.registry import Fleet


def add_worker_routes(
    app: FastAPI,
    fleet: Fleet,
    membership: Membership,
    keys: Keys,
    routing_facts: Callable[[Engine], dict[str, Any]],
) -> None:
    def describe(engine: Engine) -> dict[str, Any]:
        return {
            "url": engine.url,
            "worker_type": engine.role.value,
            "is_healthy": engine.takes_requests,
            "is_draining": engine.is_draining,
            "load": engine.load,
            "models": list(engine.models),
            "problem": engine.problem,
            **routing_facts(engine),
        }

    @app.get("/workers")
    async def workers(request: Request) -> dict[str, Any]:
        keys.check_admin(request.client.host if request.client else "", request.headers)
        return {"workers": [describe(engine) for engine in fleet]}

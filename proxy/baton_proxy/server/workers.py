"""Serves `/workers`, which lists, adds and drains engines, in vllm-router's format."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request

from baton_proxy.fleet.engine import BOTH, POOLS, Engine, Pool, read_pool
from baton_proxy.fleet.membership import Membership
from baton_proxy.fleet.registry import Fleet
from baton_proxy.formats import errors
from baton_proxy.server.keys import Keys
from baton_proxy.upstream.endpoint import plain_url

_MAX_BODY_BYTES = 1 << 16
_AskRole = Callable[[str], Awaitable[Pool | None]]


def describe_worker(role: Pool, engine: Engine) -> dict[str, Any]:
    """Return an engine's row for one of the pools that it is in."""
    return {
        "url": engine.url,
        "worker_type": role.value,
        "is_healthy": engine.takes(role),
        "is_draining": role in engine.draining,
        "load": engine.load_in(role),
        "models": list(engine.models),
        "problem": engine.problem or engine.role_mismatch,
    }


def add_worker_routes(
    app: FastAPI,
    fleet: Fleet,
    membership: Membership,
    keys: Keys,
    routing_facts: Callable[[Pool, Engine], dict[str, Any]],
    ask_role: _AskRole,
) -> None:
    """Add the `/workers` routes. `ask_role` finds what the engine at a URL was started for."""

    def describe(role: Pool, engine: Engine) -> dict[str, Any]:
        return describe_worker(role, engine) | routing_facts(role, engine)

    def check_admin(request: Request) -> None:
        keys.check_admin(request.client.host if request.client else "", request.headers)

    @app.get("/workers")
    async def workers(request: Request) -> dict[str, Any]:
        check_admin(request)
        rows = [describe(*member) for member in fleet.members()]
        return {"workers": rows, "problems": membership.problems}

    @app.get("/workers/{url:path}")
    async def worker(request: Request) -> dict[str, Any]:
        check_admin(request)
        return describe(*_find(fleet, await _read_fields(request))[0])

    @app.post("/workers")
    async def add(request: Request) -> dict[str, Any]:
        keys.check_admin_key(request.headers)
        fields = await _read_fields(request)
        url, is_auto = _url(fields), str(fields.get("worker_type")).strip().lower() == "auto"
        pools = await _pools_for(url, fleet, membership, ask_role) if is_auto else [_role(fields)]
        for role in pools:
            engine = membership.add(role, url)
        message = f"{url} gets requests whenever it is healthy."
        return {"success": True, "message": message, "worker": describe(role, engine)}

    @app.delete("/workers")
    @app.delete("/workers/{url:path}")
    async def remove(request: Request) -> dict[str, Any]:
        keys.check_admin_key(request.headers)
        rows = _find(fleet, await _read_fields(request))
        # Described first: nothing may be noted about an engine once it has left.
        worker = describe(*rows[0]) | {"is_healthy": False, "is_draining": True}
        for role, engine in rows:
            membership.dismiss(engine, role)
        is_gone = not any(fleet.find(role, engine.url) for role, engine in rows)
        news = "has left" if is_gone else "gets no new requests, and leaves once its last has ended"
        return {"success": True, "message": f"{worker['url']} {news}.", "worker": worker}


async def _pools_for(
    url: str, fleet: Fleet, membership: Membership, ask_role: _AskRole
) -> list[Pool]:
    """Return the pools an engine is or was in, or else the one it was started for."""
    known = engine.roles if (engine := fleet.get(url)) else membership.last_pools.get(url)
    own = await ask_role(url)
    if known and own in (None, BOTH, *known):
        return [pool for pool in POOLS if pool in known]
    return [own or BOTH]


def _find(fleet: Fleet, fields: dict[str, Any]) -> list[tuple[Pool, Engine]]:
    """Return an engine's rows, or raise a 404. No `worker_type` means all its pools."""
    url = _url(fields)
    roles = list(POOLS) if fields.get("worker_type") is None else [_role(fields)]
    if rows := [(role, engine) for role in roles if (engine := fleet.find(role, url))]:
        return rows
    kind = f"{roles[0].value} " if len(roles) == 1 else ""
    message = f"{url} is no {kind}engine of this proxy; GET /workers lists them."
    raise errors.ApiError(404, errors.error_body(404, message, "url"))


async def _read_fields(request: Request) -> dict[str, Any]:
    """Merge the body, query and path. The content type is ignored: `curl -d` calls JSON a form."""
    body = b""
    async for part in request.stream():
        body += part
        if len(body) > _MAX_BODY_BYTES:
            raise errors.too_large(_MAX_BODY_BYTES)
    try:
        fields = json.loads(body) if body.strip() else {}
    except (ValueError, RecursionError) as error:
        raise errors.bad_request(f"The request body is not JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise errors.bad_request("The request body must be a JSON object with a `url`.")
    return {**fields, **request.query_params, **request.path_params}


def _url(fields: dict[str, Any]) -> str:
    if not isinstance(url := fields.get("url"), str):
        raise errors.bad_request("Give the engine's `url`, like http://10.0.0.5:8000.")
    try:
        return plain_url(url)
    except ValueError as error:
        raise errors.bad_request(f"Bad `url`: {error}.") from None


def _role(fields: dict[str, Any]) -> Pool:
    given = fields.get("worker_type")
    try:
        return read_pool(str(given).strip().lower())
    except ValueError:
        shown = "missing" if given is None else repr(given)
        raise errors.bad_request(
            f"`worker_type` is {shown}; use prefill or decode, or both."
        ) from None

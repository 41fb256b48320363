"""Serves `/workers`, which lists, adds and drains engines, in vllm-router's format."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from fastapi import FastAPI, Request

from baton_proxy.fleet.engine import BOTH, POOLS, Engine, Pool, read_pool
from baton_proxy.fleet.membership import Membership
from baton_proxy.fleet.registry import Fleet
from baton_proxy.formats import errors
from baton_proxy.server.keys import Keys
from baton_proxy.upstream.endpoint import covers, plain_engine_url, split_rank

_MAX_BODY_BYTES = 1 << 16
_AskRole = Callable[[str], Awaitable[Pool | None]]
_Row = dict[str, Any]


class Listing(Protocol):
    def row(self, pool: Pool, engine: Engine) -> _Row: ...

    async def workers(self) -> list[_Row]:
        """List all engines' rows, once every linked replica has had all that was changed here."""

    def caveat(self) -> str:
        """Return a sentence on the replicas that a change does not reach, if there are any."""


def add_worker_routes(
    app: FastAPI,
    fleet: Fleet,
    membership: Membership,
    keys: Keys,
    listing: Listing,
    ask_role: _AskRole,
) -> None:
    """Add the `/workers` routes. `ask_role` finds what the engine at a URL was started for."""

    def check_admin(request: Request) -> None:
        keys.check_admin(request.client.host if request.client else "", request.headers)

    @app.get("/workers")
    async def workers(request: Request) -> dict[str, Any]:
        check_admin(request)
        return {"workers": await listing.workers(), "problems": membership.problems}

    @app.get("/workers/{url:path}")
    async def worker(request: Request) -> dict[str, Any]:
        check_admin(request)
        fields = await _read_fields(request)
        return _find(await listing.workers(), fields)[0]

    @app.post("/workers")
    async def add(request: Request) -> dict[str, Any]:
        keys.check_admin_key(request.headers)
        fields = await _read_fields(request)
        url, is_auto = _url(fields), str(fields.get("worker_type")).strip().lower() == "auto"
        pools = await _pools_for(url, fleet, membership, ask_role) if is_auto else [_role(fields)]
        try:
            for role in pools:
                engine = membership.add(role, url)
        except ValueError as error:
            raise errors.bad_request(f"{error}.") from None
        worker = listing.row(role, engine)
        await listing.workers()
        message = f"{url} gets requests whenever it is healthy. {listing.caveat()}"
        return {"success": True, "message": message.strip(), "worker": worker}

    @app.delete("/workers")
    @app.delete("/workers/{url:path}")
    async def remove(request: Request) -> dict[str, Any]:
        keys.check_admin_key(request.headers)
        fields = await _read_fields(request)
        rows = _find(await listing.workers(), fields)
        url, pools = _url(fields), {row["worker_type"] for row in rows}
        membership.dismiss(url, map(read_pool, pools))
        stays = any(
            covers(url, row["url"]) and row["worker_type"] in pools
            for row in await listing.workers()
        )
        news = "gets no new requests, and leaves once its last has ended" if stays else "has left"
        worker = rows[0] | {"is_healthy": False, "is_draining": True}
        return {
            "success": True,
            "message": f"{url} {news}. {listing.caveat()}".strip(),
            "worker": worker,
        }


async def _pools_for(
    url: str, fleet: Fleet, membership: Membership, ask_role: _AskRole
) -> list[Pool]:
    """Return the pools an engine is or was in, or else the one it was started for."""
    known = {role for each in fleet.behind(split_rank(url)[0]) for role in each.roles}
    known = known or membership.last_pools(url)
    own = await ask_role(url)
    if known and own in (None, BOTH, *known):
        return [pool for pool in POOLS if pool in known]
    return [own or BOTH]


def _find(rows: list[_Row], fields: dict[str, Any]) -> list[_Row]:
    """Return an engine's rows, or raise a 404. No `worker_type` means all its pools."""
    url = _url(fields)
    roles = list(POOLS) if fields.get("worker_type") is None else [_role(fields)]
    if found := [r for r in rows if covers(url, r["url"]) and r["worker_type"] in roles]:
        return found
    kind = f"{roles[0].value} " if len(roles) == 1 else ""
    message = f"{url} is no {kind}engine of this proxy; GET /workers lists them."
    raise errors.ApiError(404, errors.error_body(404, message, "url"))


async def read_body(request: Request) -> bytes:
    body = b""
    async for part in request.stream():
        body += part
        if len(body) > _MAX_BODY_BYTES:
            raise errors.too_large(_MAX_BODY_BYTES)
    return body


async def _read_fields(request: Request) -> dict[str, Any]:
    """Merge the body, query and path. The content type is ignored: `curl -d` calls JSON a form."""
    body = await read_body(request)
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
        return plain_engine_url(url)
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

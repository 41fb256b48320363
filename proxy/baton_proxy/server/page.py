"""Serves the status page at `/`, which holds no data, and `/status`, which the page polls."""

import base64
import hashlib
from collections.abc import Awaitable, Callable
from importlib.resources import files

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse

from baton_proxy.server.keys import Keys


def add_status_routes(
    app: FastAPI, keys: Keys, describe: Callable[[str], Awaitable[object]]
) -> None:
    """Add `/` and `/status`. `describe` is given the id of a request, if one is searched for."""
    folder = files("baton_proxy.telemetry") / "page"
    html, style, script = (
        (folder / f"status.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    # It shows ids that clients chose, and holds the admin key: nothing else may run or load in it.
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'"
    )

    @app.get("/")
    async def page() -> Response:
        return HTMLResponse(html, headers={"content-security-policy": policy})

    @app.get("/status")
    async def status(request: Request) -> Response:
        keys.check_admin(request.client.host if request.client else "", request.headers)
        data = msgspec.json.encode(await describe(request.query_params.get("request_id", "")))
        return Response(data, headers={"cache-control": "no-store"}, media_type="application/json")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"

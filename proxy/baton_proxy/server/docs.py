"""Serves the engines' description of their API, cut down to the routes that the proxy has."""

import asyncio
import math
import time
from collections.abc import Callable

from fastapi import FastAPI, Response
from fastapi.openapi.docs import get_redoc_html, get_swagger_ui_html

from baton_proxy.fleet.registry import Fleet
from baton_proxy.formats import errors, loose_json
from baton_proxy.upstream.calls import CallError, Calls

_PATH = "/openapi.json"
_KEEP_SECS = 60.0  # as anyone may ask, like on an engine


class Docs:
    def __init__(
        self, fleet: Fleet, calls: Callable[[], Calls], serves: Callable[[str], bool], root: str
    ) -> None:
        self._fleet, self._calls, self._serves, self._root = fleet, calls, serves, root
        self._asking = asyncio.Lock()
        self._page: bytes | None = None  # None if the engines do not publish it
        self._asked_at = -math.inf

    def add_routes(self, app: FastAPI) -> None:
        @app.get(_PATH)
        async def description() -> Response:
            return Response(await self._description(), media_type="application/json")

        @app.get("/docs")
        async def swagger() -> Response:
            await self._description()
            return get_swagger_ui_html(openapi_url=self._root + _PATH, title="Baton")

        @app.get("/redoc")
        async def redoc() -> Response:
            await self._description()
            return get_redoc_html(openapi_url=self._root + _PATH, title="Baton")

    async def _description(self) -> bytes:
        async with self._asking:
            if time.monotonic() > self._asked_at + _KEEP_SECS:
                self._page, self._asked_at = await self._ask(), time.monotonic()
        if self._page is None:
            raise errors.not_found()
        return self._page

    async def _ask(self) -> bytes | None:
        if (engine := next((each for each in self._fleet if each.is_healthy), None)) is None:
            raise errors.no_engine()
        try:
            found = loose_json.decode(await self._calls().page(engine, _PATH))
        except CallError as error:
            if error.status is None:
                raise errors.no_engine() from None
            return None
        if not (isinstance(found, dict) and isinstance(paths := found.get("paths"), dict)):
            return None
        found["paths"] = {path: each for path, each in paths.items() if self._serves(path)}
        found.pop("servers", None)
        return loose_json.encode(found | ({"servers": [{"url": self._root}]} if self._root else {}))

"""The allow-list of inference routes: those of this folder's files. No other reaches an engine."""

import importlib
import pkgutil
from collections.abc import Iterator

from baton_proxy import dialects
from baton_proxy.dialects.route import Route


def _routes() -> Iterator[Route]:
    for module in pkgutil.iter_modules(dialects.__path__, f"{dialects.__name__}."):
        if module.name != __name__:
            yield from getattr(importlib.import_module(module.name), "ROUTES", ())


ROUTES = {route.path: route for route in _routes() if "{" not in route.path}
_VARIABLE = [route for route in _routes() if "{" in route.path]


def meant_by(path: str) -> str | None:
    """Return the route that a client with a wrong base URL was trying to call."""
    meant = path.removeprefix("/v1") if path.startswith("/v1/") else f"/v1{path}"
    return meant if meant in ROUTES or meant == "/v1/models" else None


def find_route(path: str) -> Route | None:
    return ROUTES.get(path) or next((route for route in _VARIABLE if route.matches(path)), None)

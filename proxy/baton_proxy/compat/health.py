"""Health checks without a proxy, under the name that they were released with."""

import contextlib
from collections.abc import AsyncIterator

from baton_proxy.fleet.health import Health
from baton_proxy.fleet.registry import Fleet
from baton_proxy.upstream.calls import Calls
from baton_proxy.upstream.endpoint import tls_context


@contextlib.asynccontextmanager
async def watch_health(fleet: Fleet, engine_key: str, interval_secs: float) -> AsyncIterator[None]:
    """Probe every engine for as long as the context lasts, for a caller that sends no legs."""
    async with (
        contextlib.aclosing(Calls(lambda: engine_key, tls_context())) as calls,
        Health(calls, interval_secs, stall_secs=60, cut=lambda *_: None).watching(fleet),
    ):
        yield

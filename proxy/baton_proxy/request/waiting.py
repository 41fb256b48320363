"""Holds a request back until the engines have room for it."""

from collections.abc import Callable

from baton_proxy.formats import errors
from baton_proxy.request.request import Request
from baton_proxy.request.services import Services
from baton_proxy.routing.queue import RefusedError
from baton_proxy.server.caller import Caller


async def take_turn(
    services: Services, request: Request, caller: Caller, place: Callable[[], bool]
) -> None:
    """Return once `place` has found room, or raise a 429."""
    queue, model = services.queue, request.demand.model or None
    request.timeline.begin("queue")
    is_retry, request.was_admitted = request.was_admitted, True
    if not ((queue.is_clear(model) or not request.may_wait) and place()):
        client = None if is_retry else _client(services, caller)
        caller.is_queued = True
        try:
            await queue.wait(model, client, request.body.num_bytes, place)
        except RefusedError as error:
            services.metrics.refusals.labels(error.reason.value).inc()
            raise errors.overloaded(error.retry_secs) from None
        finally:
            caller.is_queued = False
    services.metrics.phases["queue"].observe(request.timeline.end())


def _client(services: Services, caller: Caller) -> tuple[bytes, str]:
    """Its key. Where keys are not checked, many clients send the same dummy, so its address too."""
    key = caller.header(b"authorization", b"").partition(b" ")[2].strip()
    key = key or caller.header(b"x-api-key", b"")
    return key, "" if services.keys.for_clients() else caller.host

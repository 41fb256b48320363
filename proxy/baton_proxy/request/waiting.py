"""Holds a request back until the engines have room for it."""

from baton_proxy.formats import errors
from baton_proxy.loop.pacing import pause
from baton_proxy.request.request import Request
from baton_proxy.request.services import Services
from baton_proxy.routing.line import Place
from baton_proxy.routing.queue import RefusedError
from baton_proxy.server.caller import Caller


async def take_turn(services: Services, request: Request, caller: Caller, place: Place) -> None:
    """Return once `place` has found room, or raise a 429."""
    queue, model = services.queue, request.demand.model or None
    request.timeline.begin("queue")
    if not ((queue.is_clear(model) or not request.may_wait) and place() is True):
        client = None if request.was_admitted else caller.identity(services.keys.guards_clients)
        priority, share = request.demand.priority, request.share
        caller.is_queued = True
        try:
            await queue.wait(model, client, request.body.num_bytes, place, priority, share)
        except RefusedError as error:
            await pause()  # thousands can be refused at once
            raise errors.overloaded(error.retry_secs, error.reason.value) from None
        finally:
            caller.is_queued = False
        await pause()
    request.was_admitted = True
    services.metrics.phases["queue"].observe(request.timeline.end())

"""One request's life, from its first header to its metrics."""

import asyncio

from baton_proxy.api import errors
from baton_proxy.api.body import Body
from baton_proxy.api.plan import Unsplit
from baton_proxy.api.routes import Route
from baton_proxy.fleet.engine import Engine
from baton_proxy.relay import headers
from baton_proxy.relay.attempt import Attempt, EngineFailedError, Request
from baton_proxy.relay.caller import Caller, CallerLeftError
from baton_proxy.relay.services import Services
from baton_proxy.routing.policy import Demand

# A request that two engines died under may be what kills them, and must not meet a third.
_MAX_LOST_LEGS = 2


class Exchange:
    def __init__(self, services: Services, route: Route, caller: Caller) -> None:
        self._services = services
        self._route = route
        self._caller = caller

    async def run(self) -> None:
        outcome, refusal = "server_error", None
        try:
            self._accept()
            request = await self._read()
            unsplit = self._route.plan(request.body, self._services.settings.min_prefill_tokens)
            self._caller.watch()
            outcome = _outcome(await self._serve(request, unsplit))
        except errors.ApiError as error:
            outcome, refusal = _outcome(error.status), error
        except CallerLeftError:
            outcome = "client_left"
        except asyncio.CancelledError:
            # The task ends here either way; raised further, this would be logged as a crash.
            if self._caller.has_left:
                outcome = "client_left"
            else:
                refusal = errors.unavailable("The proxy is shutting down.")
        finally:
            self._caller.stop_watching()
            self._services.metrics.requests.labels(self._route.path, outcome).inc()
        if refusal is not None:
            await self._caller.refuse(refusal)

    async def _serve(self, request: Request, unsplit: Unsplit | None) -> int:
        """Return the status. Until a byte has gone to the client, a failure is tried elsewhere."""
        tried: set[Engine] = set()
        lost_legs = 0
        while True:
            attempt = Attempt(self._services, request, self._caller, unsplit)
            try:
                attempt.admit(tried)
                await attempt.prefill_leg()
                await attempt.decode_leg()
                return await attempt.relay()
            except EngineFailedError as failure:
                tried.add(failure.engine)
                lost_legs += failure.sent
                if lost_legs >= _MAX_LOST_LEGS:
                    raise errors.engines_failed() from None
                self._services.metrics.retries.inc()
            finally:
                attempt.settle()

    def _accept(self) -> None:
        self._services.keys.check_client(self._caller.header(b"authorization", b""))
        if self._caller.method != "POST":
            raise errors.method_not_allowed()

    async def _read(self) -> Request:
        caller, settings = self._caller, self._services.settings
        body = Body(await caller.read_body(settings.max_payload_size))
        model = body.value("model")
        needs_id = caller.header(b"x-request-id") is None and "request_id" not in body.fields
        return Request(
            self._route,
            headers.to_engine(caller.headers, settings.engine_api_key, needs_id),
            body,
            Demand(model if isinstance(model, str) else None, caller.header(b"x-session-id")),
        )


def _outcome(status: int) -> str:
    return "ok" if status < 400 else "client_error" if status < 500 else "server_error"

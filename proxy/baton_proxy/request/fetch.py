"""Adds a fetch hint to a leg, so that its engine fetches a cached prefix from another."""

from baton_connector.wire.fetching import write_hint
from baton_connector.wire.messages import Fetched
from baton_connector.wire.ticket import new_lease_id
from baton_proxy.fleet.engine import Engine
from baton_proxy.formats.body import Body
from baton_proxy.formats.tickets import with_params
from baton_proxy.request.request import Request
from baton_proxy.routing.policy import Fetch


class PendingFetch:
    """A fetch hint and its result, which arrives before the leg's first token."""

    def __init__(self, request: Request, engine: Engine, fetch: Fetch) -> None:
        self.holder, hint_id = fetch.holder, new_lease_id()
        addresses = [a for each in request.runners(fetch.holder) for a in each.signed_addresses]
        self._fields = write_hint(
            hint_id, addresses, fetch.patience_secs, fetch.is_move, int(fetch.tokens)
        )
        self.news = request.services.controls.subscribe(request.controls(engine), hint_id)

    @property
    def result(self) -> Fetched | None:
        return self.news.fetched.result() if self.news.fetched.done() else None

    def add_to(self, body: Body) -> Body:
        return with_params(body, self._fields)

    def close(self) -> None:
        self.news.close()

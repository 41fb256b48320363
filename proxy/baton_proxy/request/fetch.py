"""A leg's hint that its engine fetch a prefix from another, and the result of that fetch."""

from baton_connector.wire.fetching import write_hint
from baton_connector.wire.messages import Fetched
from baton_connector.wire.ticket import new_lease_id
from baton_proxy.fleet.engine import Engine
from baton_proxy.formats.body import TICKET_KEY, Body
from baton_proxy.routing.policy import Fetch
from baton_proxy.upstream.control import ControlClient


class PendingFetch:
    """The engines settle the fetch between them. Its result arrives before the first token."""

    def __init__(self, controls: ControlClient, engine: Engine, fetch: Fetch) -> None:
        self.holder, self.is_move = fetch.holder, fetch.is_move
        hint_id, report = new_lease_id(), engine.work.report
        self._fields = write_hint(
            hint_id, fetch.holder.signed_addresses, fetch.patience_secs, fetch.is_move
        )
        self.news = controls.subscribe(report.controls if report else (), hint_id)

    @property
    def result(self) -> Fetched | None:
        return self.news.fetched.result() if self.news.fetched.done() else None

    def add_to(self, body: Body) -> Body:
        return body.changed({TICKET_KEY: {**(body.value(TICKET_KEY) or {}), **self._fields}})

    def close(self) -> None:
        self.news.close()

"""Adds a fetch hint to a leg, so that its engine fetches a cached prefix from another."""

from baton_connector.wire.fetching import write_hint
from baton_connector.wire.messages import Fetched
from baton_connector.wire.ticket import new_lease_id
from baton_proxy.fleet.engine import Engine
from baton_proxy.formats.body import Body
from baton_proxy.formats.tickets import with_params
from baton_proxy.routing.policy import Fetch
from baton_proxy.upstream.control import ControlClient


class PendingFetch:
    """A fetch hint and its result, which arrives before the leg's first token."""

    def __init__(self, controls: ControlClient, engine: Engine, fetch: Fetch) -> None:
        self.holder = fetch.holder
        hint_id, report = new_lease_id(), engine.work.report
        self._fields = write_hint(
            hint_id, fetch.holder.signed_addresses, fetch.patience_secs, fetch.is_move
        )
        self.news = controls.subscribe(report.controls if report else (), hint_id)

    @property
    def result(self) -> Fetched | None:
        return self.news.fetched.result() if self.news.fetched.done() else None

    def add_to(self, body: Body) -> Body:
        return with_params(body, self._fields)

    def close(self) -> None:
        self.news.close()

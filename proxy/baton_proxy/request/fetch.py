"""A leg's hint that its engine fetch a prefix from another, and the word on what came of it."""

import contextlib
from collections.abc import Sequence

from baton_connector.wire.fetching import write_hint
from baton_connector.wire.messages import Fetched
from baton_connector.wire.ticket import new_lease_id
from baton_connector.wire.watching import Watches
from baton_proxy.fleet.engine import Engine
from baton_proxy.formats.body import TICKET_KEY, Body


class Fetch:
    """The engines settle the rest between them. A stream cannot tell of it, so the port does."""

    def __init__(
        self,
        watches: Watches,
        reader: Engine,
        cards: Sequence[str],
        patience_secs: float,
        is_move: bool = False,
    ) -> None:
        hint_id, report = new_lease_id(), reader.work.report
        self._fields = write_hint(hint_id, cards, patience_secs, is_move)
        self._watching = contextlib.ExitStack()
        watch = watches.watch(report.controls if report else (), hint_id)
        self.word = self._watching.enter_context(watch).fetched

    @property
    def fetched(self) -> Fetched | None:
        return self.word.result() if self.word.done() else None

    def add_to(self, body: Body) -> Body:
        return body.changed({TICKET_KEY: {**(body.value(TICKET_KEY) or {}), **self._fields}})

    def close(self) -> None:
        self._watching.close()

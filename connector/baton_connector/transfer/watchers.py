"""Tells watchers on the control socket what has become of an early lease or a fetch hint."""

import contextlib
import threading
from collections import OrderedDict

from baton_connector.transport import zmtp
from baton_connector.transport.tcp import Connection
from baton_connector.wire.failure import TransferError
from baton_connector.wire.messages import News, Withdrawn, seal

_MAX_WATCHES = 1 << 14  # peers choose what they watch


class Outbox:
    """Writes to one connection from a thread of its own, so that no peer holds up the scheduler."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._changed = threading.Condition()
        self._news: dict[str, News] = {}  # only the latest of each lease matters
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def start(self) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._run, name="baton-news", daemon=True)
            thread.start()
            self._thread = thread

    def post(self, news: News) -> None:
        with self._changed:
            if not self._is_closed:
                self._news[news.lease_id] = news
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        if self._thread is not None:
            self._connection.cut()
            self._thread.join()

    def _run(self) -> None:
        with contextlib.suppress(TransferError):
            while batch := self._take():
                for news in batch:
                    zmtp.send_message(self._connection, seal(news))
        self._connection.cut()

    def _take(self) -> list[News]:
        with self._changed:
            self._changed.wait_for(lambda: self._news or self._is_closed)
            batch, self._news = self._news, {}
            return list(batch.values())


class Watchers:
    """Keeps one watcher for each lease, the latest to ask. Not thread-safe."""

    def __init__(self) -> None:
        self._outboxes: OrderedDict[str, Outbox] = OrderedDict()
        self._told: OrderedDict[str, News] = OrderedDict()  # for a watcher who comes too late

    def watch(self, lease_id: str, outbox: Outbox) -> None:
        self._outboxes[lease_id] = outbox
        self._outboxes.move_to_end(lease_id)
        if len(self._outboxes) > _MAX_WATCHES:
            self._outboxes.popitem(last=False)
        if news := self._told.get(lease_id):
            outbox.post(news)

    def tell(self, news: News) -> None:
        if not isinstance(news, Withdrawn):
            self._told[news.lease_id] = news
            if len(self._told) > _MAX_WATCHES:
                self._told.popitem(last=False)
        if outbox := self._outboxes.get(news.lease_id):
            outbox.post(news)

    def forget(self, lease_id: str) -> None:
        self._outboxes.pop(lease_id, None)
        self._told.pop(lease_id, None)

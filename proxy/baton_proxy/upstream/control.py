"""The client of engines' control ports: it releases leases, and waits for news of them.

It speaks ZMTP on the event loop. pyzmq would hand each message to a thread of its own, which more
than doubled the CPU time of a request in `bench.proxy_cpu`.

No message is acknowledged. A lost release costs one lease time of memory, and lost news costs the
overlap of two legs or a figure in the log.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable
from typing import cast

from baton_connector.wire import zmtp
from baton_connector.wire.address import Address
from baton_connector.wire.failure import TransferError
from baton_connector.wire.messages import NEWS, Begun, Fetched, News, Release, Watch, seal

logger = logging.getLogger(__name__)

_BATCH_SECS = 0.25
# An engine forgets the watches of a connection that breaks, and closes one that is silent for 30 s.
_REPEAT_SECS = 5.0
_CONNECT_SECS = 5.0
_FLUSH_SECS = 0.5  # at the proxy's exit
_MAX_BUFFER_BYTES = 1 << 20  # each way


class Subscription:
    """Futures for the news of one early lease or one fetch hint. They may never complete."""

    __slots__ = ("_open", "addresses", "begun", "fetched", "id", "withdrawn")

    def __init__(
        self, news_id: str, addresses: Iterable[Address], open_ones: dict[str, "Subscription"]
    ) -> None:
        self.id, self.addresses, self._open = news_id, addresses, open_ones
        loop = asyncio.get_running_loop()
        self.begun: asyncio.Future[bytes] = loop.create_future()  # the early ticket's JSON
        self.withdrawn: asyncio.Future[None] = loop.create_future()
        self.fetched: asyncio.Future[Fetched] = loop.create_future()
        open_ones[news_id] = self

    def close(self) -> None:
        self._open.pop(self.id, None)

    def take(self, news: News) -> None:
        with contextlib.suppress(asyncio.InvalidStateError):  # it is told again after each repeat
            if isinstance(news, Begun):
                self.begun.set_result(news.kv_transfer_params)
            elif isinstance(news, Fetched):
                self.fetched.set_result(news)
            else:
                self.withdrawn.set_result(None)


class ControlClient:
    """Keeps one connection to each control port that was used lately. No call blocks."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._connections: dict[Address, _Connection] = {}
        self._subscriptions: dict[str, Subscription] = {}
        self._batch: dict[Address, list[str]] = {}
        self._alarm = self._loop.call_later(_REPEAT_SECS, self._repeat)

    def subscribe(self, addresses: Iterable[Address], news_id: str) -> Subscription:
        """Ask for news of an id at `addresses`: those of every engine that might get the leg."""
        self._ask(subscription := Subscription(news_id, addresses, self._subscriptions))
        return subscription

    def release(self, address: Address, lease_id: str) -> None:
        self._send(address, zmtp.frame(seal(Release(lease_id))))

    def release_soon(self, address: Address, lease_id: str) -> None:
        """Release a lease that is most likely released already in the next batch, to save CPU."""
        if not self._batch:
            self._loop.call_later(_BATCH_SECS, self._send_batch)
        self._batch.setdefault(address, []).append(lease_id)

    async def aclose(self) -> None:
        self._alarm.cancel()
        self._send_batch()
        if connections := list(self._connections.values()):
            await asyncio.wait([each.finish() for each in connections], timeout=_FLUSH_SECS)
        for connection in connections:
            connection.abort()

    def _ask(self, subscription: Subscription) -> None:
        message = zmtp.frame(seal(Watch(subscription.id)))
        for address in subscription.addresses:
            self._send(address, message)

    def _send(self, address: Address, frames: bytes) -> None:
        connection = self._connections.get(address)
        if connection is None or connection.closed.done():
            connection = self._connections[address] = _Connection(address, self._take_news)
        connection.send(frames)

    def _send_batch(self) -> None:
        batch, self._batch = self._batch, {}
        for address, ids in batch.items():
            self._send(address, b"".join([zmtp.frame(seal(Release(each))) for each in ids]))

    def _take_news(self, news: News) -> None:
        if (subscription := self._subscriptions.get(news.lease_id)) is not None:
            subscription.take(news)

    def _repeat(self) -> None:
        """Ask again for all news that is awaited, and close the connections that are idle."""
        for subscription in self._subscriptions.values():
            self._ask(subscription)
        for address, connection in list(self._connections.items()):
            if not connection.was_used:
                self._connections.pop(address).abort()
            connection.was_used = False
        self._alarm = self._loop.call_later(_REPEAT_SECS, self._repeat)


class _Connection(asyncio.Protocol):
    """The DEALER's end of one connection. What is sent before it opens waits in memory."""

    def __init__(self, address: Address, on_news: Callable[[News], None]) -> None:
        self.was_used = True
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._on_news = on_news
        self._transport: asyncio.Transport | None = None
        self._unsent, self._unread = bytearray(zmtp.GREETING + zmtp.ready(b"DEALER")), bytearray()
        self._greeting_bytes = len(zmtp.GREETING)  # of the engine's, that are still to be skipped
        self._is_finished = False
        self._connecting = asyncio.create_task(self._connect(address))

    def send(self, frames: bytes) -> None:
        self.was_used = True
        if (transport := self._transport) is None:
            self._unsent += frames
        elif transport.get_write_buffer_size() > _MAX_BUFFER_BYTES:  # the engine is frozen
            self.abort()
        elif not transport.is_closing():
            transport.write(frames)

    def finish(self) -> "asyncio.Future[None]":
        """Have the engine close the connection, once it has read all that was sent."""
        self._is_finished = True
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write_eof()
        return self.closed

    def abort(self) -> None:
        self._connecting.cancel()
        if self._transport is not None:
            self._transport.abort()
        self.connection_lost(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(bytes(self._unsent))
        self._unsent.clear()
        if self._is_finished:
            self.finish()

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        unread, skipped = self._unread, self._greeting_bytes
        unread += data[skipped:]
        self._greeting_bytes = max(0, skipped - len(data))
        while unread:
            flags = unread[0]
            start = 9 if flags & zmtp.LONG else 2
            if (end := start + int.from_bytes(unread[1:start], "big")) > len(unread):
                break
            body = bytes(unread[start:end])
            del unread[:end]
            if not flags & (zmtp.MORE | zmtp.COMMAND):
                with contextlib.suppress(TransferError):  # a later release may have more to say
                    self._on_news(NEWS.unsigned(body))
        if len(unread) > _MAX_BUFFER_BYTES:
            self.abort()

    async def _connect(self, address: Address) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.call_later(_CONNECT_SECS, self.abort)
        try:
            await loop.create_connection(lambda: self, *address)
        except (OSError, UnicodeError) as error:  # the second is for a name that DNS cannot spell
            logger.debug("cannot reach the control port %s: %s", address, error)
            self.connection_lost(None)
        finally:
            deadline.cancel()

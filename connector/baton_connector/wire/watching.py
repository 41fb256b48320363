"""Waits at engines' control sockets for early tickets and other news, on the caller's loop."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator

import zmq

from baton_connector.wire.address import Address
from baton_connector.wire.client import dial_control
from baton_connector.wire.failure import TransferError
from baton_connector.wire.messages import NEWS, Begun, Fetched, Watch, seal

# An engine forgets the watches of a connection that breaks, and closes one that is silent for 30 s.
_REPEAT_SECS = 5.0


class Watched:
    """One early lease, or one hint. No word need ever come: a leg's answer has a ticket too."""

    def __init__(self, addresses: Iterable[Address]) -> None:
        self.addresses = list(addresses)
        loop = asyncio.get_running_loop()
        self.begun: asyncio.Future[bytes] = loop.create_future()  # the ticket's JSON
        self.withdrawn: asyncio.Future[None] = loop.create_future()
        self.fetched: asyncio.Future[Fetched] = loop.create_future()


class Watches:
    """No call blocks. There is one socket for each engine that was asked lately."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._context = zmq.Context()
        self._sockets: dict[Address, zmq.Socket[bytes]] = {}
        self._used: set[Address] = set()  # since the last repeat
        self._open: dict[str, Watched] = {}
        self._alarm: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def watch(self, addresses: Iterable[Address], lease_id: str) -> Iterator[Watched]:
        """`addresses` are those of all the data-parallel ranks that might get the leg."""
        watched = self._open[lease_id] = Watched(addresses)
        self._alarm = self._alarm or self._loop.call_later(_REPEAT_SECS, self._repeat)
        try:
            self._ask(lease_id, watched)
            yield watched
        finally:
            del self._open[lease_id]

    def close(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        for address in list(self._sockets):
            self._hang_up(address)
        self._context.term()

    def _ask(self, lease_id: str, watched: Watched) -> None:
        for address in watched.addresses:
            with contextlib.suppress(zmq.ZMQError):
                socket = self._sockets.get(address) or self._dial(address)
                self._used.add(address)
                socket.send(seal(Watch(lease_id)), zmq.NOBLOCK)
                self._listen(socket)  # sending uses up the descriptor's signal

    def _dial(self, address: Address) -> "zmq.Socket[bytes]":
        socket = self._sockets[address] = dial_control(self._context, address, linger_ms=0)
        self._loop.add_reader(socket.fileno(), self._listen, socket)
        return socket

    def _hang_up(self, address: Address) -> None:
        socket = self._sockets.pop(address)
        self._loop.remove_reader(socket.fileno())
        socket.close()

    def _listen(self, socket: "zmq.Socket[bytes]") -> None:
        while socket.poll(0):
            with contextlib.suppress(TransferError):  # a later release may have more to say
                news = NEWS.unsigned(socket.recv())
                if (watched := self._open.get(news.lease_id)) is None:
                    continue
                if isinstance(news, Fetched):
                    if not watched.fetched.done():
                        watched.fetched.set_result(news)
                elif not isinstance(news, Begun):
                    if not watched.withdrawn.done():
                        watched.withdrawn.set_result(None)
                elif not watched.begun.done():
                    watched.begun.set_result(news.kv_transfer_params)

    def _repeat(self) -> None:
        for lease_id, watched in self._open.items():
            self._ask(lease_id, watched)
        for address in self._sockets.keys() - self._used:
            self._hang_up(address)
        self._used.clear()
        is_needed = self._sockets or self._open
        self._alarm = self._loop.call_later(_REPEAT_SECS, self._repeat) if is_needed else None

"""An engine's control socket, and the leases behind it."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from baton_connector.ledger.leases import Close, Leases, Open, Order
from baton_connector.transfer.watchers import Outbox, Watchers
from baton_connector.transport import zmtp
from baton_connector.transport.session import Session
from baton_connector.transport.tcp import Connection, Listener
from baton_connector.wire.address import Address
from baton_connector.wire.failure import TransferError
from baton_connector.wire.messages import (
    CONTROL,
    FROM_ENGINE,
    Begun,
    Describe,
    Description,
    Fetched,
    Lent,
    RankInfo,
    Release,
    Renew,
    Wanted,
    Watch,
    Withdrawn,
)
from baton_connector.wire.signing import Signer

logger = logging.getLogger("vllm.baton")

_MAX_REQUEST_BYTES = 1024
# A later release may send a kind of message that this one does not know.
_MAX_UNREADABLE = 64
# Clients close a socket that they have not used for 10 s.
_IDLE_SECS = 30.0


class ControlServer:
    """Serves the control socket from threads of its own, because an idle engine calls no hook."""

    def __init__(
        self, address: Address, ranks: Sequence[RankInfo], signer: Signer, lease_secs: float
    ) -> None:
        # Not vLLM's engine id, which an operator can pin across restarts.
        self.engine_id = secrets.token_hex(8)
        self._description = Description(self.engine_id, tuple(ranks))
        self._signer = signer
        self._lock = threading.Lock()
        self._leases = Leases(lease_secs)
        self._watchers = Watchers()
        # It is called on the connection's thread, and may block.
        self.lend: Callable[[Wanted], Lent] = lambda wanted: Lent()
        self._listener = Listener(address, self._serve, _IDLE_SECS)
        self.port = self._listener.port

    def begin(self, lease: Open, kv_transfer_params: dict[str, Any]) -> bool:
        news = Begun(lease.lease_id, msgspec.json.encode(kv_transfer_params))
        with self._lock:
            if has_begun := self._leases.begin(lease):
                self._watchers.tell(news)
            return has_begun

    def grow(self, lease: Open, final_tokens: int) -> None:
        with self._lock:
            self._leases.grow(lease, final_tokens)

    def withdraw(self, lease_id: str) -> bool:
        with self._lock:
            if was_early := self._leases.withdraw(lease_id):
                self._watchers.tell(Withdrawn(lease_id))
            return was_early

    def open(self, lease: Open) -> bool:
        with self._lock:
            return self._leases.open(lease, time.monotonic())

    def tell(self, news: Fetched) -> None:
        with self._lock:
            self._watchers.tell(news)

    def take_orders(self) -> tuple[list[Order], int]:
        """Return the orders for the ranks, and how many leases are live after them."""
        with self._lock:
            orders = self._leases.take_orders(time.monotonic())
            for order in orders:
                if isinstance(order, Close):
                    self._watchers.forget(order.lease_id)
            return orders, len(self._leases)

    def close(self) -> None:
        self._listener.close()

    def _serve(self, connection: Connection) -> None:
        with contextlib.suppress(TransferError):  # the peer has left, or is no peer
            if zmtp.greet_caller(connection):
                self._serve_engine(Session(connection, self._signer, "control", dials=False))
            else:
                self._serve_anyone(connection)

    def _serve_engine(self, session: Session) -> None:
        with session.explaining():
            while True:
                message = session.receive(FROM_ENGINE)
                if isinstance(message, Describe):
                    session.send(self._description)
                elif isinstance(message, Wanted):
                    session.send(self.lend(message))
                else:
                    self._apply(message)

    def _serve_anyone(self, connection: Connection) -> None:
        unreadable = 0
        with contextlib.closing(Outbox(connection)) as outbox:
            while unreadable < _MAX_UNREADABLE:
                frame = zmtp.receive_message(connection, _MAX_REQUEST_BYTES)
                try:
                    message = CONTROL.unsigned(frame)
                except TransferError as error:
                    logger.debug("dropped a control message: %s", error)
                    unreadable += 1
                    continue
                if isinstance(message, Watch):
                    outbox.start()
                    with self._lock:
                        self._watchers.watch(message.lease_id, outbox)
                else:
                    self._apply(message)

    def _apply(self, message: Renew | Release) -> None:
        with self._lock:
            if isinstance(message, Renew):
                self._leases.renew(message.lease_id, time.monotonic())
            else:
                self._leases.release(message.lease_id)

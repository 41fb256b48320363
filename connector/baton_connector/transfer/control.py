"""A prefill engine's control socket, and the leases behind it."""

import logging
import secrets
import threading
import time
from collections.abc import Sequence

import zmq

from baton_connector.ledger.leases import Close, Leases, Open
from baton_connector.wire.address import Address
from baton_connector.wire.failure import TransferError
from baton_connector.wire.messages import (
    CONTROL,
    Description,
    RankInfo,
    Release,
    Renew,
    check_signature,
    seal,
)
from baton_connector.wire.signing import Signer

logger = logging.getLogger("vllm.baton")

_MAX_REQUEST_BYTES = 1024


class ControlServer:
    """Serves from its own thread, because an idle engine calls no hook."""

    def __init__(
        self, address: Address, ranks: Sequence[RankInfo], signer: Signer, lease_secs: float
    ) -> None:
        # Not vLLM's engine id, which an operator can pin across restarts.
        self.engine_id = secrets.token_hex(8)
        self._description = Description(self.engine_id, tuple(ranks))
        self._signer = signer
        self._lock = threading.Lock()
        self._leases = Leases(lease_secs)
        self._context = zmq.Context()
        socket = self._context.socket(zmq.ROUTER)
        socket.linger = 0
        socket.ipv6 = address.is_ipv6
        socket.maxmsgsize = _MAX_REQUEST_BYTES
        try:
            socket.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            self._context.destroy()
            raise OSError(
                f"BatonConnector cannot listen on {address} ({error}); change its `host` or `port`"
            ) from None
        self.port = int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._thread = threading.Thread(
            target=self._serve, args=(socket,), name="baton-control", daemon=True
        )
        self._thread.start()

    def open(self, lease: Open) -> bool:
        with self._lock:
            return self._leases.open(lease, time.monotonic())

    def take_orders(self) -> tuple[list[Open | Close], int]:
        """What the ranks must be told, and how many leases are live after that."""
        with self._lock:
            return self._leases.take_orders(time.monotonic()), len(self._leases)

    def close(self) -> None:
        self._context.term()  # wakes the thread, and waits for it to close its socket
        self._thread.join()

    def _serve(self, socket: "zmq.Socket[bytes]") -> None:
        with socket:
            while True:
                try:
                    peer, *frames = socket.recv_multipart()
                    if (answer := self._handle(frames[-1])) is not None:
                        socket.send_multipart([peer, answer])
                except TransferError as error:
                    logger.debug("dropped a control message: %s", error)
                except zmq.ContextTerminated:
                    return

    def _handle(self, frame: bytes) -> bytes | None:
        message = CONTROL.unsigned(frame)
        if isinstance(message, Renew):
            with self._lock:
                self._leases.renew(message.lease_id, time.monotonic())
        elif isinstance(message, Release):
            with self._lock:
                self._leases.release(message.lease_id)
        else:
            check_signature(frame, self._signer)
            return seal(self._description, self._signer, message.nonce)
        return None

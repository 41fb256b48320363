"""The calling end of a prefill engine's control port, for code that runs on threads."""

import logging
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass

import zmq

from baton_connector.wire.address import Address
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import (
    DESCRIPTION,
    Describe,
    Description,
    Message,
    Release,
    Renew,
    new_nonce,
    seal,
)
from baton_connector.wire.signing import Signer

logger = logging.getLogger(__name__)

# ZMQ redials a dead peer for as long as its socket is open, so unused sockets are closed.
_IDLE_SECS = 10.0
_FLUSH_MS = 500
_MAX_QUEUED = 1 << 14  # messages for one engine
_MAX_DESCRIPTION_BYTES = 16 << 20


def describe(address: Address, signer: Signer, timeout_secs: float) -> Description:
    """Ask a prefill engine where its ranks listen and what they hold. Blocks."""
    nonce = new_nonce()
    with zmq.Context() as context, _dial(context, address, linger_ms=0) as socket:
        socket.send(seal(Describe(nonce), signer))
        if not socket.poll(int(timeout_secs * 1000)):
            raise TransferError(
                Reason.UNREACHABLE,
                f"no answer from the control port {address} in {timeout_secs:g} s; check that "
                "the prefill engine runs and that its `host` and `port` can be reached from here",
            )
        return DESCRIPTION.signed(socket.recv(), signer, nonce)


@dataclass
class _Renewal:
    every_secs: float
    due: float


class LeaseClient:
    """Renews and releases leases from its own thread, which sleeps while there is nothing to do.

    No call blocks and no message is acknowledged: a lost release costs one lease time of memory,
    and a lost renewal at worst a recompute.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._releases: list[tuple[Address, str]] = []
        self._renewals: dict[tuple[Address, str], _Renewal] = {}
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="baton-leases", daemon=True)
        self._thread.start()

    def keep(self, address: Address, lease_id: str, lease_secs: float) -> None:
        """Renew a lease until it is released, starting at once because its age is unknown."""
        with self._changed:
            self._renewals[address, lease_id] = _Renewal(lease_secs / 3, due=time.monotonic())
            self._changed.notify()

    def release(self, address: Address, lease_id: str) -> None:
        with self._changed:
            self._renewals.pop((address, lease_id), None)
            self._releases.append((address, lease_id))
            self._changed.notify()

    def close(self) -> None:
        """Release the leases that are still kept, send what is queued, and stop."""
        with self._changed:
            self._releases.extend(self._renewals)
            self._renewals.clear()
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        sockets = _Sockets()
        closed = False
        while not closed:
            with self._changed:
                if not self._releases and not self._closed:
                    wake_times = [renewal.due for renewal in self._renewals.values()]
                    wake_times += sockets.idle_times()
                    self._changed.wait(min(wake_times) - time.monotonic() if wake_times else None)
                now = time.monotonic()
                outbox = self._take_due(now)
                closed = self._closed
            sockets.send(outbox, now)
        sockets.close()

    def _take_due(self, now: float) -> list[tuple[Address, Message]]:
        outbox: list[tuple[Address, Message]] = [
            (address, Release(lease_id)) for address, lease_id in self._releases
        ]
        self._releases.clear()
        for (address, lease_id), renewal in self._renewals.items():
            if renewal.due <= now:
                renewal.due = now + renewal.every_secs
                outbox.append((address, Renew(lease_id)))
        return outbox


class _Sockets:
    """Keeps one socket for each engine that was sent to lately. Only one thread uses it."""

    def __init__(self) -> None:
        self._context = zmq.Context()
        self._open: dict[Address, tuple[zmq.Socket[bytes], float]] = {}

    def send(self, outbox: Iterable[tuple[Address, Message]], now: float) -> None:
        """Send the messages without blocking, and close the sockets that are idle by now."""
        errors = {}
        for address, message in outbox:
            try:
                known = self._open.get(address)
                socket = known[0] if known else _dial(self._context, address, _FLUSH_MS)
                self._open[address] = (socket, now + _IDLE_SECS)
                socket.send(seal(message), zmq.NOBLOCK)
            except zmq.ZMQError as error:
                errors[address] = str(error)
        for address, problem in errors.items():
            logger.warning("could not renew or release leases at %s: %s", address, problem)
        for address in [address for address, (_, at) in self._open.items() if at <= now]:
            self._open.pop(address)[0].close()

    def idle_times(self) -> list[float]:
        return [idle_at for _, idle_at in self._open.values()]

    def close(self) -> None:
        self._context.destroy()


def _dial(
    context: "zmq.Context[zmq.Socket[bytes]]", address: Address, linger_ms: int
) -> "zmq.Socket[bytes]":
    socket = context.socket(zmq.DEALER)
    socket.linger = linger_ms
    socket.sndhwm = _MAX_QUEUED
    socket.ipv6 = address.is_ipv6
    socket.maxmsgsize = _MAX_DESCRIPTION_BYTES
    try:
        socket.connect(f"tcp://{address}")
    except zmq.ZMQError:
        socket.close()
        raise
    return socket

"""Renews and releases leases at engines' control ports, for code that runs on threads."""

import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import zmq

from baton_connector.wire.address import Address
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import Message, Release, Renew, seal

Send = Callable[[Message], None]
Dial = Callable[[Address], contextlib.AbstractContextManager[Send]]  # both raise `TransferError`

logger = logging.getLogger("vllm.baton")

# An engine is forgotten when it has had nothing to be told, or could not be told, for so long.
_IDLE_SECS = 10.0
_REDIAL_SECS = 0.2
_FLUSH_MS = 500  # at the exit


@contextlib.contextmanager
def dial_in_clear(address: Address) -> Iterator[Send]:
    """Call a control port as anyone may, without the secret."""
    try:
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.linger, socket.ipv6 = _FLUSH_MS, address.is_ipv6
            socket.connect(f"tcp://{address}")
            yield lambda message: socket.send(seal(message), zmq.NOBLOCK)
    except zmq.ZMQError as error:
        raise TransferError(Reason.UNREACHABLE, str(error)) from None


@dataclass
class _Renewal:
    every_secs: float
    due: float


@dataclass
class _Errands:
    """What one engine is to be told."""

    changed: threading.Condition
    thread: threading.Thread = field(init=False)
    releases: deque[str] = field(default_factory=deque)
    renewals: dict[str, _Renewal] = field(default_factory=dict)
    told_at: float = field(default_factory=time.monotonic)

    def take_due(self, now: float) -> Release | Renew | None:
        if self.releases:
            return Release(self.releases.popleft())
        for lease_id, renewal in self.renewals.items():
            if renewal.due <= now:
                renewal.due = now + renewal.every_secs
                return Renew(lease_id)
        return None


class LeaseClient:
    """Has a thread for each engine that it dealt with lately, so a silent one delays no other.

    No call blocks and no message is acknowledged: a lost release costs one lease time of memory,
    and a lost renewal at worst a recompute.
    """

    def __init__(self, dial: Dial = dial_in_clear) -> None:
        self._dial = dial
        self._lock = threading.Lock()
        self._errands: dict[Address, _Errands] = {}
        self._closed = threading.Event()

    def keep(self, address: Address, lease_id: str, lease_secs: float) -> None:
        """Renew a lease until it is released, starting at once because its age is unknown."""
        with self._lock:
            self._for(address).renewals[lease_id] = _Renewal(lease_secs / 3, due=-math.inf)

    def release(self, address: Address, lease_id: str) -> None:
        with self._lock:
            errands = self._for(address)
            errands.renewals.pop(lease_id, None)
            errands.releases.append(lease_id)

    def close(self) -> None:
        """Release the leases that are still kept, and wait briefly for that to be sent."""
        with self._lock:
            self._closed.set()
            for errands in self._errands.values():
                errands.releases.extend(errands.renewals)
                errands.renewals.clear()
                errands.changed.notify()
            threads = [errands.thread for errands in self._errands.values()]
        deadline = time.monotonic() + _FLUSH_MS / 1000
        for thread in threads:
            thread.join(deadline - time.monotonic())

    def _for(self, address: Address) -> _Errands:
        """Return an engine's errands, which its thread looks at once the lock is free."""
        if (errands := self._errands.get(address)) is None:
            errands = _Errands(threading.Condition(self._lock))
            errands.thread = threading.Thread(
                target=self._run, args=(address, errands), name="baton-leases", daemon=True
            )
            try:
                errands.thread.start()
                self._errands[address] = errands
            except RuntimeError as error:  # raised from a hook, it would end the engine
                logger.warning("could not renew or release leases at %s: %s", address, error)
        errands.changed.notify()
        return errands

    def _run(self, address: Address, errands: _Errands) -> None:
        while True:
            try:
                return self._tell_all(address, errands)
            except TransferError as error:
                is_closed = self._closed.wait(_REDIAL_SECS)
                with self._lock:
                    if is_closed or time.monotonic() - errands.told_at > _IDLE_SECS:
                        logger.warning("cannot renew or release leases at %s: %s", address, error)
                        errands.told_at = time.monotonic()
                        errands.releases.clear()
                        if not errands.renewals:
                            del self._errands[address]
                            return None
                    for renewal in errands.renewals.values():
                        renewal.due = -math.inf  # its last may have been lost

    def _tell_all(self, address: Address, errands: _Errands) -> None:
        """Send messages over one connection as they fall due, until the engine is forgotten."""
        with self._dial(address) as send:
            while message := self._next(address, errands):
                try:
                    send(message)
                except TransferError:
                    if isinstance(message, Release):
                        errands.releases.appendleft(message.lease_id)
                    raise
                errands.told_at = time.monotonic()

    def _next(self, address: Address, errands: _Errands) -> Release | Renew | None:
        with self._lock:
            while not (message := errands.take_due(now := time.monotonic())):
                dues = (renewal.due for renewal in errands.renewals.values())
                wake_at = min(dues, default=errands.told_at + _IDLE_SECS)
                if self._closed.is_set() or wake_at <= now:
                    del self._errands[address]
                    break
                errands.changed.wait(wake_at - now)
            return message

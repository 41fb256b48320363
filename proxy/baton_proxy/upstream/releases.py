"""Tells prefill engines that leases have ended."""

import asyncio
import time

from baton_connector.wire.address import Address
from baton_connector.wire.client import ControlSockets
from baton_connector.wire.messages import Message, Release

_BATCH_SECS = 0.25


class Releases:
    """No call blocks, so it sends from the event loop. A thread would fight that for the GIL."""

    def __init__(self) -> None:
        self._sockets = ControlSockets()
        self._batch: list[tuple[Address, Message]] = []
        self._alarm: asyncio.TimerHandle | None = None  # while there is a batch or an open socket

    def release(self, address: Address, lease_id: str) -> None:
        self._sockets.send([(address, Release(lease_id))], time.monotonic())
        self._set_alarm()

    def release_soon(self, address: Address, lease_id: str) -> None:
        """For a lease that has most likely been released already. Batches cost less."""
        self._batch.append((address, Release(lease_id)))
        self._set_alarm()

    def close(self) -> None:
        self._send_batch()
        if self._alarm is not None:
            self._alarm.cancel()
        self._sockets.close()

    def _set_alarm(self) -> None:
        if self._alarm is None:
            self._alarm = asyncio.get_running_loop().call_later(_BATCH_SECS, self._on_alarm)

    def _on_alarm(self) -> None:
        self._alarm = None
        self._send_batch()
        if self._sockets.idle_times():
            self._set_alarm()

    def _send_batch(self) -> None:
        batch, self._batch = self._batch, []
        self._sockets.send(batch, time.monotonic())

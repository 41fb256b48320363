"""A ring of slots in shared memory, which carries a connection's chunks between two processes.

    sender:    copy into the next slot, then send a byte that says so
    receiver:  wait for that byte, copy out, and after each half of the ring send a byte back

All waiting is on the connection, so its time limit, `cut` and a peer's death work as they do for
TCP. Every page is reserved before it is mapped, since touching one that a full /dev/shm cannot give
kills the process.
"""

import contextlib
import ctypes
import mmap
import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from baton_connector.transport.tcp import Connection
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import Share

FOLDER = Path("/dev/shm")

_NUM_SLOTS = 4
# Left to vLLM's own queues there, which reserve nothing.
_SPARE_BYTES = 256 << 20
# A shorter copy is over sooner than the GIL can be given up and taken back.
_LONG_COPY_BYTES = 1 << 15
_SIGNAL = [memoryview(b"\0")]


class Ring:
    """One end of a ring. One thread uses it at a time, and in one direction."""

    def __init__(self, descriptor: int, share: Share, connection: Connection) -> None:
        self.share = share
        # The mapping ends with its last view, so no `close` can pull it from under a copy.
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        self._memory = memoryview(mmap.mmap(descriptor, share.num_bytes, flags))
        self._connection = connection
        self._half = share.num_slots // 2
        self._used = 0  # slots, since the ring was made
        self._freed = 0  # of those, how many the sender has heard about

    def send(self, buffers: Sequence[memoryview]) -> None:
        if self._used - self._freed == self.share.num_slots:
            self._await_ack()
        for buffer, place in self._next_slot(buffers):
            _copy(place, buffer)
        self._connection.send(_SIGNAL)

    def receive_into(self, buffers: Sequence[memoryview]) -> None:
        self._connection.receive(1)
        for buffer, place in self._next_slot(buffers):
            _copy(buffer, place)
        if self._used % self._half == 0:
            self._connection.send(_SIGNAL)

    def settle(self) -> None:
        """After sending, take the receiver's last bytes off the connection. Frames may follow."""
        while self._used - self._freed >= self._half:
            self._await_ack()

    def mark(self, nonce: bytes) -> None:
        self._memory[: len(nonce)] = nonce

    def bears(self, nonce: bytes) -> bool:
        """Whether the ring begins with `nonce`."""
        return self._memory[: len(nonce)] == nonce

    def close(self) -> None:
        self._memory.release()

    def _await_ack(self) -> None:
        self._connection.receive(1)
        self._freed += self._half

    def _next_slot(self, buffers: Sequence[memoryview]) -> Iterator[tuple[memoryview, memoryview]]:
        if sum(map(len, buffers)) > self.share.slot_bytes:
            raise TransferError(Reason.MALFORMED, "a chunk is larger than the ring's slots")
        start = self._used % self.share.num_slots * self.share.slot_bytes
        self._used += 1
        for buffer in buffers:
            yield buffer, self._memory[start : start + len(buffer)]
            start += len(buffer)


@contextlib.contextmanager
def create_ring(connection: Connection, slot_bytes: int, nonce: bytes) -> Iterator[Ring]:
    """Create a ring that holds `nonce`. Its file lasts for the block; an error closes the ring."""
    share = Share(nonce, secrets.token_hex(16), _NUM_SLOTS, slot_bytes)
    with _as_refusal():
        _check_room(share.num_bytes)
    with _as_refusal(), _opened(share, os.O_CREAT | os.O_EXCL) as descriptor:
        try:
            os.posix_fallocate(descriptor, 0, share.num_bytes)
            with contextlib.ExitStack() as undo:
                ring = undo.enter_context(contextlib.closing(Ring(descriptor, share, connection)))
                ring.mark(nonce)
                yield ring
                undo.pop_all()
        finally:
            _path(share).unlink(missing_ok=True)


def attach_ring(connection: Connection, share: Share) -> Ring:
    """Map the peer's ring if it holds the peer's nonce, and unlink its file."""
    with _as_refusal(), _opened(share, os.O_NOFOLLOW) as descriptor:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise OSError("the ring is open to another user")
        is_whole = status.st_size == share.num_bytes <= status.st_blocks * 512
        if not is_whole or os.pread(descriptor, len(share.nonce), 0) != share.nonce:
            raise OSError("the file of that name is not the peer's ring")
        # Both ends do this, so that nothing is left behind if one of them is killed.
        _path(share).unlink(missing_ok=True)
        return Ring(descriptor, share, connection)


def _copy(target: memoryview, source: memoryview) -> None:
    if len(source) < _LONG_COPY_BYTES or source.readonly:
        target[:] = source
    else:  # ctypes gives up the GIL for a call
        first_byte = ctypes.c_char.from_buffer
        ctypes.memmove(
            ctypes.byref(first_byte(target)), ctypes.byref(first_byte(source)), len(source)
        )


def _path(share: Share) -> Path:
    return FOLDER / f"baton-{share.name}"


@contextlib.contextmanager
def _opened(share: Share, flags: int) -> Iterator[int]:
    descriptor = os.open(_path(share), os.O_RDWR | flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _check_room(num_bytes: int) -> None:
    status = os.statvfs(FOLDER)
    free, total = status.f_bavail * status.f_frsize, status.f_blocks * status.f_frsize
    if total and free - num_bytes < min(_SPARE_BYTES, total // 2):  # no total: no limit
        raise OSError(f"only {free >> 20} of its {total >> 20} MiB are free")


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransferError(
            Reason.NO_SHARED_MEMORY, f"cannot share {FOLDER}: {error.strerror or error}"
        ) from None

"""Blocking TCP that reads into and writes from the caller's buffers, with no copy in between.

Time limits are the kernel's (`SO_RCVTIMEO`), not Python's. Python's would make the socket
non-blocking, and the thread would then take the GIL back from the engine's step after every few
packets, where `MSG_WAITALL` takes it back once a chunk.
"""

import contextlib
import logging
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence

from baton_connector.wire.address import Address
from baton_connector.wire.failure import Reason, TransferError

logger = logging.getLogger("vllm.baton")

_MAX_BUFFERS_PER_CALL = 1024  # Linux's IOV_MAX
_MAX_CONNECTIONS = 1024
_PROGRESS_CHECKS = 10  # of a call, within its time limit
_PROGRESS_BYTES = 8 << 10  # less is a trickle, which would hold blocks for hours


class Connection:
    """A TCP connection. One thread uses it at a time, and any thread may `cut` it."""

    def __init__(self, sock: socket.socket, limit_secs: float) -> None:
        sock.setblocking(True)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = sock
        # Keeps `cut` from shutting down a descriptor that was closed and then reused.
        self._closing = threading.Lock()
        self.moved_at = time.monotonic()  # when it last made progress
        self.set_limit(limit_secs)

    def set_limit(self, secs: float) -> None:
        """Set how long a send or receive may go without progress before it counts as stalled."""
        self._limit_secs = secs
        timeval = struct.pack("ll", *divmod(max(1, int(secs * 1e6 / _PROGRESS_CHECKS)), 1_000_000))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)

    def send(self, buffers: Sequence[memoryview]) -> None:
        self._move(self._socket.sendmsg, buffers)

    def receive_into(self, buffers: Sequence[memoryview]) -> None:
        self._move(lambda some: self._socket.recvmsg_into(some, 0, socket.MSG_WAITALL)[0], buffers)

    def receive(self, length: int) -> bytes:
        buffer = bytearray(length)
        self.receive_into([memoryview(buffer)])
        return bytes(buffer)

    def has_ended(self) -> bool:
        """Whether the peer has closed an idle connection, or is saying why. It does not wait."""
        try:
            self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def cut(self) -> None:
        """Make the call in progress, and every later one, fail."""
        with self._closing, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._closing:
            self._socket.close()

    def _move(self, call: Callable[[list[memoryview]], int], buffers: Sequence[memoryview]) -> None:
        left = [buffer for buffer in buffers if len(buffer)]
        deadline, fresh_bytes = time.monotonic() + self._limit_secs, 0
        while left:
            if time.monotonic() > deadline:
                raise TransferError(Reason.STALLED, f"the peer stalled for {self._limit_secs:g} s")
            try:
                moved = call(left[:_MAX_BUFFERS_PER_CALL])
            except BlockingIOError:
                continue
            except OSError as error:
                raise TransferError(Reason.CUT, f"the connection broke: {error}") from None
            if not moved:
                raise TransferError(Reason.CUT, "the peer closed the connection")
            left, fresh_bytes = _after(left, moved), fresh_bytes + moved
            if fresh_bytes >= _PROGRESS_BYTES or not left:
                self.moved_at, fresh_bytes = time.monotonic(), 0
                deadline = self.moved_at + self._limit_secs


def _after(buffers: list[memoryview], num_bytes: int) -> list[memoryview]:
    for index, buffer in enumerate(buffers):
        if num_bytes < len(buffer):
            return [buffer[num_bytes:], *buffers[index + 1 :]]
        num_bytes -= len(buffer)
    return []


def dial(address: Address, limit_secs: float, port_name: str = "KV") -> Connection:
    try:
        return Connection(socket.create_connection(address, timeout=limit_secs), limit_secs)
    except (OSError, UnicodeError) as error:  # the second is for a name that DNS cannot spell
        detail = f"cannot connect to the {port_name} port {address}: {error}"
        raise TransferError(Reason.UNREACHABLE, detail) from None


class Listener:
    """Accepts connections and runs `serve` for each, on a thread of its own."""

    def __init__(
        self, address: Address, serve: Callable[[Connection], None], limit_secs: float
    ) -> None:
        family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
        try:
            self._socket = socket.create_server(
                address,
                family=family,
                backlog=_MAX_CONNECTIONS,
                dualstack_ipv6=address.host == "::",  # tickets may then name an IPv4 address
            )
        except (OSError, OverflowError) as error:
            raise OSError(
                f"BatonConnector cannot listen on {address} ({error}); change its `host` or `port`"
            ) from None
        self.port: int = self._socket.getsockname()[1]
        self._serve = serve
        self._limit_secs = limit_secs
        self._lock = threading.Lock()
        self._threads: dict[Connection, threading.Thread] = {}
        self._closed = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, name="baton-accept", daemon=True)
        self._acceptor.start()

    @property
    def is_crowded(self) -> bool:
        """Whether idle connections should make way for new ones."""
        with self._lock:  # or a new connection's thread might not count itself
            return len(self._threads) > _MAX_CONNECTIONS // 2

    def close(self) -> None:
        """Cut every connection, and return once no thread is serving one."""
        self._closed.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes `accept`
        self._acceptor.join()
        self._socket.close()
        with self._lock:
            threads = dict(self._threads)
        for connection in threads:
            connection.cut()
        for thread in threads.values():
            thread.join()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                self._start(Connection(self._socket.accept()[0], self._limit_secs))
            except (OSError, RuntimeError) as error:
                # Out of descriptors or threads: that may pass, so wait and go on.
                if not self._closed.wait(0.1):
                    logger.warning("could not accept a KV connection: %s", error)

    def _start(self, connection: Connection) -> None:
        with self._lock:
            if len(self._threads) >= _MAX_CONNECTIONS:
                connection.close()
                return
            thread = threading.Thread(
                target=self._run, args=(connection,), name="baton-send", daemon=True
            )
            thread.start()
            self._threads[connection] = thread

    def _run(self, connection: Connection) -> None:
        try:
            self._serve(connection)
        finally:
            connection.close()
            with self._lock:
                del self._threads[connection]

"""What lies on the path between two engines: it sees every byte, and can change any."""

import contextlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec

from baton_connector.transport.session import Session
from baton_connector.wire.address import Address
from baton_connector.wire.failure import Reason, TransferError


class Relay:
    """Passes connections on to `target`, and keeps what it has seen.

    A subclass's `edit` gets each piece of data, with where in its stream it begins.
    """

    def __init__(self, target):
        self._target = target
        self._listener = socket.create_server((target[0], 0))
        self.address = Address(*self._listener.getsockname())
        self.sockets = []
        self.calls, self.answers = [], []  # for each connection
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def seen(self):
        return b"".join((*self.calls, *self.answers))

    def edit(self, data, start, is_answer):
        """Return what to send instead, or None to send nothing ever again."""
        return data

    def cut(self):
        for sock in self.sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self.cut()
        for sock in (self._listener, *self.sockets):
            sock.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(self._target)
                self.sockets += [near, far]
                for sock in (near, far):
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for way in ((near, far, self.calls), (far, near, self.answers)):
                    way[2].append(seen := bytearray())
                    arguments = (*way[:2], seen, way[2] is self.answers)
                    threading.Thread(target=self._copy, args=arguments, daemon=True).start()

    def _copy(self, source, sink, seen, is_answer):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                start = len(seen)
                seen += data
                if (data := self.edit(bytearray(data), start, is_answer)) is None:
                    return
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


class Wire(Relay):
    """Stands before one address of a prefill rank, and does `fault` to the KV at one byte."""

    def __init__(self, prefill, fault=None, at=100_000, link=0):
        addresses = list(prefill.ranks[0].addresses)
        super().__init__(addresses[link])
        self.fault, self.at = fault, at
        self.reached = threading.Event()
        addresses[link] = self.address
        rank = msgspec.structs.replace(prefill.ranks[0], addresses=tuple(addresses))
        prefill.describe_instead([rank])

    def edit(self, data, start, is_answer):
        if self.fault == "dead":
            return None
        if not is_answer:
            return data
        if self.fault == "slow":
            time.sleep(len(data) / 500_000)
        if 0 <= self.at - start < len(data):
            self.reached.set()
            if self.fault == "flip":
                data[self.at - start] ^= 1
            elif self.fault == "cut":
                self.cut()
            elif self.fault == "stall":
                return None
        return data


class Pipe:
    """A connection's end in memory. Once it stops waiting, a read of more than has come fails."""

    def __init__(self):
        self.unread, self.other, self.waits = bytearray(), self, True

    def send(self, buffers):
        self.other.unread += b"".join(buffers)

    def receive_into(self, buffers):
        for buffer in buffers:
            buffer[:] = self.receive(len(buffer))

    def receive(self, length):
        while len(self.unread) < length:
            if not self.waits:
                raise TransferError(Reason.CUT, "the peer closed the connection")
            time.sleep(0)
        data = bytes(self.unread[:length])
        del self.unread[:length]
        return data


def sessions(signer, ports=("kv", "kv")):
    """A dialler's and a listener's, which have greeted each other."""
    near, far = Pipe(), Pipe()
    near.other, far.other = far, near
    with ThreadPoolExecutor(1) as pool:
        listener = pool.submit(Session, far, signer, ports[1], dials=False)
        ends = Session(near, signer, ports[0], dials=True), listener.result()
    near.waits = far.waits = False
    return ends

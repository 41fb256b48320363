"""What lies on the path between two engines: it sees every byte, and can change any."""

import contextlib
import socket
import threading
import time

import msgspec

from baton_connector.wire.address import Address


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
        if not is_answer:
            return data
        if self.fault == "dead":
            return None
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

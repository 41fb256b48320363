"""Runs in a real engine's ranks as vLLM's `--worker-extension-cls`: the product has no hooks."""

import threading

from baton_connector.memory.host import HostMemory
from baton_connector.transport.tcp import Connection
from baton_connector.vllm_adapter.worker import WorkerSide

_read, _write, _apply, _send = HostMemory.read, HostMemory.write, WorkerSide.apply, Connection.send
_may_read = threading.Event()
_steps = []


def _write_then_damage(self, selection, chunk_bytes):
    for number, chunk in enumerate(_write(self, selection, chunk_bytes)):
        yield chunk
        # The receiver asks for the next chunk only after this one's checksum has passed.
        if number == 0:
            chunk[0][:] = bytes(len(chunk[0]))


def _wait_then_read(self, selection, chunk_bytes):
    for chunk in _read(self, selection, chunk_bytes):
        _may_read.wait(0.5)
        yield chunk


def _count_then_apply(self, orders):
    _steps.append(None)
    _apply(self, orders)


def _on_the_wire(fault):
    """Have `fault` send each chunk of KV. Frames, which are one buffer each, pass."""

    def send(self, buffers):
        if len(buffers) == 1:
            return _send(self, buffers)
        return fault(self, bytearray(b"".join(buffers)))

    Connection.send = send


def _flip(connection, data):
    data[len(data) // 2] ^= 1
    _send(connection, [memoryview(data)])


def _cut(connection, data):
    _send(connection, [memoryview(data)[:1000]])
    connection.cut()


def _stall(connection, data):
    _send(connection, [memoryview(data)[:1000]])
    connection.set_limit(120)
    connection.receive(1)  # until the reader gives up


class Saboteur:
    def damage_checked_bytes(self):
        """Zero one block of one layer in each load."""
        HostMemory.write = _write_then_damage

    def send_slowly(self):
        """Serve 2 MiB of KV a second: slow, yet never stalled."""
        _may_read.clear()
        HostMemory.read = _wait_then_read

    def flip_a_bit(self):
        _on_the_wire(_flip)

    def cut_connections(self):
        _on_the_wire(_cut)

    def stall_connections(self):
        _on_the_wire(_stall)

    def cut_the_second_rank(self):
        if self.rank == 1:
            _on_the_wire(_cut)

    def count_steps(self):
        WorkerSide.apply = _count_then_apply
        return {"steps": len(_steps)}

    def behave(self):
        HostMemory.read, HostMemory.write, WorkerSide.apply = _read, _write, _apply
        Connection.send = _send
        _may_read.set()

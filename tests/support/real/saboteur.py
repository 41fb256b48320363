"""Runs in a real engine's ranks as vLLM's `--worker-extension-cls`: the product has no hooks."""

import gc
import threading
import time
from pathlib import Path

from baton_connector.memory.base import KVMemory
from baton_connector.memory.host import HostMemory
from baton_connector.transport import shm
from baton_connector.transport.shm import Ring
from baton_connector.transport.tcp import Connection
from baton_connector.vllm_adapter.rank.worker import WorkerSide

_read, _write, _apply = HostMemory.read, HostMemory.write, WorkerSide.apply
_SENDS, _SHM_FOLDER = {Connection: Connection.send, Ring: Ring.send}, shm.FOLDER
_may_read = threading.Event()
_steps = []
_STAIN = 12345.0


def _write_then_damage(self, selection, chunk_bytes):
    for number, chunk in enumerate(_write(self, selection, chunk_bytes)):
        yield chunk
        # The receiver asks for the next chunk only after this one's checksum has passed.
        if number == 0:
            chunk[0][:] = bytes(len(chunk[0]))


def _damage_if_early(self, parts, chunk_bytes):
    last = None
    for part in parts:
        if last is not None:
            self.erase_unchecked(last)
        yield from _write(self, last := part, chunk_bytes)


def _wait_then_read(self, selection, chunk_bytes):
    for chunk in _read(self, selection, chunk_bytes):
        _may_read.wait(0.5)
        yield chunk


def _count_then_apply(self, orders):
    _steps.append(None)
    _apply(self, orders)


def _on_the_wire(fault):
    """Have `fault` send each chunk of KV. Frames and signals, which are short, pass."""

    def send(self, buffers):
        if len(buffers) == 1 and len(buffers[0]) < 16 << 10:
            return _SENDS[type(self)](self, buffers)
        return fault(self, bytearray(b"".join(buffers)))

    Connection.send = Ring.send = send


def _flip(link, data):
    data[len(data) // 2] ^= 1
    _SENDS[type(link)](link, [memoryview(data)])


def _send_part(link, data):
    """Return the link's connection. Of a ring's slot, no part shows before its signal."""
    if isinstance(link, Ring):
        return link._connection
    link.send([memoryview(data)[:1000]])
    return link


def _cut(link, data):
    _send_part(link, data).cut()


def _stall(link, data):
    connection = _send_part(link, data)
    connection.set_limit(120)
    connection.receive(1)  # until the reader gives up


def _share_memory_in(folder):
    if folder != shm.FOLDER:
        shm.FOLDER = folder
        for thing in gc.get_objects():
            if type(thing) is Connection:
                thing.cut()


class Saboteur:
    def damage_checked_bytes(self):
        """Zero one block of one layer in each load."""
        HostMemory.write = _write_then_damage

    def damage_early_parts(self):
        """Zero what crosses before its prefill has ended."""
        HostMemory.write_parts = _damage_if_early

    def compute_slowly(self, brake=None):
        """A step takes 0.3 s more, or up to 5 s while the file `brake` exists."""

        def apply_then_wait(side, orders):
            _apply(side, orders)
            for tenths in range(50 * orders.computes):
                if tenths >= 3 and not (brake and Path(brake).exists()):
                    break
                time.sleep(0.1)

        WorkerSide.apply = apply_then_wait

    def compute_steadily(self):
        """A step takes 20 ms more, so that the front end sends each token by itself."""

        def apply_then_wait(side, orders):
            _apply(side, orders)
            time.sleep(0.02 * orders.computes)

        WorkerSide.apply = apply_then_wait

    def send_slowly(self):
        """Serve 2 MiB of KV a second: slow, yet never stalled."""
        _may_read.clear()
        HostMemory.read = _wait_then_read

    def move_to_another_host(self):
        """Connections end, and peers' rings are no longer to be found."""
        _share_memory_in(_SHM_FOLDER / "of another host")

    def flip_a_bit(self):
        _on_the_wire(_flip)

    def cut_connections(self):
        _on_the_wire(_cut)

    def stall_connections(self):
        _on_the_wire(_stall)

    def cut_the_second_rank(self):
        if self.rank == 1:
            _on_the_wire(_cut)

    def stain_the_cache(self):
        """As earlier requests leave it. Use it on an engine that has cached nothing."""
        for cache in self.model_runner.kv_caches:
            cache.fill_(_STAIN)

    def count_stains(self):
        return {"stains": sum(int((c == _STAIN).sum()) for c in self.model_runner.kv_caches)}

    def count_steps(self):
        WorkerSide.apply = _count_then_apply
        return {"steps": len(_steps)}

    def behave(self):
        HostMemory.read, HostMemory.write, WorkerSide.apply = _read, _write, _apply
        HostMemory.write_parts = KVMemory.write_parts
        Connection.send, Ring.send = _SENDS[Connection], _SENDS[Ring]
        _share_memory_in(_SHM_FOLDER)
        _may_read.set()

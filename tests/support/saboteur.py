"""Runs in a real engine's ranks as vLLM's `--worker-extension-cls`: the product has no hooks."""

import threading

from baton_connector.memory.host import HostMemory
from baton_connector.vllm_adapter.worker import WorkerSide

_read, _write, _apply = HostMemory.read, HostMemory.write, WorkerSide.apply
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


class Saboteur:
    def damage_checked_bytes(self):
        """Zero one block of one layer in each load."""
        HostMemory.write = _write_then_damage

    def send_slowly(self):
        """Serve 2 MiB of KV a second: slow, yet never stalled."""
        _may_read.clear()
        HostMemory.read = _wait_then_read

    def count_steps(self):
        WorkerSide.apply = _count_then_apply
        return {"steps": len(_steps)}

    def behave(self):
        HostMemory.read, HostMemory.write, WorkerSide.apply = _read, _write, _apply
        _may_read.set()

"""Makes the CPU look to LMCache like a GPU or an NPU: streams, events and pinned memory."""

import contextlib
from types import SimpleNamespace

import torch
from lmcache.v1.multiprocess.transfer_context import async_engine_driven, worker_transfer


class _Event:
    def record(self, stream=None):
        pass

    wait = synchronize = record


def imitate_device(monkeypatch):
    def empty(*shape, pin_memory=False, real=torch.empty, **options):
        return real(*shape, **options)

    device = SimpleNamespace(
        Event=_Event,
        Stream=object,
        current_stream=object,
        stream=contextlib.nullcontext,
        is_available=lambda: True,
    )
    monkeypatch.setattr(torch, "empty", empty)
    for module in (worker_transfer, async_engine_driven):
        monkeypatch.setattr(module, "torch_dev", device)

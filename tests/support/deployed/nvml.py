"""A machine that seems to have NVIDIA GPUs, on which vLLM's own code finds its CUDA platform."""

import ctypes
import os
import sys
from unittest import mock


def environment(folder, num_gpus):
    """Variables for a process that has so many GPUs, and the makers' CUDA build of vLLM."""
    build = folder / "vllm-0.30.0.dist-info"
    build.mkdir(parents=True)
    (build / "METADATA").write_text("Name: vllm\nVersion: 0.30.0\n")
    start = f"import runpy; runpy.run_path({__file__!r})['pretend']({num_gpus})"
    (folder / "sitecustomize.py").write_text(start)
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}


class _Library:
    """The driver's. Every call succeeds."""

    def __init__(self, num_gpus):
        self._num_gpus = num_gpus

    def __getattr__(self, function):
        def call(*arguments):
            if function.startswith("nvmlInit"):
                sys.modules["torch"].cuda._is_compiled = lambda: True
            elif function.startswith("nvmlDeviceGetCount"):
                arguments[0]._obj.value = self._num_gpus
            elif function == "nvmlDeviceGetName":
                arguments[1].value = b"NVIDIA H100"
            return 0

        return call


def pretend(num_gpus):
    class Loader(ctypes.CDLL):
        def __new__(cls, name, *_, **__):
            return _Library(num_gpus) if "libnvidia-ml" in str(name) else super().__new__(cls)

    ctypes.CDLL = Loader
    for kernels in ("vllm._C", "vllm._C_stable_libtorch"):
        sys.modules[kernels] = mock.MagicMock(__spec__=None)

"""Stands in for rebel-compiler, which only the vendor's portal has. Nothing else is replaced.

`STAND_IN_NPUS` lists the chips that this machine is to have.
"""

import os
import sys
from unittest import mock

_SUBMODULES = (
    "compile_context core core.torch_compile kv_cache triton triton.language "
    "triton.language.extra triton.language.extra.rbln ops ops.torch_custom_ops"
)
for _name in _SUBMODULES.split():
    sys.modules[f"rebel.{_name}"] = mock.MagicMock(__path__=[], __spec__=None)


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return sys.modules.get(f"rebel.{name}") or mock.MagicMock()


def get_npu_name(device_id=0):
    chips = os.environ.get("STAND_IN_NPUS", "").split()
    return chips[device_id] if device_id < len(chips) else None

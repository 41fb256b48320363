"""Describes layers to vLLM's cache planner, in the words of 0.30, on every release."""

import functools
from unittest import mock

from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers

try:
    from vllm.v1.core import kv_cache_planning as planner
except ImportError:
    planner = kv_cache_utils

HAS_MANAGERS = hasattr(interface, "ManagerConfig")
_MEMORY_BYTES = 1 << 30


class _Managed:
    """Since 0.35, a spec and the manager that says which of its tokens are kept."""

    def __init__(self, manager, spec, **policy):
        self.layer = getattr(managers, manager).layer_config(spec, **policy)
        vars(self).update(policy)

    def __getattr__(self, name):
        return getattr(self.layer.spec, name)


def _attention(manager, **shape):
    spans = {"sliding_window", "attention_chunk_size"} & shape.keys()
    policy = {name: shape.pop(name) for name in spans}
    return _Managed(manager, interface.AttentionSpec(**shape), **policy)


def _state(*shape):
    return _Managed("MambaManager", interface.MambaSpec(*shape))


if HAS_MANAGERS:
    FullAttentionSpec = functools.partial(_attention, "FullAttentionManager")
    SlidingWindowSpec = functools.partial(_attention, "SlidingWindowManager")
    ChunkedLocalAttentionSpec = functools.partial(_attention, "ChunkedLocalAttentionManager")
    MambaSpec = _state
else:
    FullAttentionSpec = interface.FullAttentionSpec
    SlidingWindowSpec = interface.SlidingWindowSpec
    ChunkedLocalAttentionSpec = interface.ChunkedLocalAttentionSpec
    MambaSpec = interface.MambaSpec


def plan_caches(config, specs):
    """The cache's configuration for the one rank, and for the scheduler."""
    layers = [{name: spec.layer if HAS_MANAGERS else spec for name, spec in specs.items()}]
    arguments = [config, layers, [_MEMORY_BYTES]]
    if hasattr(planner, "get_global_kv_cache_groups"):
        arguments.append(planner.get_global_kv_cache_groups(config, layers))
    # These caches are tight on purpose: too small for the longest prompt that is allowed.
    with mock.patch.object(planner, "_check_enough_kv_cache_memory"):
        if hasattr(planner, "plan_kv_cache"):
            for_scheduler, (cache,) = planner.plan_kv_cache(*arguments)
            return cache, for_scheduler
        (cache,) = planner.get_kv_cache_configs(*arguments)
    return cache, kv_cache_utils.generate_scheduler_kv_cache_config([cache])

"""What differs between the vLLM releases that Baton runs on, and what each one cannot do.

| Since | What changed                                                                          |
|-------|---------------------------------------------------------------------------------------|
| 0.22  | vllm-rbln 0.11.0's. A failed load is batched as a decode, so its request must fail    |
| 0.24  | vllm-rbln 0.11.2's. A failed load is recomputed, if the model has one cache group     |
| 0.29  | Layouts have new names, back ends declare theirs, and every cache tensor has four axes |
| 0.30  | vllm-rbln 0.12's. A failed load is reported by request id, for any number of groups   |
| 0.34  | A request has a limit on cache hits, in place of a flag that forbids them             |
| 0.35  | A group's manager, and no longer its spec, says which tokens a layer keeps            |
| 0.36  | Model runner V2 tells a connector of a step before it zeroes or copies any block      |
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import vllm
from vllm.config import VllmConfig
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.kv_cache_interface import KVCacheSpec
from vllm.v1.request import Request

from baton_connector.layout.groups import Group, Kind

OLDEST, NEWEST_TESTED = (0, 22), (0, 36)

_VERSION = tuple(int(number) for number in vllm.__version__.split(".")[:2])
VLLM = ".".join(map(str, _VERSION))
HEADS_FIRST = "LBHNC" if _VERSION >= (0, 29) else "HND"


class CacheGroup(NamedTuple):
    """One of vLLM's cache groups, described the same way on every release."""

    policy: str  # the name of the class that says which tokens are kept
    options: object  # has that policy's sizes, such as `sliding_window`, as attributes
    block_size: int
    specs: dict[str, KVCacheSpec]  # by layer
    crosses: bool
    state_moves_on: bool  # to a new block as the request grows, which prefix caching needs


def read_cache_group(group: Any) -> CacheGroup:
    crosses = getattr(group, "enable_kv_transfer", True)
    if hasattr(group, "manager_config"):
        policy, options = group.manager_cls.__name__, group.manager_config.params
        moves_on = getattr(options, "enable_prefix_caching", False)
        return CacheGroup(
            policy, options, group.block_size, group.kv_cache_specs, crosses, moves_on
        )
    spec = group.kv_cache_spec
    by_layer = getattr(spec, "kv_cache_specs", {})  # where a group's layers differ in shape
    spec = next(iter(by_layer.values()), spec)
    specs = {name: by_layer.get(name, spec) for name in group.layer_names}
    moves_on = getattr(spec, "mamba_cache_mode", "none") != "none"
    return CacheGroup(type(spec).__name__, spec, spec.block_size, specs, crosses, moves_on)


def needs_logits(request: Request) -> bool:
    """Whether some of the prompt must be computed here, even if its KV can be had."""
    params = request.sampling_params or request.pooling_params
    limit = getattr(request, "prefix_cache_hit_limit", None)
    return limit is not None or bool(params and params.skip_reading_prefix_cache)


def block_hasher(config: VllmConfig, block_tokens: int) -> Callable[[Request], Any]:
    """Return the hasher that the engine gives its own requests. Since 0.34 it may look ahead."""
    lookahead = [config.num_hash_lookahead_tokens] if _VERSION >= (0, 34) else []  # type: ignore[attr-defined]
    hash_function = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
    return get_request_block_hasher(block_tokens, hash_function, *lookahead)


def is_too_old() -> bool:
    return _VERSION < OLDEST


def is_untested() -> bool:
    return _VERSION > NEWEST_TESTED


def back_ends_declare_layouts() -> bool:
    return _VERSION >= (0, 29)


def check_engine(config: VllmConfig, groups: Sequence[Group]) -> None:
    """Refuse an unsupported set-up at start-up, which on RBLN is before the model compiles."""
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    assert transfer is not None
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        raise ValueError(
            "BatonConnector cannot move KV that context parallelism has split; use tensor or "
            "pipeline parallelism"
        )
    if getattr(config.cache_config, "calculate_kv_scales", False):
        raise ValueError(
            "BatonConnector cannot move KV whose scales each engine works out for itself; drop "
            "--calculate-kv-scales"
        )
    if _VERSION < (0, 30) and len(groups) > 1:
        raise ValueError(
            f"This model has {len(groups)} kinds of KV cache, and with more than one a failed "
            f"transfer would stop vLLM {VLLM}; serve it unsplit, without the connector, as "
            "`baton engine` does on vllm-rbln 0.11. To split it, use vLLM 0.30 or later, which "
            "vllm-rbln has for REBEL but not for ATOM"
        )
    if _VERSION >= (0, 24):
        return
    if any(group.kind is Kind.STATE for group in groups):
        raise ValueError(
            f"A load into a sliding window or a recurrent state can stop the scheduler on vLLM "
            f"{VLLM}; use vllm-rbln 0.11.2.post1 or later"
        )
    if parallel.pipeline_parallel_size > 1:
        raise ValueError(
            f"vLLM {VLLM} tells BatonConnector of one pipeline stage only; use vllm-rbln "
            "0.11.2.post1 or later, or tensor parallelism"
        )
    if transfer.is_kv_consumer and transfer.kv_load_failure_policy == "recompute":
        raise ValueError(
            f"vllm-rbln on vLLM {VLLM} cannot recompute after a failed transfer; set "
            'kv_load_failure_policy to "fail", and Baton\'s proxy will run such a request again'
        )


def can_readmit() -> bool:
    """Whether a grammar can be moved past output that another engine has generated."""
    return _VERSION >= (0, 30)


def can_recompute() -> bool:
    return _VERSION >= (0, 24)


def notifies_before_writing(config: VllmConfig) -> bool:
    """Whether `handle_preemptions` comes before a step's first write to the cache."""
    return _VERSION >= (0, 36) or not getattr(config, "use_v2_model_runner", True)


def stats_need_a_carrier() -> bool:
    """Whether vLLM takes the scheduler side's stats only when a rank gives some, as 0.22 does."""
    return _VERSION < (0, 24)


def preempts_by_id() -> bool:
    return _VERSION < (0, 24)

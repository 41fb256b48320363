"""What differs between the vLLM releases that vllm-rbln pins, and what each one cannot do.

| vllm-rbln | vLLM | A failed load is reported by | and then                          |
|-----------|------|------------------------------|-----------------------------------|
| 0.12      | 0.30 | request id                   | recomputed                        |
| 0.11.2    | 0.24 | block ids, of one group      | recomputed                        |
| 0.11.0    | 0.22 | block ids, of one group      | batched as a decode, so must fail |
"""

from collections.abc import Sequence

import vllm
from vllm.config import VllmConfig

from baton_connector.layout.groups import Group, Kind

_VERSION = tuple(int(number) for number in vllm.__version__.split(".")[:2])
VLLM = ".".join(map(str, _VERSION))


def check_engine(config: VllmConfig, groups: Sequence[Group]) -> None:
    """Refuse at start-up, which on RBLN is before the model compiles."""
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
            f"transfer would stop vLLM {VLLM}; use vllm-rbln 0.12 (vLLM 0.30), or plain engines"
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


def can_recompute() -> bool:
    return _VERSION >= (0, 24)


def stats_need_a_carrier() -> bool:
    """vLLM 0.22 takes the scheduler side's stats only in a step in which a rank gives some."""
    return _VERSION < (0, 24)


def preempts_by_id() -> bool:
    return _VERSION < (0, 24)

"""What Baton needs of vLLM and would otherwise miss only later, or never.

vLLM does not call a hook that it has dropped, and a fault while a ticket is checked costs only a
recompute. Either way the engine would look healthy, so both are looked for at start-up.
"""

import functools
import logging
from collections.abc import Iterator

from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from baton_connector.vllm_adapter import internals, releases

logger = logging.getLogger("vllm.baton")

# Where names are joined by "|", any one will do.
_CLASS_ATTRIBUTES: dict[type, str] = {
    KVConnectorBase_V1: """
        on_new_request get_num_new_matched_tokens update_state_after_alloc build_connector_meta
        update_connector_output register_kv_caches get_handshake_metadata bind_connector_metadata
        set_xfer_handshake_metadata_pp_aware|set_xfer_handshake_metadata
        get_transfer_results|get_finished build_connector_worker_meta get_kv_connector_stats
        build_kv_connector_stats build_prom_metrics get_required_kvcache_layout shutdown
        handle_preemptions""",
    KVConnectorOutput: """
        finished_sending finished_recving kv_connector_worker_meta kv_connector_stats""",
    KVCacheBlocks: "get_block_ids",
    KVCacheManager: "get_block_ids evict_blocks",
    EngineCoreProc: internals.CORE_METHODS,
    SchedulerOutput: """
        total_num_scheduled_tokens num_scheduled_tokens scheduled_new_reqs scheduled_cached_reqs""",
    NewRequestData: "req_id block_ids num_computed_tokens",
    CachedRequestData: "req_ids new_block_ids num_computed_tokens",
    RequestStatus: "WAITING_FOR_REMOTE_KVS FINISHED_LENGTH_CAPPED FINISHED_STOPPED FINISHED_ERROR",
    SamplingParams: "skip_reading_prefix_cache extra_args",
    LoRARequest: "lora_name lora_int_id lora_path load_inplace",
    MultiModalFeatureSpec: "identifier mm_position",
    PlaceholderRange: "offset length",
}
_REQUEST_ATTRIBUTES = """
    request_id status kv_transfer_params sampling_params pooling_params max_tokens num_tokens
    num_prompt_tokens num_computed_tokens prompt_token_ids prompt_embeds prompt_is_token_ids
    cache_salt lora_request mm_features resumable is_finished num_preemptions prefill_stats
    client_index"""


def check_vllm() -> None:
    oldest, newest = (".".join(map(str, v)) for v in (releases.OLDEST, releases.NEWEST_TESTED))
    advice = f"Baton runs on vLLM {oldest} to {newest}; use one of those, or upgrade Baton"
    if releases.is_too_old():
        raise ValueError(f"vLLM {releases.VLLM} is too old for BatonConnector. {advice}")
    if missing := list(_missing()):
        raise ValueError(
            f"BatonConnector needs {', '.join(missing)}, which vLLM {releases.VLLM} lacks. {advice}"
        )
    if releases.is_untested():
        _warn_once(
            f"vLLM {releases.VLLM} has all that BatonConnector looks for, but Baton is tested "
            f"only up to {newest}; run `baton check` before you rely on it"
        )


def _missing() -> Iterator[str]:
    for kind, names in _CLASS_ATTRIBUTES.items():
        yield from _absent(kind, kind.__name__, names)
    try:
        request = Request("probe", [0, 0], SamplingParams(), None)
        yield from _absent(request, "Request", _REQUEST_ATTRIBUTES)
        internals.drop_last_token(request)
        internals.hash_apart(request, "probe")
    except (AttributeError, TypeError) as error:
        yield f"a Request that it can make and shorten ({error})"


def _absent(owner: object, label: str, names: str) -> Iterator[str]:
    fields = getattr(owner, "__dataclass_fields__", ())
    for choices in names.split():
        if not any(hasattr(owner, name) or name in fields for name in choices.split("|")):
            yield f"{label}.{choices.replace('|', ' or ')}"


@functools.cache
def _warn_once(text: str) -> None:
    logger.warning(text)

"""Every private name of vLLM's that Baton touches. `test_requirements.py` fails if one changes."""

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.v1.request import Request


def drop_last_token(request: Request) -> None:
    """Shorten a prompt that has not been scheduled yet."""
    if (token_ids := request.prompt_token_ids) is not None:
        request.prompt_token_ids = type(token_ids)(token_ids[:-1])  # not a list since vLLM 0.34
    for name in ("prompt_embeds", "prompt_is_token_ids"):
        if (values := getattr(request, name)) is not None:
            setattr(request, name, values[:-1])
    request._all_token_ids.pop()
    request.num_prompt_tokens -= 1
    request.block_hashes.clear()
    request.update_block_hashes()


def cpu_instruction_set(dtype: torch.dtype, block_size: int, head_size: int, kv_dtype: str) -> str:
    """That of the CPU's attention kernel, which decides the order of a head's bytes."""
    from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

    return _get_attn_isa(dtype, block_size, head_size, kv_dtype)


def children(connector: KVConnectorBase_V1) -> list[KVConnectorBase_V1] | None:
    """None unless it is a `MultiConnector`. Only since vLLM 0.30 are they public."""
    return connector._connectors if isinstance(connector, MultiConnector) else None

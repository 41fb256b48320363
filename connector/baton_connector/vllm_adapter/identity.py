"""Names the two things that KV depends on: the prompt, and the engine that computed it."""

import hashlib
import json
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.v1.request import Request

from baton_connector.layout.fingerprint import check_fingerprint, layer_shapes, make_fingerprint
from baton_connector.layout.groups import Group, Kind
from baton_connector.vllm_adapter.metadata import Handshake
from baton_connector.vllm_adapter.weights import Weights
from baton_connector.wire.ticket import Ticket
from baton_connector.wire.traits import Traits, comparable


def prompt_digest(request: Request) -> str:
    """Digest all that vLLM's prefix hash covers, and the partial last block that it omits."""
    embeds = request.prompt_embeds
    context = (
        request.num_prompt_tokens,
        request.lora_request.lora_name if request.lora_request else None,
        request.cache_salt or None,
        [(f.identifier, f.mm_position.offset, f.mm_position.length) for f in request.mm_features],
        None if embeds is None else (str(embeds.dtype), tuple(embeds.shape)),
        request.prompt_is_token_ids,
    )
    digest = hashlib.sha256(msgspec.msgpack.encode(context))
    digest.update(array("q", request.prompt_token_ids or ()))
    if embeds is not None:
        digest.update(embeds.cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def hashes_media(config: VllmConfig) -> bool:
    """Whether vLLM names media by their content. With both caches off, it uses a counter."""
    media = config.model_config.multimodal_config
    return (
        media is None
        or media.mm_processor_cache_gb > 0
        or bool(config.cache_config.enable_prefix_caching)
    )


class Identity(NamedTuple):
    fingerprint: dict[str, str]
    weights_digest: str

    def check(self, ticket: Ticket) -> None:
        """Raise unless the ticket's engine makes the KV that this one would."""
        theirs = comparable(Traits(*self), ticket.fingerprint, ticket.weights_digest)
        check_fingerprint(self.fingerprint, theirs)


def identify_engine(
    config: VllmConfig, groups: Sequence[Group], ranks: Sequence[Handshake], weights: Weights
) -> Identity:
    fingerprint = _base_fingerprint(config, groups[0].block_size, ranks, weights.name)
    # Left out for plain full attention. Adding it would change the tags of users' offloaded KV.
    if [group.kind for group in groups] != [Kind.FULL]:
        fingerprint |= make_fingerprint(groups=groups)
    if orders := sorted({order for rank in ranks for order in rank.whole_orders}):
        num_ranks = config.parallel_config.tensor_parallel_size
        fingerprint |= make_fingerprint(pages=orders, ranks=num_ranks)
    media = config.model_config.multimodal_config
    if media and media.mm_processor_kwargs:  # a medium's hash covers only its request's
        fingerprint |= make_fingerprint(media=media.mm_processor_kwargs)
    return Identity(fingerprint, weights.digest)


def _base_fingerprint(
    config: VllmConfig, block_size: int, ranks: Sequence[Handshake], weights_name: str
) -> dict[str, str]:
    model = config.model_config
    overrides = model.hf_overrides
    return make_fingerprint(
        weights=weights_name,
        overrides=overrides.__qualname__ if callable(overrides) else overrides or {},
        config=_separate_config(model),
        quantization=(model.quantization, model.quantization_config),
        rope=_rope(model),
        window=model.get_sliding_window(),
        dtype=str(model.dtype).removeprefix("torch."),
        kv_dtype=config.cache_config.cache_dtype,
        block_size=block_size,
        # The same whichever pipeline stage runs which kernel.
        kernel="+".join(sorted({name for rank in ranks for name in rank.kernel.split("+")})),
        layers=layer_shapes(layer for rank in ranks for layer in rank.layers),
    )


def _separate_config(model: ModelConfig) -> object:
    """Return the config from --hf-config-path, which the weights' identity does not cover."""
    if not model.hf_config_path:
        return None
    config = json.loads(model.hf_config.to_json_string())
    return {k: v for k, v in config.items() if k not in ("_name_or_path", "transformers_version")}


def _rope(model: ModelConfig) -> object:
    rope = getattr(model.hf_text_config, "rope_parameters", None)
    if rope and rope.get("rope_type") == "longrope":
        # vLLM picks LongRoPE's short or long factors by the engine's context length.
        return {**rope, "max_model_len": model.max_model_len}
    return rope

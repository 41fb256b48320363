"""What vLLM's cache specs mean for a transfer. A spec that is not known here is refused."""

from collections.abc import Iterator

from vllm.v1.kv_cache_interface import (
    KVCacheConfig,
    KVCacheGroupSpec,
    KVCacheSpec,
    UniformTypeKVCacheSpecs,
)

from baton_connector.layout.groups import Group, Kind

# By exact name: subclasses pack, share or drop blocks in ways of their own, and the vendor's class
# cannot be imported without its package.
_KINDS = {
    "FullAttentionSpec": Kind.FULL,
    "MLAAttentionSpec": Kind.FULL,
    "SlidingWindowSpec": Kind.WINDOW,
    "ChunkedLocalAttentionSpec": Kind.CHUNKED,
    "MambaSpec": Kind.STATE,
    "RBLNSlidingWindowSpec": Kind.STATE,
}


def read_groups(cache: KVCacheConfig) -> tuple[Group, ...]:
    return tuple(_read_group(group) for group in cache.kv_cache_groups)


def layer_specs(cache: KVCacheConfig) -> Iterator[tuple[int, str, KVCacheSpec]]:
    """The group number, name and spec of each layer whose cache crosses."""
    for index, group in enumerate(cache.kv_cache_groups):
        if _crosses(group):
            for name in group.layer_names:
                yield index, name, _layer_spec(group, name)


def _read_group(group: KVCacheGroupSpec) -> Group:
    if not _crosses(group):
        return Group(Kind.LOCAL, group.kv_cache_spec.block_size)
    spec = _layer_spec(group, "the model")
    kind = _KINDS[type(spec).__name__]
    if kind is Kind.STATE:
        # Only for prefix caching does a state move from block to block as the request grows.
        moves_on = getattr(spec, "mamba_cache_mode", "none") != "none"
        return Group(kind, spec.block_size if moves_on else 0)
    span = {Kind.WINDOW: "sliding_window", Kind.CHUNKED: "attention_chunk_size"}.get(kind)
    return Group(kind, spec.block_size, getattr(spec, span) if span else 0)


def _crosses(group: KVCacheGroupSpec) -> bool:
    return getattr(group, "enable_kv_transfer", True)  # since vLLM 0.30


def _layer_spec(group: KVCacheGroupSpec, name: str) -> KVCacheSpec:
    spec = group.kv_cache_spec
    if isinstance(spec, UniformTypeKVCacheSpecs):
        spec = spec.kv_cache_specs.get(name) or next(iter(spec.kv_cache_specs.values()))
    if type(spec).__name__ not in _KINDS:
        raise ValueError(
            f"BatonConnector cannot move the {type(spec).__name__} of {name}; it knows "
            f"{', '.join(_KINDS)}. Serve this model from plain engines"
        )
    # The same fact, as vLLM 0.30 and its forerunners spell it.
    if abs(getattr(spec, "tokens_per_state", 1)) != 1 or getattr(spec, "compress_ratio", 1) != 1:
        raise ValueError(
            f"BatonConnector cannot move {name}, whose cache packs several tokens into one entry. "
            "Serve this model from plain engines"
        )
    if getattr(spec, "kv_quant_mode", 0) > 1:  # beyond fp8 with one scale a layer
        raise ValueError(
            f"BatonConnector cannot move {name}, whose cache keeps scales beside its values; use "
            "--kv-cache-dtype auto or fp8"
        )
    return spec

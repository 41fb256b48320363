"""What vLLM's cache specs mean for a transfer. A spec that is not known here is refused."""

from collections.abc import Iterator

from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

from baton_connector.layout.groups import Group, Kind
from baton_connector.vllm_adapter.releases import CacheGroup, read_cache_group

# By exact name: subclasses pack, share or drop blocks in ways of their own, and the vendor's class
# cannot be imported without its package.
_KINDS = {
    "FullAttentionSpec": Kind.FULL,
    "MLAAttentionSpec": Kind.FULL,
    "FullAttentionManager": Kind.FULL,
    "SlidingWindowSpec": Kind.WINDOW,
    "SlidingWindowManager": Kind.WINDOW,
    "ChunkedLocalAttentionSpec": Kind.CHUNKED,
    "ChunkedLocalAttentionManager": Kind.CHUNKED,
    "MambaSpec": Kind.STATE,
    "MambaManager": Kind.STATE,
    "RBLNSlidingWindowSpec": Kind.STATE,
}
_SPECS = {"AttentionSpec", *_KINDS}
_SPANS = {Kind.WINDOW: "sliding_window", Kind.CHUNKED: "attention_chunk_size"}
_INSTEAD = "Serve this model from plain engines"


def read_groups(cache: KVCacheConfig) -> tuple[Group, ...]:
    return tuple(map(_as_group, _checked_groups(cache)))


def layer_specs(cache: KVCacheConfig) -> Iterator[tuple[int, str, KVCacheSpec]]:
    """Yield the group number, name and spec of each layer whose cache crosses."""
    for index, group in enumerate(_checked_groups(cache)):
        if group.crosses:
            for name, spec in group.specs.items():
                yield index, name, spec


def _as_group(group: CacheGroup) -> Group:
    if not group.crosses:
        return Group(Kind.LOCAL, group.block_size)
    kind = _KINDS[group.policy]
    if kind is Kind.STATE:
        return Group(kind, group.block_size if group.state_moves_on else 0)
    span = getattr(group.options, _SPANS[kind]) if kind in _SPANS else 0
    return Group(kind, group.block_size, span)


def _checked_groups(cache: KVCacheConfig) -> Iterator[CacheGroup]:
    for group in map(read_cache_group, cache.kv_cache_groups):
        if group.crosses:
            for name, spec in group.specs.items():
                _check_layer(name, spec)
            _check_policy(group)
        yield group


def _check_policy(group: CacheGroup) -> None:
    name = next(iter(group.specs), "the model")
    if group.policy not in _KINDS:
        raise _unknown(group.policy, name)
    if any(getattr(group.options, flag, False) for flag in ("bounded_replay", "rebuilt_by_replay")):
        raise ValueError(
            f"BatonConnector cannot move {name}, whose window vLLM computes again after every "
            f"cache hit. {_INSTEAD}"
        )


def _check_layer(name: str, spec: KVCacheSpec) -> None:
    if type(spec).__name__ not in _SPECS:
        raise _unknown(type(spec).__name__, name)
    # The same fact, as vLLM 0.30 and its forerunners spell it.
    if abs(getattr(spec, "tokens_per_state", 1)) != 1 or getattr(spec, "compress_ratio", 1) != 1:
        raise ValueError(
            f"BatonConnector cannot move {name}, whose cache packs several tokens into one entry. "
            f"{_INSTEAD}"
        )
    if getattr(spec, "kv_quant_mode", 0) > 1:  # beyond fp8 with one scale a layer
        raise ValueError(
            f"BatonConnector cannot move {name}, whose cache keeps scales beside its values; use "
            "--kv-cache-dtype auto or fp8"
        )


def _unknown(class_name: str, layer: str) -> ValueError:
    return ValueError(
        f"BatonConnector cannot move the {class_name} of {layer}; it knows full attention, MLA, "
        f"sliding windows, chunked attention and Mamba's state. {_INSTEAD}"
    )

"""What two engines must agree on before one may use the other's KV.

A fingerprint is a few named values and not one hash, so that a refusal can say what differs.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import xxhash

from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import LayerInfo

_FIXES = {
    "weights": "the same model and revision",
    "overrides": "the same --hf-overrides",
    "config": "the same --hf-config-path",
    "quantization": "the same quantization flags",
    "rope": "the same RoPE settings",
    "window": "the same --disable-sliding-window",
    "dtype": "the same --dtype",
    "kv_dtype": "the same --kv-cache-dtype",
    "block_size": "the same --block-size",
    "kernel": "the same attention back end or vllm-rbln release, on the same kind of processor",
    "layers": "the same model, speculative decoding and hybrid cache manager flags",
    "groups": "the same prefix caching and hybrid cache manager flags, on the same kind of NPU",
    "pages": "the same cache layout and kernel flags",
    "ranks": "the same --tensor-parallel-size, since this cache cannot be split by head",
}
_MAX_VALUE_CHARS = 80

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_SAMPLE_BYTES = 1 << 16
_MAX_SAMPLES = 1 << 14


def make_fingerprint(**values: object) -> dict[str, str]:
    """Spell each value the same on every engine; a long one is replaced by its hash."""
    fingerprint = {}
    for name, value in values.items():
        text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
        if len(text) > _MAX_VALUE_CHARS:
            text = hashlib.sha256(text.encode()).hexdigest()[:32]
        fingerprint[name] = text
    return fingerprint


def check_fingerprint(ours: Mapping[str, str], theirs: Mapping[str, str]) -> None:
    differences = [
        f"{name!r} is {ours.get(name)!r} here and {theirs.get(name)!r} on the prefill engine "
        f"(start both with {_FIXES.get(name, 'the same release of Baton')})"
        for name in sorted({*ours, *theirs})
        if ours.get(name) != theirs.get(name)
    ]
    if differences:
        raise TransferError(Reason.OTHER_FINGERPRINT, "; ".join(differences))


def layer_shapes(layers: Iterable[LayerInfo]) -> list[tuple[str, int, int]]:
    """What is left of an engine's layout once its split across ranks is ignored."""
    return sorted({(layer.name, layer.group, layer.head_bytes) for layer in layers})


def weight_files(path: Path) -> list[Path]:
    candidates = sorted(path.iterdir()) if path.is_dir() else [path]
    return [file for file in candidates if file.suffix in _WEIGHT_SUFFIXES and file.is_file()]


def digest_weights(path: Path) -> str | None:
    """Digest a local model or adapter by its content, or return None if `path` holds no weights.

    Up to 1 GiB of weights is read whole. Of more, 1 GiB is read in evenly spaced samples, which
    tells training runs apart but can miss an edit to a few values.
    """
    files = weight_files(path)
    if not files:
        return None
    sizes = [file.stat().st_size for file in files]
    stride = max(_SAMPLE_BYTES, sum(sizes) // _MAX_SAMPLES)
    state = xxhash.xxh3_128(json.dumps(sizes).encode())
    for config in (path / "config.json", path / "adapter_config.json"):
        if config.is_file():
            state.update(config.read_bytes())
    for file, size in zip(files, sizes, strict=True):
        with file.open("rb") as stream:
            for offset in range(0, size, stride):
                stream.seek(offset)
                state.update(stream.read(_SAMPLE_BYTES))
    return state.hexdigest()

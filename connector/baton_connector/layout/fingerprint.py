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
from baton_connector.wire.traits import what_to_match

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
        f"(start both with {what_to_match(name)})"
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

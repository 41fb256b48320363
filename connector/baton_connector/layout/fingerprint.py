"""What two engines must agree on before one may use the other's KV.

A fingerprint is a few named values and not one hash, so that a refusal can say what differs.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping

from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import LayerInfo
from baton_connector.wire.traits import what_to_match

_MAX_VALUE_CHARS = 80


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
    """Describe an engine's layers in a way that does not depend on their split across ranks."""
    return sorted({(layer.name, layer.group, layer.head_bytes) for layer in layers})

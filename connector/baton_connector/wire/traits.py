"""What an engine publishes about itself, so that a proxy pairs it only with engines that match."""

from collections.abc import Mapping

import msgspec

from baton_connector.wire.messages import WIRE_VERSION
from baton_connector.wire.ticket import TICKET_VERSION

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
    "kernel": "the same attention back end and vLLM release, on the same kind of processor",
    "layers": "the same model, speculative decoding and hybrid cache manager flags",
    "groups": "the same prefix caching and hybrid cache manager flags, on the same kind of NPU",
    "pages": "the same cache layout and kernel flags",
    "media": "the same --mm-processor-kwargs",
    "ranks": "the same --tensor-parallel-size, since this cache cannot be split by head",
}
# These decide what a model answers. The rest of a fingerprint says only how its KV is stored.
_OF_THE_MODEL = (
    "weights",
    "overrides",
    "config",
    "quantization",
    "rope",
    "window",
    "dtype",
    "media",
)


class Generation(msgspec.Struct, frozen=True):
    """The generation settings that an engine applies by itself, which no request body shows."""

    defaults: dict[str, float] = {}  # of sampling, from its generation config
    most_tokens: int | None = None  # of any answer
    parses_reasoning: bool = False
    keeps_state: bool = False  # of its own for each answer: logits processors, or a watermark


class Traits(msgspec.Struct, frozen=True):
    """An engine's KV fingerprint and abilities, sent as JSON. Unknown fields are ignored."""

    fingerprint: dict[str, str]
    weights_digest: str = ""
    ticket_version: int = TICKET_VERSION
    wire_version: int = WIRE_VERSION
    # What the engine can do. Two engines need not agree on these.
    honours_seeds: bool = True
    hit_tokens: int = 0  # its prefix cache's hits are multiples of this; 0 for its block size
    lends_early: bool = False  # it serves KV while the prefill is still running
    chunk_tokens: int = 0  # the most that it computes in one step; 0 if it does not say
    lends_cache: bool = False  # other engines may fetch the prefixes that it has cached
    fetches: bool = False  # it follows a request's fetch hint
    token_bytes: int = 0  # the KV of one token, on all of its ranks
    generation: Generation | None = None  # None if it does not say
    checks_weights: bool = False  # it aborts a request that expects others
    reads_salt_in_id: bool = False
    screens_embeds: bool = False  # it takes a client's embeddings only if it was told to
    readmits: bool = False  # it tells a stream's token ids, and goes on from another engine's
    step_group: str = ""  # shared by the data-parallel ranks that step together; else empty

    def has_same_model(self, other: "Traits") -> bool:
        """Return whether either engine may continue an answer that the other began."""
        if self.generation and other.generation and self.generation != other.generation:
            return False
        return self.differences(other).keys().isdisjoint(_OF_THE_MODEL)

    def mismatch(self, prefill: "Traits") -> str | None:
        """Return why this decode engine would refuse that prefill engine's tickets, or None."""
        differences = [
            f"{name} is {theirs!r} on prefill and {ours!r} on decode"
            for name, (theirs, ours) in self.differences(prefill).items()
        ]
        return "; ".join(differences) or None

    def differences(self, prefill: "Traits") -> dict[str, tuple[str | None, str | None]]:
        """Map each trait that differs to the prefill engine's value and this decode engine's."""
        theirs = comparable(self, prefill.fingerprint, prefill.weights_digest)
        ours, theirs = {**self.fingerprint, **self._versions()}, {**theirs, **prefill._versions()}
        return {
            name: (theirs.get(name), ours.get(name))
            for name in sorted({*ours, *theirs})
            if ours.get(name) != theirs.get(name)
        }

    def _versions(self) -> dict[str, str]:
        return {"ticket version": str(self.ticket_version), "wire version": str(self.wire_version)}


def is_rbln(fingerprint: Mapping[str, str]) -> bool:
    return fingerprint.get("kernel", "").startswith("rbln-")


def what_to_match(name: str) -> str:
    """Return what two engines must be started with, if they differ in the trait `name`."""
    return _FIXES.get(name, "the same release of Baton")


def comparable(
    ours: Traits, fingerprint: Mapping[str, str], weights_digest: str
) -> Mapping[str, str]:
    """Return another engine's fingerprint, with our name for its weights if the files match."""
    name = ours.fingerprint.get("weights", "")
    # A folder is named by its digest. Two hub commits can also differ in files that it leaves out.
    one_is_a_folder = ours.weights_digest in (name, fingerprint.get("weights"))
    if one_is_a_folder and weights_digest == ours.weights_digest != "":
        return {**fingerprint, "weights": name}
    return fingerprint

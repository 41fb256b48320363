"""What an engine publishes about itself, so that a proxy pairs it only with engines that match."""

from collections.abc import Mapping

import msgspec

from baton_connector.wire.messages import WIRE_VERSION
from baton_connector.wire.ticket import TICKET_VERSION


class Traits(msgspec.Struct, frozen=True):
    """Travels as JSON. Readers ignore fields that they do not know."""

    fingerprint: dict[str, str]
    weights_digest: str = ""
    ticket_version: int = TICKET_VERSION
    wire_version: int = WIRE_VERSION

    def mismatch(self, prefill: "Traits") -> str | None:
        """Why a decode engine with these traits would refuse that prefill engine's tickets."""
        theirs = comparable(self, prefill.fingerprint, prefill.weights_digest)
        ours, theirs = {**self.fingerprint, **self._versions()}, {**theirs, **prefill._versions()}
        differences = [
            f"{name} is {theirs.get(name)!r} on prefill and {ours.get(name)!r} on decode"
            for name in sorted({*ours, *theirs})
            if ours.get(name) != theirs.get(name)
        ]
        return "; ".join(differences) or None

    def _versions(self) -> dict[str, str]:
        return {"ticket version": str(self.ticket_version), "wire version": str(self.wire_version)}


def comparable(
    ours: Traits, fingerprint: Mapping[str, str], weights_digest: str
) -> Mapping[str, str]:
    """Another engine's fingerprint, with our name for its weights if they are the same files."""
    name = ours.fingerprint.get("weights", "")
    # A folder is named by its digest. Two hub commits tell more than a digest's samples do.
    one_is_a_folder = ours.weights_digest in (name, fingerprint.get("weights"))
    if one_is_a_folder and weights_digest == ours.weights_digest != "":
        return {**fingerprint, "weights": name}
    return fingerprint

"""HMAC-SHA256 under the secret that all engines of a cluster share."""

import hmac

from baton_connector.wire.address import is_loopback
from baton_connector.wire.failure import Reason, TransferError

SECRET_VARIABLE = "BATON_KV_SECRET"
MAC_BYTES = 32


class Signer:
    """Signs and checks. With no secret the signature is all zeros, and only that is accepted."""

    def __init__(self, secret: str = "") -> None:
        # A secret saved from an editor or `echo` ends in a newline on some engines only.
        self._key = secret.removeprefix("\ufeff").strip().encode()

    @property
    def has_secret(self) -> bool:
        return bool(self._key)

    def sign(self, context: bytes, data: bytes) -> bytes:
        """`context` names the use, so that a signature is worthless anywhere else."""
        if not self._key:
            return bytes(MAC_BYTES)
        return hmac.digest(self._key, len(context).to_bytes(4, "big") + context + data, "sha256")

    def check(self, context: bytes, data: bytes, mac: bytes) -> None:
        if not hmac.compare_digest(self.sign(context, data), mac):
            raise TransferError(
                Reason.BAD_SIGNATURE,
                f"the signature is missing or wrong; give every engine the same {SECRET_VARIABLE}",
            )

    def check_may_dial(self, host: str, source: str) -> None:
        """Without a secret nothing vouches for an address. `source` says where `host` came from."""
        if not self._key and not is_loopback(host):
            raise TransferError(
                Reason.BAD_SIGNATURE,
                f"{source} {host}; without {SECRET_VARIABLE} only loopback is dialled",
            )


NO_SECRET = Signer()

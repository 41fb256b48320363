"""The secrets that all engines of a cluster share, and HMAC-SHA256 under them."""

import hmac
import logging
import secrets
import time
from pathlib import Path

from baton_connector.wire.address import is_loopback
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.references import is_reference

logger = logging.getLogger("vllm.baton")

SECRET_VARIABLE = "BATON_KV_SECRET"
SECRET_FILE_VARIABLE = "BATON_KV_SECRET_FILE"
NO_SECRET_WARNING = (
    f"{SECRET_VARIABLE} is not set, so KV is not encrypted, and crosses only on this machine's "
    "loopback, to and from engines that have no secret either; give every engine the same one"
)

_MAC_BYTES = 32
_REREAD_SECS = 1.0
_IS_A_NAME = "is the name of a secret, which nothing has filled in; give the secret itself"


class Signer:
    """Signs with its first secret and accepts any of them, so that they can rotate.

    The file's come first, one a line, and follow the file while the engine runs. With no secret
    the signature is all zeros, and only that is accepted.
    """

    def __init__(self, secret: str = "", file: Path | None = None) -> None:
        # A secret saved from an editor or `echo` ends in a newline on some engines only.
        key = secret.removeprefix("\ufeff").strip().encode()
        if is_reference(key.decode().strip("\"'")):
            raise ValueError(f"{SECRET_VARIABLE} {_IS_A_NAME}")
        self._own_keys = [key] if key else []
        self._file = file
        self._file_keys = _read_keys(file) if file else []
        if file and not self._file_keys:
            raise ValueError(f"{SECRET_FILE_VARIABLE} {file} holds no secret")
        self._read_at = time.monotonic()

    @property
    def has_secret(self) -> bool:
        return bool(self._file_keys or self._own_keys)

    def sign(self, context: bytes, data: bytes) -> bytes:
        """Sign `data`. `context` names the use, so that the signature is worthless elsewhere."""
        return _mac(self.secrets()[0], context, data)

    def check(self, context: bytes, data: bytes, mac: bytes) -> None:
        if not any(hmac.compare_digest(_mac(key, context, data), mac) for key in self.secrets()):
            raise TransferError(
                Reason.BAD_SIGNATURE,
                f"the signature is missing or wrong; give every engine the same {SECRET_VARIABLE}",
            )

    def check_may_dial(self, host: str, source: str) -> None:
        """Allow only loopback if there is no secret. `source` says where `host` came from."""
        if not self.has_secret and not is_loopback(host):
            raise TransferError(
                Reason.BAD_SIGNATURE,
                f"{source} {host}; without {SECRET_VARIABLE} only loopback is dialled",
            )

    def secrets(self) -> list[bytes]:
        """Return those in force now, with the one to use first. If there is none, it is empty."""
        if self._file and time.monotonic() - self._read_at >= _REREAD_SECS:
            self._read_at = time.monotonic()
            try:
                # With all of them commented out, no KV crosses until there is a new one.
                self._file_keys = (
                    _read_keys(self._file) or self._own_keys or [secrets.token_bytes()]
                )
            except ValueError as error:  # perhaps it is being rewritten
                logger.warning("%s; its last secrets stay in use", error)
        return self._file_keys + self._own_keys or [b""]


def _mac(key: bytes, context: bytes, data: bytes) -> bytes:
    if not key:
        return bytes(_MAC_BYTES)
    return hmac.digest(key, len(context).to_bytes(4, "big") + context + data, "sha256")


def _read_keys(file: Path) -> list[bytes]:
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{SECRET_FILE_VARIABLE} {file} is not readable UTF-8: {error}") from None
    if not (written := [line.strip() for line in lines if line.strip()]):
        raise ValueError(f"{SECRET_FILE_VARIABLE} {file} holds no secret")
    keys = [line for line in written if not line.startswith("#")]
    if any(is_reference(key.strip("\"'")) for key in keys):
        raise ValueError(f"a line of {SECRET_FILE_VARIABLE} {file} {_IS_A_NAME}")
    return [key.encode() for key in keys]


NO_SECRET = Signer()

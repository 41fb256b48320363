"""AES-256-GCM for one direction of a connection, as a sequence of numbered records.

    key    = HKDF-SHA256(secret, salt: both ends' greetings, info: port, direction, epoch)
    nonce  = the record's number
    record = | ciphertext | tag: 16 bytes |

Each end puts random bytes in its greeting, so no key serves two connections. A record's number is
counted at both ends and never sent, so a record that is replayed, moved or left out fails its tag.
"""

import struct
from collections.abc import Sequence

import cryptography
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

TAG_BYTES = 16

# A key serves so many records: 64 GiB of chunks, where TLS 1.3 allows AES-GCM about 360 GiB.
_EPOCH_RECORDS = 1 << 16
_NONCE = struct.Struct("!4xQ")


def slowness() -> str | None:
    """Return a warning if this `cryptography` cannot use several cores. An image may pin it."""
    if int(cryptography.__version__.partition(".")[0]) >= 50:
        return None
    return (
        f"cryptography {cryptography.__version__} holds the GIL while it encrypts, which limits a "
        "rank to one core's worth of KV and slows its steps meanwhile; install cryptography>=50"
    )


class Records:
    """Seals, or opens, the records of one direction in order. It does no I/O."""

    def __init__(self, salt: bytes, label: bytes) -> None:
        self._salt, self._label = salt, label
        self._number = 0  # goes on when the secret changes, which may change back
        self._key: tuple[bytes, int, algorithms.AES] | None = None  # with its secret and epoch

    def seal(
        self, secret: bytes, plain: Sequence[memoryview], record: memoryview, bound: bytes
    ) -> None:
        """Fill `record`, which is a tag longer than `plain`. The tag also covers `bound`."""
        sealer = self._cipher(secret).encryptor()
        self._number += 1
        sealer.authenticate_additional_data(bound)
        start = 0
        for buffer in plain:
            start += sealer.update_into(buffer, record[start:])
        sealer.finalize()
        record[start:] = sealer.tag

    def open(
        self, secret: bytes, record: memoryview, plain: Sequence[memoryview], bound: bytes
    ) -> bool:
        """Fill `plain`, and return whether it is genuine. If not, it holds a stranger's bytes."""
        opener = self._cipher(secret).decryptor()
        opener.authenticate_additional_data(bound)
        start = 0
        for buffer in plain:
            start += opener.update_into(record[start : start + len(buffer)], buffer)
        try:
            opener.finalize_with_tag(bytes(record[start:]))
        except InvalidTag:
            return False
        self._number += 1
        return True

    def _cipher(self, secret: bytes) -> Cipher[modes.GCM]:
        epoch = self._number // _EPOCH_RECORDS
        if self._key is None or self._key[:2] != (secret, epoch):
            key = HKDF(SHA256(), 32, self._salt, b"%b %d" % (self._label, epoch)).derive(secret)
            self._key = secret, epoch, algorithms.AES(key)
        return Cipher(self._key[2], modes.GCM(_NONCE.pack(self._number)))

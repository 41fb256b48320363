"""A connection between two engines, on which all but the greetings is encrypted.

    greeting:  | "BATON" | wire version: 1 byte | 32 random bytes |       each end sends one
    frame:     | record: the length, 4 bytes | record: a message |
    chunk:     | record: KV |

`cipher.py` defines a record. A length has its own, so a stranger cannot make an engine allocate
memory or wait for more. A frame is sealed under the sender's first secret, and opened with any that
the receiver has at that moment, so secrets rotate under open connections. Chunks use the secret of
the frame before them.
"""

import contextlib
import secrets
from collections.abc import Iterable, Iterator
from typing import Literal, TypeVar

import msgspec

from baton_connector.transport.chunks import Chunk, damaged, place_of
from baton_connector.transport.cipher import TAG_BYTES, Records
from baton_connector.transport.tcp import Connection
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import WIRE_VERSION, Message, Reader, Refuse
from baton_connector.wire.signing import SECRET_VARIABLE, Signer

MAX_FRAME_BYTES = 128 << 20  # a prompt of 16 million tokens

_MAGIC = b"BATON"
_RANDOM_BYTES = 32
_LENGTH_BYTES = 4
_HEADER_BYTES = _LENGTH_BYTES + TAG_BYTES

_M = TypeVar("_M")


class Session:
    """One end, which greets the other as it is made. One thread uses it at a time."""

    def __init__(
        self, connection: Connection, signer: Signer, port: Literal["control", "kv"], dials: bool
    ) -> None:
        self.connection = connection
        self._signer = signer
        ours = _MAGIC + bytes([WIRE_VERSION]) + secrets.token_bytes(_RANDOM_BYTES)
        connection.send([memoryview(ours)])
        theirs = connection.receive(len(_MAGIC) + 1)
        if not theirs.startswith(_MAGIC):
            raise TransferError(Reason.MALFORMED, "the peer is no engine of this release of Baton")
        if theirs[-1] != WIRE_VERSION:
            raise TransferError(
                Reason.UNKNOWN_VERSION,
                f"the peer speaks wire version {theirs[-1]} and this engine {WIRE_VERSION}; "
                "upgrade Baton on the older engine",
            )
        theirs += connection.receive(_RANDOM_BYTES)
        salt = ours + theirs if dials else theirs + ours
        calls, answers = (Records(salt, f"{port} {by}".encode()) for by in ("dialler", "listener"))
        self._outgoing, self._incoming = (calls, answers) if dials else (answers, calls)
        self._our_secret = self._their_secret = signer.secrets()[0]

    def send(self, message: Message) -> None:
        body = memoryview(msgspec.msgpack.encode(message))
        length = memoryview(len(body).to_bytes(_LENGTH_BYTES, "big"))
        frame = memoryview(bytearray(_HEADER_BYTES + len(body) + TAG_BYTES))
        self._our_secret = secret = self._signer.secrets()[0]
        self._outgoing.seal(secret, [length], frame[:_HEADER_BYTES], b"length")
        self._outgoing.seal(secret, [body], frame[_HEADER_BYTES:], b"message")
        self.connection.send([frame])

    def receive(self, reader: Reader[_M]) -> _M:
        header = self._open(_LENGTH_BYTES, b"length")
        if not 0 < (length := int.from_bytes(header, "big")) <= MAX_FRAME_BYTES:
            detail = f"a frame has {length} bytes, and the limit is {MAX_FRAME_BYTES}"
            raise TransferError(Reason.MALFORMED, detail)
        return reader.read(self._open(length, b"message"))

    def ask(self, message: Message, reader: Reader[_M | Refuse]) -> _M:
        """Send a message and return its answer, or raise the peer's refusal."""
        self.send(message)
        if isinstance(answer := self.receive(reader), Refuse):
            raise answer.as_error()
        return answer

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Tell a peer why it is dropped if we lack its secret, since it may well have ours."""
        try:
            yield
        except TransferError as error:
            if error.reason is Reason.BAD_SIGNATURE:
                self.send(Refuse.of(error))
            raise

    def send_chunks(self, chunks: Iterable[Chunk], nonce: bytes) -> None:
        for number, (chunk, record) in enumerate(_with_records(chunks)):
            self._outgoing.seal(self._our_secret, chunk, record, place_of(nonce, number))
            self.connection.send([record])

    def receive_chunks(self, chunks: Iterable[Chunk], nonce: bytes) -> None:
        """Fill each chunk, and check its tag before asking for the next."""
        for number, (chunk, record) in enumerate(_with_records(chunks)):
            self.connection.receive_into([record])
            if not self._incoming.open(self._their_secret, record, chunk, place_of(nonce, number)):
                raise damaged(number)

    def _open(self, length: int, kind: bytes) -> memoryview:
        record, plain = memoryview(bytearray(length + TAG_BYTES)), memoryview(bytearray(length))
        self.connection.receive_into([record])
        for secret in self._signer.secrets():
            if self._incoming.open(secret, record, [plain], kind):
                self._their_secret = secret
                return plain
        raise TransferError(
            Reason.BAD_SIGNATURE,
            "a message was changed on its way, or is under a secret that its reader lacks; give "
            f"every engine the same {SECRET_VARIABLE}",
        )


def _with_records(chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, memoryview]]:
    """Give each chunk room for its record: the same room, which stays in the processor's cache."""
    room = memoryview(b"")
    for chunk in chunks:
        if len(room) < (length := sum(map(len, chunk)) + TAG_BYTES):
            room = memoryview(bytearray(length))
        yield chunk, room[:length]

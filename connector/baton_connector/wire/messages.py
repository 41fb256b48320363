"""Every message on the control socket and the data ports, and the frame that holds one.

    | version: 1 byte | HMAC: 32 bytes | message: msgpack map, tagged by "type" |

Receivers ignore fields that they do not know, so a release can add optional ones within a version.
"""

import secrets
from typing import Annotated, Generic, TypeVar

import msgspec

from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.signing import MAC_BYTES, NO_SECRET, Signer
from baton_connector.wire.ticket import Host, LeaseId, Port

WIRE_VERSION = 1

_VERSION = bytes([WIRE_VERSION])
_BODY_START = 1 + MAC_BYTES

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
Nonce = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]


def new_nonce() -> bytes:
    return secrets.token_bytes(16)


class LayerInfo(msgspec.Struct, frozen=True):
    """The part of one layer's cache that a rank holds. Heads are numbered across all ranks."""

    name: str
    group: Count
    first_head: Count
    num_heads: Count
    head_bytes: Count  # one head of one block: keys and values


class RankInfo(msgspec.Struct, frozen=True):
    rank_id: str  # new at every start, so that a peer notices a restart at the same port
    host: Host
    port: Port
    layers: tuple[LayerInfo, ...]


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """A range of consecutive heads of one layer."""

    layer: str
    first_head: Count
    num_heads: Count


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


# On the control socket. Knowing a lease's id is the right to renew, release or watch it.


class Renew(Message, frozen=True):
    lease_id: LeaseId


class Release(Message, frozen=True):
    lease_id: LeaseId


class Watch(Message, frozen=True):
    """Asks for the news of an early lease, or for a fetch's result. It may be repeated."""

    lease_id: LeaseId


class Begun(Message, frozen=True):
    lease_id: LeaseId
    kv_transfer_params: bytes  # as JSON, with the signed ticket


class Withdrawn(Message, frozen=True):
    """Says that a prefill has lost its blocks. If it runs again, its leg returns a new ticket."""

    lease_id: LeaseId


class Fetched(Message, frozen=True):
    """Reports a fetch's result to whoever watches the id of its fetch hint."""

    lease_id: LeaseId
    outcome: str  # as in the engine's metrics
    num_tokens: Count
    first_counts: tuple[Count, Count] | None = None  # see `Lent`


class Borrow(Message, frozen=True):
    """Opens the exchange that borrows a cached prefix, as `transfer/borrowing.py` describes."""

    nonce: Nonce


class Ready(Message, frozen=True):
    nonce: Nonce


class Wanted(Message, frozen=True):
    """Names the prompt whose prefix is wanted, with all that its KV depends on."""

    lease_id: LeaseId
    token_ids: bytes  # 8 bytes each, little-endian
    salt: str | None
    adapter: str | None
    media: tuple[tuple[str, Count, Count], ...]  # each one's hash, first token and length
    grain_tokens: Annotated[int, msgspec.Meta(ge=1, le=2**31)]  # what is lent is a multiple
    patience_ms: Count
    moved_id: str = ""  # what the ids of a moving stream's requests begin with


class Lent(Message, frozen=True):
    kv_transfer_params: bytes = b""  # as JSON, with the signed ticket; empty if nothing is lent
    # The prompt tokens that a moving stream's request had found cached, and has added to the cache.
    first_counts: tuple[Count, Count] | None = None


class Describe(Message, frozen=True):
    nonce: Nonce


class Description(Message, frozen=True):
    """The answer to `Describe`, signed under its nonce."""

    engine_id: str
    ranks: tuple[RankInfo, ...]


# On a data port. Each side signs under the nonce that the other chose.


class Hello(Message, frozen=True):
    """The first message on a new data connection, which the prefill rank sends."""

    rank_id: str
    nonce: Nonce
    shares_memory: bool = False  # it takes a `Share`


class Share(Message, frozen=True):
    """Names a ring in shared memory that begins with `nonce`, for this connection's reads."""

    nonce: Nonce
    name: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    num_slots: Annotated[int, msgspec.Meta(ge=2, le=64, multiple_of=2)]
    slot_bytes: Annotated[int, msgspec.Meta(ge=1 << 12, le=1 << 27)]

    @property
    def num_bytes(self) -> int:
        return self.num_slots * self.slot_bytes


class Read(Message, frozen=True):
    """Asks for each piece in turn, and within a piece for each block in prompt order."""

    nonce: Nonce
    lease_id: LeaseId
    digest: str
    pieces: tuple[Piece, ...]
    positions: tuple[tuple[Count, Count], ...]  # for each cache group: first block, and last + 1
    chunk_bytes: Annotated[int, msgspec.Meta(ge=1 << 12, le=1 << 26)]
    num_tokens: Count = 0  # the lease's, and so where the last blocks end
    by_ring: bool = False
    follows: bool = False  # it takes the KV in parts, as the prefill computes them


class Accept(Message, frozen=True):
    """Announces `num_bytes` of KV, in checksummed chunks. None follow the answer to a `Share`."""

    num_bytes: int
    num_tokens: Count = 0  # if the `Read` follows a prefill: where in the prompt this part ends


class Pending(Message, frozen=True):
    """Tells a `Read` that follows a running prefill that its next part is not computed yet."""


class Refuse(Message, frozen=True):
    reason: str
    detail: str

    @classmethod
    def of(cls, error: TransferError) -> "Refuse":
        return cls(error.reason.value, error.detail)

    def as_error(self) -> TransferError:
        known = {reason.value: reason for reason in Reason}
        return TransferError(known.get(self.reason, Reason.INTERNAL), self.detail)


def seal(message: Message, signer: Signer = NO_SECRET, context: bytes = b"") -> bytes:
    body = msgspec.msgpack.encode(message)
    return _VERSION + signer.sign(_VERSION + context, body) + body


def check_signature(frame: bytes, signer: Signer, context: bytes = b"") -> None:
    signer.check(_VERSION + context, _body(frame), frame[1:_BODY_START])


_M = TypeVar("_M")


class FrameReader(Generic[_M]):
    """Reads the frames that may come at one point of the protocol."""

    def __init__(self, decoder: msgspec.msgpack.Decoder[_M]) -> None:
        self._decoder = decoder

    def unsigned(self, frame: bytes) -> _M:
        try:
            return self._decoder.decode(_body(frame))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise TransferError(Reason.MALFORMED, f"a message is unreadable: {error}") from None

    def signed(self, frame: bytes, signer: Signer, context: bytes) -> _M:
        check_signature(frame, signer, context)
        return self.unsigned(frame)


News = Begun | Withdrawn | Fetched
_Control = Renew | Release | Watch | Describe | Borrow

CONTROL = FrameReader[_Control](msgspec.msgpack.Decoder(_Control))
NEWS = FrameReader[News](msgspec.msgpack.Decoder(News))
READY = FrameReader(msgspec.msgpack.Decoder(Ready))
WANTED = FrameReader(msgspec.msgpack.Decoder(Wanted))
LENT = FrameReader(msgspec.msgpack.Decoder(Lent))
DESCRIPTION = FrameReader(msgspec.msgpack.Decoder(Description))
HELLO = FrameReader(msgspec.msgpack.Decoder(Hello))
READ = FrameReader[Read | Share](msgspec.msgpack.Decoder(Read | Share))
VERDICT = FrameReader[Accept | Refuse](msgspec.msgpack.Decoder(Accept | Refuse))
PROGRESS = FrameReader[Accept | Refuse | Pending](
    msgspec.msgpack.Decoder(Accept | Refuse | Pending)
)


def _body(frame: bytes) -> bytes:
    if len(frame) <= _BODY_START:
        raise TransferError(Reason.MALFORMED, f"a frame of {len(frame)} bytes is too short")
    if frame[0] != WIRE_VERSION:
        raise TransferError(
            Reason.UNKNOWN_VERSION,
            f"the peer speaks wire version {frame[0]} and this engine {WIRE_VERSION}; "
            "upgrade Baton on the older engine",
        )
    return frame[_BODY_START:]

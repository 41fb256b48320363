"""Every message on the control port and the KV ports. Each is a msgpack map, tagged by "type".

Engines send them to each other in an encrypted session. A proxy has no secret, so it sends and gets
the messages about leases in the clear, after a fixed header. Those do not depend on the wire
version: one proxy serves old and new engines during an upgrade.

Receivers ignore fields that they do not know, so a release can add optional ones within a version.
"""

import secrets
from typing import Annotated, Generic, TypeVar

import msgspec

from baton_connector.wire.address import Address
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.ticket import LeaseId

WIRE_VERSION = 2
MAX_ADDRESSES = 16

_CLEAR_HEADER = b"\1" + bytes(32)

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
    addresses: Annotated[tuple[Address, ...], msgspec.Meta(min_length=1, max_length=MAX_ADDRESSES)]
    layers: tuple[LayerInfo, ...]
    connections: Count = 1  # the most that one load should use


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """A range of consecutive heads of one layer."""

    layer: str
    first_head: Count
    num_heads: Count


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


# On the control port, from anyone. Knowing a lease's id is the right to renew, release or watch it.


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


# On the control port, between engines.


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
    pass


class Description(Message, frozen=True):
    engine_id: str
    ranks: tuple[RankInfo, ...]


# On a KV port.


class Hello(Message, frozen=True):
    """The first message on a new connection, which the prefill rank sends."""

    rank_id: str
    nonce: Nonce  # which it writes into a ring, to prove that it shares it
    shares_memory: bool = False  # it takes a `Share`
    allows_clear: bool = False  # it takes a `Read` that is `in_clear`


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
    in_clear: bool = False  # its chunks have checksums, and are not encrypted
    follows: bool = False  # it takes the KV in parts, as the prefill computes them


class Accept(Message, frozen=True):
    """Announces `num_bytes` of KV, in chunks. None follow the answer to a `Share`."""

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


def seal(message: Message) -> bytes:
    """Frame a message about a lease, to be sent without a secret."""
    return _CLEAR_HEADER + msgspec.msgpack.encode(message)


_M = TypeVar("_M")


class Reader(Generic[_M]):
    """Reads the messages that may come at one point of the protocol."""

    def __init__(self, kinds: object) -> None:
        self._decoder = msgspec.msgpack.Decoder(kinds)

    def read(self, body: bytes | memoryview) -> _M:
        try:
            message: _M = self._decoder.decode(body)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise TransferError(Reason.MALFORMED, f"a message is unreadable: {error}") from None
        return message

    def unsigned(self, frame: bytes) -> _M:
        """Read what `seal` has framed."""
        if not frame.startswith(_CLEAR_HEADER):
            raise TransferError(Reason.MALFORMED, "a message has an unknown header")
        return self.read(frame[len(_CLEAR_HEADER) :])


News = Begun | Withdrawn | Fetched

CONTROL = Reader[Renew | Release | Watch](Renew | Release | Watch)
NEWS = Reader[News](News)
FROM_ENGINE = Reader[Renew | Release | Describe | Wanted](Renew | Release | Describe | Wanted)
LENT = Reader[Lent | Refuse](Lent | Refuse)
DESCRIPTION = Reader[Description | Refuse](Description | Refuse)
HELLO = Reader[Hello](Hello)
READ = Reader[Read | Share](Read | Share)
VERDICT = Reader[Accept | Refuse](Accept | Refuse)
PROGRESS = Reader[Accept | Refuse | Pending](Accept | Refuse | Pending)

"""A connection to a KV port, and how its two ends agree on the way that KV takes.

KV is encrypted unless both ends allow otherwise, which they say in encrypted messages.

To share a ring, the decode rank writes its nonce into a new one and names it. The prefill rank must
find that nonce there, and writes its own over it, which the decode rank must find in turn.
"""

from typing import NamedTuple

from baton_connector.transfer.options import Options
from baton_connector.transport.chunks import CHUNK_BYTES, Carrier, Checksummed
from baton_connector.transport.session import Session
from baton_connector.transport.shm import Ring, attach_ring, create_ring
from baton_connector.transport.tcp import Connection, dial
from baton_connector.wire.address import Address
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import (
    HELLO,
    VERDICT,
    Accept,
    Hello,
    RankInfo,
    Refuse,
    Share,
    new_nonce,
)

HOW_TO_SHARE = (
    "run both engines on one host as one user, with the same /dev/shm and a `transport` of "
    '"auto" or "shm"'
)

_SLOT_BYTES = CHUNK_BYTES + 4096  # with its checksum, in whole pages
_DIAL_SHARE = 0.2  # of the stall limit, if there are other addresses to try


class Channel(NamedTuple):
    session: Session
    ring: Ring | None
    in_clear: bool
    way: str = ""  # in words

    @property
    def connection(self) -> Connection:
        return self.session.connection

    @property
    def carrier(self) -> Carrier:
        if self.ring or self.in_clear:
            return Checksummed(self.ring or self.connection)
        return self.session

    def close(self) -> None:
        self.connection.close()
        if self.ring:
            self.ring.close()


def open_channel(rank: RankInfo, address: Address, options: Options) -> Channel:
    options.signer.check_may_dial(address.host, "a rank is at")
    connection = dial(address, options.stall_secs * (_DIAL_SHARE if rank.addresses[1:] else 1))
    try:
        connection.set_limit(options.stall_secs)
        session = Session(connection, options.signer, "kv", dials=True)
        if (hello := session.receive(HELLO)).rank_id != rank.rank_id:
            detail = f"the rank at {address} is not the one that its engine had described"
            raise TransferError(Reason.RESTARTED, detail)
        return _choose_way(session, hello, options)
    except BaseException:
        connection.close()
        raise


def join_ring(session: Session, hello: Hello, share: Share) -> Ring | None:
    """Attach the ring that a decode rank offers, or refuse it and return None."""
    try:
        ring = attach_ring(session.connection, share)
    except TransferError as error:
        session.send(Refuse.of(error))
        return None
    ring.mark(hello.nonce)
    session.send(Accept(0))
    return ring


def _choose_way(session: Session, hello: Hello, options: Options) -> Channel:
    in_clear = options.allows_clear and hello.allows_clear
    way = "TCP, in the clear" if in_clear else "TCP, encrypted"
    if options.transport != "tcp":
        try:
            return Channel(session, _offer_ring(session, hello), False, "shared memory")
        except TransferError as error:
            if error.reason is not Reason.NO_SHARED_MEMORY:
                raise
            if options.transport == "shm":
                raise TransferError(error.reason, f"{error.detail}; {HOW_TO_SHARE}") from None
            way += f" ({error.detail})"
    return Channel(session, None, in_clear, way)


def _offer_ring(session: Session, hello: Hello) -> Ring:
    """Offer the prefill rank a ring. After `NO_SHARED_MEMORY`, the connection is good for TCP."""
    if not hello.shares_memory:
        raise TransferError(Reason.NO_SHARED_MEMORY, "the prefill engine offers only TCP")
    with create_ring(session.connection, _SLOT_BYTES, new_nonce()) as ring:
        session.ask(ring.share, VERDICT)
        if not ring.bears(hello.nonce):
            raise TransferError(Reason.NO_SHARED_MEMORY, "the prefill engine's writes do not show")
    return ring

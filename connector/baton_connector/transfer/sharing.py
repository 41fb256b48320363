"""How the two ends of a new connection come to share a ring, and prove that they do.

The decode rank writes its nonce into a new ring and names it. The prefill rank must find that nonce
there, and writes its own over it, which the decode rank must find in turn.
"""

from baton_connector.transport.shm import Ring, attach_ring, create_ring
from baton_connector.transport.tcp import Connection
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import VERDICT, Accept, Hello, Refuse, Share, new_nonce, seal
from baton_connector.wire.signing import Signer

HOW_TO_SHARE = (
    "run both engines on one host as one user, with the same /dev/shm and a `transport` of "
    '"auto" or "shm"'
)


def offer_ring(connection: Connection, hello: Hello, signer: Signer, slot_bytes: int) -> Ring:
    """Offer the prefill rank a ring. After `NO_SHARED_MEMORY`, the connection is good for TCP."""
    if not hello.shares_memory:
        raise TransferError(Reason.NO_SHARED_MEMORY, "the prefill engine offers only TCP")
    nonce = new_nonce()
    with create_ring(connection, slot_bytes, nonce) as ring:
        connection.send_frame(seal(ring.share, signer, hello.nonce))
        verdict = VERDICT.signed(connection.receive_frame(), signer, nonce)
        if isinstance(verdict, Refuse):
            raise verdict.as_error()
        if not ring.bears(hello.nonce):
            raise TransferError(Reason.NO_SHARED_MEMORY, "the prefill engine's writes do not show")
    return ring


def join_ring(connection: Connection, hello: Hello, signer: Signer, share: Share) -> Ring | None:
    """Attach the ring that a decode rank offers, or refuse it and return None."""
    try:
        ring = attach_ring(connection, share)
    except TransferError as error:
        connection.send_frame(seal(Refuse.of(error), signer, share.nonce))
        return None
    ring.mark(hello.nonce)
    connection.send_frame(seal(Accept(0), signer, share.nonce))
    return ring

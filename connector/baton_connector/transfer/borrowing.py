"""Both ends of the exchange in which one engine gets a ticket for another's cached prefix.

    borrower               holder
      | --- Borrow ------->  |     small, as any stranger's message must be
      | <-- Ready ---------  |     proves the secret, before a prompt is given away
      | --- Wanted ------->  |     the prompt
      | <-- Lent ----------  |     between two of the holder's steps

Each message is signed under the other side's nonce, so none can be replayed.
"""

import contextlib
import time
from collections.abc import Callable

from baton_connector.transport import zmtp
from baton_connector.transport.tcp import Connection, dial
from baton_connector.wire.address import Address
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import (
    LENT,
    READY,
    WANTED,
    Borrow,
    Lent,
    Ready,
    Wanted,
    new_nonce,
    seal,
)
from baton_connector.wire.signing import Signer

Lend = Callable[[Wanted], Lent]

_MAX_WANTED_BYTES = 128 << 20  # 16 million tokens
_MAX_ANSWER_BYTES = 1 << 16
_GREETING_SECS = 1.0  # this takes no step of the holder's


def borrow(address: Address, wanted: Wanted, signer: Signer) -> Lent | None:
    """Ask a holder for a prefix, and block. None if it is too late. Raises `TransferError`."""
    nonce, patience_secs = new_nonce(), wanted.patience_ms / 1000
    deadline = time.monotonic() + patience_secs
    with contextlib.closing(dial(address, _GREETING_SECS)) as connection:
        zmtp.greet(connection)
        zmtp.receive_message(connection, _MAX_ANSWER_BYTES)  # the end of its greeting
        zmtp.send_message(connection, seal(Borrow(nonce), signer))
        ready = READY.signed(zmtp.receive_message(connection, _MAX_ANSWER_BYTES), signer, nonce)
        zmtp.send_message(connection, seal(wanted, signer, ready.nonce))
        connection.set_limit(max(0.01, deadline - time.monotonic()))
        try:
            frame = zmtp.receive_message(connection, _MAX_ANSWER_BYTES)
        except TransferError as error:
            if error.reason is Reason.STALLED:
                return None
            raise
        return LENT.signed(frame, signer, nonce)


def answer_borrower(
    connection: Connection, send: Callable[[bytes], None], asked: Borrow, signer: Signer, lend: Lend
) -> bytes:
    """Answer a `Borrow` whose signature is verified, and return the last frame to send."""
    ready = Ready(new_nonce())
    send(seal(ready, signer, asked.nonce))
    frame = zmtp.receive_message(connection, _MAX_WANTED_BYTES)
    return seal(lend(WANTED.signed(frame, signer, ready.nonce)), signer, asked.nonce)

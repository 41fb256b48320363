"""An engine's calls to another's control port. Each blocks, and raises `TransferError`."""

import contextlib
import time
from collections.abc import Iterator

from baton_connector.transport import zmtp
from baton_connector.transport.session import Session
from baton_connector.transport.tcp import dial
from baton_connector.wire.address import Address
from baton_connector.wire.client import Send
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import (
    DESCRIPTION,
    LENT,
    Describe,
    Description,
    Lent,
    Message,
    Wanted,
)
from baton_connector.wire.signing import Signer

_GREETING_SECS = 1.0  # this takes no step of the holder's
_LEASE_SECS = 5.0


@contextlib.contextmanager
def calling(address: Address, signer: Signer, limit_secs: float) -> Iterator[Session]:
    with contextlib.closing(dial(address, limit_secs, "control")) as connection:
        zmtp.greet_as_engine(connection)
        yield Session(connection, signer, "control", dials=True)


@contextlib.contextmanager
def dial_for_leases(address: Address, signer: Signer) -> Iterator[Send]:
    """Call for a `LeaseClient`, so that nobody on the path learns the ids of its leases."""

    def send(message: Message) -> None:
        if session.connection.has_ended():  # a send would succeed, once
            raise TransferError(Reason.CUT, "the engine closed the connection")
        session.send(message)

    with calling(address, signer, _LEASE_SECS) as session:
        yield send


def describe(address: Address, signer: Signer, limit_secs: float) -> Description:
    """Ask a prefill engine where its ranks listen and what they hold."""
    try:
        with calling(address, signer, limit_secs) as session:
            return session.ask(Describe(), DESCRIPTION)
    except TransferError as error:
        if error.reason not in (Reason.UNREACHABLE, Reason.STALLED):
            raise
        raise TransferError(
            Reason.UNREACHABLE,
            f"no answer from the control port ({error.detail}); check that the prefill engine "
            f"runs and that {address} can be reached from here",
        ) from None


def borrow(address: Address, wanted: Wanted, signer: Signer) -> Lent | None:
    """Ask for a ticket for a cached prefix. None if the holder's next step comes too late."""
    deadline = time.monotonic() + wanted.patience_ms / 1000
    with calling(address, signer, _GREETING_SECS) as session:
        session.connection.set_limit(max(0.01, deadline - time.monotonic()))
        try:
            return session.ask(wanted, LENT)
        except TransferError as error:
            if error.reason is Reason.STALLED:
                return None
            raise

"""An engine's calls to another's control port. Each blocks, and raises `TransferError`."""

import contextlib
import time
from collections.abc import Iterator

from baton_connector.transport import zmtp
from baton_connector.transport.session import Session
from baton_connector.transport.tcp import dial
from baton_connector.wire.address import Address
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import DESCRIPTION, LENT, Describe, Description, Lent, Wanted
from baton_connector.wire.signing import Signer

_GREETING_SECS = 1.0  # this takes no step of the holder's


@contextlib.contextmanager
def calling(address: Address, signer: Signer, limit_secs: float) -> Iterator[Session]:
    with contextlib.closing(dial(address, limit_secs)) as connection:
        zmtp.greet_as_engine(connection)
        yield Session(connection, signer, "control", dials=True)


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

"""The version of all that passes between two engines: tickets, messages and KV."""

from baton_connector.wire.failure import Reason, TransferError

WIRE_VERSION = 2


def other_version(theirs: object) -> TransferError:
    return TransferError(
        Reason.UNKNOWN_VERSION,
        f"the other engine has wire version {theirs!r:.20} and this one {WIRE_VERSION}; "
        "upgrade Baton on the older engine",
    )

"""The listening end of a ZMQ DEALER socket: as much of ZMTP 3.0 (RFC 23) as that takes.

libzmq's own ROUTER keeps every part of a message until the last one comes, whatever its limits
are set to: 200 MB of small parts from one stranger grew a process by 388 MiB.

A greeting names a security mechanism. A proxy's is NULL. An engine names Baton's own, and after the
greetings its connection is a `Session`.
"""

from baton_connector.transport.tcp import Connection
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.zmtp import COMMAND, GREETING, LONG, MORE, frame, ready

_MECHANISM = slice(12, 32)
_ENGINES_GREETING = GREETING.replace(b"NULL\0", b"BATON")


def greet_as_engine(connection: Connection) -> None:
    connection.send([memoryview(_ENGINES_GREETING)])
    connection.receive(len(GREETING))


def greet_caller(connection: Connection) -> bool:
    """Exchange greetings with whoever has dialled, and return whether it says it is an engine."""
    connection.send([memoryview(GREETING)])
    theirs = connection.receive(len(GREETING))
    if theirs == _ENGINES_GREETING:
        return True
    if theirs[:1] != b"\xff" or theirs[_MECHANISM] != GREETING[_MECHANISM]:
        raise TransferError(Reason.MALFORMED, "the peer does not speak ZMTP 3 without security")
    connection.send([memoryview(ready(b"ROUTER"))])
    return False


def receive_message(connection: Connection, max_bytes: int) -> bytes:
    """Return the next frame. It is empty for a command, or for a message's non-final part."""
    (flags,) = connection.receive(1)
    length = int.from_bytes(connection.receive(8 if flags & LONG else 1), "big")
    if length > max_bytes:
        raise TransferError(Reason.MALFORMED, f"a frame of {length} bytes is over {max_bytes}")
    body = connection.receive(length)
    return b"" if flags & (MORE | COMMAND) else body


def send_message(connection: Connection, body: bytes) -> None:
    connection.send([memoryview(frame(body))])

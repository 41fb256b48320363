"""The bytes of ZMTP 3.0 (RFC 23) that a control port and its clients exchange."""

MORE, LONG, COMMAND = 1, 2, 4  # a frame's flags
GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")


def frame(body: bytes, flags: int = 0) -> bytes:
    return bytes([flags | LONG]) + len(body).to_bytes(8, "big") + body


def ready(socket_type: bytes) -> bytes:
    """The command that each side sends after its greeting."""
    size = len(socket_type).to_bytes(4, "big")
    return frame(b"\x05READY\x0bSocket-Type" + size + socket_type, COMMAND)

"""Lets `baton status` and `baton check` into a proxy that has client keys, but no admin key.

Over TCP they cannot be told from the clients of a reverse proxy. So they first get a key over a
Unix socket, on which Linux tells who is asking. That user could read the proxy's memory anyway.
"""

import asyncio
import contextlib
import os
import socket
import struct
import sys
from collections.abc import Callable

_CREDENTIALS = struct.Struct("iII")  # process, user and group
_ROOT = 0
_MAX_KEY_BYTES = 128
_ASKING_SECS = 2.0


async def offer_key(port: int, get_key: Callable[[], bytes]) -> asyncio.AbstractServer | None:
    def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("socket")
        told = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(told)[1] in (_ROOT, os.geteuid()):
            writer.write(get_key())
        writer.close()

    if sys.platform == "linux":
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(_name(port))
            return await asyncio.start_unix_server(answer, sock=listener)
        except OSError:  # another proxy has that port, on another address
            listener.close()
    return None


def ask_for_key(port: int) -> str:
    """Get the key from the proxy on that port of this machine, or "" if it gives none."""
    with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as asking:
        asking.settimeout(_ASKING_SECS)
        asking.connect(_name(port))
        return bytes.fromhex(asking.recv(_MAX_KEY_BYTES).decode()).hex()
    return ""


def _name(port: int) -> str:
    """Name an abstract socket: it needs no file, and is in the port's network namespace."""
    return f"\0baton-proxy-{port}"

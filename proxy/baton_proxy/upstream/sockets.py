"""Has the kernel end a connection whose other end has vanished, or takes nothing."""

import asyncio
import contextlib
import socket

_IDLE_SECS, _PROBE_SECS = 15, 5


def give_up_after(transport: asyncio.BaseTransport, secs: float) -> None:
    """Drop the connection once sent data is unacknowledged or stuck for `secs`. Linux only."""
    if secs:
        _set(transport, socket.IPPROTO_TCP, "TCP_USER_TIMEOUT", max(1, round(secs * 1000)))


def probe_when_idle(transport: asyncio.BaseTransport) -> None:
    """Turn on TCP keep-alive, without which a waiting connection never learns that it is dead."""
    _set(transport, socket.SOL_SOCKET, "SO_KEEPALIVE", 1)
    _set(transport, socket.IPPROTO_TCP, "TCP_KEEPIDLE", _IDLE_SECS)
    _set(transport, socket.IPPROTO_TCP, "TCP_KEEPINTVL", _PROBE_SECS)


def _set(transport: asyncio.BaseTransport, level: int, name: str, value: int) -> None:
    if hasattr(socket, name) and (own := transport.get_extra_info("socket")) is not None:
        with contextlib.suppress(OSError):  # it has closed already
            own.setsockopt(level, getattr(socket, name), value)

"""The client that carries every call to an engine. `bench/leg_client.py` shows why it is ours."""

import asyncio
import errno
import socket
import ssl
import time
from collections import defaultdict

from baton_proxy.formats import errors
from baton_proxy.loop.lateness import ends_within
from baton_proxy.upstream.connection import Answer, Connection, LegError
from baton_proxy.upstream.endpoint import Endpoint
from baton_proxy.upstream.sockets import give_up_after, probe_when_idle

_CONNECT_SECS = 5.0
_MAX_IDLE_SECS = 4.0  # vLLM closes an idle connection after 5 s
_VANISHED_SECS = 45.0
# This machine is out of descriptors, memory or ports, which says nothing about the engine.
_OWN_LIMITS = (
    *(errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM),
    *(errno.EADDRNOTAVAIL, errno.EADDRINUSE, errno.EAGAIN),
)


class PooledClient:
    def __init__(self, tls: ssl.SSLContext) -> None:
        self._tls = tls
        self._open: defaultdict[Endpoint, set[Connection]] = defaultdict(set)
        # For each engine, the idle connections, since when and to which host, oldest first.
        self._idle: defaultdict[Endpoint, dict[Connection, tuple[float, str]]] = defaultdict(dict)

    async def post(
        self,
        engine: Endpoint,
        path: str,
        headers: bytes,
        body: bytes,
        method: str = "POST",
        needs_new_connection: bool = False,
    ) -> Answer:
        """Send a request, and wait for the response's head. `headers` lack host and length."""
        head = b"%b %b HTTP/1.1\r\nhost: %b\r\n%bcontent-length: %d\r\n%b\r\n" % (
            method.encode(),
            path.encode(),
            engine.authority,
            engine.rank_line,
            len(body),
            headers,
        )
        kept = None if needs_new_connection else self._take_idle(engine)
        connection = kept or await self._connect(engine, is_kept=not needs_new_connection)
        answer = connection.request(head, body)
        del body  # it may be large, and the answer far off
        try:
            await answer.head()
        except BaseException as error:
            if isinstance(error, LegError):
                # It is not sent again from here, since its ticket may be spent all the same.
                error.is_stale = kept is not None and not answer.parsed_bytes
            answer.close()
            raise
        return answer

    def cut(self, engine: Endpoint, problem: str) -> None:
        """Fail every call that is open on an engine."""
        for connection in list(self._open.get(engine, ())):
            connection.cut(problem)

    def forget(self, engine: Endpoint) -> None:
        """Close all connections to an engine that has left the fleet."""
        self.cut(engine, "it has left the fleet")
        self._open.pop(engine, None)
        self._idle.pop(engine, None)

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.popitem()[0].transport.abort()

    def _take_idle(self, engine: Endpoint) -> Connection | None:
        idle = self._idle[engine]
        while idle:
            connection, (since, host) = idle.popitem()
            # One that was dialled by a name may lead to another server than the engine's address.
            is_fresh = time.monotonic() - since < _MAX_IDLE_SECS and host == engine.host
            if is_fresh and not connection.transport.is_closing():
                return connection
            connection.transport.abort()
        return None

    async def _connect(self, engine: Endpoint, is_kept: bool) -> Connection:
        idle, connections, host = self._idle[engine], self._open[engine], engine.host

        def on_idle(connection: Connection) -> None:
            if is_kept:
                idle[connection] = time.monotonic(), host
            else:  # or callers that never take an idle one would pile them up
                connection.transport.abort()

        def on_lost(connection: Connection) -> None:
            idle.pop(connection, None)
            connections.discard(connection)

        connection = Connection(on_idle, on_lost)
        connecting = asyncio.create_task(
            asyncio.get_running_loop().create_connection(
                lambda: connection,
                engine.host,
                engine.port,
                ssl=self._tls if engine.tls else None,
                server_hostname=engine.server_name if engine.tls else None,
            )
        )
        try:
            await ends_within(connecting, _CONNECT_SECS)
        except asyncio.CancelledError:
            if not connecting.cancel() and connecting.exception() is None:
                connection.transport.abort()
            raise
        if connecting.cancel():
            raise LegError(f"cannot be reached in {_CONNECT_SECS:g} s", sent=False)
        if (error := connecting.exception()) is not None:
            if (own := _local_error(error)) is not None:
                raise errors.unavailable(f"The proxy cannot open a connection: {own.strerror}.")
            raise LegError(f"cannot be reached: {error}", sent=False)
        if not connection.transport.is_closing():
            connections.add(connection)
            probe_when_idle(connection.transport)
            give_up_after(connection.transport, _VANISHED_SECS)
        return connection


def _local_error(error: BaseException) -> OSError | None:
    if isinstance(error, socket.gaierror):  # without a descriptor, no name is found either
        try:
            socket.socket().close()
        except OSError as own:
            return own
    return error if isinstance(error, OSError) and error.errno in _OWN_LIMITS else None

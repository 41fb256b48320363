"""One connection between two replicas, on which each proves the admin key without sending it.

    dialler                              acceptor
    GET /peers, Upgrade: PROTOCOL    ->
                                     <-  101, and its nonce
    its nonce, a proof for each key  ->
                                     <-  a proof of the key that they have in common

All that follows the HTTP heads is frames with a four-byte length. After the proofs each frame is
signed, in order, so whoever passes the proofs along can forge nothing. Over TLS the proofs cover
the TLS session too, which is why the peer's certificate need not be made out to its address.
"""

import asyncio
import hashlib
import hmac
import logging
import secrets
from collections.abc import Callable, Sequence
from typing import cast

from baton_proxy.replicas.messages import PROTOCOL
from baton_proxy.replicas.peers import Peers

logger = logging.getLogger(__name__)

PATH = b"/peers"

_HANDSHAKE_SECS = 2.0
_TAG_BYTES = 16  # of a nonce, a proof and a signature
_MAX_KEYS = 128
_MAX_HANDSHAKE_BYTES, _MAX_BYTES = 4 << 10, 256 << 20  # of a frame, and the second of a backlog
_REFUSALS = {
    b"401": "it has no admin key",
    b"404": "that is no admin address, or one of a release without replicas",
    b"426": "its release cannot be linked with this one",
}


class Link(asyncio.Protocol):
    def __init__(self, peers: Peers, keys: Callable[[], Sequence[bytes]]) -> None:
        self.order, self.peer_id = b"", ""
        self.closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # and why
        self._peers, self._keys = peers, keys
        self._transport: asyncio.Transport | None = None
        self._unread, self._key = bytearray(), b""
        self._nonce = secrets.token_bytes(_TAG_BYTES)
        self._frames_out = self._frames_in = 0
        self._take: Callable[[bytes], None] | None = None  # the next frame; None before the head
        self._parting = "it closed the connection"
        self._deadline = peers.call_later(_HANDSHAKE_SECS, lambda: self.close("it gave no answer"))

    def dial(self, authority: bytes) -> None:
        head = b"GET %b HTTP/1.1\r\nhost: %b\r\nconnection: upgrade\r\nupgrade: %b\r\n\r\n"
        self._write(head % (PATH, authority, PROTOCOL))

    def accept(self, offer: bytes) -> None:
        """Answer a request to upgrade to the protocol `offer`."""
        if offer != PROTOCOL or not self._keys():
            status = b"426 Upgrade Required" if offer != PROTOCOL else b"401 Unauthorized"
            head = b"HTTP/1.1 %b\r\nbaton-replica: %b\r\ncontent-length: 0\r\n\r\n"
            self._write(head % (status, self._peers.me.id.encode()))
            self.close("")
            return
        self._write(b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\n")
        self._write(b"upgrade: %b\r\n\r\n" % PROTOCOL)
        self._write_frame(self._nonce)
        self._take = self._take_proofs

    def check_key(self) -> None:
        if self._key and self._key not in self._keys():
            self.close("the admin key of that link is revoked")

    def write(self, data: bytes) -> None:
        self._frames_out += 1
        self._write_frame(_signature(self._out_key, self._frames_out, data) + data)

    def close(self, problem: str) -> None:
        """Close the link. What has been written still goes out, unless there is a `problem`."""
        if not self.closed.done():
            self.closed.set_result(problem)
            self._deadline.cancel()
            self._peers.closed(self, problem)
        if self._transport is not None:
            (self._transport.abort if problem else self._transport.close)()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.close(self._parting)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        if self._take is None:
            self._take_head()
        while self._take is not None and len(unread) >= 4 and not self.closed.done():
            size = int.from_bytes(unread[:4], "big")
            if size > (_MAX_BYTES if self._key else _MAX_HANDSHAKE_BYTES):
                self.close("it does not speak as a replica does")
            if len(unread) < 4 + size or self.closed.done():
                return
            frame = bytes(unread[4 : 4 + size])
            del unread[: 4 + size]
            self._take(frame)

    def _take_head(self) -> None:
        head, is_whole, rest = bytes(self._unread).partition(b"\r\n\r\n")
        if not is_whole and len(head) < _MAX_HANDSHAKE_BYTES:
            return
        if (status := head[9:12]) == b"101":
            self._unread[:], self._take = rest, self._take_nonce
        else:
            own_id = self._peers.me.id  # one without a key can still tell that it has no peers
            self.peer_id = own_id if own_id.encode() in head else ""
            self.close(_REFUSALS.get(status, "it does not answer as a replica does"))

    def _take_nonce(self, theirs: bytes) -> None:
        self.order, self._parting = self._nonce + theirs, "it has another admin key"
        proofs = [self._secret(key, b"dialler") for key in self._keys()[:_MAX_KEYS]]
        self._write_frame(b"".join([self._nonce, *proofs]))
        self._take = lambda proof: self._open([proof], b"dialler", b"acceptor")

    def _take_proofs(self, frame: bytes) -> None:
        theirs, *proofs = (
            frame[at : at + _TAG_BYTES] for at in range(0, 1 + len(frame), _TAG_BYTES)
        )
        self.order = theirs + self._nonce
        self._open(proofs, b"acceptor", b"dialler")

    def _open(self, proofs: list[bytes], side: bytes, other_side: bytes) -> None:
        for key in self._keys():
            expected = self._secret(key, other_side)
            if any(hmac.compare_digest(expected, proof) for proof in proofs):
                break
        else:
            self.close("it has another admin key")
            return
        if side == b"acceptor":
            self._write_frame(self._secret(key, side))
        self._out_key = self._secret(key, side + b" signs")
        self._in_key = self._secret(key, other_side + b" signs")
        self._key, self._take, self._parting = key, self._take_signed, "it closed the connection"
        self._peers.opened(self)

    def _take_signed(self, frame: bytes) -> None:
        self._frames_in += 1
        signature, data = frame[:_TAG_BYTES], frame[_TAG_BYTES:]
        if not hmac.compare_digest(signature, _signature(self._in_key, self._frames_in, data)):
            self.close("a message was changed on its way")
            return
        if self._frames_in == 1:
            self._deadline.cancel()
        try:
            self._peers.receive(self, data)
        except Exception:  # both sides drop each other's books, and begin anew
            logger.exception("a replica's message could not be used")
            self.close("its message could not be used")

    def _secret(self, key: bytes, use: bytes) -> bytes:
        tls = self._transport and self._transport.get_extra_info("ssl_object")
        session = tls.get_channel_binding() if tls else b""
        return hmac.digest(key, b" ".join([PROTOCOL, use, self.order, session]), "sha256")[
            :_TAG_BYTES
        ]

    def _write_frame(self, frame: bytes) -> None:
        self._write(len(frame).to_bytes(4, "big") + frame)

    def _write(self, data: bytes) -> None:
        if (transport := self._transport) is None or transport.is_closing():
            return
        transport.write(data)
        if transport.get_write_buffer_size() > _MAX_BYTES:
            self._parting = "it does not read"
            transport.abort()


def _signature(key: bytes, number: int, data: bytes) -> bytes:
    salt = number.to_bytes(8, "big")
    return hashlib.blake2b(data, digest_size=_TAG_BYTES, key=key, salt=salt).digest()

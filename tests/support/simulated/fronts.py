"""What a gateway, a sidecar or a broken link does to a stand-in's answers."""

import ctypes
import json
import socket
import struct
import zlib

SO_ATTACH_FILTER = 26
_DROP_ALL = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))  # BPF: return 0


def refuses(status, body=b"denied", kind=b"text/plain"):
    async def behave(seen, reply):
        head = b"HTTP/1.1 %d X\r\ncontent-type: %b\r\nlocation: http://inside/\r\n" % (status, kind)
        await reply.raw(head + b"content-length: %d\r\n\r\n%b" % (len(body), body))

    return behave


def vllm_error(status, message):
    body = {"error": {"message": message, "type": "Error", "param": None, "code": status}}
    return refuses(status, json.dumps(body).encode(), b"application/json")


def vanish(reply):
    """From now on its end of the connection sends nothing, not even an acknowledgement."""
    program = struct.pack("HP", 1, ctypes.addressof(_DROP_ALL))
    reply.socket.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)


def behind_a_front(engine, line_end=b"\n", compresses=False, piece_bytes=1 << 20):
    behave = engine.behave
    engine.behave = lambda seen, reply: behave(
        seen, _Front(reply, line_end, compresses, piece_bytes)
    )


class _Front:
    def __init__(self, reply, line_end, compresses, piece_bytes):
        self._reply, self._line_end, self._piece_bytes = reply, line_end, piece_bytes
        self._zip = zlib.compressobj(wbits=31) if compresses else None
        self.die = reply.die

    async def json(self, body):
        await self.start_stream(b"application/json")
        await self.chunk(json.dumps(body).encode())
        await self.chunk(b"")

    async def start_stream(self, kind=b"text/event-stream"):
        encoding = b"Content-Encoding: GZIP\r\n" if self._zip else b""
        head = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ntransfer-encoding: chunked\r\n%b\r\n"
        await self._reply.raw(head % (kind, encoding))

    async def chunk(self, data):
        sent = data.replace(b"\n", self._line_end)
        if self._zip:
            flush = zlib.Z_SYNC_FLUSH if data else zlib.Z_FINISH
            sent = self._zip.compress(sent) + self._zip.flush(flush)
        for at in range(0, len(sent), self._piece_bytes):
            await self._reply.chunk(sent[at : at + self._piece_bytes])
        if not data:
            await self._reply.chunk(b"")

"""A stand-in engine on a real socket, for faults. Its leases are on the real control server."""

import asyncio
import contextlib
import json
from typing import NamedTuple

import h11

from baton_connector.ledger.leases import Open
from baton_connector.transfer.control import ControlServer
from baton_connector.wire.address import Address
from baton_connector.wire.signing import NO_SECRET
from baton_connector.wire.ticket import Ticket, requested_lease_id, write_ticket

WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


class Seen(NamedTuple):
    path: str
    headers: dict
    raw: bytes

    @property
    def body(self):
        return json.loads(self.raw)


class Reply:
    def __init__(self, reader, writer):
        self._reader, self._writer = reader, writer
        self.socket = writer.get_extra_info("socket")

    async def json(self, body, status=200):
        await self.text(json.dumps(body, separators=(",", ":")), status)

    async def text(self, text, status):
        data = text.encode()
        head = b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        await self.raw(head % (status, len(data)) + data)

    async def start_stream(self):
        head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked"
        await self.raw(head + b"\r\n\r\n")

    async def chunk(self, data):
        await self.raw(b"%x\r\n%b\r\n" % (len(data), data))

    def chunk_at_once(self, data):
        if not self._writer.is_closing():
            self._writer.write(b"%x\r\n%b\r\n" % (len(data), data))

    async def raw(self, data):
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(data)
        await self._writer.drain()

    async def until_caller_leaves(self):
        with contextlib.suppress(ConnectionError):
            await self._reader.read()

    def die(self):
        self._writer.transport.abort()


def event(body):
    return b"data: %b\n\n" % json.dumps(body).encode()


def typed(kind, **fields):
    return b"event: %b\n" % kind.encode() + event({"type": kind, **fields})


def usage(cached):
    details = {"cached_tokens": cached, "created_cache_tokens": cached + 1}
    return {"prompt_tokens": 500, "prompt_tokens_details": details}


class StandIn:
    """Answers as `behave` says, which a test may replace. `seen` lists the legs that it got."""

    def __init__(self, model="model"):
        self.model, self.key, self.health = model, None, 200
        self.seen, self.connections = [], 0
        self.written = 0  # events of streams, where `writes` makes them
        self.probes_for_tokens, self.metrics = 0, None
        self.adapters, self.metrics_secs = set(), 0
        self.token_status = 200  # of the answer to a probe for a token
        self.front, self.core = asyncio.Event(), asyncio.Event()  # clear one to freeze that part
        self.front.set()
        self.core.set()
        self.tls, self.version, self.context = None, "0.30.0", None
        self.root, self.is_sleeping = None, None  # the second is told only in development mode
        self.questions_on_sleep = 0
        self.behave = self.answer
        self.other_routes = None  # returns whether it has answered
        self.control = ControlServer(Address("127.0.0.1", 0), [], NO_SECRET, lease_secs=600)
        self._writers = set()
        self._port = 0

    async def start(self):
        self._server = await asyncio.start_server(
            self._serve, "127.0.0.1", self._port, ssl=self.tls
        )
        self._port = self._server.sockets[0].getsockname()[1]
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self._port}"
        return self

    def kill(self):
        self._server.close()
        self.front.set()
        self.core.set()
        for writer in self._writers:
            writer.transport.abort()

    def stop_as_vllm_does(self):
        """After SIGTERM: the core ends and nobody listens, but open connections stay open."""
        self.core.clear()
        self.health = 503
        self._server.close()

    @property
    def live_leases(self):
        return self.control.take_orders()[1]

    def ticket_for(self, seen):
        lease_id = requested_lease_id(seen.body.get("kv_transfer_params"))
        if lease_id is None or not self.control.open(Open(lease_id, lease_id, "digest", ())):
            return None
        ticket = Ticket("engine", "127.0.0.1", self.control.port, lease_id, 600_000, "digest", {})
        return write_ticket(ticket, NO_SECRET)

    async def answer(self, seen, reply):
        ticket = self.ticket_for(seen)
        counts = usage(cached=128 if ticket else 500)
        if not seen.body.get("stream"):
            choices = [{"text": self.url, "finish_reason": "stop"}]
            await reply.json({"choices": choices, "usage": counts, "kv_transfer_params": ticket})
            return
        await reply.start_stream()
        await reply.chunk(event({"choices": [{"text": self.url, "finish_reason": "stop"}]}))
        await reply.chunk(event({"choices": [], "usage": counts}) + b"data: [DONE]\n\n")
        await reply.chunk(b"")

    def rank_for(self, seen):
        return self if seen.headers.get("x-data-parallel-rank", "0") == "0" else None

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        is_new = True
        try:
            while (seen := await _read_request(reader)) is not None:
                reply = Reply(reader, writer)
                await self.front.wait()
                if self.key and seen.headers.get("authorization") != f"Bearer {self.key}":
                    await reply.json({"error": "Unauthorized"}, 401)
                elif seen.path == "/health":
                    await reply.json(None, self.health)
                elif seen.path == "/v1/models":
                    card = {"id": self.model, "object": "model", "max_model_len": self.context}
                    card |= {"root": self.root} if self.root else {}
                    adapters = [{"id": name, "parent": self.model} for name in self.adapters]
                    await reply.json({"data": [card, *adapters]})
                elif seen.path == "/is_sleeping":
                    self.questions_on_sleep += 1
                    status = 404 if self.is_sleeping is None else 200
                    await reply.json({"is_sleeping": self.is_sleeping}, status)
                elif self.other_routes and await self.other_routes(seen, reply):
                    pass
                elif seen.path.startswith(("/v1/responses/", "/openapi.json")) and not seen.raw:
                    await reply.json({"detail": "Not Found"}, 404)
                elif seen.path == "/version":
                    await reply.json({"version": self.version})
                elif seen.path == "/metrics":
                    await asyncio.sleep(self.metrics_secs)
                    await reply.text(self.metrics or "", 200 if self.metrics else 404)
                elif (rank := self.rank_for(seen)) is None:
                    await reply.json(
                        {"error": {"message": "data_parallel_rank is out of range"}}, 400
                    )
                elif b'"Hi"' in seen.raw and "x-request-id" not in seen.headers:
                    rank.probes_for_tokens += 1
                    await rank.core.wait()
                    await reply.json({"choices": [{"text": "a"}]}, rank.token_status)
                else:
                    rank.seen.append(seen)
                    self.connections += is_new
                    is_new = False
                    await rank.core.wait()
                    await rank.behave(seen, reply)
        except ConnectionError:
            pass
        finally:
            self._writers.discard(writer)
            writer.close()


async def _read_request(reader):
    parser, parts = h11.Connection(h11.SERVER), []
    while True:
        item = parser.next_event()
        if item is h11.NEED_DATA:
            if not (data := await reader.read(1 << 20)):
                return None
            parser.receive_data(data)
        elif isinstance(item, h11.Request):
            path, headers = item.target.decode(), {k.decode(): v.decode() for k, v in item.headers}
        elif isinstance(item, h11.Data):
            parts.append(item.data)
        else:
            return Seen(path, headers, b"".join(parts))

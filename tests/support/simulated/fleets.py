"""Stand-ins at addresses of their own, and what tests of a changing fleet ask of them."""

import asyncio
import contextlib

from tests.support.stand_in import StandIn, event
from tests.support.waiting import eventually, free_port

ADMIN = {"authorization": "Bearer admin"}


class Host(StandIn):
    """Like a container or a pod, it has an address to itself and the same port as the others."""

    def __init__(self, address, port, tls=None):
        super().__init__()
        self.address, self.tls, self._port = address, tls, port
        self.url = f"{'https' if tls else 'http'}://{address}:{port}"

    async def start(self):
        self._server = await asyncio.start_server(
            self._serve, self.address, self._port, ssl=self.tls
        )
        return self

    @property
    def open_connections(self):
        return len(self._writers)


class Hosts(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.port, self._count = free_port(), 0

    async def start(self, count, tls=None):
        """At 127.0.0.1, 127.0.0.2 and so on."""
        hosts = []
        for _ in range(count):
            self._count += 1
            hosts.append(host := await Host(f"127.0.0.{self._count}", self.port, tls).start())
            self.callback(host.control.close)
            self.callback(host.kill)
        return hosts


def serving(running):
    return {engine.url for engine in running.proxy.fleet if engine.takes_requests}


async def until_serving(running, *engines):
    await eventually(lambda: serving(running) == {engine.url for engine in engines})


async def answerers(running, requests=6):
    return {(await running.ask()).json()["choices"][0]["text"] for _ in range(requests)}


@contextlib.asynccontextmanager
async def stream_held_on(running, engine):
    """Keeps a stream open on `engine`, and checks afterwards that it was neither cut nor moved."""
    has_begun, may_end = asyncio.Event(), asyncio.Event()

    async def hold(seen, reply):
        if not seen.body.get("stream"):  # the prefill leg, on an engine of both pools
            await engine.answer(seen, reply)
            return
        engine.behave = engine.answer
        await reply.start_stream()
        await reply.chunk(event({"choices": [{"index": 0, "text": "first"}]}))
        has_begun.set()
        await may_end.wait()
        await reply.chunk(
            event({"choices": [{"index": 0, "text": "last", "finish_reason": "stop"}]})
        )
        await reply.chunk(b"data: [DONE]\n\n")
        await reply.chunk(b"")

    engine.behave = hold
    for _ in range(100):  # until it is that engine's turn
        asking = asyncio.create_task(running.ask(stream=True))
        await eventually(lambda asking=asking: has_begun.is_set() or asking.done())
        if has_begun.is_set():
            break
    assert has_begun.is_set()
    try:
        yield
        assert not asking.done()
    finally:
        may_end.set()
        text = (await asking).text
    assert [text.count(part) for part in ('"first"', '"last"', "[DONE]", "error")] == [1, 1, 1, 0]

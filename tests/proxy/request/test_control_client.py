"""The proxy's client of control ports, against the connector's real server."""

import asyncio
import contextlib

import pytest

from baton_connector.ledger.leases import Open
from baton_connector.transfer.control import ControlServer
from baton_connector.wire import zmtp
from baton_connector.wire.address import Address
from baton_connector.wire.messages import Begun, Fetched, seal
from baton_connector.wire.signing import NO_SECRET
from baton_connector.wire.ticket import new_lease_id
from baton_proxy.upstream import control
from baton_proxy.upstream.control import ControlClient
from tests.support.waiting import eventually, free_port


@pytest.fixture
def engine():
    with contextlib.ExitStack() as stack:

        def start(port=0):
            server = ControlServer(Address("127.0.0.1", port), [], NO_SECRET, lease_secs=600)
            stack.callback(server.close)
            return server, Address("127.0.0.1", server.port)

        yield start


@pytest.fixture
async def client():
    async with contextlib.aclosing(ControlClient()) as client:
        yield client


def lease_on(server):
    lease_id = new_lease_id()
    assert server.open(Open(lease_id, lease_id, "digest", ()))
    return lease_id


async def test_releases_that_are_still_batched_are_sent_when_it_closes(engine):
    (server, address), client = engine(), ControlClient()
    kept, *released = (lease_on(server) for _ in range(200))
    for lease_id in released:
        client.release_soon(address, lease_id)
    await client.aclose()
    await eventually(lambda: server.take_orders()[1] == 1)
    assert not server.open(Open(kept, kept, "digest", ()))


async def test_news_is_asked_for_again_once_a_closed_port_opens(engine, monkeypatch):
    monkeypatch.setattr(control, "_REPEAT_SECS", 0.02)
    address, hint_id = Address("127.0.0.1", free_port()), new_lease_id()
    async with contextlib.aclosing(ControlClient()) as client:
        news = client.subscribe([address], hint_id)
        await client._connections[address].closed
        engine(address.port)[0].tell(Fetched(hint_id, "loaded", 64))
        assert (await news.fetched).num_tokens == 64


async def serve_bytes(stack, pieces):
    """A port that sends each piece apart, and notes when its client has hung up."""
    has_left = asyncio.Event()

    async def talk(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            for piece in pieces:
                writer.write(piece)
                await writer.drain()
                await asyncio.sleep(0)
            await reader.read()
        has_left.set()

    server = await stack.enter_async_context(await asyncio.start_server(talk, "127.0.0.1"))
    return Address(*server.sockets[0].getsockname()), has_left


async def test_news_arrives_however_it_is_split_and_past_what_is_not_understood():
    lease_id, ticket = new_lease_id(), b'{"a": 1}'
    message = seal(Begun(lease_id, ticket))
    unknown, other = zmtp.frame(b"\x01" + bytes(40)), zmtp.frame(seal(Begun(new_lease_id(), b"")))
    short = bytes([0, len(message)]) + message
    data = zmtp.GREETING + zmtp.ready(b"ROUTER") + unknown + other + short
    async with contextlib.AsyncExitStack() as stack:
        address, _ = await serve_bytes(stack, [data[at : at + 1] for at in range(len(data))])
        client = await stack.enter_async_context(contextlib.aclosing(ControlClient()))
        assert await client.subscribe([address], lease_id).begun == ticket


async def test_a_port_that_sends_an_endless_frame_is_hung_up_on(client):
    endless = bytes([zmtp.LONG]) + b"\x7f" * 8
    async with contextlib.AsyncExitStack() as stack:
        address, has_left = await serve_bytes(stack, [zmtp.GREETING, endless, bytes(2 << 20)])
        news = client.subscribe([address], new_lease_id())
        await has_left.wait()
        assert not news.begun.done() and client._connections[address].closed.done()

"""What `baton up` needs of uvicorn, which documents none of it."""

import asyncio
import signal
import socket

import httpx
import pytest
import uvicorn

from baton_deploy.commands.serve import EmbeddedServer, check_started


@pytest.mark.virtual_time
async def test_it_leaves_signals_alone_and_a_second_stop_gives_up_on_a_request():
    has_begun = asyncio.Event()

    async def never_answer(scope, receive, send):
        has_begun.set()
        await asyncio.Event().wait()

    handler = signal.getsignal(signal.SIGTERM)
    server = EmbeddedServer(uvicorn.Config(never_answer, lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        async with httpx.AsyncClient(trust_env=False, timeout=None) as client:
            asking = asyncio.create_task(client.get(url))
            await has_begun.wait()
            assert signal.getsignal(signal.SIGTERM) is handler
            server.hurry_if_stopping()
            server.stop()
            assert not (await asyncio.wait([serving], timeout=0.5))[0]
            server.hurry_if_stopping()
            asking.cancel()  # from Python 3.12 on, a listener waits for its connections
            await asyncio.wait_for(serving, 30)
    check_started(server)

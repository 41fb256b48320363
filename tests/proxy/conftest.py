import asyncio
import contextlib
import json
import socket

import httpx
import pytest

from baton_deploy.commands.serve import Server
from baton_proxy.app import Proxy
from baton_proxy.config.file import load
from baton_proxy.settings import Settings
from tests.support.metrics import Scrape
from tests.support.simulated.replicas import Replicas
from tests.support.stand_in import StandIn
from tests.support.waiting import eventually

DEFAULTS = {"drain_secs": 1, "min_prefill_tokens": 0}  # most tests send a prompt of one word


class Running:
    """A proxy under uvicorn, in front of stand-in engines."""

    def __init__(self, proxy, http, prefills, decodes):
        self.proxy, self.http, self.prefills, self.decodes = proxy, http, prefills, decodes
        self.prefill, self.decode = prefills and prefills[0], decodes and decodes[0]

    async def ask(self, path="/v1/completions", headers=None, **fields):
        return await self.http.post(path, json={"prompt": "Hello", **fields}, headers=headers)

    async def ask_raw(self, **fields):
        """Send a request on a bare socket, which the test can neglect or close."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.http.base_url.port)
        body = json.dumps({"prompt": "Hello", **fields}).encode()
        writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: test\r\n")
        writer.write(b"content-length: %d\r\n\r\n%b" % (len(body), body))
        return reader, writer

    async def admin(self, path, **query):
        """With the key that `baton status` would find."""
        keys = self.proxy.keys
        key = keys.for_admins() or keys.for_own_user().decode() or "none"
        return await self.http.get(path, params=query, headers={"authorization": f"Bearer {key}"})

    async def metrics(self):
        return Scrape((await self.admin("/metrics")).text)

    async def workers(self):
        return {w["url"]: w for w in (await self.admin("/workers")).json()["workers"]}

    async def status(self, **query):
        return (await self.admin("/status", **query)).json()

    async def record(self, response):
        """That of a response, or of an id."""
        name = response if isinstance(response, str) else response.headers["x-request-id"]
        records = self.proxy.status.requests
        return await eventually(lambda: next((r for r in records if r.request_id == name), None))

    def known(self, stand_in):
        """The proxy's own record of an engine."""
        return next(engine for engine in self.proxy.fleet if engine.url == stand_in.url)

    def rank(self, engine):
        """The scheduler's books of an engine."""
        return self.proxy.scheduler.world.ranks[self.known(engine)]

    def writing(self, engine):
        """How many of an engine's streams have had output."""
        return sum(answer.began is not None for answer in self.rank(engine).answers)

    async def settled(self):
        def holds(engine):
            work, rank = engine.work, self.rank(engine)
            books = (rank.prefills, rank.answers, rank.bookings)
            return engine.waits or work.tokens or work.sent_tokens or any(books)

        await eventually(lambda: all(e.is_idle and not holds(e) for e in self.proxy.fleet))


@pytest.fixture
async def serve():
    async with contextlib.AsyncExitStack() as stack:

        async def pool(engines):
            engines = [StandIn() for _ in range(engines)] if isinstance(engines, int) else engines
            for engine in engines:
                stack.callback(engine.control.close)
                stack.callback((await engine.start()).kill)
            return engines

        async def start_engine(engine):
            return (await pool([engine]))[0]

        async def start(prefill=1, decode=1, verify=True, like=None, http=None, both=0, **settings):
            """With `like`, another replica in front of that one's engines.

            `http` replaces the proxy's own protocol with one of uvicorn's.
            """
            prefills = like.prefills if like else await pool(prefill)
            decodes = like.decodes if like else await pool(decode)
            urls = {"prefill": [e.url for e in prefills], "decode": [e.url for e in decodes]}
            urls["engine"] = [e.url for e in await pool(both)]
            given = {**{name: each for name, each in urls.items() if each}, **DEFAULTS, **settings}
            path = given.pop("config", None)
            proxy = Proxy(load(str(path), given) if path else Settings(**given))
            config = proxy.server_config()
            config.http = http or config.http
            server = Server(config)
            listener = socket.create_server(("127.0.0.1", 0))
            base_url = f"{proxy.settings.scheme}://127.0.0.1:{listener.getsockname()[1]}"
            task = asyncio.create_task(server.serve([listener]))

            async def stop():
                server.should_exit = True
                await task

            stack.push_async_callback(stop)
            await eventually(lambda: server.started)
            await eventually(lambda: all(e.problem != "not probed yet" for e in proxy.fleet))
            verify = verify if proxy.settings.ssl_certfile else False  # authorities load slowly
            http = await stack.enter_async_context(
                httpx.AsyncClient(base_url=base_url, timeout=30, trust_env=False, verify=verify)
            )
            running = Running(proxy, http, prefills, decodes)
            running.stop, running.start, running.server = stop, start_engine, server
            stack.push_async_callback(running.settled)  # no test may leave a count off
            return running

        yield start


@pytest.fixture
async def linked(serve):
    """Starts so many replicas, with the arguments of `serve`."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(count, **settings):
            group = Replicas(serve, stack, **settings)
            for _ in range(count):
                await group.add()
            stack.push_async_callback(group.settled)
            return group

        yield start

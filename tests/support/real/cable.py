"""A TCP relay in front of a real engine. It breaks a stream at a chosen event, as a death would."""

import asyncio
import contextlib
import threading


class Cable:
    def __init__(self, engine):
        self.model = engine.model
        self.events_left = None  # set it, and the next stream breaks after that many events
        self._port = engine.http.base_url.port
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", 0)
        )
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()

    def close(self):
        async def stop():
            self._server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _serve(self, from_proxy, to_proxy):
        with contextlib.closing(to_proxy), contextlib.suppress(OSError, asyncio.CancelledError):
            from_engine, to_engine = await asyncio.open_connection("127.0.0.1", self._port)
            await asyncio.gather(
                self._pump(from_proxy, to_engine), self._pump(from_engine, to_proxy)
            )

    async def _pump(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                while self.events_left is not None and b"\n\n" in data:
                    event, end, data = data.partition(b"\n\n")
                    writer.write(event + end)
                    self.events_left -= 1
                    if not self.events_left:
                        self.events_left = None
                        return
                writer.write(data)

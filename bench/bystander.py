"""A stream's longest gap between tokens while one other party does its worst.

Each case has a new `baton serve` with its defaults. The stream gets a token every 10 ms from an
engine of its own, and its gap is given as a ratio to that with no trouble. The stream's two ends
run in their own process, so that making the trouble does not delay them.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import os
import subprocess
import time
from collections.abc import Awaitable, Callable
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path

import aiohttp
import msgspec
import psutil
import uvloop
import zmq

from tests.support.engines import BATON
from tests.support.metrics import Scrape
from tests.support.stand_in import StandIn, event
from tests.support.waiting import eventually, free_port

MIB = 1 << 20
PATH = "/v1/completions"
TOKEN = event({"id": "cmpl-1", "choices": [{"index": 0, "text": " word", "token_ids": [7]}]})
TOOL = b'{"type":"function","function":{"name":"f","description":"%b","parameters":{"a":{}}}},'


class Scene:
    def __init__(self, session: aiohttp.ClientSession, engines: list[StandIn], port: int) -> None:
        self.session, self.engines, self.port = session, engines, port

    async def post(self, body: bytes, path: str = PATH) -> int:
        async with self.session.post(path, data=memoryview(body)) as answer:
            await answer.read()
        return answer.status


def body_of(start: bytes, piece: bytes, end: bytes, mib: int) -> bytes:
    return b'{"model":"busy",' + start + piece * (mib * MIB // len(piece)) + end


def one_body(start: bytes, piece: bytes, end: bytes, mib: int) -> Callable[[Scene], Awaitable[str]]:
    async def case(scene: Scene) -> str:
        return f"status {await scene.post(body_of(start, piece, end, mib), '/v1/chat/completions')}"

    return case


async def nothing(scene: Scene) -> str:
    await asyncio.sleep(3)
    return ""


async def death(scene: Scene) -> str:
    doomed, spare = scene.engines
    spare.health, written = 503, []

    async def write_and_wait(seen, reply):
        await reply.start_stream()
        for _ in range(40):
            await reply.chunk(TOKEN * 100)
            await asyncio.sleep(0.1)
        written.append(seen)
        await reply.until_caller_leaves()

    doomed.behave = write_and_wait
    await asyncio.sleep(5.5)  # until a probe has put the spare engine out
    body = json.dumps({"model": "busy", "prompt": "Hi", "stream": True, "max_tokens": 5000})
    asking = asyncio.gather(*(scene.post(body.encode()) for _ in range(256)))
    await eventually(lambda: len(written) == 256, 120)
    spare.health = 200
    await asyncio.sleep(2)
    doomed.kill()
    await asking
    return "256 streams lost"


async def uploads(scene: Scene) -> str:
    body = body_of(b'"prompt":"', b"word ", b'"}', 60)
    return f"statuses {set(await asyncio.gather(*(scene.post(body) for _ in range(20))))}"


async def unread_output(scene: Scene) -> str:
    for _ in range(1500):
        await asyncio.gather(*(scene.post(b"{") for _ in range(16)))
    async with scene.session.get("/metrics") as page:
        return f"{Scrape(await page.text())('baton_dropped_log_lines_total'):.0f} lines dropped"


async def stopped_reader(scene: Scene) -> str:
    is_dropped = asyncio.Event()

    async def flood(seen, reply):
        try:
            await reply.start_stream()
            while True:
                await reply.chunk(TOKEN * 100)
                await asyncio.sleep(0.001)
        finally:
            is_dropped.set()

    for engine in scene.engines:
        engine.behave = flood
    async with scene.session.post(PATH, json={"model": "busy", "prompt": "Hi", "stream": True}):
        began = time.monotonic()
        await is_dropped.wait()
    return f"dropped after {time.monotonic() - began:.0f} s"


async def equal_blocks(scene: Scene) -> str:
    with zmq.Context() as context, context.socket(zmq.PUB) as socket:
        socket.bind(f"tcp://127.0.0.1:{scene.port + 1}")
        await asyncio.sleep(1)
        for number in range(3000):
            names = list(range(200 * number, 200 * number + 200))
            events = [["BlockStored", [name], None, [7] * 16, 16] for name in names]
            batch = msgspec.msgpack.encode([0.0, [*events, ["BlockRemoved", names]]])
            socket.send_multipart([b"", number.to_bytes(8, "big"), batch])
            await asyncio.sleep(0.002)
    return "600,000 blocks"


TOOLS = (b'"messages":[],"tools":[', TOOL % (b"d" * 2000), b"{}]}")
CASES = {
    "no trouble": nothing,
    "an engine dies with 256 streams of 4,000 tokens": death,
    "8 MiB of tools": one_body(*TOOLS, 8),
    "60 MiB of tools": one_body(*TOOLS, 60),
    "8 MiB of turns": one_body(
        b'"messages":[', b'{"role":"user","content":"%b"},' % (b"a" * 900), b"{}]}", 8
    ),
    "60 MiB of keys": one_body(b"", b'"key":1,', b'"n":1}', 60),
    "60 MiB of NaN and lists": one_body(b'"a":[NaN,', b"[],", b"1]}", 60),
    "twenty 60 MiB uploads": uploads,
    "nobody reads the output": unread_output,
    "a client stops reading": stopped_reader,
    "KV events of equal blocks": equal_blocks,
}


async def stand_by(pipe: Connection) -> None:
    """Send its engine's URL. Then, for each proxy's URL, stream until told, and send the gap."""
    engine = await StandIn("quiet").start()

    async def write(seen, reply):
        await reply.start_stream()
        while True:
            await reply.chunk(TOKEN)
            await asyncio.sleep(0.01)

    engine.behave = write
    pipe.send(engine.url)
    while url := await asyncio.to_thread(pipe.recv):
        body, times = {"model": "quiet", "prompt": "Hi", "stream": True}, []
        async with aiohttp.request("POST", url + PATH, json=body) as answer:
            pipe.send("streaming")
            while not pipe.poll():
                assert await answer.content.readany()
                times.append(time.monotonic())
        pipe.recv()
        pipe.send(max(later - earlier for earlier, later in pairwise(times)))


def run_bystander(pipe: Connection) -> None:
    uvloop.run(stand_by(pipe))


async def measure(
    case: Callable[[Scene], Awaitable[str]], pipe: Connection, quiet_url: str
) -> tuple:
    engines, port = [await StandIn("busy").start() for _ in range(2)], free_port()
    command = [*BATON, "serve", "--port", str(port), "--decode", quiet_url]
    command += [word for engine in engines for word in ("--decode", engine.url)]
    command += ["--kv-event-source", f"{engines[0].url}=127.0.0.1:{port + 1}"] * (
        case is equal_blocks
    )
    output = subprocess.PIPE if case is unread_output else subprocess.DEVNULL
    url, unlimited = f"http://127.0.0.1:{port}", aiohttp.TCPConnector(limit=0)
    with contextlib.ExitStack() as stack:
        proxy = psutil.Popen(command, stdout=output, stderr=output)
        stack.callback(proxy.kill)
        cores = sorted(os.sched_getaffinity(os.getppid()))
        proxy.cpu_affinity(cores[-1:])
        await eventually(lambda: any(each.status == "LISTEN" for each in proxy.net_connections()))
        await asyncio.sleep(1)
        pipe.send(url)
        await asyncio.to_thread(pipe.recv)
        async with aiohttp.ClientSession(url, connector=unlimited) as session:
            note = await case(Scene(session, engines, port))
        pipe.send("stop")
        status = await asyncio.to_thread(Path(f"/proc/{proxy.pid}/status").read_text)
        gap = await asyncio.to_thread(pipe.recv)
    for engine in engines:
        engine.kill()
        engine.control.close()
    return gap, int(status.partition("VmHWM:")[2].split()[0]) >> 10, note


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases with one of these in the name")
    words = parser.parse_args().words
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])  # the proxy has another core
    pipe, far_end = multiprocessing.Pipe()
    multiprocessing.Process(target=run_bystander, args=(far_end,), daemon=True).start()
    quiet_url, usual = pipe.recv(), None
    os.nice(5)
    print(f"{'case':<50}{'gap':>9}{'ratio':>7}{'peak':>10}")
    for name, case in CASES.items():
        if case is nothing or not words or any(word in name for word in words):
            gap, peak, note = uvloop.run(measure(case, pipe, quiet_url))
            usual = usual or gap
            print(
                f"{name:<50}{gap * 1e3:>6.0f} ms{gap / usual:>7.1f}{peak:>6} MiB  {note}",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""No one party stalls the proxy or fills its memory. `bench.bystander` times the same cases."""

import asyncio
import contextlib
import io
import itertools
import json
import logging
import os
import socket
import subprocess
import threading

import httpx
import pytest

from baton_proxy.dialects.table import ROUTES
from baton_proxy.formats import shape
from baton_proxy.formats.body import Body
from baton_proxy.formats.errors import ApiError
from baton_proxy.loop import pacing
from baton_proxy.streams.stream import Stream
from baton_proxy.telemetry import log_handler
from tests.support.engines import BATON
from tests.support.stand_in import event
from tests.support.waiting import eventually, free_port, until

MIB = 1 << 20


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"{%b}" % b",".join(b'"%d":1' % n for n in range(300_000)), "1,024 top-level"),
        (lambda: b'{"a":[%b1]}' % (b"[]," * 4 * MIB), "500,000 strings, lists"),
        (lambda: b'{"a":NaN,"b":[%b1]}' % (b"[]," * 40_000), "not strict JSON"),
        (lambda: b'{"prompt":[%b1]}' % (b"1," * 8 * MIB), "2,500,000 values"),
        (lambda: b'{"n":%b}' % (b"9" * MIB), "1,000 digits"),
    ],
    ids=["keys", "lists", "NaN", "numbers", "digits"],
)
def test_what_no_real_client_sends_is_refused_by_a_stated_limit(make, cause):
    with pytest.raises(ApiError) as refusal:
        Body(make())
    assert (refusal.value.status, cause in refusal.value.body.decode()) == (400, True)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [7] * 1_000_000},
        {"prompt": '{"a":[1,2]},\\"' * 300_000},
        {"prompt": "Hi", "logit_bias": dict.fromkeys(map(str, range(200_000)), 1)},
        {"prompt": "Hi", "tools": [{"type": "function", "function": {"name": "f"}}] * 20_000},
    ],
    ids=["ids", "JSON as text", "a whole vocabulary", "tools"],
)
async def test_the_largest_real_requests_reach_the_engine_as_they_are(serve, fields):
    cluster = await serve()
    assert (await cluster.ask(**fields)).status_code == 200
    assert fields.items() <= cluster.decode.seen[0].body.items()


def test_a_large_body_is_read_in_steps_and_its_many_values_are_never_parsed():
    tools = [{"type": "function", "function": {"name": "f"}}] * shape.FEW_VALUES
    data = json.dumps({"messages": [], "tools": tools}).encode()
    assert sum(1 for _ in Body.in_steps(data)) > len(data) >> 17
    assert not isinstance(Body(data).value("tools"), list)


def test_a_broken_streams_transcript_is_read_in_steps():
    stream = Stream(ROUTES["/v1/completions"], Body(b'{"stream": true}'), True, {})
    for _ in range(4000):
        stream.feed(event({"choices": [{"index": 0, "text": "a"}]}))
    assert sum(1 for _ in stream.catch_up()) >= 40


async def test_long_jobs_leave_every_turn_of_the_loop_to_others_and_take_turns(monkeypatch):
    monkeypatch.setattr(pacing, "_TURN_SECS", 0)
    done = []

    def job(name):
        for _ in range(5):
            yield done.append(name)

    jobs = asyncio.gather(*(pacing.paced(job(name)) for name in "abc"))
    while not jobs.done():
        done.append("turn")
        await asyncio.sleep(0)
    assert all("turn" in pair for pair in itertools.pairwise(done))
    assert set("abc") <= set([name for name in done if name != "turn"][:4])


@pytest.mark.virtual_time
async def test_uploads_wait_for_memory_and_small_requests_do_not(serve):
    cluster = await serve(max_payload_size=2 * MIB, body_memory_size=6 * MIB, read_timeout_secs=3)
    bodies, may_answer = cluster.proxy._services.bodies, asyncio.Event()

    async def hold_large_ones(seen, reply):
        if len(seen.raw) > MIB:
            await may_answer.wait()
        await cluster.decode.answer(seen, reply)

    cluster.decode.behave = hold_large_ones
    asking = asyncio.gather(*(cluster.ask(prompt="a" * (3 * MIB // 2)) for _ in range(12)))
    await eventually(
        lambda: cluster.decode.seen and bodies.waiting + len(cluster.decode.seen) == 12
    )
    await asyncio.sleep(4)  # a client that is made to wait is not too slow
    metrics = await cluster.metrics()
    assert 0 < metrics("baton_body_bytes") <= 6 * MIB
    assert metrics("baton_waiting_uploads") >= 8
    assert (await cluster.ask()).status_code == 200
    may_answer.set()
    assert {answer.status_code for answer in await asking} == {200}
    assert (await cluster.metrics())("baton_body_bytes") == 0


async def test_uploads_that_never_come_hold_no_memory(serve):
    cluster = await serve(max_payload_size=2 * MIB, body_memory_size=0)
    writers = []
    for _ in range(8):
        writers.append((await asyncio.open_connection("127.0.0.1", cluster.http.base_url.port))[1])
        writers[-1].write(b"POST /v1/completions HTTP/1.1\r\ncontent-length: 2000000\r\n\r\n{")
    assert (await cluster.ask(prompt="a" * MIB)).status_code == 200
    for writer in writers:
        writer.close()


@pytest.mark.parametrize("is_reading", [False, True])
async def test_a_client_that_stops_reading_loses_its_slot_and_a_slow_one_does_not(
    serve, is_reading
):
    cluster = await serve(write_timeout_secs=1)

    async def flood(seen, reply):
        await reply.start_stream()
        while True:
            await reply.chunk(event({"choices": [{"text": "a" * 10_000}]}))
            await asyncio.sleep(0)

    cluster.decode.behave = flood
    reader, writer = await cluster.ask_raw(stream=True)
    await eventually(lambda: cluster.decode.seen)
    if is_reading:
        for _ in range(25):
            assert await reader.readexactly(200_000)
            await asyncio.sleep(0.1)
        assert cluster.known(cluster.decode).load == 1
        writer.close()
    await cluster.settled()
    assert (await cluster.metrics())("baton_requests_total", outcome="client_left") == 1
    writer.close()


def test_log_lines_that_nobody_reads_are_dropped_and_counted(monkeypatch):
    monkeypatch.setattr(log_handler, "_MAX_CHARS", 100)
    monkeypatch.setattr(log_handler.BackgroundLogHandler, "dropped_lines", 0)
    is_read, stream = threading.Event(), io.StringIO()
    stream.flush = is_read.wait
    handler = log_handler.BackgroundLogHandler(stream)
    for number in range(100):
        handler.emit(logging.makeLogRecord({"msg": f"line {number:04}"}))
    assert log_handler.BackgroundLogHandler.dropped_lines == 90
    is_read.set()
    until(lambda: stream.getvalue() == "".join(f"line {number:04}\n" for number in range(10)))


def test_a_proxy_whose_output_nobody_reads_serves_on_and_stops():
    port, (unread, output) = free_port(), os.pipe()
    command = [*BATON, "serve", "--port", str(port), "--decode", f"127.0.0.1:{port + 1}"]
    with contextlib.ExitStack() as stack:
        proxy = stack.enter_context(subprocess.Popen(command, stdout=output, stderr=output))
        stack.callback(proxy.kill)
        for end in (unread, output):
            stack.callback(os.close, end)
        with socket.socket() as knock:
            until(lambda: knock.connect_ex(("127.0.0.1", port)) == 0)
        http = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30))
        for _ in range(300):
            answer = http.post("/v1/completions", json={}, headers={"x-request-id": "a" * 250})
            assert answer.status_code == 503
        proxy.terminate()
        proxy.wait(30)

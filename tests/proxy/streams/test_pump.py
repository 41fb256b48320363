"""A token goes from the engine's socket to the client's with no task woken, on every stream."""

import asyncio
import json
from itertools import cycle

import pytest

from baton_proxy.dialects.choices import Choices
from baton_proxy.streams.pump import Pump
from tests.support.answers import events_of, text_of
from tests.support.simulated.writer import DONE, story, writes
from tests.support.stand_in import event

TOKENS = 40


@pytest.fixture
def direct(monkeypatch):
    """The bytes that were written from an engine's callback."""
    written, feed = bytearray(), Pump.feed

    def spy(self, data):
        passed = feed(self, data)
        if asyncio.current_task() is None:
            written.extend(passed)
        return passed

    monkeypatch.setattr(Pump, "feed", spy)
    return written


@pytest.mark.parametrize("headers", [{}, {"origin": "https://page.example"}], ids=str)
async def test_tokens_are_written_from_the_engines_callback(serve, direct, headers):
    cluster = await serve()
    writes(cluster.decode, pause_secs=0.002)
    response = await cluster.ask(stream=True, max_tokens=TOKENS, headers=headers)
    assert text_of(events_of(response.text)) == story(TOKENS)
    assert response.headers.get("access-control-allow-origin") == ("*" if headers else None)
    assert story(25, seed=10) in text_of(events_of(direct.decode()))
    assert (await cluster.metrics())("baton_token_gap_seconds_count") >= 25


@pytest.mark.parametrize(("temperature", "how"), [(0, "replayed"), (1, "continued")])
async def test_so_are_those_of_a_resumed_stream(serve, direct, temperature, how):
    cluster = await serve(decode=2, decode_policy="round_robin")
    writes(cluster.decodes[0], dies_after=3)
    writes(cluster.decodes[1], pause_secs=0.002)
    response = await cluster.ask(stream=True, max_tokens=TOKENS, temperature=temperature)
    assert text_of(events_of(response.text)) == story(TOKENS)
    assert (await cluster.metrics())("baton_stream_resumes_total", how=how) == 1
    assert story(25, seed=10) in text_of(events_of(direct.decode()))


async def test_another_server_gets_the_same_stream_through_asgi(serve, direct):
    cluster = await serve(http="h11")
    writes(cluster.decode, pause_secs=0.002)
    response = await cluster.ask(stream=True, max_tokens=TOKENS)
    assert (text_of(events_of(response.text)), direct) == (story(TOKENS), b"")


def token(text, ids=None, finish=None):
    choice = {"index": 0, "text": text, "finish_reason": finish, "token_ids": ids}
    return b"data: %b\n\n" % json.dumps({"choices": [choice]}, separators=(",", ":")).encode()


@pytest.mark.parametrize("size", [1, 2, 7, 83, 84, 200])
@pytest.mark.parametrize("cuts", ["chunks", "packets"])
async def test_a_stream_is_the_same_wherever_its_bytes_are_cut(serve, cuts, size):
    texts = ["a", '"token_ids":[1]', '"finish_reason":"stop"', "[DONE]", "\n\n", "\r\n0\r\n", "b"]
    ending = [b": ping\n\n", token("", finish="stop"), DONE]
    sent = [*(token(text, [n]) for n, text in enumerate(texts)), *ending]

    async def behave(seen, reply):
        await reply.start_stream()
        if cuts == "chunks":
            data, write = b"".join(sent), reply.chunk
        else:
            data, write = b"".join(b"%x\r\n%b\r\n" % (len(e), e) for e in sent), reply.raw
        for at in range(0, len(data), size):
            await write(data[at : at + size])
            await asyncio.sleep(0)
            await asyncio.sleep(0)
        await reply.chunk(b"")

    cluster = await serve()
    cluster.decode.behave = behave
    response = await cluster.ask(stream=True)
    assert response.content == b"".join([*map(token, texts), *ending])


async def test_chunks_of_any_size_and_spelling_pass_whole(serve):
    """Their sizes cross from two digits to three, and out of the table of size lines."""
    sent = [token("a" * size) for size in (1, *range(160, 200), *range(930, 960), 5000)]
    ending = [token("", finish="stop"), DONE]

    async def behave(seen, reply):
        await reply.start_stream()
        for data, line in zip(sent, cycle([b"%x", b"%X", b"%x", b"0%x", b"%x;a=b"])):
            await reply.raw(line % len(data) + b"\r\n" + data + b"\r\n")
            await asyncio.sleep(0.001)
        await reply.chunk(b"".join(ending))
        await reply.chunk(b"")

    cluster = await serve()
    cluster.decode.behave = behave
    assert (await cluster.ask(stream=True)).content == b"".join(sent + ending)


async def test_a_fault_of_the_proxys_own_in_the_callback_blames_no_engine(serve, monkeypatch):
    def fail(self, event):
        raise ZeroDivisionError

    async def behave(seen, reply):
        await reply.start_stream()
        await reply.chunk(token("a"))
        await has_begun.wait()
        await reply.chunk(event({"choices": [], "usage": {}}))
        await reply.until_caller_leaves()

    cluster, has_begun = await serve(), asyncio.Event()
    cluster.decode.behave = behave
    monkeypatch.setattr(Choices, "classify", fail)
    reader, writer = await cluster.ask_raw(stream=True)
    await reader.readuntil(token("a"))
    has_begun.set()
    await reader.read()
    writer.close()
    metrics = await cluster.metrics()
    assert metrics("baton_requests_total", outcome="server_error") == 1
    assert (metrics("baton_retries_total"), len(cluster.decode.seen)) == (0, 1)

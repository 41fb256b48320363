"""Tokens by team. `tests/cluster/test_teams.py` holds the same counts to a plain engine's."""

import asyncio

import pytest

from tests.support.answers import events_of
from tests.support.simulated.writer import DONE, writes
from tests.support.stand_in import WITH_USAGE, event
from tests.support.waiting import eventually

USAGE = {"prompt_tokens": 5, "completion_tokens": 3}


async def tokens(cluster):
    metrics, labels = await cluster.metrics(), {"team": "default", "model": "model"}
    return [metrics("baton_tokens_total", **labels, kind=k) for k in ("prompt", "cached", "output")]


def says(engine, *events):
    async def behave(seen, reply):
        await reply.start_stream()
        await reply.chunk(b"".join(map(event, events)) + DONE)
        await reply.chunk(b"")

    engine.behave = behave


def ending(index=0, **fields):
    return {"choices": [{"index": index, "text": "a", "finish_reason": "stop"}], **fields}


@pytest.mark.parametrize("options", [None, {}, {"include_usage": False}, {"include_usage": True}])
@pytest.mark.parametrize("temperature", [0, 1], ids=["replayed", "continued"])
async def test_a_resumed_stream_is_counted_once_whether_it_asks_or_not(serve, options, temperature):
    cluster = await serve(0, 2, decode_policy="round_robin")
    writes(cluster.decodes[0], dies_after=3)
    writes(cluster.decodes[1], group=2)
    fields = {"stream_options": options, "temperature": temperature, "max_tokens": 8}
    response = await cluster.ask(stream=True, **fields)
    assert ("usage" in response.text) == bool(options and options["include_usage"])
    assert not (await cluster.record(response)).estimated
    assert await tokens(cluster) == [2, 0, 8]


async def test_the_fingerprint_is_where_it_would_be_without_the_usage(serve):
    cluster = await serve(0, 1)
    says(cluster.decode, ending(), {"choices": [], "usage": USAGE, "system_fingerprint": "fp"})
    events = events_of((await cluster.ask(stream=True)).text)
    assert events == [ending(system_fingerprint="fp"), "[DONE]"]


async def test_an_engine_that_forces_usage_on_its_clients_still_does(serve):
    cluster, sent = await serve(0, 1), [ending(usage=USAGE), {"choices": [], "usage": USAGE}]
    says(cluster.decode, *sent)
    assert events_of((await cluster.ask(stream=True)).text) == [*sent, "[DONE]"]
    assert await tokens(cluster) == [5, 0, 3]


@pytest.mark.parametrize("options", ["yes", {"continuous_usage_stats": "often"}])
async def test_options_that_are_wrong_reach_the_engine(serve, options):
    cluster = await serve(0, 1)
    await cluster.ask(stream=True, stream_options=options)
    assert cluster.decode.seen[0].body["stream_options"] == options


async def test_a_stream_whose_client_left_is_estimated(serve):
    cluster = await serve()

    async def write_some(seen, reply):
        await reply.start_stream()
        for count in (1, 1, 1, 4):
            await reply.chunk(event({"choices": [{"text": "word"}]}) * count)
            await asyncio.sleep(0.01)
        await reply.until_caller_leaves()

    cluster.decode.behave = write_some
    reader, writer = await cluster.ask_raw(**WITH_USAGE, request_id="left")
    for _ in range(7):
        await reader.readuntil(b"word")
    writer.close()
    assert (await cluster.record("left")).estimated
    assert await tokens(cluster) == [500, 128, 7]


@pytest.mark.virtual_time
async def test_an_unstreamed_answer_whose_client_left_costs_what_was_likely_decoded(serve):
    cluster = await serve(0, 1)
    cluster.decode.behave = lambda seen, reply: reply.until_caller_leaves()
    _, writer = await cluster.ask_raw(prompt=[7] * 40, max_tokens=5, request_id="left")
    await eventually(lambda: cluster.decode.seen)
    await asyncio.sleep(0.3)
    writer.close()
    assert (await cluster.record("left")).estimated
    assert await tokens(cluster) == [40, 0, 5]


async def test_an_error_costs_nothing_and_a_model_that_a_client_made_up_is_no_label(serve):
    cluster = await serve(0, 1)
    await cluster.ask(model="made up")  # which a stand-in serves
    cluster.decode.behave = lambda seen, reply: reply.json({"error": {"message": "no"}}, 400)
    await cluster.ask()
    assert await tokens(cluster) == [500, 500, 0]
    assert "made up" not in (await cluster.http.get("/metrics")).text

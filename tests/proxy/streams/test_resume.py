"""A stream survives its decode engine. `tests/cluster/test_resume.py` has real engines' streams."""

import asyncio
import base64
import json
import random
import tracemalloc

import pytest

from baton_proxy.dialects.table import ROUTES
from baton_proxy.formats.body import Body
from baton_proxy.formats.errors import engine_lost
from baton_proxy.streams.stream import Stream
from baton_proxy.streams.transcript import Transcript
from tests.support.answers import (
    CHAT,
    MESSAGES,
    RESPONSES,
    SPLIT_ROUTES,
    events_of,
    fold,
    request_for,
    text_of,
)
from tests.support.simulated.writer import DONE, story, writes
from tests.support.stand_in import WITH_USAGE, StandIn, event, typed
from tests.support.waiting import eventually

GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 1}


async def broken(serve, fields, first, second=(), **settings):
    """The events of a stream whose first engine does as `first` says."""
    cluster = await serve(decode=2, decode_policy="round_robin", **settings)
    writes(cluster.decodes[0], **first)
    writes(cluster.decodes[1], **dict(second))
    response = await cluster.ask(**WITH_USAGE, **{"max_tokens": 8, **fields})
    return cluster, events_of(response.text)


def assert_whole(events, text, count=8):
    assert text_of(events) == text
    folded = fold(events)
    (choice,) = folded["choices"].values()
    assert (choice["finish_reason"], choice["token_ids"]) == ("length", None)
    assert choice["prompt_token_ids"] is None
    assert len(choice["logprobs"]["token_logprobs"]) == count
    usage, done = folded["others"]
    assert (usage["usage"], done) == ({"prompt_tokens": 2, "completion_tokens": count}, "[DONE]")


@pytest.mark.parametrize(("fields", "how"), [(GREEDY, "replayed"), (SAMPLED, "continued")])
@pytest.mark.parametrize("dies_after", [1, 4, 8, 9])
async def test_a_stream_is_whole_wherever_it_breaks(serve, fields, how, dies_after):
    cluster, events = await broken(serve, fields, {"dies_after": dies_after}, {"group": 3})
    assert_whole(events, story(8))
    metrics = await cluster.metrics()
    assert metrics("baton_stream_resumes_total", how=how) == 1
    assert metrics("baton_requests_total", outcome="ok") == 1
    assert len(cluster.prefill.seen) == 2


async def test_a_long_stream_is_resumed_from_its_packed_transcript(serve):
    _, events = await broken(serve, {"max_tokens": 900}, {"dies_after": 800})
    assert_whole(events, story(900), count=900)


async def test_a_replay_that_diverges_is_continued_from_what_was_sent(serve):
    cluster = await serve(decode=2, decode_policy="round_robin")
    writes(cluster.decodes[0], dies_after=3)
    writes(cluster.decodes[1], seed=50)
    cluster.decodes[0].token_status = 500  # so that it stays out
    response = await cluster.ask(**WITH_USAGE, max_tokens=8, seed=1, min_tokens=5)
    _, asked = (seen.body for seen in cluster.decodes[1].seen)
    assert asked["prompt"] == [7, 8, 102, 103, 104]
    assert (asked["max_tokens"], asked["min_tokens"]) == (5, 2)
    assert_whole(events_of(response.text), story(3) + story(5, seed=53))


@pytest.mark.parametrize(
    "ending",
    [
        DONE,
        event({"error": {"message": "EngineCore encountered an issue", "code": 500}}) + DONE,
        event({"choices": [{"index": 0, "text": "", "finish_reason": "abort"}]}) + DONE,
        b'data: {"choi',
    ],
    ids=["no finish", "error", "abort", "half an event"],
)
async def test_a_stream_that_ends_badly_is_resumed_too(serve, ending):
    _, events = await broken(serve, GREEDY, {"dies_after": 3, "dies_with": ending})
    assert_whole(events, story(8))


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"stop": ["x"]}, {}),
        ({"presence_penalty": 0.5}, {}),
        ({"response_format": {"type": "json_object"}}, {}),
        ({"tools": [{"type": "function"}]}, {}),
        ({"messages": [{"content": [{"type": "image_url"}]}]}, {}),
        ({**GREEDY, "stop": "x"}, {}),  # its replay diverges
        (GREEDY, {"no_stream_resume": True}),
    ],
    ids=str,
)
async def test_what_cannot_go_on_ends_in_an_error_event(serve, fields, settings):
    _, events = await broken(serve, fields, {"dies_after": 3}, {"seed": 50}, **settings)
    assert text_of(events) == story(3)
    assert (events[-2]["error"]["code"], events[-1]) == (502, "[DONE]")


async def test_a_stream_that_passes_through_has_no_clean_end_without_a_finish(serve):
    cluster = await serve()
    writes(cluster.decode, dies_after=3, dies_with=DONE)
    events = events_of((await cluster.ask("/invocations", stream=True)).text)
    assert (text_of(events), events[-2]["error"]["code"]) == (story(3), 502)


async def test_a_second_death_ends_the_stream(serve):
    cluster, events = await broken(serve, GREEDY, {"dies_after": 2}, {"dies_after": 5})
    assert text_of(events) == story(5)
    assert "Two engines failed" in events[-2]["error"]["message"]
    assert len(cluster.prefill.seen) == 2


async def test_an_error_event_for_the_clients_own_mistake_passes_as_it_is(serve):
    error = event({"error": {"message": "no such token", "code": 400}})
    cluster, events = await broken(serve, GREEDY, {"dies_after": 0, "dies_with": error + DONE})
    assert events == events_of((error + DONE).decode())
    assert cluster.decodes[1].seen == []


async def test_token_ids_stay_when_the_client_asked_for_them(serve):
    _, events = await broken(serve, {"return_token_ids": True}, {"dies_after": 3})
    (choice,) = fold(events)["choices"].values()
    assert (choice["prompt_token_ids"], choice["token_ids"]) == ([7, 8], list(range(102, 110)))


async def test_a_quiet_stream_gets_comments_and_then_even_a_refusal_as_an_event(serve):
    cluster = await serve(keep_alive_secs=0.05)
    cluster.prefill.core.clear()
    cluster.decode.behave = lambda seen, reply: reply.json({"error": {"message": "too long"}}, 400)
    async with cluster.http.stream("POST", MESSAGES, json={"stream": True}) as response:
        lines = response.aiter_lines()
        assert [await anext(lines) for _ in range(4)] == [": keep-alive", ""] * 2
        cluster.prefill.core.set()
        rest = "".join([f"{line}\n" async for line in lines])
    assert events_of(rest) == [{"type": "error", "error": {"message": "too long"}}]


@pytest.mark.parametrize(("limit", "status"), [(40, 200), (41, 400)])
@pytest.mark.parametrize("path", SPLIT_ROUTES)
async def test_no_comment_takes_the_status_from_a_request_that_overflows_the_context(
    serve, path, limit, status
):
    engine, error = StandIn(), {"error": {"message": "too long"}}
    engine.context = 100

    async def count_or_refuse(seen, reply):
        count = {"count": 60, "input_tokens": 60}
        await (reply.json(count) if "token" in seen.path else reply.json(error, 400))

    engine.behave = count_or_refuse
    cluster = await serve(decode=[engine], keep_alive_secs=0.01)
    cluster.prefill.core.clear()
    body = request_for(path, "model", "Hello", limit=limit, stream=True)
    request = cluster.http.build_request("POST", path, json=body)
    asking = asyncio.create_task(cluster.http.send(request, stream=True))
    await eventually(lambda: engine.seen)
    await asyncio.wait([asking], timeout=None if status == 200 else 0.1)
    cluster.prefill.core.set()
    response = await asking
    assert (response.status_code, b"too long" in await response.aread()) == (status, True)


async def test_an_answer_that_is_not_streamed_gets_no_comment(serve):
    cluster = await serve(keep_alive_secs=0.01)
    cluster.decode.core.clear()
    asyncio.get_running_loop().call_later(0.2, cluster.decode.core.set)
    assert (await cluster.ask()).json()["choices"]


# Joins that a small real model cannot be made to show.


def new_stream(path, **fields):
    return Stream(ROUTES[path], Body(json.dumps({"stream": True, **fields}).encode()), True, {})


def run_leg(stream, *events):
    stream.begin_leg(None, True, "", False)
    return b"".join(stream.feed(data) for data in events).decode()


def test_a_replayed_tool_call_keeps_its_first_id_and_its_arguments_whole():
    def call(finish=None, **fields):
        delta = {"tool_calls": [{"index": 0, **fields}]}
        return event(
            {"id": "a", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
        )

    stream = new_stream(CHAT, temperature=0, tools=[{"type": "function"}])
    sent = run_leg(
        stream, call(id="first", function={"name": "f"}), call(function={"arguments": '{"a'})
    )
    assert stream.replay(True)
    again = call(id="second", function={"name": "f", "arguments": '{"a":'})
    sent += run_leg(stream, again, call("tool_calls", function={"arguments": "1}"}), DONE)
    assert fold(events_of(sent))["choices"][0]["delta"]["tool_calls"] == [
        {"index": 0, "id": "first", "function": {"name": "f", "arguments": '{"a":1}'}}
    ]


def test_a_replay_keeps_what_only_python_calls_json():
    stream, first = new_stream(CHAT, temperature=0), {"delta": {"content": "a"}}
    odd = {"delta": {"content": "b"}, "logprobs": {"content": [["\ud800", float("-inf")]]}}
    run_leg(stream, event({"choices": [first]}))
    assert stream.replay(True)
    sent = run_leg(stream, event({"choices": [first]}), event({"choices": [odd]}))
    assert events_of(sent) == [{"choices": [odd]}]


def test_a_replay_that_ends_early_has_diverged():
    stream = new_stream(CHAT, temperature=0)
    run_leg(stream, event({"choices": [{"delta": {"content": "ab"}}]}))
    assert stream.replay(True)
    ending = event({"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]})
    assert run_leg(stream, ending + DONE) == ""
    assert (stream.is_over, stream.replay(True)) == (False, False)


@pytest.mark.parametrize(("field", "ids"), [("content", [1]), ("reasoning", None)])
def test_a_continuation_leaves_out_half_a_character_and_refuses_a_parsers_state(field, ids):
    stream = new_stream(CHAT)
    steps = [({field: "a"}, [1]), ({"content": ""}, [2])]
    choices = [{"delta": delta, "token_ids": tokens} for delta, tokens in steps]
    run_leg(stream, *(event({"choices": [c], "prompt_token_ids": [9]}) for c in choices))
    emitted = stream.emitted()
    assert (emitted and emitted.token_ids) == ids


def test_a_message_whose_continuation_ends_at_once_still_closes_its_block():
    stream, start = new_stream(MESSAGES, max_tokens=9), typed("message_start", message={})
    block = typed("content_block_start", index=0, content_block={"type": "text"})
    sent = run_leg(stream, start, block, typed("content_block_delta", index=0, delta={"text": "a"}))
    assert stream.emitted().text == "a"
    stream.carry_on([1])
    usage = {"input_tokens": 3, "output_tokens": 1}
    ending = typed("message_delta", delta={"stop_reason": "end_turn"}, usage=usage)
    *_, stop, delta, _ = events_of(sent + run_leg(stream, start, ending, typed("message_stop")))
    assert stop == {"type": "content_block_stop", "index": 0}
    assert delta["usage"] == {"input_tokens": 2, "output_tokens": 2}


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_response_ends_in_order_when_its_continuation_is_empty_or_fails(goes_on):
    stream, place = new_stream(RESPONSES), {"output_index": 0, "item_id": "m", "content_index": 0}
    sent = run_leg(
        stream,
        typed("response.created", response={"id": "first"}, sequence_number=0),
        typed(
            "response.output_item.added",
            item={"id": "m", "type": "message"},
            output_index=0,
            sequence_number=1,
        ),
        typed("response.output_text.delta", delta="a", **place, sequence_number=2),
    )
    if goes_on:
        assert stream.emitted().text == "a"
        stream.carry_on([1])
        sent += run_leg(
            stream, typed("response.completed", response={"id": "second", "output": []})
        )
    else:
        sent += stream.ending_for(engine_lost()).decode()
    last = fold(events_of(sent))["others"][-1]
    if goes_on:
        assert last["response"]["output"][0]["content"][0]["text"] == "a"
    else:
        assert (last["type"], last["error"]["code"]) == ("error", 502)


def test_a_transcript_gives_up_rather_than_grow_without_bound():
    transcript, chance = Transcript(), random.Random(0)
    for _ in range(100):
        transcript.add(b"data: %b\n\n" % base64.b64encode(chance.randbytes(50_000)))
    assert (transcript.is_whole, list(transcript.take())) == (False, [])


def test_many_transcripts_are_packed_sooner_and_lose_nothing():
    events = [event({"choices": [{"text": f"{n:200}"}]}) for n in range(100)]

    def bytes_held(num_streams):
        transcripts = [Transcript() for _ in range(num_streams)]
        tracemalloc.start()
        for each in events:
            transcripts[0].add(bytes(bytearray(each)))  # a copy, which it alone holds
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert list(transcripts[0].take()) == events
        return size

    assert bytes_held(5000) < 10_000 < 20_000 < bytes_held(1)

"""A stream that goes on elsewhere is planned as the prompt that it has become."""

import asyncio
import functools
import gc

import pytest

from baton_proxy.formats.body import Body
from baton_proxy.formats.usage import CacheCounts, correct_usage, read_usage
from baton_proxy.routing.policies import round_robin
from tests.support.answers import events_of, text_of
from tests.support.simulated.early import EarlyPrefill, GatedDecode
from tests.support.simulated.writer import story, writes
from tests.support.stand_in import Reply, typed
from tests.support.waiting import eventually


@pytest.mark.parametrize(("sent", "unsplit"), [(10, "short_prompt"), (300, None)])
async def test_a_short_prompt_with_a_long_answer_is_split_when_it_is_resumed(
    serve, monkeypatch, sent, unsplit
):
    demands, choose = [], round_robin.Policy.choose
    monkeypatch.setattr(
        round_robin.Policy, "choose", lambda *given: demands.append(given[2]) or choose(*given)
    )
    cluster = await serve(decode=2, decode_policy="round_robin", min_prefill_tokens=64)
    writes(cluster.decodes[0], dies_after=sent)
    writes(cluster.decodes[1])
    response = await cluster.ask(stream=True, max_tokens=320)
    assert text_of(events_of(response.text)) == story(320)
    record = await cluster.record(response)
    assert (record.resumed, record.unsplit) == ("continued", unsplit)
    assert [len(seen.body["prompt"]) for seen in cluster.prefill.seen] == [2 + sent] * (not unsplit)
    first, last = demands
    assert (last.tokens - first.tokens, last.answer_tokens) == (sent, 320 - sent)


@pytest.mark.parametrize("carried", [0, 30])
@pytest.mark.parametrize("counts", [None, CacheCounts(), CacheCounts(64, 16), CacheCounts(96, 4)])
@pytest.mark.parametrize(
    "make",
    [
        lambda: {"prompt_tokens": 100, "completion_tokens": 5},
        lambda: {
            "prompt_tokens": 100,
            "completion_tokens": 5,
            "prompt_tokens_details": {"cached_tokens": 99},
        },
        lambda: {
            "input_tokens": 100,
            "output_tokens": 5,
            "input_tokens_details": {"cached_tokens": 99},
        },
        lambda: {
            "input_tokens": 1,
            "output_tokens": 5,
            "cache_read_input_tokens": 90,
            "cache_creation_input_tokens": 9,
        },
    ],
)
def test_a_team_is_charged_what_its_client_is_told(make, counts, carried):
    correct_usage(told := make(), counts, carried)
    assert read_usage(make()).corrected(counts, carried) == read_usage(told)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("overlaps", [True, False])
async def test_a_request_that_was_served_is_freed_without_the_collector(serve, overlaps, stream):
    prefill, decode = EarlyPrefill(overlaps), GatedDecode()
    decode.behave = lambda *given: prefill.gate.set() or decode.answer(*given)
    if not overlaps:
        prefill.gate.set()
    cluster = await serve([prefill], [decode])
    gc.collect()
    gc.disable()
    try:
        record = await cluster.record(await cluster.ask(user="served", stream=stream))
        await eventually(lambda: not cluster.proxy.drain.requests)
        await cluster.http.get("/health")
        bodies = [each for each in gc.get_objects() if type(each) is Body]
    finally:
        gc.enable()
    assert (record.outcome, record.overlap_secs is not None) == ("ok", overlaps)
    assert [body.value("user") for body in bodies].count("served") == 0


async def test_a_client_that_leaves_a_resumed_stream_pays_once_for_each_token(serve):
    cluster = await serve(decode=2, decode_policy="round_robin", min_prefill_tokens=64)
    first, second = cluster.decodes

    def count_prompt(seen, reply):
        usage = {"prompt_tokens": len(seen.body["prompt"]), "completion_tokens": 1}
        return reply.json({"usage": usage, "kv_transfer_params": cluster.prefill.ticket_for(seen)})

    cluster.prefill.behave = count_prompt
    writes(first, dies_after=300)
    writes(second, pause_secs=0.05)
    asking = asyncio.create_task(cluster.ask(stream=True, max_tokens=9000))
    await eventually(lambda: cluster.writing(second))
    asking.cancel()
    (record,) = await eventually(lambda: cluster.proxy.status.requests)
    assert (record.outcome, len(cluster.prefill.seen)) == ("client_left", 1)
    assert record.prompt_tokens <= 2 and record.output_tokens > 300


class Scripted:
    """Decode engines whose streams are given in turn. The first dies once it has sent its own."""

    def __init__(self, cluster, first, *others):
        self.tokenized, self._first, self._others = 0, first, list(others)
        for engine in cluster.decodes:
            engine.behave = functools.partial(self._behave, engine)

    async def _behave(self, engine, seen, reply):
        if seen.path == "/tokenize":
            self.tokenized += 1
            await reply.json({"tokens": [1, 2]})
        elif not seen.body.get("stream"):
            await reply.json({}, 500)  # so nothing is learnt from a trial of the ids
        elif first := self._first:
            self._first = None
            await reply.start_stream()
            await reply.chunk(first)
            await reply.chunk(b"")
            engine.kill()
        else:
            await self._others.pop(0)(reply)


def streams(*pieces):
    async def send(reply):
        await reply.start_stream()
        for piece in pieces:
            await (piece.wait() if isinstance(piece, asyncio.Event) else reply.chunk(piece))
        await reply.chunk(b"")

    return send


async def test_a_continuation_that_an_engine_refuses_is_not_tokenised_again(serve):
    def message(prompt_tokens, text):
        return (
            typed("message_start", message={"usage": {"input_tokens": prompt_tokens}})
            + typed("content_block_start", index=0, content_block={"type": "text"})
            + typed("content_block_delta", index=0, delta={"text": text})
        )

    cluster = await serve(0, 3, decode_policy="round_robin")
    ending = typed("message_delta", delta={"stop_reason": "end_turn"}) + typed("message_stop")
    busy = functools.partial(Reply.json, body={"error": {"code": 503}}, status=503)
    script = Scripted(cluster, message(2, "a"), busy, streams(message(4, "b") + ending))
    turns = [{"role": "user", "content": "x"}]
    response = await cluster.ask("/v1/messages", messages=turns, max_tokens=50, stream=True)
    assert (await cluster.record(response)).resumed == "continued"
    assert script.tokenized == 2  # the prompt, and the answer so far


async def test_an_engine_is_seen_to_work_on_a_continuation_that_is_proven_only_at_its_end(serve):
    cluster, may_end = await serve(1, 2, decode_policy="round_robin"), asyncio.Event()
    start = (
        typed("response.created", response={"id": "r"})
        + typed("response.output_item.added", output_index=0, item={"type": "message", "id": "i"})
        + typed("response.output_text.delta", output_index=0, content_index=0, delta="a")
    )
    ending = typed("response.completed", response={"output": [], "usage": {"input_tokens": 4}})
    Scripted(cluster, start, streams(start, may_end, ending))
    asking = asyncio.create_task(cluster.ask("/v1/responses", input="x", stream=True))
    waits = cluster.known(cluster.decodes[1]).waits
    await eventually(lambda: any(wait.is_running for wait in waits.values()))
    assert not cluster.known(cluster.prefill).leases
    may_end.set()
    assert (await cluster.record(await asking)).resumed == "continued"


async def test_a_request_that_its_route_refuses_is_logged_under_its_own_id(serve):
    cluster = await serve()
    await cluster.ask("/v1/responses", request_id="mine", priority=3, previous_response_id="a")
    record = await cluster.record("mine")
    assert (record.status, record.priority) == (404, 3)

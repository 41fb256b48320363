"""Resuming on engines that ignore seeds, or that ignore the ids which a stream goes on from."""

import pytest

from tests.support.answers import CHAT, MESSAGES, RESPONSES, events_of, request_for, text_of
from tests.support.simulated.reporting import Reporting
from tests.support.simulated.writer import PROMPT_IDS, story, writes
from tests.support.stand_in import typed
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual_time

SEEDED = {"temperature": 1, "seed": 7, "max_tokens": 8, "stream": True}


async def resumes(cluster):
    metrics, ways = await cluster.metrics(), ("replayed", "continued", "failed")
    counts = {how: metrics("baton_stream_resumes_total", how=how) for how in ways}
    return {how: count for how, count in counts.items() if count}


async def with_seeds(serve, *honoured):
    engines = [Reporting(weights="same") for _ in honoured]
    for engine, honours_seeds in zip(engines, honoured, strict=True):
        engine.abilities = {"honours_seeds": honours_seeds}
        engine.kernel = {"kernel": "rbln-vllm0.30"}
        writes(engine)
    writes(engines[0], dies_after=3)
    cluster = await serve(decode=engines, decode_policy="round_robin")
    await eventually(lambda: all(cluster.known(engine).work.report for engine in engines))
    engines[0].health = 503  # so that it stays out once it has died
    return cluster


@pytest.mark.parametrize(
    ("honoured", "how"),
    [
        ((True, True), "replayed"),
        ((False, False), "continued"),
        ((False, True), "continued"),
        ((True, False), "continued"),
        ((True, False, False, True), "replayed"),
    ],
    ids=str,
)
async def test_a_seeded_stream_is_replayed_only_where_seeds_hold(serve, honoured, how):
    cluster = await with_seeds(serve, *honoured)
    assert text_of(events_of((await cluster.ask(**SEEDED)).text)) == story(8)
    assert await resumes(cluster) == {how: 1}
    assert len(cluster.decodes[-1].seen) == 1


async def test_a_greedy_stream_is_replayed_whatever_becomes_of_seeds(serve):
    cluster = await with_seeds(serve, False, False)
    assert text_of(events_of((await cluster.ask(**SEEDED | {"temperature": 0})).text)) == story(8)
    assert await resumes(cluster) == {"replayed": 1}


def writes_typed(engine, dies_after=None, takes_ids=True, counts_trials=True):
    """Like `writes`, on the two routes whose events have no token ids."""

    async def behave(seen, reply):
        body = seen.body
        if seen.path == "/tokenize":
            ids = PROMPT_IDS if "messages" in body else list(map(int, body["prompt"].split()))
            await reply.json({"tokens": ids})
            return
        given = body.get("kv_transfer_params", {}).get("prompt_token_ids")
        count = len(given if given and takes_ids else PROMPT_IDS)
        if not body["stream"]:
            await reply.json({"usage": {"input_tokens": count} if counts_trials else None})
            return
        limit = body.get("max_output_tokens") or body["max_tokens"]
        texts = [f" {100 + count + step}" for step in range(limit)]
        await reply.start_stream()
        for data in EVENTS[seen.path](texts, count)[: dies_after and 2 + dies_after]:
            await reply.chunk(data)
        await reply.chunk(b"")

    engine.behave = behave


def message(texts, count):
    usage = {"input_tokens": count, "output_tokens": len(texts)}
    return [
        typed("message_start", message={"usage": {"input_tokens": count}}),
        typed("content_block_start", index=0, content_block={"type": "text"}),
        *(typed("content_block_delta", index=0, delta={"text": text}) for text in texts),
        typed("content_block_stop", index=0),
        typed("message_delta", delta={"stop_reason": "max_tokens"}, usage=usage),
        typed("message_stop"),
    ]


def response(texts, count):
    place = {"output_index": 0, "content_index": 0}
    return [
        typed("response.created", response={"id": "r", "usage": None}),
        typed("response.output_item.added", item={"id": "m", "type": "message"}, output_index=0),
        *(typed("response.output_text.delta", delta=text, **place) for text in texts),
        typed("response.completed", response={"id": "r", "usage": {"input_tokens": count}}),
    ]


EVENTS = {MESSAGES: message, RESPONSES: response}


@pytest.mark.parametrize("takers", [[True], [False], [False, False, False, True]], ids=str)
@pytest.mark.parametrize(
    ("path", "options"),
    [(CHAT, {}), (MESSAGES, {}), (RESPONSES, {}), (RESPONSES, {"counts_trials": False})],
    ids=str,
)
async def test_no_answer_begins_again_whichever_engines_ignore_ids(serve, path, options, takers):
    cluster = await serve(decode=1 + len(takers), decode_policy="round_robin")
    write = writes if path == CHAT else writes_typed
    write(cluster.decodes[0], dies_after=3)
    cluster.decodes[0].token_status = 500  # so that it stays out
    for engine, takes_ids in zip(cluster.decodes[1:], takers, strict=True):
        write(engine, takes_ids=takes_ids, **options)
    body = request_for(path, "model", "Hello", limit=8, stream=True) | {"temperature": 1}
    answer = await cluster.ask(path, **body)
    assert text_of(events_of(answer.text)) == story(8 if any(takers) else 3)
    assert ('"error"' in answer.text) != any(takers)
    assert await resumes(cluster) == {"continued" if any(takers) else "failed": 1}


async def test_a_continuation_does_not_ask_for_the_text_of_its_prompt(serve):
    cluster = await serve(decode=2, decode_policy="round_robin")
    writes(cluster.decodes[0], dies_after=3)
    writes(cluster.decodes[1])
    answer = await cluster.ask(CHAT, stream=True, max_tokens=8, return_prompt_text=True)
    assert text_of(events_of(answer.text)) == story(8)
    asked = ["return_prompt_text" in seen.body for e in cluster.decodes for seen in e.seen]
    assert asked == [True, False]

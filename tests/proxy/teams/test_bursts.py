"""A team's limits hold for every shape of request, and its usage is what engines generate."""

import asyncio
import base64
import json
import random

import pytest

from baton_proxy.telemetry import teams
from baton_proxy.telemetry.access import Record
from tests.proxy.teams.test_limits import key, team
from tests.support.answers import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.support.simulated.reporting import Reporting
from tests.support.simulated.writer import writes
from tests.support.stand_in import event, typed
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual_time

LIMIT = 20_000
TURNS = [{"role": "user", "content": "Hi"}]
PICTURE = base64.b64encode(random.Random(0).randbytes(450_000)).decode()
IMAGE_URL = f"data:image/png;base64,{PICTURE}"
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE}}


class Generating(Reporting):
    """Each request makes `length` tokens, at `speed` a second."""

    def __init__(self, speed=1000):
        super().__init__()
        self.length, self.speed, self.generated, self.behave = 1, speed, 0, self.generate

    async def generate(self, seen, reply):
        await asyncio.sleep((length := self.length) / self.speed)
        self.generated += length
        await reply.json(
            {"choices": [], "usage": {"prompt_tokens": 2, "completion_tokens": length}}
        )


async def statuses(cluster, count, path=COMPLETIONS, **fields):
    asking = (cluster.ask(path, key("a"), **fields) for _ in range(count))
    return [each.status_code for each in await asyncio.gather(*asking)]


@pytest.mark.parametrize("history", [1, 30])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"max_tokens": 4000, "min_tokens": 4000}),
        (COMPLETIONS, {"max_tokens": "4000", "ignore_eos": "yes"}),
        (COMPLETIONS, {"max_tokens": 4000}),
        (COMPLETIONS, {"max_tokens": 1000, "n": 4}),
        (COMPLETIONS, {"max_tokens": 1000, "prompt": ["a", "b"], "n": 2}),
        (COMPLETIONS, {"max_tokens": 1000, "prompt": [[1], [2], [3, 4], [5]]}),
        (CHAT, {"messages": TURNS}),
        (RESPONSES, {"max_output_tokens": 4000}),
        (MESSAGES, {"max_tokens": 4000}),
        ("/invocations", {"max_tokens": 4000}),
        ("/cohere/v2/chat", {"messages": TURNS, "max_tokens": 4000}),
        ("/v1/chat/completions/batch", {"messages": [TURNS] * 4, "max_tokens": 1000}),
        ("/inference/v1/generate", {"sampling_params": {"max_tokens": 2000, "n": 2}}),
    ],
)
async def test_a_burst_after_short_answers_stays_within_twice_the_limit(
    serve, path, fields, history
):
    cluster = await serve(0, [engine := Generating()], teams=(team("a", tokens_per_minute=LIMIT),))
    assert await statuses(cluster, history) == [200] * history
    engine.length = 4000
    assert set(await statuses(cluster, 40, path, **fields)) == {200, 429}
    assert 0.8 * LIMIT <= engine.generated <= 2 * LIMIT + history
    assert int((await cluster.ask(path, key("a"), **fields)).headers.get("retry-after", 0)) <= 75


@pytest.mark.parametrize("speed", [50, 1000])
@pytest.mark.parametrize("max_tokens", [4000, 128_000, None])
async def test_short_answers_with_a_high_limit_get_the_whole_allowance(serve, max_tokens, speed):
    engine = Generating(speed)
    cluster = await serve(0, [engine], teams=(team("a", tokens_per_minute=LIMIT),))
    engine.length, began = 200, asyncio.get_running_loop().time()

    async def client():
        while asyncio.get_running_loop().time() < began + 60:
            answer = await cluster.ask(CHAT, key("a"), messages=TURNS, max_tokens=max_tokens)
            await asyncio.sleep(min(5, int(answer.headers.get("retry-after", 0))))

    await asyncio.gather(*(client() for _ in range(12)))
    assert LIMIT <= engine.generated <= 2.1 * LIMIT  # what it had at first, and a minute's refill


async def test_linked_replicas_keep_one_burst_within_the_bound(linked):
    engine, teams = Generating(), (team("a", tokens_per_minute=LIMIT),)
    group = await linked(3, prefill=0, decode=[engine], teams=teams)
    await asyncio.gather(*(statuses(each, 1) for each in group))
    engine.length = 4000
    await asyncio.gather(*(statuses(each, 15, max_tokens=4000) for each in group))
    assert LIMIT <= engine.generated <= 2 * LIMIT + 3


async def test_each_answer_of_a_request_counts_as_running(serve):
    cluster = await serve(0, [engine := Reporting()], teams=(team("a", max_running=4),))
    engine.gate.clear()
    held = asyncio.create_task(cluster.ask(headers=key("a"), n=3))
    await eventually(lambda: engine.running)
    assert await statuses(cluster, 1, prompt=["a", "b"]) == [429]
    refused = await cluster.ask(headers=key("a"), prompt=["a", "b", "c"], n=2)
    assert refused.status_code == 400 and "asks for 6 answers" in refused.text
    engine.gate.set()
    await held
    assert await statuses(cluster, 1, "/v1/embeddings", input=["a"] * 99) == [200]


async def test_requests_a_minute_are_limited_among_replicas_and_told_as_openai_does(linked):
    group = await linked(2, prefill=0, teams=(team("a", requests_per_minute=6, max_running=99),))
    answers = [await group[number % 2].ask(headers=key("a")) for number in range(7)]
    assert [each.status_code for each in answers] == [200] * 6 + [429]
    told = [
        answers[-1].headers[f"x-ratelimit-{n}-requests"] for n in ("limit", "remaining", "reset")
    ]
    assert (told, answers[-1].json()["error"]["param"]) == (
        ["6", "0", "60s"],
        "requests-per-minute",
    )
    await asyncio.sleep(int(answers[-1].headers["retry-after"]))
    assert sorted(await statuses(group[0], 2)) == [200, 429]


def turn(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (MESSAGES, {"messages": turn({"type": "tool_result", "content": [BLOCK]})}),
        (
            RESPONSES,
            {
                "input": [
                    {
                        "type": "function_call_output",
                        "output": [{"type": "input_image", "image_url": IMAGE_URL}],
                    }
                ]
            },
        ),
        (CHAT, {"messages": turn({"image_url": IMAGE_URL})}),
        ("/v1/embeddings", {"messages": turn({"type": "image_url", "image_url": IMAGE_URL})}),
        ("/v1/chat/completions/batch", {"messages": [turn({"image_url": IMAGE_URL})]}),
        ("/rerank", {"documents": {"content": [{"type": "image_url", "image_url": IMAGE_URL}]}}),
    ],
)
async def test_a_picture_is_not_charged_as_text_wherever_it_is(serve, path, fields):
    cluster = await serve(0, [engine := Reporting()], teams=(team("a", tokens_per_minute=LIMIT),))
    engine.gate.clear()
    held = asyncio.create_task(cluster.ask(path, key("a"), max_tokens=1, **fields))
    await eventually(lambda: engine.running)
    (charge,) = cluster.proxy.teams["a"].running
    assert 300 < charge.tokens < 1000
    engine.gate.set()
    await held


async def leave_after(cluster, count, path=COMPLETIONS, **fields):
    body = {"prompt": "Hello", "stream": True, "max_tokens": 4000, **fields}
    async with cluster.http.stream("POST", path, json=body) as response:
        async for line in response.aiter_lines():
            if not (count := count - line.startswith("data:")):
                break
    return (await cluster.record(response)).output_tokens


@pytest.mark.parametrize("group", [1, 4])
@pytest.mark.parametrize("events", [40, 400])
@pytest.mark.parametrize("fields", [{}, {"stop": "never"}], ids=["by ids", "by text"])
async def test_a_stream_that_is_left_is_charged_by_its_tokens(serve, group, events, fields):
    cluster = await serve(0, 1)
    writes(cluster.decode, group=group, pause_secs=0.01)
    assert await leave_after(cluster, events, **fields) == pytest.approx(events * group, rel=0.25)


async def test_a_stream_that_is_only_passed_on_is_charged_likewise(serve):
    cluster = await serve(0, 1)
    writes(cluster.decode, group=4, pause_secs=0.01)
    assert await leave_after(cluster, 40, "/invocations") == pytest.approx(160, rel=0.25)


async def test_hidden_reasoning_is_charged_by_the_time_that_it_took(serve):
    cluster = await serve(0, 1)

    async def reason(seen, reply):
        await reply.start_stream()
        await reply.chunk(event({"choices": [{"delta": {"role": "assistant", "content": ""}}]}))
        await asyncio.sleep(4)
        await reply.chunk(typed("ping"))
        await reply.until_caller_leaves()

    cluster.decode.behave = reason
    tokens = await leave_after(cluster, 2, CHAT, include_reasoning=False, messages=TURNS)
    assert tokens == pytest.approx(4 / cluster.rank(cluster.decode).step_secs(1), rel=0.2)


async def test_the_series_of_adapters_that_are_gone_go_too_and_no_token_is_lost(serve):
    cluster = await serve(0, 1)

    def use(model):
        record = Record("/v1/completions", "", 0, "", team="default", model=model, output_tokens=1)
        cluster.proxy.metrics.teams.note(record, None)

    async def shown():
        text = (await cluster.admin("/metrics")).text
        return {json.dumps(line) for line in text.splitlines() if 'kind="output"' in line}

    for name in ("model", *range(10_000)):
        use(str(name))
    assert len(await shown()) == teams._MOST_GONE + 2
    assert (await cluster.metrics())("baton_tokens_total", kind="output") == 10_001
    await asyncio.sleep(teams._GONE_SECS)
    assert len(await shown()) == 2
    assert (await cluster.metrics())("baton_tokens_total", kind="output", model="model") == 1

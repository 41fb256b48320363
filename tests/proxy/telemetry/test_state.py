"""What `/status` says of the cluster, of its size and of each request."""

import asyncio
from itertools import count

import msgspec
import pytest

from baton_connector.wire.failure import Reason
from baton_proxy.routing.unsplit import Unsplit
from baton_proxy.scheduler import job
from baton_proxy.settings import TeamSettings
from baton_proxy.simulation.asks import Ask
from baton_proxy.simulation.engine import Costs
from baton_proxy.simulation.profile import Profile
from baton_proxy.telemetry import story
from tests.support.simulated.reporting import Reporting
from tests.support.simulated.stepping import Stepping, body_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual_time

COSTS = Costs(False, 0.02, 0.001, 0.0002, 64, 4, 0.0, 0.0)
_blocks = count()


def request(tokens, answer_tokens):
    ask = Ask(0, tuple(next(_blocks) for _ in range(-(-tokens // 512))), tokens, answer_tokens)
    return body_of(ask, ask.text(512).decode(), max_tokens=answer_tokens)


def send(cluster, tokens, answer_tokens, name=None, **headers):
    headers = {"x-request-id": name or str(next(_blocks)), **headers}
    return asyncio.create_task(cluster.ask(headers=headers, **request(tokens, answer_tokens)))


async def told(cluster, name):
    (found,) = (await cluster.status(request_id=name))["requests"]
    return found["summary"], " ".join(found["story"])


def test_every_code_has_words():
    assert {each.value for each in Unsplit} == story._UNSPLIT.keys()
    assert {each.value for each in job.Why} == story._WHY.keys()
    assert {each.value for each in job.WaitedFor} == story._WAITED_FOR.keys()
    assert {each.value for each in Reason} == story._KV_FAILURES.keys()
    assert {each.value for each in job.Reason} - story._REFUSALS.keys() == {"no_engine"}


async def test_the_state_follows_the_engines_and_names_those_that_are_out(serve):
    engines = [Reporting() for _ in range(3)]
    cluster = await serve(0, 0, both=engines, health_check_interval_secs=0.1)
    status = await cluster.status()
    assert (status["state"], status["causes"]) == ("serving", [])
    assert status["headline"].startswith("3 engines are ready. On average the engines are 0% busy")
    engines[0].health = engines[2].health = 500
    await eventually(lambda: sum(each.is_healthy for each in cluster.proxy.fleet) == 1)
    status = await cluster.status()
    assert (status["state"], status["ready"]) == ("degraded", True)
    assert status["headline"].startswith("2 of 3 engines are out: ")
    assert [each.url in status["headline"] for each in engines] == [True, False, True]
    engines[1].health = 500
    await eventually(lambda: not cluster.proxy.fleet.has_healthy())
    status = await cluster.status()
    assert (status["state"], status["headline"]) == ("not_ready", "No engine is ready.")


async def test_a_team_at_its_own_limit_is_noted_and_degrades_nothing(serve):
    teams = (TeamSettings("batch", ("sk-1",), requests_per_minute=1),)
    cluster = await serve(teams=teams)
    codes = [(await cluster.ask(headers={"x-api-key": "sk-1"})).status_code for _ in range(4)]
    status = await cluster.status()
    assert (codes[-1], status["state"], status["causes"]) == (429, "serving", [])
    assert "team batch is over its requests-per-minute" in status["warnings"][0]
    assert status["requests"][0]["summary"] == "429 · its team is over its requests-per-minute"


async def test_streams_are_reported_against_the_targets_that_they_had(serve):
    teams = (
        TeamSettings("patient", ("sk-1",), first_token_target_ms=10_000),
        TeamSettings("usual", ("sk-2",)),
    )
    cluster = await serve(0, 0, both=[Stepping(COSTS)], teams=teams)
    await send(cluster, 16_000, 2, **{"x-api-key": "sk-1"})
    status = await cluster.status()
    (group,) = status["streams"]
    assert "100% of team patient's streams began within 10 s" in group["text"]
    assert status["state"] == "serving"
    for tokens in (16_000, 16_000, 100):
        await send(cluster, tokens, 2, **{"x-api-key": "sk-2"})
    status = await cluster.status()
    assert (status["state"], status["within_targets"]["both"]) == ("degraded", 0.5)
    assert status["headline"] == (
        "Only 33% of streams met their targets in the last minute: of 3 streams, 2 missed the TTFT "
        "target of 2 s."
    )


async def test_no_engines_are_asked_for_when_none_would_help(serve, caplog):
    engines = [Stepping(COSTS._replace(step=0.3, slots=16)) for _ in range(2)]
    cluster = await serve(0, 0, both=engines)
    for _ in range(3):
        await asyncio.gather(*(send(cluster, 100, 20) for _ in range(12)))
    status = await cluster.status()
    assert status["engines_wanted"]["both"] <= 2
    assert status["advice"].endswith("would not help. Try --token-gap-target-ms 1000.")
    assert caplog.text.count("misses the ITL target of 250 ms") == 1


async def test_no_engine_is_asked_for_while_all_streams_meet_their_targets_or_none_come(serve):
    cluster = await serve(0, 0, both=[Stepping(COSTS)])
    assert "too little recent traffic" in (await cluster.status())["advice"]
    for _ in range(20):  # long prompts, which never meet a stream
        await send(cluster, 4000, 10)
    status = await cluster.status()
    assert (status["within_targets"]["both"], status["engines_wanted"]) == (1, {"both": 1})
    assert status["advice"] == "The fleet is the right size for recent traffic."
    await asyncio.sleep(120)
    assert "too little recent traffic" in (await cluster.status())["advice"]


async def test_the_costs_are_published_once_they_are_measured(serve):
    cluster = await serve(0, 0, both=[Stepping(COSTS)])
    assert (await cluster.status())["models"]["model"]["costs"] is None
    for batch in (1, 1, 1, 4, 2, 1, 4, 3, 1, 4):
        await asyncio.gather(*(send(cluster, 600 * (batch + at), 40) for at in range(batch)))
    costs = msgspec.convert((await cluster.status())["models"]["model"]["costs"], Profile).costs()
    assert (costs.mixes, costs.slots, costs.cache_tokens) == (False, 4, COSTS.cache_tokens)
    assert costs.busy_secs(2000, 200) == pytest.approx(COSTS.busy_secs(2000, 200), rel=0.1)


async def test_a_request_says_what_it_waits_for_while_it_is_open_and_afterwards(serve):
    cluster = await serve(0, 0, both=[engine := Stepping(COSTS._replace(slots=1))])
    first = send(cluster, 100, 100, "order-100")
    await eventually(lambda: cluster.writing(engine))
    second = send(cluster, 100, 2, "order-1007")
    await asyncio.sleep(0.5)
    summary, text = await told(cluster, "order-1007")
    assert summary == "queued" and "in the queue for a free slot on an engine." in text
    assert (await told(cluster, "order-100"))[0] == "running · unsplit"
    status = await cluster.status()
    assert [each["request_id"] for each in status["running"]] == ["order-100", "order-1007"]
    assert (status["requests"], status["workers"][0]["doing"]) == ([], "decoding")
    await asyncio.gather(first, second)
    assert (await cluster.record("order-1007")).waited_for == "slot"
    assert (await cluster.status())["running"] == []


async def test_a_relayed_request_is_told_what_it_waited_for(linked):
    _, relay = await linked(2, prefill=0, decode=0, both=[Stepping(COSTS._replace(slots=1))])
    await asyncio.gather(send(relay, 100, 50, "a"), send(relay, 100, 50, "b"))
    assert {(await relay.record(name)).waited_for for name in "ab"} == {None, "slot"}


@pytest.mark.parametrize(
    ("typed", "found", "is_exact"),
    [
        ("order-1007", [], False),
        ("order-100-7x", [], False),
        ("chatcmpl-order-1007", [], False),
        ("'ORDER-100'", ["order-100"], True),
        ("chatcmpl-order-100", ["order-100"], True),
        ("cmpl-order-100-0-1a2b3c4d", ["order-100"], True),
        ("cmpl-order-100-2", ["order-100-2"], True),
        ("order-10", ["order-100-2", "order-100"], False),
    ],
)
async def test_a_search_never_passes_one_request_off_as_another(serve, typed, found, is_exact):
    cluster = await serve()
    for name in ("order-100", "order-100-2"):
        await cluster.record(await cluster.ask(headers={"x-request-id": name}))
    status = await cluster.status(request_id=typed)
    assert [each["request_id"] for each in status["requests"]] == found
    assert status["is_exact_match"] == is_exact


async def test_a_stall_shows_while_it_lasts_and_names_the_prompt_that_caused_it(serve):
    cluster = await serve(0, [engine := Stepping(COSTS)])
    stream = send(cluster, 100, 100, "reader")
    await eventually(lambda: cluster.writing(engine))
    await asyncio.sleep(1)
    prompt = send(cluster, 20_000, 1, "heavy")
    await asyncio.sleep(2)
    assert "It has had no token for " in (await told(cluster, "reader"))[1]
    await asyncio.gather(stream, prompt)
    record, (summary, text) = await cluster.record("reader"), await told(cluster, "reader")
    assert record.longest_gap_start == pytest.approx(1, abs=0.2)
    assert summary.startswith("200 · unsplit · stalled for 4.0")
    assert "over its target of 250 ms." in text and "prompt of heavy (20,000 tokens)." in text


async def test_an_unsplit_request_whose_client_leaves_early_is_still_unsplit(serve):
    cluster = await serve(0, 0, both=[engine := Reporting(weights="w")])
    engine.gate.clear()
    _, writer = await cluster.ask_raw(request_id="gone", stream=True)
    await eventually(lambda: engine.running)
    writer.close()
    assert (await cluster.record("gone")).unsplit == "planned"
    engine.gate.set()
    summary, text = await told(cluster, "gone")
    assert summary == "client left · unsplit" and f"It ran unsplit on {engine.url}" in text


async def test_the_kv_of_a_stream_that_shows_no_token_is_not_reported_lost(serve):
    cluster = await serve()

    async def only_ends(seen, reply):
        await reply.start_stream()
        await reply.chunk(
            b'data: {"choices":[{"index":0,"delta":{},"finish_reason":"length"}]}\n\n'
            b"data: [DONE]\n\n"
        )
        await reply.chunk(b"")

    cluster.decode.behave = only_ends
    body = {"messages": [{"role": "user", "content": "Hello"}], "stream": True}
    record = await cluster.record(await cluster.http.post("/v1/chat/completions", json=body))
    assert (record.first_token_secs, record.status) == (None, 200)
    assert record.kv_crossed is not False

"""The proxy in front of stepped engines that have no fixed role."""

import asyncio
import re
from itertools import count
from types import SimpleNamespace

import msgspec
import pytest

from baton_proxy.simulation.asks import Ask
from baton_proxy.simulation.engine import Costs
from tests.support.simulated.stepping import Stepping, body_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual_time

COSTS = Costs(False, 0.003, 0.0, 0.0001, 64, 4, 0.0, 0.0)
TARGETS = {"first_token_target_ms": 600_000, "token_gap_target_ms": 400}
# All requests of one session decode on one engine, so that a long prompt has to be split.
PINNED, SESSION = {"decode_policy": "consistent_hash"}, {"session_id": "one"}
LONG, SHORT, ENDLESS = 5000, 20, 100_000
_blocks = count()


def request(tokens, answer_tokens, **fields):
    ask = Ask(0, tuple(next(_blocks) for _ in range(-(-tokens // 512))), tokens, answer_tokens)
    fields = {"max_tokens": answer_tokens, **fields}
    return body_of(ask, ask.text(COSTS.block_tokens).decode(), **fields)


async def answer(cluster, tokens, answer_tokens, **fields):
    """Check that each token comes once, and return the request's record."""
    body, name = request(tokens, answer_tokens, **fields), f"id-{next(_blocks)}"
    response = await cluster.ask(headers={"x-request-id": name}, **body)
    numbers = [int(each) for each in re.findall(r'"text": ?" (\d+)"', response.text)]
    assert numbers == list(range(tokens, tokens + answer_tokens)), response.text[-500:]
    records = cluster.proxy.status.requests
    record = await eventually(lambda: next((r for r in records if r.request_id == name), None))
    engines = {"prefill": None} | {leg.role: leg.engine for leg in record.legs}
    return SimpleNamespace(**msgspec.structs.asdict(record), **engines)


@pytest.fixture
async def streaming(serve):
    """A cluster, its engine that has an endless stream, and the others."""
    writers = []

    async def start(engines=2, **settings):
        engines = [Stepping(COSTS) for _ in range(engines)] if engines in (2, 3) else engines
        cluster = await serve(0, 0, both=engines, **{**TARGETS, **settings})
        session = SESSION if PINNED.items() <= settings.items() else {}
        writers.append((await cluster.ask_raw(**request(SHORT, ENDLESS, **session)))[1])
        await eventually(lambda: any(map(cluster.writing, engines)))
        return cluster, *sorted(engines, key=lambda each: not each.steps.streams)

    yield start
    for writer in writers:
        writer.close()


@pytest.mark.parametrize("weights", ["same", None], ids=["baton", "no hints"])
async def test_a_long_prompt_crosses_and_the_log_says_why(streaming, weights):
    engines = [Stepping(COSTS, weights) for _ in range(2)]
    cluster, decode, prefill = await streaming(engines, token_gap_target_ms=2500)
    long = await answer(cluster, 6 * LONG, 1500)
    assert (long.why, long.unsplit) == ("would_stall", None)
    assert (long.prefill, long.decode) == (prefill.url, decode.url)
    assert len(decode.tickets) == 1 and long.longest_gap_secs > 0
    await eventually(lambda: not prefill.live_leases)
    short = await answer(cluster, SHORT, 50)
    assert (short.why, short.unsplit, short.decode) == ("within_gap", "planned", decode.url)
    rows = await cluster.workers()
    assert [(rows[e.url]["worker_type"], rows[e.url]["streams"]) for e in (decode, prefill)] == [
        ("both", 1),
        ("both", 0),
    ]


async def test_the_streams_of_a_dead_engine_go_on_where_prompts_were_prefilled(streaming):
    cluster, decode, prefill = await streaming(**PINNED)
    answers = [asyncio.create_task(answer(cluster, LONG, 200, **SESSION)) for _ in range(2)]
    await eventually(lambda: cluster.writing(decode) == 3)
    decode.kill()
    assert {each.decode for each in await asyncio.gather(*answers)} == {prefill.url}


async def test_a_prompt_whose_prefill_engine_dies_is_prefilled_by_another(streaming):
    cluster, decode, *others = await streaming(3, **PINNED)
    asking = asyncio.create_task(answer(cluster, LONG, 300, **SESSION))
    dead = await eventually(lambda: next((e for e in others if e.steps.prefilling), None))
    dead.kill()
    record = await asking
    assert {record.prefill, record.decode} == {e.url for e in (decode, *others) if e is not dead}


async def test_engines_with_other_weights_are_never_paired(streaming):
    cluster, decode, other = await streaming([Stepping(COSTS, name) for name in "ab"])
    record = await answer(cluster, LONG, 300)
    assert (record.unsplit, record.decode, decode.tickets) == ("planned", other.url, [])


async def test_an_engine_without_a_connector_is_asked_for_a_ticket_once(streaming):
    cluster, *_ = await streaming([Stepping(COSTS, None, lends=False) for _ in range(2)], **PINNED)
    records = [await answer(cluster, LONG, 100, **SESSION) for _ in range(2)]
    assert [each.unsplit for each in records] == ["no_ticket", "planned"]


async def test_no_engine_is_sent_more_than_its_slots_take(serve):
    engines = [Stepping(COSTS) for _ in range(2)]
    cluster, most = await serve(0, 0, both=engines), 0
    answers = asyncio.gather(*(answer(cluster, SHORT, 30) for _ in range(20)))
    while not answers.done():
        most = max(most, *(e.steps.running + len(e.steps.waiting) for e in engines))
        await asyncio.sleep(0.005)
    assert most == COSTS.slots
    assert {each.decode for each in await answers} == {each.url for each in engines}


async def test_an_answer_that_is_not_streamed_keeps_no_prompt_away(serve):
    cluster = await serve(0, 0, both=[engine := Stepping(COSTS)], **TARGETS)
    unstreamed = asyncio.create_task(cluster.ask(**request(SHORT, 200, stream=False)))
    await eventually(lambda: engine.steps.streams)
    assert (await answer(cluster, LONG, 2)).why in ("free_engine", "brief_answer")
    assert not unstreamed.done() and (await unstreamed).status_code == 200


async def test_an_engine_joins_and_leaves_by_the_admin_route(serve):
    cluster = await serve(0, 0, both=[first := Stepping(COSTS)], admin_key="admin")
    second, admin = await cluster.start(Stepping(COSTS)), {"authorization": "Bearer admin"}
    body = {"url": f"{second.url}/", "worker_type": " Both\n"}
    assert (await cluster.http.post("/workers", json=body, headers=admin)).is_success
    await eventually(lambda: cluster.known(second).is_healthy)
    await cluster.http.delete("/workers", params={"url": first.url}, headers=admin)
    await eventually(lambda: [each.url for each in cluster.proxy.fleet] == [second.url])
    assert (await answer(cluster, LONG, 2)).decode == second.url
    assert (await cluster.http.get("/v1/models")).json()["data"][0]["id"] == "model"


async def test_the_share_within_each_target_and_the_engines_wanted_are_published(serve):
    targets = {"first_token_target_ms": 1, "token_gap_target_ms": 60_000}
    cluster = await serve(0, 0, both=[Stepping(COSTS) for _ in range(4)], **targets)
    await answer(cluster, SHORT, 5)
    metrics, status = await cluster.metrics(), (await cluster.http.get("/status")).json()
    shares = {"first_token": 0, "token_gap": 1, "both": 0}
    assert {name: metrics("baton_within_target_ratio", target=name) for name in shares} == shares
    assert (metrics("baton_engines_wanted", role="both"), metrics("baton_targets_apply")) == (1, 1)
    assert (status["within_targets"], status["engines_wanted"]) == (shares, {"both": 1})
    assert status["advice"].startswith("There is too little recent traffic")


@pytest.mark.parametrize(("targets", "unsplit"), [({}, None), (TARGETS, "planned")])
async def test_fixed_pools_follow_the_targets_only_when_they_are_given(serve, targets, unsplit):
    cluster = await serve([Stepping(COSTS)], [Stepping(COSTS)], min_prefill_tokens=64, **targets)
    await answer(cluster, LONG, 2)
    assert (await answer(cluster, LONG, 2)).unsplit is None
    assert (await answer(cluster, 200, 2)).unsplit == unsplit

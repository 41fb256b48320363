"""Who is blamed for a failure, and what is tried next."""

import asyncio
import itertools
import json

import aiohttp
import pytest

from tests.support.answers import MESSAGES, RESPONSES, events_of, text_of
from tests.support.simulated.writer import DONE, story, writes
from tests.support.stand_in import event, typed
from tests.support.waiting import eventually

ERROR = {"error": {"message": "it went wrong", "code": 500}}


def answers_with(status):
    return lambda seen, reply: reply.json(ERROR, status)


def all_healthy(cluster):
    return all(engine.is_healthy for engine in cluster.proxy.fleet)


def kill(engine):
    engine.kill()


def freeze(engine):
    engine.front.clear()
    engine.core.clear()


def hang_core(engine):
    engine.core.clear()


@pytest.mark.parametrize("pool", ["prefills", "decodes"])
@pytest.mark.parametrize("fault", [kill, freeze, hang_core])
async def test_no_request_fails_at_200_a_second(serve, pool, fault):
    cluster = await serve(prefill=2, decode=2, stall_secs=2)
    victim = getattr(cluster, pool)[0]
    for engine in cluster.decodes:
        writes(engine, pause_secs=0.01)

    async def ask(number):
        await asyncio.sleep(number / 200)
        if number == 100:
            fault(victim)
        body = {"prompt": "Hello", "stream": number % 3 > 0, "temperature": number % 2}
        body |= {"stream_options": {"include_usage": True}} if body["stream"] else {}
        async with session.post("/v1/completions", json=body) as response:
            assert response.status == 200
            if body["stream"]:
                events = events_of(await response.text())
                assert text_of(events) == story(16)
                assert events[-2]["usage"]["completion_tokens"] == 16

    unlimited = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(str(cluster.http.base_url), connector=unlimited) as session:
        await asyncio.gather(*map(ask, range(400)))
    assert [e.url for e in cluster.proxy.fleet if not e.is_healthy] == [victim.url]
    assert (await cluster.metrics())("baton_retries_total") > 0


async def test_an_engine_comes_back_only_after_it_has_generated_a_token(serve):
    cluster = await serve(health_check_interval_secs=0.02)
    engine, known = cluster.decode, cluster.known(cluster.decode)
    assert engine.probes_for_tokens == 0  # it needed none to join
    engine.health, engine.token_status = 503, 500
    await eventually(lambda: not known.is_healthy)
    engine.health = 200
    await eventually(lambda: engine.probes_for_tokens > 2)
    assert known.problem == "generates no token: /v1/completions answered 500"
    engine.token_status = 200
    await eventually(lambda: known.is_healthy)


@pytest.mark.parametrize("sign", ["a long prompt", "moving metrics", "a token"])
@pytest.mark.virtual_time
async def test_a_long_silence_is_no_hang_given(serve, sign):
    cluster, may_answer = await serve(stall_secs=1), asyncio.Event()
    engine = cluster.prefill

    async def answer_late(seen, reply):
        await may_answer.wait()
        await engine.answer(seen, reply)

    engine.behave = answer_late
    if sign != "a token":
        engine.core.clear()
    asking = asyncio.create_task(cluster.ask(prompt="word" * (99_000 if "prompt" in sign else 1)))
    for step in range(125):
        engine.metrics = f"vllm:kv_cache_usage_perc {step if 'metrics' in sign else 0}"
        await asyncio.sleep(0.02)
    engine.core.set()
    may_answer.set()
    assert (await asking).status_code == 200
    assert (await cluster.metrics())("baton_retries_total") == 0


@pytest.mark.virtual_time
async def test_a_hung_core_is_not_hidden_by_what_its_front_end_still_does(serve):
    cluster = await serve(prefill=0, decode=2, decode_policy="round_robin", stall_secs=0.5)
    hung = cluster.decodes[0]

    async def only_comment(seen, reply):
        hung.core.clear()
        await reply.start_stream()
        for count in itertools.count():
            hung.metrics = f"vllm:num_requests_waiting {count}\nvllm:prompt_tokens_total 5"
            await reply.chunk(b": keep-alive\n\n")
            await asyncio.sleep(0.02)

    hung.behave = only_comment
    assert cluster.decodes[1].url in (await cluster.ask(stream=True)).text
    assert not cluster.known(hung).is_healthy


@pytest.mark.virtual_time
async def test_a_frozen_engine_is_found_by_probes_however_long_its_prompt(serve, monkeypatch):
    monkeypatch.setattr("baton_proxy.upstream.calls.PROBE_SECS", 1)
    cluster = await serve(health_check_interval_secs=0.1, stall_secs=600)
    freeze(cluster.prefill)
    assert (await cluster.ask()).status_code == 200
    assert not cluster.known(cluster.prefill).is_healthy


@pytest.mark.parametrize("pool", ["prefills", "decodes"])
@pytest.mark.parametrize("health", [503, 200])
async def test_a_500_from_a_broken_core_is_retried_elsewhere(serve, pool, health):
    cluster = await serve(prefill=2, decode=2)
    broken = getattr(cluster, pool)[0]
    broken.behave, broken.health, broken.token_status = answers_with(500), health, 500
    responses = await asyncio.gather(*(cluster.ask() for _ in range(80)))
    assert {response.status_code for response in responses} == {200}
    assert not cluster.known(broken).is_healthy


@pytest.mark.parametrize("status", [400, 401, 404, 422, 429, 500, 501])
async def test_an_error_that_is_the_requests_own_counts_against_no_engine(serve, status):
    cluster = await serve(decode=3)
    for engine in cluster.prefills + cluster.decodes:
        engine.behave = answers_with(status)
    response = await cluster.ask()
    assert (response.status_code, response.json()) == (status, ERROR)
    tries = {404: 3, 429: 3, 500: 2}.get(status, 1)  # the first two may be a gateway's
    assert sum(len(engine.seen) for engine in cluster.decodes) == tries
    assert all_healthy(cluster)


async def test_a_bad_request_that_breaks_a_responses_stream_puts_no_engine_out(serve, caplog):
    cluster = await serve()

    async def break_after_the_head(seen, reply):
        await reply.start_stream()
        await asyncio.sleep(0.05)  # or the reset could overtake the head
        reply.die()

    cluster.decode.behave = break_after_the_head
    assert (await cluster.ask(RESPONSES, stream=True)).status_code == 502
    assert " is out: " not in caplog.text
    assert (await cluster.ask(RESPONSES, stream=True)).status_code == 502  # and no quarantine


async def test_a_busy_engine_is_passed_over(serve):
    cluster = await serve(prefill=2, decode=2)
    cluster.prefill.behave = cluster.decode.behave = answers_with(503)
    assert {(await cluster.ask()).status_code for _ in range(60)} == {200}
    assert all_healthy(cluster)


@pytest.mark.parametrize("pool", ["prefills", "decodes"])
async def test_an_engine_that_has_changed_its_key_is_not_the_clients_problem(serve, pool):
    cluster = await serve(prefill=2, decode=2, health_check_interval_secs=600)
    locked = getattr(cluster, pool)[0]
    locked.key = "new"
    assert [(await cluster.ask()).status_code for _ in range(4)] == [200] * 4
    assert "--engine-api-key" in cluster.known(locked).problem


async def test_an_engine_that_fails_all_but_its_probes_is_passed_over(serve):
    cluster = await serve(prefill=0, decode=2)
    cluster.decode.behave = answers_with(500)
    assert {(await cluster.ask()).status_code for _ in range(80)} == {200}  # over the budget


async def test_a_broken_core_cannot_hide_behind_failed_loads(serve):
    cluster = await serve(decode=2, decode_policy="round_robin")
    cluster.decode.behave, cluster.decode.token_status = answers_with(500), 500
    assert (await cluster.ask()).status_code == 200
    await eventually(lambda: not cluster.known(cluster.decode).is_healthy)


async def test_errors_that_look_like_failed_loads_do_not_multiply_either(serve):
    cluster = await serve()
    cluster.decode.behave = answers_with(500)
    await asyncio.gather(*(cluster.ask() for _ in range(3)))
    responses = await asyncio.gather(*(cluster.ask() for _ in range(80)))
    assert {response.status_code for response in responses} == {500}
    assert len(cluster.decode.seen) <= 6 + 80 + 20 + 8


async def test_a_burst_of_failed_loads_needs_no_budget(serve):
    cluster = await serve()

    async def fail_loads(seen, reply):
        has_ticket = "kv_transfer_params" in seen.body
        await (reply.json(ERROR, 500) if has_ticket else cluster.decode.answer(seen, reply))

    cluster.decode.behave = fail_loads
    responses = await asyncio.gather(*(cluster.ask() for _ in range(80)))
    assert {response.status_code for response in responses} == {200}
    assert all_healthy(cluster)


async def test_a_stream_that_says_its_engine_is_busy_is_no_failed_load(serve):
    cluster, busy = await serve(), {"error": {"message": "the queue is full", "code": 503}}

    async def refuse_in_the_stream(seen, reply):
        await reply.start_stream()
        await reply.chunk(event(busy) + DONE)
        await reply.chunk(b"")

    cluster.decode.behave = refuse_in_the_stream
    response = await cluster.ask(stream=True)
    assert (events_of(response.text), len(cluster.decode.seen)) == ([busy, "[DONE]"], 1)


@pytest.mark.virtual_time
async def test_a_request_that_is_slow_on_any_engine_puts_only_the_first_out(serve):
    cluster = await serve(prefill=0, decode=2, stall_secs=0.5)

    def compiles(engine):
        async def behave(seen, reply):
            engine.core.clear()
            await engine.core.wait()
            await engine.answer(seen, reply)

        return behave

    for engine in cluster.decodes:
        engine.behave = compiles(engine)
    asking = asyncio.create_task(cluster.ask())
    await eventually(lambda: all(engine.seen for engine in cluster.decodes))
    await asyncio.sleep(1)
    assert sum(engine.is_healthy for engine in cluster.proxy.fleet) == 1
    for engine in cluster.decodes:
        engine.core.set()
    assert (await asking).status_code == 200


async def test_a_request_that_breaks_cores_behind_a_good_health_check_stops_at_two(serve):
    cluster = await serve(prefill=0, decode=4)

    def breaks(engine):
        async def behave(seen, reply):
            engine.token_status = 500
            await reply.json(ERROR, 500)

        return behave

    for engine in cluster.decodes:
        engine.behave = breaks(engine)
    assert [(await cluster.ask()).status_code for _ in range(2)] == [502, 422]
    assert sum(engine.is_healthy for engine in cluster.proxy.fleet) == 2


async def test_overload_does_not_multiply(serve):
    cluster = await serve(prefill=0, decode=3)
    for engine in cluster.decodes:
        engine.behave = answers_with(503)
    while not all(cluster.known(engine).is_suspect for engine in cluster.decodes):
        await cluster.ask()  # a retry on an engine that has not failed yet is free
    for engine in cluster.decodes:
        engine.seen.clear()
    for _ in range(4):
        responses = await asyncio.gather(*(cluster.ask() for _ in range(50)))
        assert {(r.status_code, r.json()["error"]["message"]) for r in responses} == {
            (503, "it went wrong")
        }
    assert 220 <= sum(len(engine.seen) for engine in cluster.decodes) <= 240
    assert (await cluster.metrics())("baton_refused_retries_total") >= 160


@pytest.mark.virtual_time
async def test_the_like_of_a_request_that_killed_two_engines_is_refused_for_a_while(serve):
    cluster = await serve(prefill=4, quarantine_secs=3)

    def dies_of_poison(engine):
        async def behave(seen, reply):
            engine.kill() if "poison" in seen.body else await engine.answer(seen, reply)

        return behave

    for engine in cluster.prefills:
        engine.behave = dies_of_poison(engine)
        await cluster.ask()  # so that the deaths are on kept connections
    assert (await cluster.ask(poison=[1, 2])).status_code == 502
    alike = json.dumps({"max_tokens": 5, "poison": [1, 2], "prompt": "Hello"}, indent=1)
    refusal = await cluster.http.post("/v1/completions", content=alike)
    assert (refusal.status_code, "retry-after" in refusal.headers) == (422, True)
    assert (await cluster.ask()).status_code == 200
    assert sum(cluster.known(engine).is_healthy for engine in cluster.prefills) == 2
    for engine in cluster.prefills:
        engine.behave = engine.answer
    await asyncio.sleep(3)
    assert (await cluster.ask(poison=[1, 2])).status_code == 200


async def test_a_request_that_both_live_engines_drop_leaves_the_cluster_serving(serve):
    cluster = await serve()

    async def drop(seen, reply):
        cluster.prefill.core.clear()  # so that it stays out
        reply.die()

    cluster.prefill.behave = cluster.decode.behave = drop
    assert (await cluster.ask(prompt="bad")).status_code == 502
    cluster.decode.behave = cluster.decode.answer
    assert (await cluster.ask()).status_code == 200


async def test_a_decode_engine_that_dies_during_the_prefill_costs_no_second_prefill(serve):
    cluster = await serve(decode=2, health_check_interval_secs=0.02)
    cluster.prefill.core.clear()
    asking = asyncio.create_task(cluster.ask())
    await eventually(lambda: cluster.prefill.seen)
    cluster.decode.kill()
    await eventually(lambda: not cluster.known(cluster.decode).is_healthy)
    cluster.prefill.core.set()
    assert (await asking).status_code == 200
    assert len(cluster.prefill.seen) == 1


async def test_a_flag_keeps_unsplit_requests_off_the_prefill_pool(serve):
    cluster = await serve(no_prefill_fallback=True)
    cluster.decode.kill()
    assert (await cluster.ask()).headers["retry-after"] == "1"
    assert (await cluster.http.get("/readiness")).status_code == 503
    assert all(seen.body["max_tokens"] == 1 for seen in cluster.prefill.seen)


ROLE = event({"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]})
ANSWER = event({"choices": [{"index": 0, "delta": {"content": "a"}, "finish_reason": "stop"}]})
START, CREATED = typed("message_start", message={}), typed("response.created", response={})


def message_ending(count):
    delta = typed(
        "message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": count}
    )
    return delta + typed("message_stop")


@pytest.mark.parametrize(
    ("path", "failed", "unsplit"),
    [
        ("/v1/completions", None, None),
        ("/v1/completions", DONE, ANSWER + DONE),
        ("/v1/chat/completions", ROLE + event({"usage": {}}) + DONE, ROLE + ANSWER + DONE),
        ("/v1/chat/completions", event(ERROR) + DONE, ROLE + ANSWER + DONE),
        (MESSAGES, START + message_ending(0), START + message_ending(1)),
        (RESPONSES, CREATED, CREATED + typed("response.completed", response={})),
    ],
    ids=["500", "nothing", "usage", "error", "messages", "responses"],
)
async def test_a_failed_kv_load_is_run_again_unsplit(serve, caplog, path, failed, unsplit):
    cluster = await serve()

    async def fail_loads(seen, reply):
        has_ticket = "kv_transfer_params" in seen.body
        if failed is None:
            await (reply.json(ERROR, 500) if has_ticket else cluster.decode.answer(seen, reply))
            return
        await reply.start_stream()
        await reply.chunk(failed if has_ticket else unsplit)
        await asyncio.sleep(0.05)
        reply.die() if has_ticket and path == RESPONSES else await reply.chunk(b"")

    cluster.decode.behave = fail_loads
    response = await cluster.ask(path, stream=failed is not None, stop=["x"])
    assert response.status_code == 200
    if unsplit is not None:
        events = events_of(response.text)
        assert len(events) == unsplit.count(b"data:")
        assert "error" not in response.text
    assert ["kv_transfer_params" in seen.body for seen in cluster.decode.seen] == [True, False]
    assert (await cluster.metrics())("baton_unsplit_requests_total", reason="kv_load_failed") == 1
    assert " is out: " not in caplog.text
    await eventually(lambda: cluster.prefill.live_leases == 0)

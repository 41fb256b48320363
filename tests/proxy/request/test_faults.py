"""Engines fail and clients leave. Each test also ends with every load count back at 0."""

import asyncio
import contextlib
import json
import random

import pytest

from baton_connector.ledger.leases import Open
from baton_connector.wire.ticket import requested_lease_id
from tests.support.simulated.fleets import stream_held_on
from tests.support.simulated.reporting import Reporting
from tests.support.stand_in import WITH_USAGE, StandIn, event
from tests.support.waiting import eventually

TOKEN = event({"choices": [{"text": "a"}]})


async def die_at_once(seen, reply):
    reply.die()


async def die_after_the_head(seen, reply):
    await reply.start_stream()
    await reply.chunk(TOKEN[:9])
    reply.die()


async def speak_garbage(seen, reply):
    await reply.raw(b"not HTTP\r\n\r\n")


@pytest.mark.parametrize("pool", ["prefills", "decodes"])
async def test_no_request_fails_when_an_engine_is_killed_and_it_returns_later(serve, pool):
    cluster = await serve(prefill=2, decode=2)
    victim = getattr(cluster, pool)[0]
    await asyncio.gather(*(cluster.ask() for _ in range(8)))
    victim.kill()
    responses = await asyncio.gather(*(cluster.ask() for _ in range(8)))
    assert [response.status_code for response in responses] == [200] * 8
    worker = (await cluster.workers())[victim.url]
    assert not worker["is_healthy"]
    assert "cannot be reached" in worker["problem"]
    await victim.start()
    await eventually(lambda: all(engine.is_healthy for engine in cluster.proxy.fleet))


@pytest.mark.parametrize("fault", [die_at_once, die_after_the_head, speak_garbage])
async def test_a_failed_decode_leg_gets_a_new_ticket_and_the_old_one_is_released(serve, fault):
    cluster = await serve(decode=2)
    bad, good = cluster.decodes
    bad.behave = fault
    response = await cluster.ask(stream=True)
    assert response.status_code == 200
    assert response.text.startswith('data: {"choices": [{"text": "' + good.url)
    tickets = [engine.seen[0].body["kv_transfer_params"] for engine in (bad, good)]
    assert tickets[0] != tickets[1]
    await eventually(lambda: cluster.prefill.live_leases == 1)
    assert (await cluster.metrics())("baton_retries_total") == 1


async def test_a_request_that_kills_engines_stops_at_two(serve):
    cluster = await serve(prefill=4)
    for engine in cluster.prefills:
        engine.behave = die_at_once
    response = await cluster.ask()
    assert (response.status_code, response.json()["error"]["code"]) == (502, 502)
    assert sum(len(engine.seen) for engine in cluster.prefills + cluster.decodes) == 2


async def test_a_kept_connection_that_closes_under_a_leg_is_not_noticed(serve):
    cluster = await serve()
    await cluster.ask()

    async def close_once(seen, reply):
        cluster.decode.behave = cluster.decode.answer
        reply.die()

    cluster.decode.behave = close_once
    assert (await cluster.ask()).json()["choices"][0]["text"] == cluster.decode.url
    dropped, again = (seen.body["kv_transfer_params"] for seen in cluster.decode.seen[1:])
    assert dropped != again  # the first may have been spent
    assert cluster.decode.probes_for_tokens == 0
    assert (await cluster.metrics())("baton_retries_total") == 0


async def test_a_stream_that_breaks_ends_in_an_error_event(serve):
    cluster = await serve()

    async def break_in_an_event(seen, reply):
        await reply.start_stream()
        await reply.chunk(TOKEN + TOKEN[:9])
        await asyncio.sleep(0.05)
        reply.die()

    cluster.decode.behave = break_in_an_event
    token, error, done, _ = (await cluster.ask(stream=True)).content.split(b"\n\n")
    assert (token + b"\n\n", done) == (TOKEN, b"data: [DONE]")
    assert json.loads(error.removeprefix(b"data: "))["error"]["code"] == 502
    assert (await cluster.metrics())("baton_requests_total", outcome="server_error") == 1


@pytest.mark.parametrize(
    ("pools", "reason"),
    [({"prefill": 0}, "no_prefill_engine"), ({"decode": 0}, "no_decode_engine")],
)
async def test_one_pool_alone_serves_unsplit_requests(serve, pools, reason):
    cluster = await serve(**pools)
    assert (await cluster.ask(max_tokens=9)).status_code == 200
    (seen,) = (cluster.prefill or cluster.decode).seen
    assert seen.body == {"prompt": "Hello", "max_tokens": 9}
    assert (await cluster.metrics())("baton_unsplit_requests_total", reason=reason) == 1


async def test_with_no_engine_the_client_is_told_to_retry(serve):
    cluster = await serve()
    cluster.prefill.kill()
    cluster.decode.kill()
    response = await cluster.ask()
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert "127.0.0.1" not in response.text
    statuses = [(await cluster.http.get(path)).status_code for path in ("/health", "/readiness")]
    assert statuses == [200, 503]


async def test_a_prefill_error_is_replaced_by_the_unsplit_requests_own(serve):
    cluster = await serve()
    cluster.prefill.behave = lambda seen, reply: reply.json({"error": "limit of 1"}, 400)
    cluster.decode.behave = lambda seen, reply: reply.json({"error": "limit of 9"}, 400)
    response = await cluster.ask(max_tokens=9)
    assert (response.status_code, response.json()) == (400, {"error": "limit of 9"})
    assert all(worker["is_healthy"] for worker in (await cluster.workers()).values())


async def test_an_answer_without_a_ticket_is_served_and_reported(serve, caplog):
    cluster = await serve()
    cluster.prefill.behave = lambda seen, reply: reply.json({"kv_transfer_params": None})
    assert (await cluster.ask()).status_code == 200
    assert (await cluster.metrics())("baton_unsplit_requests_total", reason="no_ticket") == 1
    assert f"{cluster.prefill.url} gave no ticket" in caplog.text


async def test_a_leg_on_an_engine_that_gives_no_tickets_is_not_seen_through(serve):
    cluster = await serve()
    cluster.prefill.behave = lambda seen, reply: reply.json({"kv_transfer_params": None})
    await cluster.ask()
    cluster.prefill.behave = lambda seen, reply: reply.until_caller_leaves()
    _, writer = await cluster.ask_raw()
    await eventually(lambda: len(cluster.prefill.seen) == 2)
    writer.close()
    await cluster.settled()


async def test_a_lease_is_released_when_decode_rejects_the_request(serve):
    cluster = await serve()
    cluster.decode.behave = lambda seen, reply: reply.json({"error": {}}, 400)
    assert (await cluster.ask()).status_code == 400
    await eventually(lambda: cluster.prefill.live_leases == 0)


@pytest.mark.parametrize("sent", [b"", b": keep-alive\n\n", TOKEN])
async def test_a_client_that_leaves_stops_the_decode_leg(serve, sent):
    cluster, stopped = await serve(), asyncio.Event()

    async def hang(seen, reply):
        await reply.start_stream()
        if sent:
            await reply.chunk(sent)
        await reply.until_caller_leaves()
        stopped.set()

    cluster.decode.behave = hang
    reader, writer = await cluster.ask_raw(stream=True)
    await eventually(lambda: cluster.decode.seen)
    if sent:
        await reader.readuntil(sent)
    assert (await cluster.workers())[cluster.decode.url]["load"] == 1
    writer.close()
    await eventually(stopped.is_set)
    metrics = await cluster.metrics()
    assert metrics("baton_requests_total", outcome="client_left") == 1
    # After a token the lease was taken, though this decode engine has not released it.
    assert metrics("baton_released_leases_total") == (sent != TOKEN)
    await eventually(lambda: cluster.prefill.live_leases == 0)


@pytest.mark.parametrize("stream", [False, True])
async def test_leases_that_decode_cannot_release_do_not_wait_for_their_expiry(serve, stream):
    """As with another secret, a newer ticket or no connector, where it answers all the same."""
    cluster = await serve()
    for _ in range(2):
        answers = await asyncio.gather(*(cluster.ask(stream=stream) for _ in range(20)))
        assert {answer.status_code for answer in answers} == {200}
        await eventually(lambda: cluster.prefill.live_leases == 0)


async def test_a_lease_is_released_while_its_long_answer_is_still_being_decoded(serve):
    cluster = await serve()
    async with stream_held_on(cluster, cluster.decode):
        await eventually(lambda: cluster.prefill.live_leases == 0)


@pytest.mark.parametrize("http", [None, "h11"], ids=["our protocol", "another server"])
async def test_a_client_is_seen_to_leave_after_a_large_body_and_an_earlier_request(serve, http):
    cluster, stopped = await serve(http=http), asyncio.Event()
    reader, writer = await cluster.ask_raw(stream=True)
    await reader.readuntil(b"[DONE]\n\n\r\n0\r\n\r\n")

    async def hang(seen, reply):
        await reply.until_caller_leaves()
        stopped.set()

    cluster.decode.behave = hang
    body = json.dumps({"prompt": "a" * 100_000}).encode()  # enough to pause uvicorn's reading
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: test\r\n")
    writer.write(b"content-length: %d\r\n\r\n%b" % (len(body), body))
    await eventually(lambda: len(cluster.decode.seen) == 2)
    writer.close()
    await eventually(stopped.is_set)


async def test_a_client_that_leaves_stops_the_prefill_leg_and_frees_a_lease_unseen(serve):
    cluster, stopped = await serve(), asyncio.Event()
    await cluster.ask()

    async def lease_and_hang(seen, reply):
        cluster.prefill.ticket_for(seen)
        await reply.until_caller_leaves()
        stopped.set()

    cluster.prefill.behave = lease_and_hang
    _, writer = await cluster.ask_raw()
    await eventually(lambda: cluster.prefill.live_leases == 2)
    writer.close()
    await eventually(lambda: stopped.is_set() and cluster.prefill.live_leases == 1)
    assert len(cluster.decode.seen) == 1


async def test_an_unseen_lease_is_released_at_every_data_parallel_rank(serve):
    cluster, other_rank = await serve(), StandIn()

    async def lease_and_hang(seen, reply):
        other_rank.ticket_for(seen)
        await reply.until_caller_leaves()

    with contextlib.closing(other_rank.control):
        for behave in (other_rank.answer, cluster.prefill.answer):
            other_rank.url, cluster.prefill.behave = "", behave
            await cluster.ask()
        cluster.prefill.behave = lease_and_hang
        _, writer = await cluster.ask_raw()
        await eventually(lambda: other_rank.live_leases == 2)
        writer.close()
        await eventually(lambda: other_rank.live_leases == 1)


@pytest.mark.virtual_time
async def test_an_engines_first_leg_is_seen_through_and_then_released(serve):
    cluster, may_answer = await serve(), asyncio.Event()

    async def answer_late(seen, reply):
        ticket = cluster.prefill.ticket_for(seen)
        await may_answer.wait()
        await reply.json({"kv_transfer_params": ticket})

    cluster.prefill.behave = answer_late
    _, writer = await cluster.ask_raw()
    await eventually(lambda: cluster.prefill.live_leases == 1)
    writer.close()
    await asyncio.sleep(0.1)
    may_answer.set()
    await eventually(lambda: cluster.prefill.live_leases == 0)
    assert cluster.decode.seen == []


@pytest.mark.parametrize(("publishes", "seen_through"), [(True, 0), (False, 1)])
async def test_abandoned_prompts_do_not_all_run_on_a_new_proxy(serve, publishes, seen_through):
    engine, may_answer = Reporting(), asyncio.Event()
    if publishes:
        engine.more_metrics = [f'baton_control{{host="127.0.0.1",port="{engine.control.port}"}} 1']
    cluster = await serve(prefill=[engine])

    async def answer_late(seen, reply):
        ticket = engine.ticket_for(seen)
        await may_answer.wait()
        await reply.json({"kv_transfer_params": ticket})

    engine.behave = answer_late
    for count in range(1, 11):
        _, writer = await cluster.ask_raw()
        await eventually(lambda count=count: len(engine.seen) == count)
        writer.close()
        await eventually(lambda: cluster.known(engine).load == seen_through)
    may_answer.set()
    await eventually(lambda: engine.live_leases == 0)


async def test_clients_that_leave_at_random_moments_leave_no_lease(serve):
    cluster, chance = await serve(), random.Random(0)  # a stand-in's leases last ten minutes

    async def prefill_slowly(seen, reply):
        await asyncio.sleep(chance.uniform(0, 0.02))
        await cluster.prefill.answer(seen, reply)

    async def leave():
        _, writer = await cluster.ask_raw()
        await asyncio.sleep(chance.uniform(0, 0.04))
        writer.close()

    cluster.prefill.behave = prefill_slowly
    cluster.decode.behave = lambda seen, reply: reply.until_caller_leaves()
    for _ in range(100):
        await asyncio.gather(*(leave() for _ in range(10)))
    await cluster.settled()
    await eventually(lambda: cluster.prefill.live_leases == 0)
    assert 0 < len(cluster.decode.seen) < len(cluster.prefill.seen)
    # Each id was released, whether its lease had begun or not.
    for seen in cluster.prefill.seen:
        lease_id = requested_lease_id(seen.body["kv_transfer_params"])
        assert not cluster.prefill.control.open(Open(lease_id, "late", "digest", ()))


async def test_a_slow_reader_holds_back_only_its_own_stream(serve):
    cluster, written = await serve(), []
    large = event({"choices": [{"text": "a" * (1 << 16)}]})

    async def flood(seen, reply):
        cluster.decode.behave = cluster.decode.answer
        await reply.start_stream()
        for _ in range(1500):
            await reply.chunk(large)
            written.append(len(large))
        await reply.chunk(event({"choices": [{"finish_reason": "stop"}]}) + b"data: [DONE]\n\n")
        await reply.chunk(b"")

    cluster.decode.behave = flood
    reader, writer = await cluster.ask_raw(stream=True)
    await eventually(lambda: written)
    while True:
        count = len(written)
        assert [(await cluster.ask()).status_code for _ in range(3)] == [200] * 3
        if len(written) == count:
            break
    assert count < 750  # what the kernel's socket buffers hold
    received, tail = 0, b""
    while b"[DONE]" not in tail:
        data = await reader.read(1 << 20)
        assert data
        received, tail = received + len(data), tail[-9:] + data
    assert received > 1500 * len(large)
    writer.close()


async def test_requests_that_outlast_the_drain_get_an_error_and_free_their_leases(serve, caplog):
    cluster = await serve()

    async def hang(seen, reply):
        if seen.body["stream"]:
            await reply.start_stream()
            await reply.chunk(TOKEN)
        await reply.until_caller_leaves()

    cluster.decode.behave = hang
    asking = asyncio.gather(cluster.ask(stream=False), cluster.ask(stream=True))
    await eventually(lambda: len(cluster.decode.seen) == 2)
    await cluster.stop()
    whole, stream = await asking
    assert (whole.status_code, whole.headers["retry-after"]) == (503, "1")
    assert stream.content == TOKEN + b"data: %b\n\ndata: [DONE]\n\n" % whole.content
    assert "Traceback" not in caplog.text
    await eventually(lambda: cluster.prefill.live_leases == 0)


@pytest.mark.parametrize("delay_secs", [0, 2])
async def test_a_drain_turns_readiness_off_and_lets_requests_finish(serve, delay_secs):
    cluster = await serve(drain_secs=60, shutdown_delay_secs=delay_secs)
    cluster.decode.core.clear()
    asking = [asyncio.create_task(cluster.ask(stream=True))]
    await eventually(lambda: cluster.decode.seen)
    stopping = asyncio.create_task(cluster.stop())
    await eventually(lambda: cluster.proxy.drain.has_begun)
    if delay_secs:
        asking.append(asyncio.create_task(cluster.ask(stream=True)))
    statuses = [(await cluster.http.get(path)).status_code for path in ("/health", "/readiness")]
    assert statuses == [200, 503]
    await eventually(lambda: cluster.proxy.drain.refuses_requests)
    assert (await cluster.ask()).status_code == 503
    cluster.decode.core.set()
    assert all('"stop"' in response.text for response in await asyncio.gather(*asking))
    await stopping


@pytest.mark.parametrize("stream", [False, True])
async def test_a_retry_does_not_count_its_own_first_prefill_as_a_cache_hit(serve, stream):
    cluster, found = await serve(decode=2), iter([128, 384])

    async def prefill(seen, reply):
        details = {"cached_tokens": (cached := next(found)), "created_cache_tokens": 384 - cached}
        counts = {"prompt_tokens": 500, "prompt_tokens_details": details}
        ticket = cluster.prefill.ticket_for(seen)
        await reply.json(
            {"choices": [{"text": "a"}], "usage": counts, "kv_transfer_params": ticket}
        )

    cluster.prefill.behave, cluster.decodes[0].behave = prefill, die_at_once
    text = (await cluster.ask(**WITH_USAGE if stream else {})).text
    last = text.split("\n\n")[-3].removeprefix("data: ") if stream else text
    details = json.loads(last)["usage"]["prompt_tokens_details"]
    assert (details, list(found)) == ({"cached_tokens": 128, "created_cache_tokens": 256}, [])

"""An engine that cannot serve a request, while another can, costs the client nothing."""

import asyncio

import pytest

from baton_proxy.upstream import connection_pool, sockets
from tests.support.answers import events_of, text_of
from tests.support.simulated.fronts import behind_a_front, refuses, vanish, vllm_error
from tests.support.simulated.reporting import Reporting
from tests.support.simulated.writer import story, writes
from tests.support.stand_in import StandIn
from tests.support.waiting import eventually

REFUSALS = {
    **{str(status): refuses(status) for status in (307, 400, 403, 404, 413, 429, 502, 503, 504)},
    "a page": refuses(200, b"<html>Sign in</html>", b"text/html"),
    "429 in JSON": vllm_error(429, "slow down"),
    "404 in JSON": vllm_error(404, "no route"),
}


async def statuses(cluster, count, **fields):
    answers = await asyncio.gather(*(cluster.ask(**fields) for _ in range(count)))
    return {(answer.status_code, "127.0.0.1" in answer.text) for answer in answers}


SERVED = {(200, True)}


@pytest.mark.parametrize("pool", ["prefills", "decodes"])
@pytest.mark.parametrize("refusal", REFUSALS)
async def test_engines_that_refuse_everything_fail_no_request_and_are_passed_over(
    serve, pool, refusal
):
    cluster = await serve(**{pool[:-1]: 4})
    engines = getattr(cluster, pool)
    bad = engines[:2]
    for engine in bad:
        engine.behave = REFUSALS[refusal]
    # All are placed before any is answered. One by one, they would follow the prompt's cache.
    for engine in engines:
        engine.core.clear()
    burst = asyncio.create_task(statuses(cluster, 48, model="model"))
    await eventually(lambda: sum(len(engine.seen) for engine in engines) == 48)
    for engine in engines:
        engine.core.set()
    assert await burst == SERVED
    assert all(cluster.known(engine).keeps_erring for engine in bad)
    before = sum(len(engine.seen) for engine in bad)
    assert await statuses(cluster, 8, model="model", stream=True) == SERVED
    assert sum(len(engine.seen) for engine in bad) == before


@pytest.mark.parametrize("status", [403, 404, 429, 500])
async def test_a_client_whose_requests_fail_everywhere_turns_no_engine_away(serve, status):
    cluster = await serve(decode=3)
    for engine in cluster.prefills + cluster.decodes:
        engine.behave = vllm_error(status, "not you")
    for _ in range(5):
        assert await statuses(cluster, 20) == {(status, False)}
    assert sum(len(engine.seen) for engine in cluster.decodes) < 200
    assert not any(engine.backed_off_until for engine in cluster.proxy.fleet)


async def test_bad_requests_that_spend_the_budget_leave_others_their_retries(serve):
    cluster = await serve(prefill=0, decode=2, decode_policy="round_robin")
    bad, good = cluster.decodes
    good.behave = lambda seen, reply: (refuses(403) if "bad" in seen.body else good.answer)(
        seen, reply
    )
    bad.behave = refuses(429)
    for _ in range(6):
        assert await statuses(cluster, 1) == SERVED
        assert not await statuses(cluster, 31, bad=True) & SERVED


@pytest.mark.parametrize("refusal", ["307", "a page"])
async def test_what_no_vllm_would_answer_becomes_a_502(serve, refusal):
    cluster = await serve()
    cluster.decode.behave = REFUSALS[refusal]
    answer = await cluster.ask()
    assert (answer.status_code, "location" in answer.headers) == (502, False)


async def test_the_client_gets_the_engines_error_and_not_the_gateways(serve):
    cluster = await serve(prefill=0, decode=2, decode_policy="round_robin")
    cluster.decodes[0].behave = vllm_error(404, "no such thing")
    cluster.decodes[1].behave = refuses(403)
    assert [(await cluster.ask()).status_code for _ in range(4)] == [404] * 4


def with_context(tokens):
    engine = StandIn()
    engine.context = tokens

    async def behave(seen, reply):
        prompt = seen.body["prompt"]
        needed = len(prompt) + seen.body.get("max_tokens", 16)  # each character is a token
        error = vllm_error(400, f"This model's maximum context length is {tokens} tokens.")
        await (error if needed > tokens else engine.answer)(seen, reply)

    engine.behave = behave
    return engine


@pytest.mark.parametrize("fields", [{"prompt": [7] * 2000}, {"max_tokens": 2000}])
async def test_a_request_goes_to_engines_whose_context_holds_it(serve, fields):
    cluster = await serve(*([with_context(512), with_context(16_384)] for _ in range(2)))
    assert await statuses(cluster, 12, **fields) == SERVED
    assert (cluster.decodes[0].seen, len(cluster.decodes[1].seen)) == ([], 12)
    assert all("kv_transfer_params" in seen.body for seen in cluster.decodes[1].seen)
    assert await statuses(cluster, 12) == SERVED
    assert cluster.decodes[0].seen
    assert (await cluster.http.get("/v1/models")).json()["data"][0]["max_model_len"] == 16_384


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 512 tokens. However, you requested 16 output",
        "The decoder prompt (length 600) is longer than the maximum model length of 512.",
    ],
)
async def test_a_refusals_own_limit_counts_where_a_probe_tells_of_another(serve, message):
    """As when the probe is slow, or the engine has been restarted once more."""
    cluster = await serve(0, [with_context(16_384), with_context(16_384)])
    cluster.decodes[0].behave = vllm_error(400, message)
    assert await statuses(cluster, 12, prompt="a" * 600) == SERVED
    assert cluster.decodes[0].seen


async def test_an_engine_that_tells_of_no_context_may_have_a_larger_one(serve):
    cluster = await serve(0, [with_context(512), StandIn()])
    assert cluster.known(cluster.decodes[1]).context_tokens is None
    assert await statuses(cluster, 12, prompt="a" * 600) == SERVED
    assert cluster.decodes[0].seen


async def test_a_prompt_that_was_taken_for_shorter_moves_to_a_larger_context(serve):
    cluster = await serve(0, [with_context(512), with_context(512), with_context(16_384)])
    assert await statuses(cluster, 12, prompt="a" * 600) == SERVED
    assert sum(len(engine.seen) for engine in cluster.decodes[:2]) <= 12  # one try each at most
    assert not any(engine.backed_off_until for engine in cluster.proxy.fleet)
    for _ in range(3):
        assert "16384 tokens" in (await cluster.ask(prompt="a" * 17_000)).text


@pytest.mark.parametrize(
    ("message", "is_the_engines"),
    [
        ('"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser', True),
        ("Requested sample logprobs of 30, which is greater than max allowed: 20", True),
        ("At most 1 image(s) may be provided in one prompt.", True),
        ("temperature must be non-negative, got -1.", False),
    ],
)
async def test_an_error_that_depends_on_an_engines_flags_is_tried_on_others(
    serve, message, is_the_engines
):
    cluster = await serve(decode=2, decode_policy="round_robin")
    cluster.decode.behave = vllm_error(400, message)
    assert (await statuses(cluster, 8) == SERVED) == is_the_engines
    assert not cluster.known(cluster.decode).backed_off_until


def with_adapters(*names):
    engine = StandIn()
    engine.adapters = set(names)

    async def behave(seen, reply):
        is_served = seen.body["model"] in {engine.model, *engine.adapters}
        await (engine.answer if is_served else vllm_error(404, "no such model"))(seen, reply)

    engine.behave = behave
    return engine


async def test_an_adapter_is_found_wherever_it_has_just_been_loaded_or_unloaded(serve):
    engines = [with_adapters() for _ in range(4)]
    cluster = await serve(engines[:1], engines[1:], health_check_interval_secs=600)
    assert await statuses(cluster, 4, model="tuned") == {(404, False)}
    for having in ([1], [2, 3], [0, 3], [0]):
        for number, engine in enumerate(engines):
            engine.adapters = {"tuned"} if number in having else set()
        assert await statuses(cluster, 12, model="tuned") == SERVED
    engines[0].adapters = set()
    assert await statuses(cluster, 4, model="tuned") == {(404, False)}
    assert not any(engine.backed_off_until for engine in cluster.proxy.fleet)


async def test_an_adapter_that_differs_between_the_pools_sets_no_pair_aside(serve):
    cluster = await serve([Reporting(weights="w")], [Reporting(weights="w")])
    decode, peer = cluster.decode, f"127.0.0.1:{cluster.prefill.control.port}"

    async def recompute(seen, reply):
        decode.peer_loads[peer, "other_prompt"] += 1
        await decode.answer(seen, reply)

    decode.behave = recompute
    assert await statuses(cluster, 6) == SERVED
    await eventually(lambda: sum(cluster.known(decode).work.report.peer_loads.values()) == 6)
    assert (await cluster.workers())[decode.url]["unpaired"] == {}


async def test_engines_that_are_shutting_down_together_condemn_no_request(serve):
    cluster = await serve(prefill=3, decode=3, health_check_interval_secs=600)
    for engine in cluster.prefills[:2] + cluster.decodes[:2]:
        engine.behave, engine.token_status = vllm_error(500, "shutting down"), 500
    assert await statuses(cluster, 24) == SERVED


@pytest.mark.parametrize("stream", [False, True])
async def test_a_leg_whose_connection_vanishes_is_run_again(serve, monkeypatch, stream):
    assert sockets._IDLE_SECS < connection_pool._VANISHED_SECS <= 60 - 2 * sockets._PROBE_SECS
    for name in ("_IDLE_SECS", "_PROBE_SECS"):
        monkeypatch.setattr(sockets, name, 1)
    monkeypatch.setattr(connection_pool, "_VANISHED_SECS", 1)
    cluster = await serve()

    async def behave(seen, reply):
        cluster.decode.behave = cluster.decode.answer
        vanish(reply)
        await reply.until_caller_leaves()

    cluster.decode.behave = behave
    assert await statuses(cluster, 1, stream=stream) == SERVED


@pytest.mark.parametrize("piece_bytes", [7, 1 << 20])
@pytest.mark.parametrize(
    ("line_end", "compresses"), [(b"\r\n", False), (b"\r", False), (b"\n", True), (b"\r\n", True)]
)
async def test_a_front_that_rewrites_answers_breaks_no_stream_and_leaks_nothing(
    serve, line_end, compresses, piece_bytes
):
    cluster = await serve(decode=2, decode_policy="round_robin")
    writes(cluster.decodes[0], dies_after=5)
    writes(cluster.decodes[1])
    for engine in cluster.prefills + cluster.decodes:
        behind_a_front(engine, line_end, compresses, piece_bytes)
    answer = await cluster.ask(stream=True, temperature=0)
    assert text_of(events_of(answer.text)) == story(16)
    assert 'token_ids": [' not in answer.text
    assert "kv_transfer_params" in cluster.decodes[1].seen[0].body
    whole = await cluster.ask()
    assert (whole.json()["choices"][0]["finish_reason"], whole.json()["kv_transfer_params"]) == (
        "stop",
        None,
    )


async def test_an_encoding_that_cannot_be_read_is_that_engines_failure(serve):
    cluster = await serve(decode=2)
    cluster.decode.behave = refuses(200, b"\x1b\x00", b"application/json\r\ncontent-encoding: br")
    assert await statuses(cluster, 6) == SERVED

"""What the engines are sent, and what the client gets back."""

import asyncio
import codecs
import itertools
import json
import random
import re

import pytest

from baton_proxy.dialects.table import ROUTES
from tests.support.answers import CHAT, MESSAGES, RESPONSES
from tests.support.simulated.writer import DONE
from tests.support.stand_in import WITH_USAGE, StandIn, event, usage


async def test_prefill_is_asked_for_one_token_and_decode_for_the_clients_request(serve):
    cluster = await serve()
    asked = {"max_completion_tokens": 50, "min_tokens": 9, "stream": True, "stream_options": {}}
    response = await cluster.ask(CHAT, **asked)
    (first,), (second,) = cluster.prefill.seen, cluster.decode.seen
    lease_id = first.body["kv_transfer_params"]["baton_lease_id"]
    assert first.body == {
        "prompt": "Hello",
        "max_completion_tokens": 1,
        "max_tokens": 1,
        "stream": False,
        "kv_transfer_params": {"do_remote_decode": True, "baton_lease_id": lease_id},
    }
    body = second.body
    assert body.pop("kv_transfer_params")["baton"]["lease_id"] == lease_id
    assert body == {"prompt": "Hello", **asked, **WITH_USAGE, "return_token_ids": True}
    assert (first.path, second.path) == (CHAT, CHAT)
    assert response.headers["content-type"] == "text/event-stream"
    assert lease_id not in response.text
    assert (await cluster.metrics())("baton_released_leases_total") == 0


async def test_values_reach_the_engine_byte_for_byte_and_in_order(serve):
    cluster = await serve()
    fields = '"z":{"b": 1.10,"a":1e400},"prompt":"안녕 \\ud83d\\ude00","big":123456789012345678901'
    await cluster.http.post("/v1/completions", content=f"{{{fields}}}".encode())
    for engine in (cluster.prefill, cluster.decode):
        assert engine.seen[0].raw.startswith(b"{" + fields.encode() + b",")


async def test_bodies_and_paths_work_as_clients_really_send_them(serve):
    cluster = await serve()
    body = json.dumps({"prompt": "x" * (10 << 20)}, indent=2).replace("\n", "\r\n").encode()

    async def chunked():
        yield codecs.BOM_UTF8 + b"\n" + body[:9]
        yield body[9:] + b"\r\n"

    response = await cluster.http.post("/v1/completions/?a=b", content=chunked())
    assert response.status_code == 200
    assert cluster.decode.seen[0].path == "/v1/completions"
    assert len(cluster.decode.seen[0].body["prompt"]) == 10 << 20


@pytest.mark.parametrize("n", [1, 2])
async def test_a_clients_ticket_never_reaches_an_engine(serve, n):
    cluster = await serve()
    body = (
        b'{"prompt": "Hello", "n": %d, "kv_transfer_params": {"mine": 1},'
        b' "kv_transfer_p\\u0061rams": {"mine": 2}, "vllm_xargs": {"kv_transfer_params": "mine"},'
        b' "vllm_xargs":\n {"kept": 1, "\\u006bv_transfer_params": "mine"}}' % n
    )
    await cluster.http.post("/v1/completions", content=body)
    assert cluster.decode.seen
    for seen in cluster.prefill.seen + cluster.decode.seen:
        assert b"mine" not in seen.raw
        assert seen.body["vllm_xargs"] == {"kept": 1}


async def test_no_route_lets_a_ticket_through_wherever_it_hides(serve):
    cluster, ticket = await serve(), {"KV_Transfer_Params": "mine", "kv_transfer_params": "mine"}
    hidden = {"sampling_params": {"extra_args": {**ticket, "kept": float("inf")}}, "new": [ticket]}
    tools = [{"type": "function", "properties": {"kv_transfer_params": "only a name"}}]
    body = json.dumps({**ticket, **hidden, "tools": tools}).encode("utf-16")
    paths = [route.path for route in ROUTES.values() if route.takes_json]
    for path in paths:
        assert (await cluster.http.post(path, content=body)).status_code == 200
    assert [seen.path for seen in cluster.decode.seen] == paths
    for seen in cluster.prefill.seen + cluster.decode.seen:
        assert b"mine" not in seen.raw
        assert seen.body["sampling_params"] == {"extra_args": {"kept": float("inf")}}
        assert seen.body["tools"] == tools


async def test_an_upload_passes_as_it_is_to_its_models_engine_unless_it_holds_a_ticket(serve):
    cluster = await serve(decode=[StandIn("text"), whisper := StandIn("whisper")])
    whisper.behave = lambda seen, reply: reply.json({"text": "heard"})
    path, files = "/v1/audio/transcriptions", {"file": ("a.wav", bytes(range(256)))}
    for _ in range(2):
        response = await cluster.http.post(path, files=files, data={"model": "whisper"})
        assert (response.json(), whisper.seen[-1].raw) == (
            {"text": "heard"},
            response.request.read(),
        )
    for data in ({"vllm_xargs": '{"kv_\\u0074ransfer_params": 1}'}, {"KV_transfer_params": "{}"}):
        assert (await cluster.http.post(path, files=files, data=data)).status_code == 400
    assert len(whisper.seen) == 2


async def test_no_ticket_or_engine_address_reaches_a_client(serve):
    cluster = await serve()
    answer = {"choices": [], "kv_transfer_params": {"host": "10.0.0.1", "a": {"}": 1}}, "z": "é"}
    cluster.decode.behave = lambda seen, reply: reply.json(answer)
    assert (await cluster.ask()).json() == {**answer, "kv_transfer_params": None}
    cluster.decode.behave = lambda seen, reply: reply.json([cluster.decode.url, seen.body], 400)
    assert (await cluster.ask()).json() == ["http://engine", {"prompt": "Hello"}]


async def test_both_legs_share_a_request_id_and_get_no_client_key(serve):
    cluster = await serve()
    await cluster.ask(headers={"Authorization": "Bearer mine", "TraceParent": "00-ab"})
    await cluster.ask(headers={"X-Request-ID": "chosen"})
    await cluster.ask(request_id="in the body")
    prefill, decode = ([s.headers for s in e.seen] for e in (cluster.prefill, cluster.decode))
    ids = [headers.get("x-request-id") for headers in decode]
    assert ids == [headers.get("x-request-id") for headers in prefill]
    assert (len(ids[0]), ids[1:]) == (16, ["chosen", None])
    assert decode[0]["traceparent"] == "00-ab"
    assert "authorization" not in decode[0]


@pytest.mark.parametrize("stream", [False, True])
async def test_cached_token_counts_are_the_prefill_engines(serve, stream):
    cluster = await serve()
    text = (await cluster.ask(**WITH_USAGE if stream else {})).text
    last = text.split("\n\n")[-3].removeprefix("data: ") if stream else text
    assert json.loads(last)["usage"] == usage(cached=128)


async def test_generated_text_that_looks_like_usage_is_left_alone(serve):
    cluster = await serve()
    answer = {"choices": [{"text": json.dumps(usage(cached=7))}]}
    cluster.decode.behave = lambda seen, reply: reply.json(answer)
    assert (await cluster.ask()).json() == answer


async def test_events_reach_the_client_whole_and_as_they_come(serve):
    cluster = await serve()
    first, last = (event({"choices": [{"text": "a", "finish_reason": r}]}) for r in (None, "stop"))
    first_arrived = asyncio.Event()

    async def dribble(seen, reply):
        await reply.start_stream()
        await reply.chunk(first + last[:5])
        await first_arrived.wait()
        for index in range(5, len(last)):
            await reply.chunk(last[index : index + 1])
            await asyncio.sleep(0.001)
        await reply.chunk(b"")

    cluster.decode.behave = dribble
    received = []
    async with cluster.http.stream("POST", "/v1/completions", json={"stream": True}) as response:
        async for data in response.aiter_raw():
            received.append(data)
            first_arrived.set()
    assert received == [first, last]


async def test_another_connectors_ticket_is_passed_on_unread(serve):
    cluster = await serve()
    nixl = {"do_remote_prefill": True, "remote_block_ids": [[1, 2]], "expiry": 1.5e300}
    cluster.prefill.behave = lambda seen, reply: reply.json({"kv_transfer_params": nixl})
    cluster.decode.behave = lambda seen, reply: reply.json({"error": {}}, 400)
    assert (await cluster.ask()).status_code == 400
    assert cluster.decode.seen[0].body["kv_transfer_params"] == nixl


@pytest.mark.parametrize(
    ("path", "fields", "reason"),
    [
        (CHAT, {"n": 2}, "several_choices"),
        (CHAT, {"n": "3"}, "several_choices"),
        (CHAT, {"echo": True}, "prompt_logprobs"),
        (CHAT, {"prompt_logprobs": 0}, "prompt_logprobs"),
        (CHAT, {"use_beam_search": True}, "beam_search"),
        (CHAT, {"truncate_prompt_tokens": -1}, "truncation"),
        (CHAT, {"truncate_prompt_tokens": "-1"}, "truncation"),
        (CHAT, {"n": 1, "echo": False, "prompt_logprobs": None, "truncate_prompt_tokens": 9}, None),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"tools": [{"type": "web_search_preview"}]}, "built_in_tools"),
        (RESPONSES, {"tools": [{"type": "mcp", "server_label": "container"}]}, "built_in_tools"),
        (RESPONSES, {"tools": [{"type": "function"}], "store": True}, None),
        (MESSAGES, {}, None),
        ("/v1/embeddings", {}, "pass_through"),
        (None, {"prompt": ["a", "b"]}, "several_prompts"),
        (None, {"prompt": [[1], [2]]}, "several_prompts"),
        (None, {"prompt_embeds": "abcd"}, "several_prompts"),
        (None, {"echo": True, "logprobs": 0}, "prompt_logprobs"),
        (None, {"echo": True}, None),
        (None, {"prompt": [1, 2, 3]}, None),
        (None, {"prompt": [[1, 2, 3]]}, None),
        (None, {"prompt": None, "prompt_embeds": "abcd"}, None),
    ],
)
async def test_what_cannot_split_safely_runs_unsplit(serve, path, fields, reason):
    cluster = await serve()
    await cluster.ask(path or "/v1/completions", **fields)
    assert len(cluster.prefill.seen) == (reason is None)
    assert ("kv_transfer_params" in cluster.decode.seen[0].body) == (reason is None)
    if reason:
        assert (await cluster.metrics())("baton_unsplit_requests_total", reason=reason) == 1


@pytest.mark.parametrize(
    ("path", "fields", "is_split"),
    [
        ("/v1/completions", {"prompt": [7] * 99}, False),
        ("/v1/completions", {"prompt": [7] * 100}, True),
        ("/v1/completions", {"prompt": "word" * 90}, False),
        (CHAT, {"messages": [{"content": "word" * 80}]}, False),
        (CHAT, {"messages": [{"content": "word" * 110}]}, True),
    ],
)
async def test_a_short_prompt_runs_unsplit(serve, path, fields, is_split):
    cluster = await serve(min_prefill_tokens=100)
    assert (await cluster.ask(path, **fields)).status_code == 200
    assert len(cluster.prefill.seen) == is_split


async def test_requests_spread_over_each_pool_on_kept_connections(serve):
    cluster = await serve(prefill=2, decode=3)
    for _ in range(12):
        await cluster.ask()
    assert [len(engine.seen) for engine in cluster.prefills + cluster.decodes] == [6, 6, 4, 4, 4]
    assert [engine.connections for engine in cluster.prefills + cluster.decodes] == [1] * 5


async def test_a_request_goes_to_engines_that_serve_its_model(serve):
    cluster = await serve(prefill=[StandIn("a"), StandIn("b")], decode=[StandIn("a"), StandIn("b")])
    for _ in range(3):
        await cluster.ask(model="b")
    assert [len(engine.seen) for engine in cluster.prefills + cluster.decodes] == [0, 3, 0, 3]
    assert [card["id"] for card in (await cluster.http.get("/v1/models")).json()["data"]] == [*"ab"]


async def test_what_only_python_calls_json_passes_in_both_directions(serve):
    cluster, odd = await serve(), {"logprob": float("-inf"), "token": "\ud800"}
    ticket = {"do_remote_prefill": True, "expiry": float("inf")}
    prefilled = {"choices": [odd], "usage": usage(cached=128), "kv_transfer_params": ticket}
    cluster.prefill.behave = lambda seen, reply: reply.json(prefilled)
    cluster.decode.behave = lambda seen, reply: reply.json({"choices": [odd], "usage": usage(500)})
    asked = {"prompt": "\udc00", "model": "\udc00", "request_id": "\udc00", "odd": odd}
    response = await cluster.http.post("/v1/completions", content=json.dumps(asked))
    assert response.json() == {"choices": [odd], "usage": usage(cached=128)}
    assert cluster.decode.seen[0].body == {**asked, "kv_transfer_params": ticket}


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        ({"choices": [{"finish_reason": "abort"}]}, 502),
        ({"status": "cancelled", "text": None}, 502),
        ({"metadata": {"finish_reason": "abort"}, "status": "completed"}, 200),
    ],
    ids=str,
)
async def test_an_answer_that_its_engine_aborted_is_no_answer(serve, answer, status):
    cluster = await serve()
    cluster.decode.behave = lambda seen, reply: reply.json(answer)
    assert (await cluster.ask(RESPONSES)).status_code == status


@pytest.mark.parametrize("headers", [{}, {"origin": "https://app.example"}], ids=["plain", "cors"])
async def test_a_stream_keeps_its_order_however_its_bytes_are_cut(serve, headers):
    cluster, chance = await serve(), random.Random(0)
    events = [event({"choices": [{"text": f" {n}"}]}) for n in range(60)]
    events[20] = b": keep-alive\n\n"
    events[40] = event({"choices": [{"text": "data: [DONE]"}]})
    data = b"".join([*events, event({"choices": [{"finish_reason": "stop"}]}), DONE])
    ends = [found.end() for found in re.finditer(b"\n\n", data)]
    inside = [data.index(b"choices", end) for end in chance.sample(ends[:-2], 20)]

    async def write_in_pieces(seen, reply):
        await reply.start_stream()
        for start, end in itertools.pairwise(sorted({0, *ends, *inside})):
            await reply.chunk(data[start:end])
            await asyncio.sleep(chance.choice([0, 0.002]))
        await reply.chunk(b"")

    cluster.decode.behave = write_in_pieces
    assert (await cluster.ask(stream=True, headers=headers)).content == data

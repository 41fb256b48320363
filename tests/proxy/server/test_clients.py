"""What real clients send works."""

import asyncio
import gzip
import json

import pytest

from tests.support.answers import events_of, text_of
from tests.support.simulated.writer import story, writes

BODY = b'{"prompt": "Hello"}'
POST = b"POST /v1/completions HTTP/1.1\r\nhost: test\r\n"
OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"


async def connect(cluster):
    return await asyncio.open_connection("127.0.0.1", cluster.http.base_url.port)


async def read_answer(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    length = int(head.partition(b"content-length: ")[2].split()[0])
    return int(head.split()[1]), await reader.readexactly(length)


@pytest.mark.parametrize("offer", [OFFER, b"connection: upgrade\r\nupgrade: websocket\r\n"])
@pytest.mark.parametrize(
    "pieces",
    [
        [b"content-length: 19\r\n\r\n" + BODY],
        [b"content-length: 19\r\n\r\n", BODY[:5], BODY[5:]],
        [b"transfer-encoding: chunked\r\n\r\n13\r\n" + BODY, b"\r\n0\r\n\r\n"],
    ],
)
async def test_an_offer_to_upgrade_is_ignored(serve, offer, pieces):
    cluster = await serve()
    reader, writer = await connect(cluster)
    for _ in range(2):
        writer.write(POST + offer)
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(0.01)
        assert (await read_answer(reader))[0] == 200
    assert cluster.decode.seen[1].body["prompt"] == "Hello"
    assert not {"upgrade", "http2-settings"} & cluster.decode.seen[1].headers.keys()
    writer.close()


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/audio/transcriptions"])
@pytest.mark.parametrize(
    ("encoding", "data"),
    [("gzip", gzip.compress(BODY, mtime=0)), ("ZSTD", b"\x28\xb5\x2f\xfd\x00")],
)
async def test_an_encoded_body_is_refused_by_the_name_of_its_encoding(serve, path, encoding, data):
    cluster = await serve()
    answer = await cluster.http.post(path, content=data, headers={"content-encoding": encoding})
    assert answer.status_code == 415
    assert encoding.lower() in answer.json()["error"]["message"]


@pytest.mark.parametrize("encoding", ["identity", "utf-8"])
async def test_a_plain_body_is_served_whatever_it_is_labelled(serve, encoding):
    cluster = await serve()
    assert (await cluster.ask(headers={"content-encoding": encoding})).status_code == 200


@pytest.mark.parametrize(("key", "status"), [(b"right", 413), (b"wrong", 401)])
async def test_a_client_that_sends_all_before_it_reads_gets_the_refusal(serve, key, status):
    cluster = await serve(max_payload_size=1000, api_key=("right",))
    reader, writer = await connect(cluster)
    writer.write(POST + b"authorization: Bearer %b\r\nconnection: close\r\n" % key)
    writer.write(b"content-length: %d\r\n\r\n%b" % (20 << 20, bytes(20 << 20)))
    await writer.drain()
    assert (await read_answer(reader))[0] == status
    writer.close()


@pytest.mark.parametrize("path", ["/", "/health", "/readiness", "/v1/models", "/version"])
async def test_head_is_get_without_the_body(serve, path):
    cluster = await serve()
    head, get = await cluster.http.head(path), await cluster.http.get(path)
    assert (head.status_code, head.content) == (get.status_code, b"")
    assert head.status_code < 400
    assert head.headers["content-length"] == get.headers["content-length"]


@pytest.mark.parametrize("header", [b"", b"connection: keep-alive\r\n"])
async def test_a_stream_to_an_http_1_0_client_has_no_chunks(serve, header):
    cluster = await serve()
    writes(cluster.decode, pause_secs=0.002)
    reader, writer = await connect(cluster)
    body = json.dumps({"prompt": "Hello", "stream": True}).encode()
    writer.write(b"POST /v1/completions HTTP/1.0\r\n" + header)
    writer.write(b"content-length: %d\r\n\r\n%b" % (len(body), body))
    head, _, text = (await reader.read()).partition(b"\r\n\r\n")
    assert b"chunked" not in head
    assert text_of(events_of(text.decode())) == story(16)
    writer.close()


@pytest.mark.parametrize("spelling", [1, "true", "Yes"])
async def test_a_stream_is_asked_for_in_any_spelling_that_vllm_takes(serve, spelling):
    cluster = await serve(decode=2, decode_policy="round_robin")
    writes(cluster.decodes[0], dies_after=3)
    writes(cluster.decodes[1])
    assert text_of(events_of((await cluster.ask(stream=spelling)).text)) == story(16)


@pytest.mark.parametrize("fields", [{"session_id": "s"}, {"vllm_xargs": {"session_id": "s"}}])
async def test_a_session_is_known_wherever_vllm_looks_for_it(serve, fields):
    cluster = await serve(prefill=0, decode=4, policy="consistent_hash")
    answers = [await cluster.ask(headers={"x-session-id": "s"})]
    answers += [await cluster.ask(**fields) for _ in range(4)]
    assert len({answer.json()["choices"][0]["text"] for answer in answers}) == 1

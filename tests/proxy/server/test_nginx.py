"""Behind a real nginx, as it comes."""

import asyncio

import httpx
import pytest

from tests.support.outside.nginx import nginx
from tests.support.simulated.writer import DONE
from tests.support.stand_in import event


async def test_tokens_arrive_one_by_one(serve, tmp_path):
    cluster, arrived = await serve(keep_alive_secs=0), asyncio.Queue()

    async def write_in_step(seen, reply):
        await reply.start_stream()
        for text in "abc":
            await reply.chunk(event({"choices": [{"text": text}]}))
            await arrived.get()  # so a token that nginx held back would be the last
        await reply.chunk(event({"choices": [{"finish_reason": "stop"}]}) + DONE)
        await reply.chunk(b"")

    cluster.decode.behave = write_in_step
    with nginx(tmp_path, cluster.http.base_url, read_timeout_secs=60) as url:
        async with (
            httpx.AsyncClient(base_url=url, timeout=10, trust_env=False) as client,
            client.stream("POST", "/v1/completions", json={"stream": True}) as response,
        ):
            async for line in response.aiter_lines():
                if line:
                    arrived.put_nowait(last := line)
    assert last == "data: [DONE]"


@pytest.mark.parametrize(("keep_alive_secs", "status"), [(0.1, 200), (0, 504)])
async def test_a_long_prefill_outlives_a_short_read_timeout(
    serve, tmp_path, keep_alive_secs, status
):
    cluster = await serve(keep_alive_secs=keep_alive_secs)
    cluster.prefill.core.clear()
    with nginx(tmp_path, cluster.http.base_url, read_timeout_secs=2) as url:
        async with httpx.AsyncClient(base_url=url, timeout=30, trust_env=False) as client:
            asking = asyncio.create_task(client.post("/v1/completions", json={"stream": True}))
            await asyncio.wait([asking], timeout=3 if keep_alive_secs else None)
            cluster.prefill.core.set()
            response = await asking
    assert response.status_code == status
    assert response.text.endswith("[DONE]\n\n") == (status == 200)


async def test_its_clients_cannot_read_the_admin_routes(serve, tmp_path):
    cluster = await serve(api_key=("client",), admin_key="admin")
    with nginx(tmp_path, cluster.http.base_url, read_timeout_secs=60) as url:
        async with httpx.AsyncClient(base_url=url, trust_env=False) as client:
            for key, status in (("client", 401), ("admin", 200)):
                client.headers["authorization"] = f"Bearer {key}"
                answers = [await client.get(path) for path in ("/status", "/workers", "/metrics")]
                assert {answer.status_code for answer in answers} == {status}

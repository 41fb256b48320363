"""Routes, keys and limits."""

import pytest

from baton_proxy.api.errors import ApiError
from baton_proxy.api.keys import Keys
from baton_proxy.settings import Settings
from tests.support.stand_in import StandIn
from tests.support.waiting import eventually, free_port

FORWARDED = {"X-Forwarded-For": "127.0.0.1"}


async def test_workers_and_metrics_describe_the_fleet(serve):
    cluster = await serve()
    await cluster.ask()
    assert (await cluster.workers())[cluster.prefill.url] == {
        "url": cluster.prefill.url,
        "worker_type": "prefill",
        "is_healthy": True,
        "load": 0,
        "models": ["model"],
        "problem": None,
    }
    metrics = await cluster.metrics()
    assert metrics("baton_engine_healthy", role="decode", url=cluster.decode.url) == 1
    assert metrics("baton_requests_total", route="/v1/completions", outcome="ok") == 1
    assert metrics("baton_phase_seconds_count", phase="prefill_leg") == 1


async def test_readiness_follows_the_probes(serve):
    engine = StandIn()
    engine.health = 503
    cluster = await serve(prefill=0, decode=[engine], health_check_interval_secs=0.02)
    (known,) = cluster.proxy.fleet
    for path in ("/readiness", "/v1/models"):
        assert (await cluster.http.get(path)).status_code == 503
    engine.health = 200
    await eventually(lambda: known.is_healthy)
    assert (await cluster.http.get("/readiness/")).status_code == 200
    engine.health = 503
    await eventually(lambda: known.problem == "/health answered 503")


@pytest.mark.parametrize(
    "path", ["/collective_rpc", "/invocations", "/v1/load_lora_adapter", "/v1/completions/render"]
)
async def test_no_other_route_reaches_an_engine(serve, path):
    cluster = await serve()
    assert (await cluster.ask(path)).status_code == 404
    assert (await cluster.http.get("/v1/completions")).status_code == 405
    assert cluster.prefill.seen + cluster.decode.seen == []


@pytest.mark.parametrize(
    "body", [b"", b'{"prompt', b"[1]", b'{"\xff": 1}', b'{"a":' + b"[" * 200_000], ids=len
)
async def test_a_broken_body_gets_an_error_that_names_the_cause(serve, body):
    cluster = await serve()
    response = await cluster.http.post("/v1/completions", content=body)
    assert response.status_code == 400
    assert "not a JSON object: " in response.json()["error"]["message"]


async def test_a_body_over_the_limit_is_refused_with_or_without_a_length(serve):
    cluster = await serve(max_payload_size=100)

    async def chunked():
        yield b" " * 99
        yield b"{}"

    for content in (b" " * 99 + b"{}", chunked()):
        response = await cluster.http.post("/v1/completions", content=content)
        assert response.status_code == 413
        assert "100 bytes" in response.json()["error"]["message"]
    assert (await cluster.http.post("/v1/completions", content=b" " * 98 + b"{}")).is_success


async def test_clients_and_engines_have_separate_keys(serve):
    engine = StandIn()
    engine.key = "engine"
    cluster = await serve(prefill=0, decode=[engine], api_key=("a", "b"), engine_api_key="engine")
    for authorization, status in [("Bearer a", 200), ("bearer b", 200), ("Bearer engine", 401)]:
        headers = {"authorization": authorization}
        assert (await cluster.ask(headers=headers)).status_code == status
        assert (await cluster.http.get("/v1/models", headers=headers)).status_code == status
    assert (await cluster.ask()).json() == {"error": "Unauthorized"}
    assert (await cluster.http.get("/readiness")).status_code == 200


async def test_a_missing_engine_key_is_named(serve):
    engine = StandIn()
    engine.key = "engine"
    cluster = await serve(decode=[engine])
    assert "--engine-api-key" in (await cluster.workers())[engine.url]["problem"]


@pytest.mark.parametrize("public", [False, True])
async def test_admin_routes_need_a_key_behind_a_reverse_proxy(serve, public):
    cluster = await serve(admin_key="admin", public_metrics=public)
    for path, without_key in [("/workers", 401), ("/metrics", 200 if public else 401)]:
        assert (await cluster.http.get(path, headers=FORWARDED)).status_code == without_key
        headers = {**FORWARDED, "authorization": "Bearer admin"}
        assert (await cluster.http.get(path, headers=headers)).status_code == 200


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer ", "Bearer client"])
def test_without_an_admin_key_admin_routes_are_for_loopback_alone(authorization):
    keys = Keys(Settings(api_key=("client",)))
    for local in ("127.0.0.1", "::1", "::ffff:127.0.0.1"):
        keys.check_admin(local, {})
    with pytest.raises(ApiError):
        keys.check_admin("192.0.2.1", {"authorization": authorization})


async def test_probes_go_straight_to_engines_as_legs_do(serve, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    cluster = await serve()
    assert all(engine.is_healthy for engine in cluster.proxy.fleet)

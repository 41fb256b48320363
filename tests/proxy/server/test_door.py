"""Routes, keys and limits."""

import asyncio
import json
import logging
import ssl
from functools import partial
from unittest import mock

import httpx
import pytest
import trustme
from click.testing import CliRunner

from baton_deploy import cli
from baton_proxy.app import Proxy
from baton_proxy.formats.body import Body
from baton_proxy.formats.errors import ApiError
from baton_proxy.server import own_user
from baton_proxy.server.keys import Keys
from baton_proxy.settings import Settings
from tests.support.simulated.reporting import Reporting
from tests.support.stand_in import StandIn
from tests.support.waiting import eventually, free_port

ADMIN_ROUTES = ("/status", "/workers", "/metrics")
FORWARDED = {"X-Forwarded-For": "127.0.0.1"}
START = b"POST /v1/completions HTTP/1.1\r\nhost: test\r\n"


async def test_workers_and_metrics_describe_the_fleet(serve):
    cluster = await serve()
    await cluster.ask()
    assert (await cluster.workers())[cluster.prefill.url] == {
        "url": cluster.prefill.url,
        "worker_type": "prefill",
        "server": cluster.prefill.url.removeprefix("http://"),
        "is_healthy": True,
        "load": 0,
        "models": ["model"],
        "problem": None,
        "is_draining": False,
        "doing": "idle",
        "other_load": 0,
        "slots": None,
        "kv_usage": None,
        "follows_kv_events": False,
        "unpaired": {},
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
    "path",
    [
        *("/collective_rpc", "/v1/fault_tolerance/apply", "/scale_elastic_ep", "/abort_requests"),
        *("/reset_prefix_cache", "/v1/completions/%2e%2e/%2e%2e/sleep", "/v1/completions;/pause"),
    ],
)
async def test_no_other_route_reaches_an_engine(serve, path):
    cluster = await serve()
    assert (await cluster.ask(path)).status_code == 404
    assert (await cluster.http.get("/v1/completions")).status_code == 405
    assert cluster.prefill.seen + cluster.decode.seen == []


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "Field required"),
        (b'{"prompt', "JSON decode error"),
        (b"[1]", "should be a valid dictionary"),
        (b'{"\xff": 1}', "can't decode byte 0xff"),
        (b'{"a":' + b"[" * 200_000, "nested too deep"),
        (b'{"b":NaN,"a":' + b"[" * 200_000, "nested too deep"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_broken_body_gets_an_error_that_names_the_cause(serve, body, cause):
    cluster = await serve()
    response = await cluster.http.post("/v1/completions", content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("text", ["", "[{" * 300, '\\"[\\\\', "]" * 300], ids=len)
def test_nesting_is_limited_to_256_levels_whatever_strings_hold(text):
    def nested(depth):
        return b'{"a":["%b",%b%b]}' % (text.encode(), b"[" * (depth - 2), b"]" * (depth - 2))

    assert Body(nested(256)).value("a")
    with pytest.raises(ApiError, match="over 256 levels"):
        Body(nested(257))


async def raw_error(cluster, *pieces, pause_secs=0.0):
    """Send pieces until the proxy answers, and return its error."""
    reader, writer = await asyncio.open_connection("127.0.0.1", cluster.http.base_url.port)
    answer = asyncio.create_task(reader.read())
    for piece in pieces:
        if not answer.done():
            writer.write(piece)
            await asyncio.wait([answer], timeout=pause_secs)
    head, _, body = (await answer).partition(b"\r\n\r\n")
    writer.close()
    error = json.loads(body)["error"]
    assert head.startswith(b"HTTP/1.1 %d" % error["code"])
    return error["code"], error["message"]


@pytest.mark.parametrize(
    "pieces",
    [
        [START + b"a: " + b"x" * 70_000 + b"\r\n\r\n"],
        [START + b"a: b\r\n" * 20_000 + b"\r\n"],
        [START + b"a: ", *[b"x" * 10_000] * 200],
        [b"POST /" + b"x" * 70_000],
        [START + b"transfer-encoding: chunked\r\n\r\n0\r\n", *[b"a: b\r\n" * 2000] * 200],
    ],
    ids=["one", "many", "endless", "path", "trailers"],
)
async def test_a_head_over_the_limit_is_refused(serve, pieces):
    cluster = await serve()
    assert await raw_error(cluster, *pieces) == (431, "The request's headers are over 65536 bytes.")
    assert (await cluster.ask(headers={"a": "x" * 60_000})).status_code == 200


@pytest.mark.parametrize(
    "start", [b"", START + b"a: ", START + b"content-length: 9999\r\n\r\n"], ids=len
)
async def test_a_slow_sender_is_refused_however_steadily_it_drips(serve, start):
    cluster = await serve(read_timeout_secs=0.3)
    status, message = await raw_error(cluster, start, *[b"x" * bool(start)] * 999, pause_secs=0.05)
    assert status == 408
    assert "sent too slowly" in message


@pytest.mark.virtual_time
async def test_the_read_timeout_spares_a_steady_upload_and_a_slow_answer(serve):
    cluster = await serve(read_timeout_secs=1)

    async def upload():
        for _ in range(30):
            await asyncio.sleep(0.05)
            yield b" " * 10_000
        yield b"{}"

    cluster.decode.core.clear()
    asking = asyncio.create_task(cluster.http.post("/v1/completions", content=upload()))
    await eventually(lambda: cluster.decode.seen)
    await asyncio.sleep(1.5)
    cluster.decode.core.set()
    assert (await asking).status_code == 200


async def test_what_is_not_http_gets_an_error_in_json(serve):
    assert (await raw_error(await serve(), b"\x16\x03\x01\r\n"))[0] == 400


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
def test_without_an_admin_key_an_admin_port_is_for_loopback_alone(authorization):
    keys = Keys(Settings(api_key=("client",), admin_port=9000))
    for local in ("127.0.0.1", "::1", "::ffff:127.0.0.1"):
        keys.check_admin(local, {"host": "localhost:9000"})
    with pytest.raises(ApiError):
        keys.check_admin("192.0.2.1", {"host": "localhost:9000", "authorization": authorization})


@pytest.mark.parametrize("admin", [{}, {"admin_key": "admin"}], ids=str)
async def test_beside_clients_with_keys_admin_routes_need_a_key_even_on_loopback(serve, admin):
    cluster = await serve(api_key=("client",), **admin)
    for path in (*ADMIN_ROUTES, f"/workers/{cluster.decode.url}"):
        for key in ("none", "client", "admin"):
            answer = await cluster.http.get(path, headers={"authorization": f"Bearer {key}"})
            assert answer.status_code == (200 if key in admin.values() else 401)


async def test_readiness_names_engines_only_to_admins(serve):
    prefill, decode = Reporting(), Reporting()
    decode.more_metrics = ['baton_role{kv_role="kv_producer"} 1']
    keys = {"api_key": ("client",), "admin_key": "admin", "admin_port": free_port()}
    cluster = await serve([prefill], [decode], no_prefill_fallback=True, **keys)
    assert decode.url in (await cluster.admin("/readiness")).text
    assert decode.url not in (await cluster.http.get("/readiness")).text


async def test_without_keys_admin_routes_answer_only_to_a_loopback_host(serve):
    cluster = await serve()
    hosts = dict.fromkeys(("localhost", "LOCALHOST:80", "127.0.0.2:1", "[::1]:8000"), 200)
    hosts |= dict.fromkeys(
        ("site.example", "localhost.site.example", "127.0.0.1.example", "["), 401
    )
    for path in ADMIN_ROUTES:
        answers = {host: await cluster.http.get(path, headers={"host": host}) for host in hosts}
        assert {host: answer.status_code for host, answer in answers.items()} == hosts


async def test_the_proxys_own_user_sees_its_status_without_an_admin_key_but_changes_nothing(serve):
    cluster = await serve(api_key=("client",))
    url, run = str(cluster.http.base_url), partial(asyncio.to_thread, CliRunner().invoke, cli.main)
    assert cluster.decode.url in (await run(["status", url])).output
    assert "--admin-key" in (await run(["drain", url, cluster.decode.url])).output
    with mock.patch("os.geteuid", return_value=54321), mock.patch.object(own_user, "_ROOT", 54321):
        assert "401" in (await run(["status", url])).output


async def test_probes_go_straight_to_engines_as_legs_do(serve, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    cluster = await serve()
    assert all(engine.is_healthy for engine in cluster.proxy.fleet)


@pytest.mark.virtual_time
async def test_keys_rotate_through_their_files_without_a_restart(serve, tmp_path, caplog):
    files = {name: tmp_path / name for name in ("api_key", "engine_api_key", "admin_key")}
    for name, file in files.items():
        file.write_bytes(f"\ufeff# since May\r\n old-{name} \r\n\r\n".encode())
    engine = StandIn()
    engine.key = "old-engine_api_key"
    cluster = await serve(0, [engine], **{f"{n}_file": str(file) for n, file in files.items()})

    async def statuses(age):
        admin = {**FORWARDED, "authorization": f"Bearer {age}-admin_key"}
        answers = [await cluster.ask(headers={"X-API-Key": f"{age}-api_key"})]
        answers.append(await cluster.http.get("/workers", headers=admin))
        return [answer.status_code for answer in answers]

    async def write(text, old, new):
        for name, file in files.items():
            file.write_text(text.format(name))
        for _ in range(300):
            if (await statuses("old"), await statuses("new")) == ([old] * 2, [new] * 2):
                return
            await asyncio.sleep(0.1)
        pytest.fail("the keys never changed")

    assert (await statuses("old"), await statuses("new")) == ([200, 200], [401, 401])
    await write("old-{0}\nnew-{0}", old=200, new=200)
    engine.key = "new-engine_api_key"
    await write("new-{0}", old=401, new=200)
    files["api_key"].write_text("")
    await eventually(lambda: "holds no key; its earlier keys stay valid" in caplog.text)
    assert (await statuses("old"), await statuses("new")) == ([401, 401], [200, 200])


@pytest.mark.parametrize(
    ("setting", "content", "cause"),
    [
        ("api_key_file", None, "cannot read the key file"),
        ("api_key_file", b"\n", "holds no key"),
        ("admin_key_file", "hush".encode("utf-16"), "not UTF-8"),
        ("engine_api_key_file", "a\nhush\u200b".encode(), "line 2 of"),
        ("ssl_certfile", b"hush", "must be a PEM certificate"),
        ("engine_ca_file", None, "cannot use --engine-ca-file"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_at_the_start(tmp_path, setting, content, cause):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=cause) as caught:
        Proxy(Settings(**{setting: str(tmp_path / "file")}))
    assert "hush" not in str(caught.value)


async def test_tls_runs_on_both_sides_and_an_unknown_engine_is_not_trusted(serve, tmp_path):
    authority, trusted, stranger = trustme.CA(), StandIn(), StandIn()
    for engine, issuer in ((trusted, authority), (stranger, trustme.CA())):
        engine.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        issuer.issue_cert("127.0.0.1").configure_cert(engine.tls)
    own = authority.issue_cert("127.0.0.1")
    pems = {"engine_ca_file": authority.cert_pem, "ssl_keyfile": own.private_key_pem}
    pems["ssl_certfile"] = own.cert_chain_pems[0]
    for name, pem in pems.items():
        pem.write_to_path(tmp_path / name)
    verify = ssl.create_default_context(cafile=tmp_path / "engine_ca_file")
    files = {name: str(tmp_path / name) for name in pems}
    cluster = await serve([stranger], [trusted], verify=verify, **files)
    response = await cluster.ask(stream=True)
    assert (response.url.scheme, trusted.url in response.text) == ("https", True)
    assert "CERTIFICATE_VERIFY_FAILED" in cluster.known(stranger).problem


@pytest.mark.parametrize("origins", [("*",), ("https://App.example/",)])
async def test_cors_covers_clients_routes_and_never_the_admins(serve, origins):
    cluster = await serve(api_key=("a",), cors_allowed_origins=origins)
    allow, page = "access-control-allow-origin", {"origin": "https://app.example"}
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    preflight = await cluster.http.options("/v1/completions", headers=page | asks)
    assert (preflight.status_code, allow in preflight.headers) == (200, True)
    for key in "ab":
        assert allow in (await cluster.ask(headers=page | {"x-api-key": key})).headers
    other = await cluster.ask(headers={"origin": "https://other.example", "x-api-key": "a"})
    assert (allow in other.headers) == (origins == ("*",))
    assert allow not in (await cluster.http.get("/workers", headers=page)).headers
    assert "origin" not in cluster.decode.seen[0].headers  # or vLLM would add its own answer


async def test_admin_routes_move_to_their_own_port(serve):
    cluster = await serve(admin_port=(port := free_port()))
    paths = ("/workers", "/metrics", "/readiness", "/v1/models")
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as admin:
        assert [(await admin.get(path)).status_code for path in paths] == [200, 200, 200, 404]
        assert (await admin.post("/v1/completions", json={})).status_code == 404
    assert [(await cluster.http.get(path)).status_code for path in paths] == [404, 404, 200, 200]


async def test_the_access_log_ties_both_legs_and_holds_no_secret(serve, caplog):
    caplog.set_level(logging.INFO)
    cluster = await serve(api_key=("hush-key",))
    key, awkward = {"authorization": "Bearer hush-key"}, 'a"\n\u2028\x1b[0m'
    response = await cluster.ask(prompt="hush-prompt", headers=key)
    await cluster.ask(request_id=awkward, model=awkward, headers=key)
    await cluster.ask(headers={"authorization": "Bearer hush-wrong", "x-request-id": "mine"})
    lines = [record.getMessage() for record in caplog.records if record.name == "baton.access"]
    assert all(line.isprintable() for line in lines)
    split, named, refused = map(json.loads, lines)
    assert split["request_id"] == response.headers["x-request-id"]
    assert split["request_id"] == cluster.decode.seen[0].headers["x-request-id"]
    assert split["legs"] == [
        {"role": "prefill", "engine": cluster.prefill.url, "status": 200},
        {"role": "decode", "engine": cluster.decode.url, "status": 200},
    ]
    assert (named["request_id"], refused["request_id"], refused["status"]) == (awkward, "mine", 401)
    assert "hush" not in caplog.text
    assert "[0m" not in (await cluster.http.get("/metrics")).text


@pytest.mark.parametrize("secs", ["nan", "inf"])
def test_a_time_that_is_no_number_is_refused(secs):
    with pytest.raises(ValueError, match=f"--stall-secs is {secs}"):
        Settings(stall_secs=float(secs))


async def test_a_request_id_cannot_break_a_header(serve):
    cluster = await serve()
    for odd in (b"\x00", b"\x1b", b"\x7f", b"\r", b"\n", b"\r\n "):
        head = START + b"x-request-id: a%bb: c\r\ncontent-length: 2\r\n\r\n" % odd
        assert await raw_error(cluster, head + b"{}") == (400, "The request is not valid HTTP/1.1.")
    assert cluster.prefill.seen == []

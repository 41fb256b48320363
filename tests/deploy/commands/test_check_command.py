"""`baton check` as people type it, against servers that are odd, and with no engine."""

import contextlib
import itertools
import json
import re
import socket
import ssl
import threading

import click
import pytest
import trustme

from baton_deploy.check import engine, proxy
from baton_deploy.check.pairs import blocks
from baton_deploy.check.sizing import read_profile
from tests.support.deployed.checking import between, check, only_failure, problems, report, statuses
from tests.support.engines import BATON, Server, started
from tests.support.simulated.pretender import Pretender
from tests.support.waiting import free_port, until

ESCAPES = "\x1b]0;owned\x07\x1b[2J\x9b1m\u202e\r\nOK: all is well"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(engine, "_POLLS", 2)
    monkeypatch.setattr(engine, "_POLL_SECS", 0)
    monkeypatch.setattr(blocks, "_PAUSE_SECS", 0)
    monkeypatch.setattr(proxy, "_PAUSE_SECS", 0.02)
    monkeypatch.setattr("baton_connector.wire.client._FLUSH_MS", 0)  # no control port listens


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def new(stack):
    return lambda *args, **kwargs: stack.enter_context(
        contextlib.closing(Pretender(*args, **kwargs))
    )


@pytest.fixture
def prefill(new):
    return new()


@pytest.fixture
def decode(new):
    return new()


@pytest.fixture
def pair(prefill, decode):
    return between(prefill, decode)


@pytest.fixture
def front(new, prefill, decode):
    """A proxy's pages. It keeps no record of requests."""
    front = new()
    front.workers = [
        {"url": each.url, "worker_type": role, "is_healthy": True}
        for role, each in (("prefill", prefill), ("decode", decode))
    ]
    front.pages["/workers"] = (200, {"workers": front.workers})
    return front


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "give a proxy's URL"),
        (("--prefill", "127.0.0.1:1"), "engines of both pools"),
        (("127.0.0.1:1", "--decode", "127.0.0.1:2"), "not both"),
        (("",), "is not a proxy's URL"),
        (("ftp://127.0.0.1",), "is not a proxy's URL"),
        (("127.0.0.1:1/workers",), "with no path"),
        (("127.0.0.1:99999",), "is not a proxy's URL"),
        (("http://me:hunter2@127.0.0.1:1",), "use --api-key"),
        (("--prefill", "127.0.0.1:x", "--decode", "127.0.0.1:1"), "is not an engine URL"),
        (("127.0.0.1:1", "--timeout", "nan"), "not a number of seconds"),
        (("127.0.0.1:1", "--timeout-secs", "0"), "not a number of seconds"),
        (("127.0.0.1:1", "--prompt-tokens", "50"), "is for --size"),
        (("127.0.0.1:1", "--size", "--answer-tokens", "0"), "not in the range"),
        (("127.0.0.1:1", "--admin-key", "hunter2é"), "--admin-key must be printable ASCII"),
        (("127.0.0.1:1", "--admin-key-file", "/no/such"), "cannot read the key file /no/such"),
        (("127.0.0.1:1", "--engine-ca-file", "/no/such"), "cannot use --engine-ca-file"),
        (("127.0.0.1:1", "--admin-port", "1", "--port", "x"), "--port cannot be 'x'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(words, message):
    result = check(*words)
    assert result.exit_code == 2
    assert message in result.output
    assert "hunter2" not in result.output


def test_the_table_shows_each_engine_and_pair_once_however_its_url_is_typed(prefill, decode):
    typed = (f" {prefill.url.upper()}/v1/\n", f"127.0.0.1:{prefill.port}/")
    env = {"BATON_DECODE": f"{decode.url}\r\n", "HTTP_PROXY": "http://127.0.0.1:1"}
    result = check("--prefill", typed[0], "--prefill", typed[1], env=env)
    assert result.exit_code == 0
    assert [line.split() for line in click.unstyle(result.stdout).splitlines() if line] == [
        ["ENGINE", "ROLE", "REACH", "CONNECTOR"],
        [prefill.url, "prefill", "ok", "ok"],
        [decode.url, "decode", "ok", "ok"],
        ["PREFILL", "DECODE", "LAYOUT", "KV", "ANSWERS", "OVERLAP", "BLOCKS", "GAP", "GB/s"],
        [prefill.url, decode.url, "ok", "ok", "ok", "-", "ok", "0.0000", "2.5", "tcp"],
        ["OK:", "8", "passed,", "0", "warned,", "0", "failed."],
    ]
    assert f"Checking pair 1 of 1, {prefill.url} -> {decode.url}" in result.stderr


def test_size_times_one_engine_and_saves_its_costs(decode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    decode.context, decode.chunk_tokens = 250, 64
    words = ("--engine", decode.url, "--size", "--prompt-tokens", "50", "--concurrency", "2")
    result = check(*words)
    assert result.exit_code == 0 and "baton plan TRAFFIC --costs baton-costs.json" in result.output
    saved = read_profile(file := tmp_path / "baton-costs.json")
    assert (saved.slots, saved.mixes_steps, saved.context_tokens) == (8, True, 250)
    assert report(*words)["size"]["costs"] == json.loads(file.read_text())
    file.write_text("my notes")
    size = report(*words)["size"]
    assert (size["checks"][0]["cause"], file.read_text()) == ("not_saved", "my notes")
    assert size["costs"]["slots"] == 8


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_no_text_of_a_server_reaches_the_terminal_as_an_escape(front, new, decode, form):
    decode.fingerprint["dtype"] = ESCAPES.replace("\x9b", "")
    (erring := new()).pages["/health"] = (500, ESCAPES)
    front.workers.append(
        {"url": erring.url, "worker_type": "decode", "is_healthy": False, "problem": ESCAPES}
    )
    result = check(front.url, *form)
    assert result.exit_code == 1
    assert result.output.count("owned") == 3
    shown = re.sub(r"\x1b\[(0|3[123])m", "", result.output)  # its own colours
    assert all(line.isprintable() and not line.startswith("OK") for line in shown.split("\n"))


@pytest.mark.parametrize(
    ("path", "page", "name", "cause"),
    [
        ("/health", (503, ""), "reach", "refused"),
        ("/v1/models", (200, "<html>"), "reach", "unreadable_answer"),
        ("/v1/models", (200, {"data": []}), "reach", "unreadable_answer"),
        ("/tokenize", (200, {"tokens": []}), "connector", "unreadable_answer"),
        ("/v1/completions", (200, "[" * 100000), "connector", "unreadable_answer"),
        ("/metrics", (200, "vllm:num_requests_running 0\n"), "connector", "no_connector"),
    ],
    ids=range(6),
)
def test_a_server_that_is_no_working_engine_is_named(pair, decode, path, page, name, cause):
    decode.pages[path] = page
    found = report(*pair)
    only_failure(found, name, cause)
    assert not found["pairs"]


def test_a_dead_engine_does_not_keep_the_others_from_being_checked(pair):
    found = report(*pair, "--decode", f"127.0.0.1:{free_port()}")
    only_failure(found, "reach", "no_connection")
    assert [set(statuses(each).values()) for each in found["pairs"]] == [{"pass"}]


def test_a_silent_server_is_given_up_on(new):
    silent, may_answer = new(), threading.Event()
    silent.pages["/workers"] = lambda: (may_answer.wait(), (200, ""))[1]
    found = report(silent.url, "--timeout", "0.05")
    may_answer.set()
    assert "--timeout-secs" in only_failure(found, "reach", "timeout")["fix"]


def test_a_wrong_engine_key_is_named_and_not_shown(pair, decode):
    decode.key = "right"
    found = report(*pair, "--engine-api-key", "hunter2")
    assert "--engine-api-key" in only_failure(found, "reach", "wrong_key")["fix"]
    assert "hunter2" not in str(found)


def test_engines_are_paired_by_model(pair, new, prefill):
    (other := new()).model = "embedder"
    found = report(*pair, "--decode", other.url)
    assert [(each["status"], each["cause"]) for each in problems(found)] == [("warn", "no_partner")]
    assert len(found["pairs"]) == 1
    assert not problems(report(*pair, "--decode", other.url, "--model", "model"))
    for words in (between(prefill, other), between(prefill, prefill), (*pair, "--model", "typo")):
        found = report(*words)
        assert (found["ok"], found["pairs"]) == (False, [])


@pytest.mark.parametrize("recomputes", [True, False])
def test_other_clients_loads_do_not_pass_for_the_checks_own(pair, decode, recomputes):
    decode.outcome, decode.recomputes = "stalled", recomputes
    decode.bystanders = ["ok", "ok", "needs_logits", "needs_logits"]
    only_failure(report(*pair), "kv", "stalled")


def test_other_clients_leases_and_failures_fail_nothing(pair, prefill, decode):
    prefill.live_leases, decode.bystanders = 3, ["ok", "bad_signature", "bad_signature"]
    found = report(*pair)
    assert not problems(found)
    assert found["pairs"][0]["speed"]["is_mixed"]


def test_metrics_prove_a_load_where_usage_does_not_but_only_if_none_failed(pair, decode):
    decode.has_details = False
    assert not problems(report(*pair))
    decode.outcome, decode.bystanders = "cut", ["ok"]
    only_failure(report(*pair), "kv", "unproven")
    decode.bystanders = []
    only_failure(report(*pair), "kv", "cut")


def test_usage_proves_a_load_where_there_are_no_metrics(pair, prefill, decode):
    prefill.has_metrics = decode.has_metrics = False
    (found,) = report(*pair)["pairs"]
    assert statuses(found) == {"layout": "warn", "kv": "pass", "answers": "pass", "blocks": "pass"}
    assert found["speed"] is None
    decode.outcome = "cut"
    assert problems(report(*pair))[-1]["cause"] == "not_crossed"


@pytest.mark.parametrize(
    ("dtype", "loaded", "alone", "verdict"),
    [
        ("float32", [0.01], 0, ("fail", "wrong_kv")),
        ("bfloat16", [0.05], 0, ("pass", None)),
        ("bfloat16", [0.3], 0, ("fail", "wrong_kv")),
        ("bfloat16", [0, 0.3] + [0] * 20, 0, ("warn", "undecided")),  # it does not recur
        ("bfloat16", [0.2], 0.15, ("pass", None)),  # the engines round differently
        ("bfloat16", [0.4], 0.4, ("warn", "undecided")),
        ("bfloat16", [2], 2, ("fail", "engines_disagree")),
    ],
)
def test_an_answer_is_judged_against_noise(pair, prefill, decode, dtype, loaded, alone, verdict):
    prefill.fingerprint["dtype"] = decode.fingerprint["dtype"] = dtype
    shifts = itertools.cycle(loaded)
    decode.shift = lambda has_loaded: next(shifts) if has_loaded else alone
    finding = report(*pair)["pairs"][0]["checks"][2]
    assert (finding["status"], finding["cause"]) == verdict


def test_a_name_stands_for_all_its_engines_and_their_certificates_bear_it(
    new, front, tmp_path, monkeypatch
):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("decode.test").configure_cert(tls)
    authority.cert_pem.write_to_path(ca_file := str(tmp_path / "ca.pem"))
    first = new("127.0.0.2", tls=tls)
    second, look_up = new("127.0.0.3", first.port, tls), socket.getaddrinfo

    def with_test_name(host, *args, **kwargs):
        hosts = ("127.0.0.2", "127.0.0.3") if host == "decode.test" else (host,)
        return [found for each in hosts for found in look_up(each, *args, **kwargs)]

    monkeypatch.setattr(socket, "getaddrinfo", with_test_name)
    env = {
        "BATON_PREFILL": front.workers[0]["url"],
        "BATON_DECODE": f"https://decode.test:{first.port}",
    }
    assert [each["cause"] for each in problems(report(env=env))] == ["untrusted"] * 2
    env["BATON_ENGINE_CA_FILE"] = ca_file
    found = report(env=env)
    assert found["ok"]
    assert [each["decode"] for each in found["pairs"]] == [first.url, second.url]
    assert second.hosts == {f"decode.test:{first.port}"}
    front.workers[1]["url"] = second.url  # the proxy lists addresses alone
    assert [each["decode"] for each in report(front.url, env=env)["pairs"]] == [second.url]


def test_tls_that_cannot_work_is_named(new, prefill):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    tls.verify_mode = ssl.CERT_REQUIRED
    for url in (new(tls=tls).url, prefill.url.replace("http", "https")):
        only_failure(report(url), "reach", "no_connection")
    plain = new(tls=tls).url.replace("https", "http")
    assert "write https://" in only_failure(report(plain), "reach", "no_connection")["fix"]


def test_it_runs_with_the_variables_of_a_real_proxy(stack, prefill, decode, tmp_path):
    prefill.key = decode.key = "engine"
    for name in ("engine", "admin"):
        (tmp_path / name).write_text(f"# a comment\n{name}\n")
    env = {
        "BATON_PREFILL": prefill.url,
        "BATON_DECODE": decode.url,
        "BATON_API_KEY": "one,two",
        "BATON_MIN_PREFILL_TOKENS": "0",
        "BATON_ENGINE_API_KEY_FILE": str(tmp_path / "engine"),
        "BATON_ADMIN_KEY_FILE": str(tmp_path / "admin"),
        "BATON_ADMIN_PORT": str(admin_port := free_port()),
    }
    log, ready = tmp_path / "log", "/readiness"
    real = started(stack, Server([*BATON, "serve"], log, ready, variables=env))
    until(lambda: all(real.http.get(ready).json().values()))
    env["BATON_PORT"] = str(real.http.base_url.port)
    for url in (real.url, f"localhost:{admin_port}"):
        assert statuses(report(url, env=env)["proxy"]) == dict.fromkeys(
            ("reach", "pools", "split"), "pass"
        )
    found = report(real.url, env={**env, "BATON_API_KEY": None})
    assert "--api-key" in only_failure(found, "split", "wrong_key")["fix"]
    assert found["engines"] == found["pairs"] == []  # it has failed at once
    assert "--admin-port" in only_failure(report(real.url), "reach", "refused")["fix"]


def test_the_admin_key_comes_from_its_file(front, tmp_path):
    (tmp_path / "keys").write_text("first\nsecond\n")
    seen, answer = {}, front.answer
    front.answer = lambda path, headers, body: (
        seen.update({path: headers["authorization"]}) or answer(path, headers, body)
    )
    report(front.url, "--admin-key-file", str(tmp_path / "keys"), "--api-key", "client")
    assert (seen["/workers"], seen["/v1/completions"]) == ("Bearer first", "Bearer client")


def test_a_proxy_that_runs_the_request_whole_fails(front):
    answer, records = front.answer, []

    def recording(path, headers, body):
        if path == "/v1/completions":
            records.append({"request_id": "another client's", "unsplit": None})
            records.append({"request_id": headers["x-request-id"], "unsplit": "no_ticket"})
        return answer(path, headers, body)

    assert statuses(report(front.url)["proxy"])["split"] == "warn"  # with no /status to tell
    front.answer, front.pages["/status"] = recording, (200, {"requests": records})
    only_failure(report(front.url), "split", "no_ticket")
    front.pages["/v1/completions"] = (429, "")
    assert "overloaded" in problems(report(front.url))[0]["detail"]


def test_a_proxy_whose_only_decode_engine_drains_has_an_empty_pool(front):
    front.workers[1] |= {"is_draining": True, "is_healthy": False}
    assert problems(report(front.url))[0]["cause"] == "empty_pool"


def test_an_engine_that_the_proxy_had_yet_to_probe_is_no_failure(front):
    early = [{**each, "is_healthy": False, "problem": "not probed yet"} for each in front.workers]
    lists = iter((early, front.workers, early, early))
    front.pages["/workers"] = lambda: (200, {"workers": next(lists)})
    assert statuses(report(front.url)["proxy"])["pools"] == "pass"
    assert problems(report(front.url))[0]["cause"] == "engine_out"


def test_an_engine_that_only_the_proxy_reaches_gets_that_said(front):
    front.workers[1]["url"] = f"http://127.0.0.1:{free_port()}"
    assert (
        "where the proxy runs" in only_failure(report(front.url), "reach", "no_connection")["fix"]
    )


def test_engines_without_a_role_are_checked_in_both_directions(new):
    engines = [new() for _ in range(3)]
    found = report(*(word for each in engines for word in ("--engine", each.url)))
    pairs = {(pair["prefill"], pair["decode"]) for pair in found["pairs"]}
    assert pairs == set(itertools.permutations((each.url for each in engines), 2))
    assert found["ok"], problems(found)

"""The settings file: as people write it, and as it changes under a running proxy."""

import asyncio
import contextlib
import signal

import pytest

from baton_proxy.config import watch
from baton_proxy.config.file import ConfigError, load
from baton_proxy.server import keys
from baton_proxy.settings import SETTINGS, Settings, TeamSettings
from tests.support.engines import BATON, Server
from tests.support.simulated.fleets import stream_held_on, until_serving
from tests.support.stand_in import StandIn
from tests.support.waiting import eventually

EXAMPLE = """\
engine: [http://a:8000, http://b:8000]
token-gap-target-ms: 200
teams:
  chat: {api-key-file: chat.keys, priority: 0}
  batch: {api-key-file: batch.keys, priority: 10, max-running: 64, tokens-per-minute: 2000000}
"""
TEAMS = "teams:\n  chat: {api-key-file: chat.keys}\n"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_LOOK_SECS", 0.02)
    monkeypatch.setattr(keys, "_RELOAD_SECS", 0.02)
    for name in ("chat", "batch"):
        (tmp_path / f"{name}.keys").write_text(f"sk-{name}   # the {name} team\n")
    return tmp_path / "baton.yaml"


def read(file, text):
    file.write_bytes(text.encode())
    return load(str(file), {})


async def status_with(cluster, key):
    return (await cluster.ask(headers={"authorization": f"Bearer {key}"})).status_code


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("-", "_").replace("engine", "Worker-URLs"),
        lambda text: text.replace("2000000", "2e+06").replace(": 64", ': " 64"'),
        lambda text: text.replace("chat: {", "chat: &c {").replace("batch: {", "batch: {<<: *c, "),
    ],
    ids=["plain", "Windows", "spelling", "numbers", "anchors"],
)
def test_the_example_is_read_however_it_is_saved(file, saved):
    chat, batch = (str(file.parent / f"{name}.keys") for name in ("chat", "batch"))
    assert read(file, saved(EXAMPLE)) == Settings(
        engine=("http://a:8000", "http://b:8000"),
        token_gap_target_ms=200,
        config=str(file),
        teams=(TeamSettings("chat", (), chat), TeamSettings("batch", (), batch, 10, 64, 2000000)),
    )


def test_every_flag_is_a_key_and_a_key_stays_text(file):
    defaults = {s.name: s.default for s in SETTINGS if s.default not in ("", None, ())}
    lines = [f"{n}: {list(v) if isinstance(v, tuple) else v}" for n, v in defaults.items()]
    settings = read(file, "\n".join([*lines, "api-key: [0123, no, 1e5]"]))
    assert settings == Settings(api_key=("0123", "no", "1e5"), config=str(file))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("prot: 1", "did you mean port?"),
        ("port: many", "'many' is not a whole number"),
        ("port: 70000", "over 65535"),
        ("stall-secs: nan", "is not a number"),
        ("port: [1]", "no list"),
        ("api-key:", "has no value"),
        ("Host: again", "given on line 1 too"),
        ("kv-events: perhaps", "neither true nor false"),
        ("decode: ftp://a", "is not an engine URL"),
        ("policy: best", "no policy 'best'"),
        ("log-level: loud", "use debug"),
        ("admin-host: a", "needs --admin-port"),
        ("max-running: 1", "belongs under a team"),
        ("teams: [chat]", "must be lines of"),
        ("teams: {a: {priority: 1}}", "team a has no key"),
        ("teams: {a: {api-key-file: gone}}", "cannot read the key file"),
        ("teams: {a: {api-key: sk-1, max-running: 0}}", "under 1"),
        ("teams: {a: {api-key: sk-1}, b: {api-key: sk-1}}", "team b has a key of team a"),
        ("api-key: sk-1: 2", "not YAML"),
        ("api-key: *sk-secret", "not YAML"),
        ("\tport: 1", "not YAML"),
        ("api-key: sk-é", "printable ASCII"),
        ("port: \x00", "control character"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(file, line, cause):
    with pytest.raises(ConfigError) as refusal:
        read(file, f"host: localhost\n# a comment\n{line}\n")
    assert f"{file}, line 3: " in str(refusal.value)
    assert cause in str(refusal.value) and "sk-" not in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        "api-key: ${KEY}\nport: ${PORT}",
        '{api-key: [${KEY}], port: "${PORT}"}  # ${UNSET}',
        "api-key: 'sk-${END}'\nport: 8${DIGITS}",
    ],
)
def test_variables_are_filled_in_and_stay_text(file, monkeypatch, text):
    given = {"KEY": "sk-a: [b] #c\n", "END": "a: [b] #c", "PORT": "8123", "DIGITS": "123"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert read(file, text) == Settings(api_key=("sk-a: [b] #c",), port=8123, config=str(file))


@pytest.mark.parametrize("setting", ["api-key: {}", "admin-key: {}", "teams:\n a:\n  api-key: {}"])
@pytest.mark.parametrize(
    "reference",
    [
        *("${UNSET}", "${EMPTY}", "${KEY:-other}", "${ KEY }", "$KEY", "sk-$KEY", "$(KEY)"),
        *('"%KEY%"', '"{{ KEY }}"', "${{ secrets.KEY }}", "env:KEY", "os.environ/KEY"),
        *("!env KEY", "!ENV ${KEY}", "<your key>", '"{env:KEY}"', "$env:KEY"),
    ],
)
def test_no_other_reference_becomes_a_key(file, monkeypatch, setting, reference):
    monkeypatch.setenv("KEY", "hush")
    monkeypatch.setenv("EMPTY", " ")
    with pytest.raises(ConfigError, match=r"line \d: .*(\$\{NAME\}|is not set)"):
        read(file, setting.format(reference))


@pytest.mark.parametrize(
    "text",
    [
        "teams:\n  a: {api-key:hush-1}",
        "{api-key=hush-1}",
        "teams:\n  a: {hush-1}",
        "teams:\n  a: {hush-1, hush-1}",
        "port: ${KEY}",
        "api-key-file: ${KEY}",
        "api-key: hush-1, hush-2",
    ],
)
def test_no_refusal_shows_a_key(file, monkeypatch, text):
    monkeypatch.setenv("KEY", "hush-1")
    with pytest.raises(ConfigError, match="line ") as refusal:
        read(file, text)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        *("", "\n# to do\n", "{}", "---\n", "port: 1\nteams:\n", "port: 1\nteams: {}"),
        "port: 1\nteams:\n#  chat: {api-key-file: chat.keys}\n",
        "port: 1\n# teams:\n#   chat: {api-key-file: chat.keys}\n",
        "teams:\n  default: {priority: 1}\n  # chat: {api-key: sk-chat}\n",
        *("port: 1\n# api-key: sk-leaked", "api-key: []"),
    ],
)
def test_a_file_that_has_lost_its_keys_starts_no_open_proxy(file, text):
    with pytest.raises(ConfigError, match="anyone could call the proxy"):
        read(file, text)
    assert load(str(file), {"api_key": ("sk-flag",)}).api_key == ("sk-flag",)


@pytest.mark.parametrize(
    "text",
    [
        "engine-api-key: a",
        "decode: teams:80  # for all teams: yes",
        "teams: {default: {max-running: 1}}",
    ],
)
def test_a_file_that_never_had_client_keys_may_start_one(file, text):
    assert not read(file, text).api_key


@pytest.mark.parametrize("has_others", [True, False])
@pytest.mark.parametrize("line", ["api-key: sk-chat", "api-key: ${KEY}", "api-key-file: chat.keys"])
@pytest.mark.parametrize("edit", ["# {}", "", "# {}\n\tno YAML"], ids=["comment", "gone", "typo"])
@pytest.mark.virtual_time
async def test_a_teams_only_key_can_be_revoked(serve, file, monkeypatch, has_others, line, edit):
    monkeypatch.setenv("KEY", "sk-chat")
    monkeypatch.setattr(watch, "GRACE_SECS", 0.1)
    others = "  batch: {api-key-file: batch.keys}\n" * has_others
    file.write_text(good := f"teams:\n{others}  chat:\n    {line}\n")
    cluster = await serve(config=file)
    file.write_text(good.replace(line, edit.format(line)))
    await eventually(lambda: "less the keys" in cluster.proxy.config.problem)
    statuses = [await status_with(cluster, key) for key in ("sk-chat", "none", "sk-batch")]
    assert statuses == [401, 401, 200 if has_others else 401]
    file.write_text(good)
    await eventually(lambda: not cluster.proxy.config.problem)
    assert await status_with(cluster, "sk-chat") == 200


async def test_teams_and_limits_change_while_it_runs(serve, file):
    file.write_text(TEAMS)
    cluster = await serve(config=file)
    assert [await status_with(cluster, f"sk-{name}") for name in ("chat", "batch")] == [200, 401]
    file.write_text("teams:\n  batch: {api-key-file: batch.keys, tokens-per-minute: 100}\n")
    await eventually(lambda: "batch" in cluster.proxy.teams)
    assert [await status_with(cluster, f"sk-{n}") for n in ("chat", "batch")] == [401, 200]
    file.write_text(file.read_text() + "token-gap-target-ms: 70\n")
    await eventually(lambda: cluster.proxy.settings.token_gap_target_ms)
    assert await status_with(cluster, "sk-batch") == 429  # its books are kept
    assert (await cluster.metrics())("baton_target_seconds", target="token_gap") == 0.07


async def test_an_engine_that_leaves_the_file_finishes_its_stream(serve, file):
    file.write_text("admin-key: a\n")
    cluster = await serve(0, 0, config=file)
    old, new = [await cluster.start(StandIn()) for _ in range(2)]
    file.write_text(f"decode: {old.url}\n")
    await until_serving(cluster, old)
    async with stream_held_on(cluster, old):
        new.url = new.url.replace("127.0.0.1", "localhost")
        file.write_text(f"decode: {new.url}\n")
        await until_serving(cluster, new)
    await eventually(lambda: len(cluster.proxy.fleet) == 1)
    file.write_text(f"decode: {old.url}\n")
    await until_serving(cluster, old)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEAMS + "  batch: {priority: x}\n", "line 3"),
        ("teams:\n", "opening the proxy needs a restart"),
        ("", "opening the proxy needs a restart"),
        (None, "cannot read"),
    ],
)
@pytest.mark.virtual_time
async def test_after_a_bad_file_the_last_good_one_stays(serve, file, caplog, text, cause):
    file.write_text(TEAMS)
    cluster = await serve(config=file)
    file.unlink() if text is None else file.write_text(text)
    await eventually(lambda: cause in cluster.proxy.config.problem)
    await asyncio.sleep(0.3)
    assert caplog.text.count(cause) == 1
    assert [await status_with(cluster, key) for key in ("sk-chat", "wrong")] == [200, 401]
    assert cause in (await cluster.status())["warnings"][0]
    file.write_text(TEAMS)
    await eventually(lambda: not cluster.proxy.config.problem)


async def test_a_file_takes_effect_once_its_key_file_is_there(serve, file):
    file.write_text(TEAMS)
    cluster = await serve(config=file)
    file.write_text(TEAMS + "  rag: {api-key-file: rag.keys}\n")
    await eventually(lambda: "rag.keys" in cluster.proxy.config.problem)
    (file.parent / "rag.keys").write_text("sk-rag")
    await eventually(lambda: "rag" in cluster.proxy.teams)
    (file.parent / "rag.keys").write_text("sk-chat")
    await eventually(lambda: "team rag has a key of team chat" in str(cluster.proxy.keys.problems))
    assert cluster.proxy.keys.check_client(b"Bearer sk-chat") == "chat"


async def test_a_setting_that_needs_a_restart_says_so_and_the_others_apply(serve, file):
    file.write_text(TEAMS)
    cluster = await serve(config=file, queue_size=5)
    file.write_text(TEAMS + "port: 1\nno-overlap: true\nqueue-size: 9\n")
    await eventually(lambda: "port needs a restart" in cluster.proxy.config.problem)
    settings = cluster.proxy.settings
    assert (settings.port, settings.no_overlap, settings.queue_size) == (8000, True, 5)


@pytest.mark.parametrize("has_file", [True, False])
async def test_sighup_cuts_no_stream(serve, file, tmp_path, has_file):
    cluster = await serve(0, 1)
    file.write_text(f"decode: {cluster.decode.url}\n")
    flags = ["--config", str(file)] if has_file else ["--decode", cluster.decode.url]
    with contextlib.closing(
        Server([*BATON, "serve", *flags], tmp_path / "log", "/readiness")
    ) as real:
        await asyncio.to_thread(real.wait_until_ready)
        cluster.http.base_url = real.url
        async with stream_held_on(cluster, cluster.decode):
            real.process.send_signal(signal.SIGHUP)
            await eventually(lambda: not has_file or "was read again" in real.log.read_text())
        assert (await cluster.ask()).status_code == 200

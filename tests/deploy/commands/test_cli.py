import contextlib
import json
import re
import socket
import subprocess

import pytest
from click.testing import CliRunner

from baton_deploy import cli
from baton_deploy.commands import engine, serve
from baton_deploy.launch import cpu, machine
from baton_deploy.launch.facts import find_facts
from baton_proxy.fleet.engine import Role
from baton_proxy.settings import SETTINGS, Settings, flag
from tests.support.deployed.launching import launch
from tests.support.engines import BATON, ROOT, Server
from tests.support.waiting import until


@pytest.fixture
def settings_of(monkeypatch):
    def read(*arguments, **variables):
        given = []
        monkeypatch.setattr(serve, "run", given.append)
        result = CliRunner().invoke(cli.main, ["serve", *arguments], env=variables)
        assert result.exit_code == 0, result.output
        return given[0]

    return read


def refusal(*arguments):
    result = subprocess.run([*BATON, *arguments], capture_output=True, text=True, timeout=300)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr


def test_flags_repeat_and_win_over_variables(settings_of):
    settings = settings_of(
        *("--prefill", "a", "--prefill", "b", "--decode", "c", "--port", "1"), BATON_PORT="2"
    )
    assert settings == Settings(prefill=("a", "b"), decode=("c",), port=1)


def test_variables_are_read_as_people_save_them(settings_of):
    assert settings_of(
        BATON_PREFILL="a, b\nc\n",
        BATON_MIN_PREFILL_TOKENS="64\r\n",
        BATON_ENGINE_API_KEY="\ufeffkey\r\n",
        BATON_API_KEY="one\n",
        BATON_PUBLIC_METRICS="True",
    ) == Settings(
        prefill=("a", "b", "c"),
        min_prefill_tokens=64,
        engine_api_key="key",
        api_key=("one",),
        public_metrics=True,
    )


def test_every_setting_is_in_the_help_and_the_manual():
    text = "".join(CliRunner().invoke(cli.main, ["serve", "--help"]).output.split())
    manual = (ROOT / "docs/proxy.md").read_text()
    for setting in SETTINGS:
        assert f"BATON_{setting.name.upper()}" in text
        assert f"`{flag(setting.name)}`" in manual


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve"], "--prefill URL"),
        (["serve", "--decode", "ftp://engine"], "'ftp://engine' is not an engine URL"),
        (["serve", "--decode", "127.0.0.1:1", "--policy", "best"], "no policy 'best'"),
        (["serve", "--decode", "127.0.0.1:1", "--api-key", " "], "--api-key is empty"),
        (["serve", "--decode", "127.0.0.1:1", "--engine-api-key", "a\nb"], "printable ASCII"),
        (["up", "--port", "0", "--model", "./no/such/folder"], "is no folder here"),
        (["engine", "--role", "writer", "--model", "m"], "'writer' is not one of"),
    ],
)
def test_bad_input_gets_an_error_that_names_it(arguments, cause):
    assert cause in refusal(*arguments)


@pytest.mark.parametrize("command", [["up"], ["serve", "--decode", "127.0.0.1:1"]])
def test_a_busy_port_gets_one_sentence(command):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        (line,) = refusal(*command, "--port", str(port)).splitlines()
    assert f"Port {port} is already in use" in line


def test_too_little_memory_gets_one_sentence():
    (line,) = refusal("up", "--port", "0", "--decode-count", "9999").splitlines()
    assert re.search(r"10000 engines need about [\d.]+ GiB of memory and [\d.]+ GiB is avail", line)


def test_a_cache_size_that_vllm_cannot_read_gets_one_sentence(monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "0.5")
    (line,) = refusal("up", "--port", "0").splitlines()
    assert "VLLM_CPU_KVCACHE_SPACE is '0.5'" in line


def test_a_containers_memory_limit_counts(tmp_path, monkeypatch):
    limit = tmp_path / "memory.max"
    monkeypatch.setattr(machine, "_CGROUP_LIMITS", [limit])
    limit.write_text("max\n")
    machine.check_memory(1, 0, 0, 0)
    limit.write_text(f"{machine.GIB}\n")
    with pytest.raises(Exception, match=r"1\.0 GiB is available"):
        machine.check_memory(1, 0, 0, 0)


def test_an_engine_gets_its_role_a_context_that_fits_and_the_users_flags_last(tmp_path):
    (tmp_path / "config.json").write_text('{"n_positions": 1024}')
    folder, flags = str(tmp_path), ["--dtype", "half"]
    choices = cpu.choose(find_facts(folder, flags).context)
    command = engine.vllm_command(Role.DECODE, folder, {"port": 5600}, flags, choices)
    assert command[-2:] == ["--dtype", "half"]
    assert command[command.index("--max-model-len") + 1] == "1024"
    assert json.loads(command[command.index("--kv-transfer-config") + 1]) == {
        "kv_connector": "BatonConnector",
        "kv_role": "kv_consumer",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"port": 5600},
    }


@pytest.mark.parametrize(
    ("flags", "variable"), [(["--kv-transport", "SHM"], "tcp"), ([], " Shm\r\n")]
)
def test_an_engine_gets_its_transport_however_it_is_typed(monkeypatch, flags, variable):
    given = []
    monkeypatch.setattr(engine, "run", lambda role, model, connector, *_: given.append(connector))
    arguments = ["engine", "--role", "Decode\n", "--model", "model", *flags]
    result = CliRunner().invoke(cli.main, arguments, env={"BATON_KV_TRANSPORT": variable})
    assert given == [{"transport": "shm"}], result.output


def test_an_engine_whose_parent_has_gone_already_does_not_start(tmp_path):
    arguments = ["engine", "--role", "decode", "--model", tmp_path, "--stop-with-parent", "0"]
    assert refusal(*arguments) == ""


def test_the_access_log_reaches_standard_output_while_it_runs_and_as_it_stops(tmp_path):
    log = tmp_path / "log"

    def logged_ids():
        lines = (line for line in log.read_text().splitlines() if line.startswith("{"))
        return [json.loads(line)["request_id"] for line in lines]

    def ask(name):
        proxy.http.post("/v1/completions", json={"request_id": name})

    with contextlib.closing(Server([*BATON, "serve", "--admin-key", "key"], log)) as proxy:
        proxy.wait_until_ready()
        ask("first")
        until(lambda: logged_ids() == ["first"])
        ask("last")
    assert logged_ids() == ["first", "last"]


def test_flags_win_over_variables_and_those_over_the_file(settings_of, tmp_path):
    (file := tmp_path / "baton.yaml").write_text("decode: a\nport: 1\nqueue-size: 1\nhost: file\n")
    variables = {"BATON_PORT": "2", "BATON_QUEUE_SIZE": "2", "BATON_HOST": ""}
    settings = settings_of("--port", "8000", BATON_CONFIG=str(file), **variables)
    assert (settings.port, settings.queue_size, settings.host) == (8000, 2, "file")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("BATON_API_KEYS", "BATON_API_KEY"),
        ("BATON_APIKEY", "BATON_API_KEY"),
        ("baton_api_key", "BATON_API_KEY"),
        ("BATON_SECRET", "BATON_KV_SECRET"),
        ("BATON_CONFIG_FILE", "BATON_CONFIG"),
        ("BATON_LEASE_SEC", "BATON_LEASE_SECS"),
    ],
)
def test_a_variable_that_is_nearly_a_real_one_is_pointed_out(monkeypatch, typed, meant):
    monkeypatch.setattr(serve, "run", lambda settings: None)
    result = CliRunner().invoke(cli.main, ["serve", "--decode", "a"], env={typed: "sk-1"})
    assert typed in result.stderr and f"did you mean {meant}?" in result.stderr
    assert "sk-1" not in result.output


@pytest.mark.parametrize("service", ["BATON", "BATON_ADMIN", "BATON_PREFILL", "BATON_KV"])
def test_what_kubernetes_injects_for_a_service_is_neither_a_setting_nor_a_typo(
    monkeypatch, service
):
    link, given = "tcp://10.0.0.5:8000", []
    ends = {"PORT": link, "PORT_8000_TCP": link, "PORT_8000_TCP_PORT": "8000"}
    ends |= {"SERVICE_HOST": "10.0.0.5", "SERVICE_PORT": "8000", "SERVICE_PORT_HTTP": "8000"}
    env = {f"{service}_{end}": value for end, value in ends.items()} | {"BATON_MODELS_DIR": "/m"}
    monkeypatch.setattr(serve, "run", given.append)
    assert CliRunner().invoke(cli.main, ["serve", "--decode", "a"], env=env).output == ""
    assert given == [Settings(decode=("a",))]


def test_an_engine_takes_a_host_and_a_port_and_points_other_flags_to_vllm(monkeypatch):
    given, start = [], ["engine", "--role", "both", "--model", "m"]
    monkeypatch.setattr(engine, "run", lambda *arguments: given.append(arguments[3]))
    CliRunner().invoke(cli.main, [*start, "--port", "8100", "--host", "[::1]", "--", "-tp", "2"])
    assert given == [("--host", "::1", "--port", "8100", "-tp", "2")]
    assert "-- --dtype" in CliRunner().invoke(cli.main, [*start, "--dtype", "half"]).output


@pytest.mark.parametrize("secret", ["", " \n", "secret"])
def test_an_engine_without_a_secret_warns(secret, tmp_path):
    output = launch("--model", tmp_path, BATON_KV_SECRET=secret).output
    assert ("BATON_KV_SECRET is not set" in output) == (secret != "secret")


def test_the_help_begins_with_the_common_flags():
    common, *others = CliRunner().invoke(cli.main, ["serve", "--help"]).output.split("\n\n")[2:]
    assert all(f"  --{name} " in common for name in ("engine", "port", "api-key", "config"))
    assert max(section.count("\n  --") for section in (common, *others)) <= 11

"""Every container's arguments and variables, read by the real command and by vLLM's parser."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from baton_connector.wire.address import Address
from baton_connector.wire.signing import SECRET_FILE_VARIABLE
from baton_deploy import cli
from baton_deploy.commands import engine, offload_server, probe, serve
from baton_deploy.launch.choices import Choices
from baton_deploy.launch.offload import Offload
from baton_proxy.server.keys import Keys
from tests.support.deployed.chart import AWKWARD, SECRET, VALUES, as_started, render

POOLS = ("prefill", "decode")
ADDRESS = "127.0.0.9"


@pytest.fixture(scope="module")
def vllm_parser():
    from vllm.entrypoints.launchers.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser())


@pytest.fixture(scope="module", params=VALUES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def objects(case):
    return render(VALUES[case])


@pytest.fixture
def run(objects, tmp_path, monkeypatch):
    """Returns what the command hands to `module.run`, and the container's variables."""

    def invoke(component, module, arguments=None):
        files = {name: text for m in objects.all("ConfigMap") for name, text in m["data"].items()}
        calls, start = [], as_started(objects.pod(component), tmp_path, ADDRESS, files)
        monkeypatch.setattr(module, "run", lambda *given: calls.append(given))
        result = CliRunner().invoke(cli.main, arguments or start.args, env=start.env)
        assert result.exit_code == 0, result.output
        # A misspelt variable would be ignored.
        known = {option.envvar for option in cli.main.commands[start.args[0]].params}
        assert {name for name in start.env if name.startswith("BATON_")} <= known | {
            SECRET_FILE_VARIABLE
        }
        return calls[0], start.env

    return invoke


@pytest.mark.parametrize("role", POOLS)
def test_an_engine_starts_as_its_pod_expects(case, objects, run, vllm_parser, tmp_path, role):
    from vllm import envs

    (its_role, model, connector, flags, offload, *_), env = run(role, engine)
    choices = Choices([], {})  # the others would look the model up
    command = engine.vllm_command(its_role, model, connector, flags, choices)
    vllm, container = vllm_parser.parse_args(command[3:]), objects.container(role)
    assert {name for name in env if name.startswith("VLLM_")} <= envs.environment_variables.keys()
    assert (its_role.value, vllm.host, vllm.port) == (role, ADDRESS, 8000)
    assert container["ports"] == [{"name": "engine", "containerPort": vllm.port}]
    assert connector.get("port") == 5600
    assert Path(env[SECRET_FILE_VARIABLE]).read_text() == "kv"
    assert vllm.otlp_traces_endpoint == VALUES[case].get("otlpTracesEndpoint")
    assert ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL" in env) is (case == "otherwise")
    assert env["TZ"] == VALUES[case].get("timeZone", "UTC")

    assert vllm.shutdown_timeout == VALUES[case].get("drainSecs", 120)
    program, notice = container["lifecycle"]["preStop"]["exec"]["command"]
    grace = objects.pod(role)["spec"]["terminationGracePeriodSeconds"]
    assert (program, grace > int(notice) + vllm.shutdown_timeout) == ("sleep", True)

    offloads = {
        ("everything", "prefill"): Offload(server=Address("baton-lmcache", 5555)),
        ("otherwise", "prefill"): Offload(8, tmp_path / "kv"),
    }
    assert offload == offloads.get((case, role))
    if case == "everything":
        assert (env["NOTE"], env["COUNT"], vllm.max_model_len) == (AWKWARD, "1000000", 1000000)
        assert (env["VLLM_API_KEY"], vllm.model) == ("engine", f"{tmp_path}/models/a model")
        assert vllm.kv_events_config.endpoint == "tcp://*:5557"
        own = (vllm.tensor_parallel_size, vllm.chat_template, connector.get("lease_secs"))
        assert own == ((2, AWKWARD, 45.5) if role == "prefill" else (1, None, None))


@pytest.mark.parametrize("role", POOLS)
def test_the_liveness_probe_finds_its_engine_and_gives_it_its_time(case, objects, run, role):
    liveness = objects.container(role)["livenessProbe"]
    program, *arguments = liveness["exec"]["command"]
    (address, patience_secs), _ = run(role, probe, arguments)
    assert (program, address) == ("baton", (ADDRESS, 8000))
    assert liveness["periodSeconds"] <= patience_secs < liveness["timeoutSeconds"]
    hung_secs = VALUES[case].get("engines", {}).get("hungSecs", 300)
    assert patience_secs * liveness["failureThreshold"] == hung_secs


def test_the_proxy_starts_as_its_pod_expects(case, objects, run):
    (settings,), _ = run("proxy", serve)
    ports = {each["name"]: each["containerPort"] for each in objects.container("proxy")["ports"]}
    assert ports == {"http": settings.port, "admin": settings.admin_port}
    assert (settings.service_discovery_port, settings.kv_events_port) == (8000, 5557)
    assert settings.drain_secs == VALUES[case].get("drainSecs", 120)
    grace = objects.pod("proxy")["spec"]["terminationGracePeriodSeconds"]
    assert grace > settings.shutdown_delay_secs + settings.drain_secs > settings.drain_secs
    files = (settings.api_key_file, settings.admin_key_file, settings.engine_api_key_file)
    keys = {"everything": ["client", "admin", "engine"], "otherwise": ["", "", ""]}
    assert [path and Path(path).read_text() for path in files] == keys.get(case, ["client", "", ""])
    assert settings.kv_events is (case == "everything")
    assert settings.otlp_traces_endpoint == VALUES[case].get("otlpTracesEndpoint", "")


def test_lmcaches_server_runs_only_when_it_is_shared(case, objects, run, tmp_path):
    assert (("Service", "baton-lmcache") in objects) is (case == "everything")
    if case == "everything":
        (offload, address), _ = run("lmcache", offload_server)
        assert (offload, address) == (Offload(0.5, tmp_path / "kv", 100), ("0.0.0.0", 5555))


def test_the_proxy_reads_the_charts_settings_file(case, run):
    (settings,), _ = run("proxy", serve)
    limits = [team.tokens_per_minute for team in settings.teams]
    assert limits == ([2_000_000] if case == "everything" else [])


@pytest.fixture
def settings_of(tmp_path, monkeypatch):
    """Returns the settings of a proxy's pod, given the chart's values and the Secret's entries."""
    calls = []
    monkeypatch.setattr(serve, "run", calls.append)

    def start(values, secret=SECRET):
        objects = render(values)
        files = {name: text for m in objects.all("ConfigMap") for name, text in m["data"].items()}
        arguments, env = as_started(objects.pod("proxy"), tmp_path, files=files, secret=secret)
        result = CliRunner().invoke(cli.main, arguments, env=env)
        assert result.exit_code == 0, result.output
        return calls.pop()

    return start


@pytest.mark.parametrize(
    ("named", "entries", "key"),
    [
        ("", {}, ""),
        ("", {"admin-key": "found\n"}, "found"),
        ("admin", {"admin-key": "found"}, "admin"),
    ],
    ids=["none", "by-default", "named"],
)
def test_replicas_get_the_admin_key_if_the_secret_has_one(settings_of, named, entries, key):
    settings = settings_of({"secret": {"adminKeyKey": named}}, SECRET | entries)
    assert (Keys(settings).for_admins(), settings.peer) == (key, ("http://baton-peers:9000",))


def test_a_single_replica_looks_for_its_successor_only_if_it_is_sure_of_a_key(settings_of):
    single = {"proxy": {"replicas": 1}}
    assert not settings_of(single).peer
    assert settings_of(single | {"secret": {"adminKeyKey": "admin"}}).peer


@pytest.mark.parametrize(
    ("own", "peers"),
    [
        ({"flags": ["--peer", "http://own:9000"]}, ("http://own:9000",)),
        ({"env": {"BATON_PEER": "http://own:9000"}}, ("http://own:9000",)),
        ({"config": {"peer": ["http://own:9000"]}}, ("http://own:9000",)),
        ({"config": "--Peer: http://own:9000"}, ("http://own:9000",)),
        ({"env": {"BATON_PEER": ""}}, ()),
    ],
)
def test_an_operators_own_peers_replace_the_charts(settings_of, own, peers):
    assert settings_of({"proxy": own}).peer == peers

"""Every container's arguments and variables, read by the real command and by vLLM's parser."""

import functools
from pathlib import Path

import pytest

from baton_connector.wire.address import Address
from baton_connector.wire.signing import SECRET_FILE_VARIABLE
from baton_deploy.commands import engine, offload_server, probe, serve
from baton_deploy.launch.choices import Choices
from baton_deploy.launch.offload import Offload
from tests.support.deployed.chart import AWKWARD, REFERENCE, VALUES, as_parsed, open_ports, render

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
def run(objects, tmp_path):
    return functools.partial(as_parsed, objects, folder=tmp_path, address=ADDRESS)


def vllm_arguments(vllm_parser, started):
    choices = Choices([], {})  # the others would look the model up
    given = (started.role, started.model_name, started.settings, started.vllm_flags)
    return vllm_parser.parse_args(engine.vllm_command(*given, choices)[3:])


@pytest.mark.parametrize("role", POOLS)
def test_an_engine_starts_as_its_pod_expects(case, objects, run, vllm_parser, tmp_path, role):
    from vllm import envs

    started, container = run(role, engine), objects.container(role)
    vllm, connector, env = vllm_arguments(vllm_parser, started), started.settings, started.env
    assert {name for name in env if name.startswith("VLLM_")} <= envs.environment_variables.keys()
    assert (started.role.value, vllm.host, vllm.port) == (role, ADDRESS, 8000)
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
    assert started.offload == offloads.get((case, role))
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
    started = run(role, probe, arguments=arguments)
    patience_secs = started.patience_secs
    assert (program, started.address) == ("baton", (ADDRESS, 8000))
    assert liveness["periodSeconds"] <= patience_secs < liveness["timeoutSeconds"]
    hung_secs = VALUES[case].get("engines", {}).get("hungSecs", 300)
    assert patience_secs * liveness["failureThreshold"] == hung_secs


def test_the_proxy_starts_as_its_pod_expects(case, objects, run):
    settings = run("proxy", serve).settings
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
        started = run("lmcache", offload_server)
        assert started.offload == Offload(0.5, tmp_path / "kv", 100)
        assert started.address == ("0.0.0.0", 5555)


def test_the_proxy_reads_the_charts_settings_file(case, run):
    settings = run("proxy", serve).settings
    limits = [team.tokens_per_minute for team in settings.teams]
    assert limits == ([2_000_000] if case == "everything" else [])


@pytest.mark.parametrize(
    "flags",
    [
        ["--data-parallel-size", 3],
        ["-dp", 2, "-tp=2", "--data_parallel_size=+03"],
        ["--data_parallel-size", "2", "--pipeline-par", 2, "-pcp", 2, "--seed", -1],
        ["-dp", 3, "--data-parallel-multi-port-external-lb"],
        ["--data_parallel_multi_port_external_lb", "-dp=4", "--data_parallel_size_local", 4],
        ["-dpm", "-dp", 4, "-dpl=2", "--data-parallel-supervisor-port", 9300, "-t", 2],
        ["--data-parallel-multi", "-dp", 2, "--data-parallel-size-l=2"],
        ["--served-model-name", "a -dp 4", "-dpp", 7000, "--data-parallel-size=1"],
    ],
    ids=lambda flags: " ".join(map(str, flags)),
)
def test_the_chart_reads_an_engines_ranks_as_vllm_does(vllm_parser, tmp_path, flags):
    from vllm.distributed.kv_events import ZmqEventPublisher
    from vllm.entrypoints.launchers.dp_supervisor import DPSupervisor

    objects = render({"kvEvents": True, "decode": {"vllmFlags": flags}})
    vllm = vllm_arguments(vllm_parser, as_parsed(objects, "decode", engine, tmp_path))
    http, health = [vllm.port], "engine"
    if vllm.data_parallel_multi_port_external_lb:
        supervisor = DPSupervisor(vllm)  # which validates them
        http, health = supervisor.child_ports, supervisor.supervisor_port
    container = objects.container("decode")
    assert [each["containerPort"] for each in container["ports"]] == http
    probes = (container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness"))
    assert [each["port"] for each in probes] == [health] * 2
    arguments = container["livenessProbe"]["exec"]["command"][1:]
    assert as_parsed(objects, "decode", probe, tmp_path, arguments).ports == len(http)

    ranks, endpoint = range(vllm.data_parallel_size), vllm.kv_events_config.endpoint
    events = {int(ZmqEventPublisher.offset_endpoint_port(endpoint, n)[-4:]) for n in ranks}
    workers = vllm.tensor_parallel_size * vllm.pipeline_parallel_size
    each = 1 + workers * vllm.prefill_context_parallel_size
    control = {5600 + n * each for n in ranks}
    assert open_ports(objects, "decode", "proxy") == {*http, *events, *control}
    assert open_ports(objects, "decode", "prefill") == {*range(5600, 5600 + len(ranks) * each)}
    assert open_ports(objects, "decode", "prometheus") == set(http)


def test_the_reference_deployments_pools_differ_only_in_how_they_use_four_npus(
    vllm_parser, tmp_path
):
    objects = render(REFERENCE)
    started = [as_parsed(objects, role, engine, tmp_path) for role in POOLS]
    assert [(each.connector, each.devices) for each in started] == [("nixl", 4)] * 2
    prefill, decode = (vars(vllm_arguments(vllm_parser, each)) for each in started)
    del prefill["kv_transfer_config"]
    assert {name: (own, decode[name]) for name, own in prefill.items() if own != decode[name]} == {
        "pipeline_parallel_size": (4, 1),
        "num_gpu_blocks_override": (201, None),
        "data_parallel_size": (1, 4),
        "data_parallel_size_local": (None, 4),
        "data_parallel_multi_port_external_lb": (False, True),
        "enable_expert_parallel": (False, True),
    }
    sizes = ("block_size", "max_num_batched_tokens", "max_num_seqs", "kv_cache_dtype")
    assert [decode[name] for name in sizes] == [4096, 512, 4, "fp8"]
    assert decode["structured_outputs_config"].disable_any_whitespace

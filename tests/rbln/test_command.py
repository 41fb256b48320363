"""`baton engine` and `baton up` on a machine that seems to have NPUs."""

import json
import os
import socket
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import pytest
from click.testing import CliRunner

from baton_connector.wire.address import Address
from baton_deploy import cli
from baton_deploy.commands import engine, up
from baton_deploy.launch import machine
from baton_deploy.launch.offload import Offload
from baton_deploy.launch.process import reserve_ports
from tests.support import vendor
from tests.support.engines import BATON, ROOT

REBEL, CR13, ATOM = "RBLN-CR03", "RBLN-CR13", "RBLN-CA22"
CHUNK = ["--max-num-batched-tokens"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text('{"max_position_embeddings": 8192}')
    return tmp_path


@pytest.fixture
def baton(monkeypatch, folder):
    """Run the command until it would start vLLM. Return its output, and what it would start."""

    def run(release, chips, command, *arguments, **variables):
        started = []

        def start(*things):
            started.extend(things)
            sys.exit()

        with monkeypatch.context() as patch:
            patch.syspath_prepend(vendor.STAND_IN)
            patch.syspath_prepend(vendor.install(release))
            patch.setattr(os, "execve", start)
            patch.setattr(up, "prepare_process", lambda level: None)
            patch.setattr(up.signal, "signal", lambda *_: None)
            patch.setattr(up._Cluster, "run", lambda self, *_: start(*self._engines))
            assert metadata.version("vllm-rbln") == release
            result = CliRunner().invoke(
                cli.main,
                [command, "--model", str(folder), *arguments],
                env={"STAND_IN_NPUS": " ".join(chips), "BATON_PORT": "0", **variables},
                catch_exceptions=False,
            )
        assert bool(started) == (result.exit_code == 0), result.output
        return result.output, started

    yield run
    for name in [name for name in sys.modules if name.partition(".")[0] == "rebel"]:
        del sys.modules[name]


def value(command, flag):
    """As for vLLM, the last one wins."""
    return command[len(command) - command[::-1].index(flag)] if flag in command else None


@pytest.mark.parametrize(
    ("release", "chip", "model_impl", "switches", "policy"),
    [
        ("0.12.0", REBEL, "vllm", {"DEVICE_TENSOR"}, "recompute"),
        ("0.11.2.post1", ATOM, None, {"VLLM_MODEL", "DEVICE_TENSOR"}, "recompute"),
        ("0.11.0", ATOM, None, {"VLLM_MODEL"}, "fail"),
    ],
)
def test_each_release_gets_its_switches(baton, release, chip, model_impl, switches, policy):
    output, (_, command, variables) = baton(release, [chip], "engine", "--role", "decode")
    assert f"{chip} with vllm-rbln {release}: block size 1024, chunk size 128, max_num" in output
    assert value(command, "--model-impl") == model_impl
    on = {name for name in variables if name.startswith("VLLM_RBLN_USE") and variables[name] == "1"}
    assert on == {f"VLLM_RBLN_USE_{name}" for name in switches}
    assert json.loads(value(command, "--kv-transfer-config"))["kv_load_failure_policy"] == policy
    assert "--enforce-eager" not in command


@pytest.mark.parametrize(
    ("config", "flags", "sizes"),
    [
        ({}, [], ("1024", "512", "4")),
        ({}, ["--block_size=4096", "--max-num-seqs", "2"], ("4096", "512", "2")),
        ({}, ["--max-model-len", "256"], ("256", "256", "4")),
        ({"text_config": {"sliding_window": 4096}}, [], ("4096", "512", "4")),
        ({"sliding_window": 128}, ["--max-model-len", "512"], ("512", "512", "4")),
        ({"sliding_window": 2047}, ["--disable-sliding-window"], ("1024", "512", "4")),
        ({"sliding_window": 4096, "use_sliding_window": False}, [], ("1024", "512", "4")),
        ({}, ["--max-num-batched-tokens", "2048"], ("2048", "2048", "4")),
        ({}, ["--max-num-batched-tokens", "768"], ("1536", "768", "4")),
        ({}, ["--max-num-batched-tokens", "256"], ("1024", "256", "4")),
        ({"sliding_window": 512}, ["--max-num-batched-tokens", "384"], ("1536", "384", "4")),
        ({}, ["--block-size", "768"], ("768", "384", "4")),
        ({}, ["--block-size", "960"], ("960", "320", "4")),
    ],
)
def test_the_sizes_that_are_printed_are_those_that_vllm_gets(baton, folder, config, flags, sizes):
    (folder / "config.json").write_text(json.dumps(config))
    output, (_, command, _) = baton("0.12.0", [REBEL], "engine", "--role", "prefill", "--", *flags)
    assert "block size {}, chunk size {}, max_num_seqs {}".format(*sizes) in output
    names = ("--block-size", "--max-num-batched-tokens", "--max-num-seqs")
    assert tuple(value(command, name) for name in names) == sizes


@pytest.mark.parametrize(
    ("release", "chips", "flags", "variables", "cause"),
    [
        (
            "0.12.0",
            [ATOM],
            [],
            {},
            "RBLN-CA22 with vllm-rbln 0.12.0; install vllm-rbln 0.11.2.post1",
        ),
        ("0.12.0", [], [], {}, "no NPU is visible"),
        ("0.12.0", [REBEL], ["--model-impl", "Optimum"], {}, "builds no KV connector"),
        ("0.12.0", [REBEL], ["--block-size", "big"], {}, "--block-size"),
        ("0.12.0", [REBEL], [*CHUNK, "768", "--block-size", "1024"], {}, "span two blocks of 1024"),
        ("0.12.0", [CR13], [*CHUNK, "2K", "--block-size", "1024"], {}, "span two blocks of 1024"),
        ("0.12.0", [REBEL], [*CHUNK, "2048", "--max-model-len", "1K"], {}, "that divides 1024"),
        ("0.11.0", [ATOM], [], {"VLLM_RBLN_USE_VLLM_MODEL": "0"}, "no KV connector is built"),
        ("0.11.2.post1", [ATOM], [], {"VLLM_RBLN_USE_DEVICE_TENSOR": "False"}, "cannot reach"),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(baton, release, chips, flags, variables, cause):
    output, started = baton(release, chips, "engine", "--role", "decode", "--", *flags, **variables)
    assert not started
    assert cause in output


@pytest.mark.parametrize(
    ("release", "flags", "variables", "name", "shares"),
    [
        ("0.12.0", [], {}, "RBLN_VISIBLE_DEVICES", ["0", "1"]),
        ("0.12.0", ["-tp", "2"], {}, "RBLN_VISIBLE_DEVICES", ["0,1", "2,3"]),
        ("0.12.0", [], {"RBLN_VISIBLE_DEVICES": " 5, 3,\n"}, "RBLN_VISIBLE_DEVICES", ["5", "3"]),
        ("0.11.0", [], {"VLLM_RBLN_NUM_DEVICES_PER_LOCAL_RANK": "4"}, "RBLN_DEVICES", ["0", "1"]),
    ],
)
def test_up_gives_each_engine_its_own_npus(baton, release, flags, variables, name, shares):
    output, engines = baton(release, [REBEL] * 8, "up", "--", *flags, **variables)
    assert [engine.npus for engine in engines] == [{name: share} for share in shares]
    assert (
        f"prefill-0 gets NPU {shares[0]}: block size 1024, chunk size 512, max_num_seqs 4" in output
    )
    assert (
        f"decode-0 gets NPU {shares[1]}: block size 1024, chunk size 128, max_num_seqs 8" in output
    )


@pytest.mark.parametrize(
    ("chip", "typed", "block"),
    [(REBEL, "2K", 2048), (REBEL, "1k", 2000), (CR13, "768", 1024), (CR13, "2048", 2048)],
)
def test_blocks_follow_a_chunk_that_the_chip_could_not_store(baton, chip, typed, block):
    arguments = ("engine", "--role", "prefill", "--", *CHUNK, typed)
    output, (_, command, _) = baton("0.12.0", [chip], *arguments)
    assert value(command, "--block-size") == str(block)
    assert (f"other engines --block-size {block} too" in output) == (block != 1024)


@pytest.mark.parametrize("command", [("engine", "--role", "decode"), ("up",)])
def test_a_release_candidate_starts_only_without_a_sliding_window(baton, folder, command):
    (folder / "config.json").write_text('{"sliding_window": 512}')
    output, started = baton("0.12.0rc1", [REBEL] * 2, *command)
    assert (started, "another's KV; install vllm-rbln 0.12.0" in output) == ([], True)
    assert baton("0.12.0rc1", [REBEL] * 2, *command, "--", "--disable-sliding-window")[1]


def test_up_refuses_more_engines_than_npus(baton):
    output, _ = baton("0.12.0", [REBEL] * 2, "up", "--decode-count", "2")
    assert "3 engines need 3 NPUs of their own, and this machine has 2" in output


@pytest.mark.parametrize("window", [2047, 262144])
def test_a_window_that_no_sensible_block_holds_is_refused(baton, folder, window):
    config = {"sliding_window": window, "max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(config))
    output, started = baton("0.12.0", [REBEL], "engine", "--role", "decode")
    assert not started
    assert f"windows of {window} tokens" in output
    assert "--disable-sliding-window" in output


@pytest.mark.parametrize("command", [("engine", "--role", "prefill"), ("up",)])
def test_a_model_in_an_object_store_needs_only_a_name_for_its_weights(baton, command):
    arguments = ("0.12.0", [REBEL] * 2, *command, "--model", "s3://bucket/model")
    output, started = baton(*arguments)
    assert (started, "--weights-id NAME" in output) == ([], True)
    output, started = baton(*arguments, "--weights-id", "v1")
    assert started
    assert "block size 1024, chunk size 512" in output


def connectors(command):
    transfer = json.loads(value(command, "--kv-transfer-config"))
    return [entry["kv_connector"] for entry in transfer["kv_connector_extra_config"]["connectors"]]


@pytest.mark.parametrize("release", vendor.RELEASES)
def test_the_vendors_lmcache_keeps_kv_in_memory_where_it_is_installed(baton, monkeypatch, release):
    monkeypatch.syspath_prepend(vendor.LMCACHE_STAND_IN)
    flags = ("--role", "prefill", "--offload-gb", "0.5")
    _, (_, command, environment) = baton(release, [REBEL], "engine", *flags)
    assert connectors(command) == ["BatonConnector", "RBLNLMCacheConnectorV1"]
    with mock.patch.dict(os.environ, environment):
        from lmcache.inprocess.v1.config import LMCacheEngineConfig

        config = LMCacheEngineConfig.from_env()
    assert (config.max_local_cpu_size, config.chunk_size, config.remote_url) == (0.5, 1024, None)


@pytest.mark.parametrize("release", vendor.RELEASES)
def test_a_folder_is_always_the_checked_one(baton, monkeypatch, folder, release):
    monkeypatch.syspath_prepend(vendor.LMCACHE_STAND_IN)
    server = SimpleNamespace(has_started=lambda: True, offload=Offload(server=Address("cache", 1)))
    monkeypatch.setattr(engine, "OwnServer", start := mock.Mock(return_value=server))
    flags = ("--role", "prefill", "--offload-dir", str(folder), "--offload-disk-gb", "1")
    output, started = baton(release, [REBEL], "engine", *flags)
    if release == "0.11.0":
        assert (started, "and only to memory" in output) == ([], True)
    else:
        assert connectors(started[1]) == ["BatonConnector", "LMCacheMPConnector"]
        start.assert_called_once_with(Offload(folder=folder, disk_gb=1))


@pytest.mark.parametrize("release", vendor.RELEASES)
def test_upstream_lmcache_is_used_otherwise_where_it_can_work(baton, release):
    with socket.create_server(("127.0.0.1", 0)) as server:
        flags = ("--role", "prefill", "--offload-server", f"127.0.0.1:{server.getsockname()[1]}")
        output, started = baton(release, [REBEL], "engine", *flags)
    if release == "0.11.0":
        assert "install lmcache-rbln from the vendor's portal, or vllm-rbln 0.11.2.post1" in output
    else:
        assert connectors(started[1]) == ["BatonConnector", "LMCacheMPConnector"]


def test_two_way_engines_get_a_chunk_that_fits_in_a_gap_and_an_npu_each(baton):
    _, (_, command, _) = baton("0.12.0", [REBEL], "engine", "--role", " Both")
    sizes = [value(command, flag) for flag in ("--max-num-batched-tokens", "--max-num-seqs")]
    assert sizes == ["256", "8"]
    assert json.loads(value(command, "--kv-transfer-config"))["kv_role"] == "kv_both"
    _, engines = baton("0.12.0", [REBEL] * 3, "up", "--engine-count", "3")
    assert [each.name for each in engines] == ["engine-0", "engine-1", "engine-2"]


PER_RANK = "VLLM_RBLN_NUM_DEVICES_PER_LOCAL_RANK"


@pytest.mark.parametrize(
    ("release", "chip", "flags", "per_rank", "tensor", "says"),
    [
        ("0.11.2.post1", ATOM, [], "4", None, ""),
        ("0.11.2.post1", ATOM, ["-tp", "2"], "2", None, ""),
        ("0.11.2.post1", ATOM, ["-tp", "3"], "1", None, "use 3 of the 4 --npus"),
        ("0.12.0", REBEL, [], None, "4", ""),
        ("0.12.0", REBEL, ["-pp", "2"], None, "2", ""),
        ("0.12.0", REBEL, ["-tp", "1"], None, None, "use 1 of the 4 --npus"),
    ],
)
def test_one_setting_spreads_an_engine_over_its_npus(
    baton, release, chip, flags, per_rank, tensor, says
):
    arguments = ("engine", "--role", "both", "--", *flags)
    output, (_, command, variables) = baton(release, [chip] * 4, *arguments, BATON_NPUS="4")
    assert (variables.get(PER_RANK), value(command, "--tensor-parallel-size")) == (per_rank, tensor)
    assert says in output and ("--npus" in output) == bool(says)


def test_npus_that_are_missing_or_too_few_for_the_ranks_are_refused(baton):
    start = ("engine", "--role", "both", "--npus", "2")
    assert "fewer NPUs are visible" in baton("0.12.0", [REBEL], *start)[0]
    assert "need 4 devices" in baton("0.12.0", [REBEL] * 4, *start, "--", "-tp", "4")[0]
    _, engines = baton("0.12.0", [REBEL] * 4, "up", "--npus", "2")
    assert [list(engine.npus.values()) for engine in engines] == [["0,1"], ["2,3"]]


@pytest.mark.parametrize(
    ("release", "chip", "npus", "warns"),
    [
        ("0.11.2.post1", ATOM, 1, True),
        ("0.11.2.post1", ATOM, 2, False),
        ("0.12.0", REBEL, 1, False),
    ],
)
def test_weights_that_cannot_fit_are_warned_of(baton, folder, release, chip, npus, warns):
    config = {"vocab_size": 128256, "hidden_size": 4096, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("model", "consolidated"):  # the second is a copy that vLLM does not load
        with (folder / f"{name}.safetensors").open("wb") as file:
            file.truncate(2 * 8_030_261_248)  # Llama-3.1-8B, as a hole
    output, started = baton(release, [chip] * 2, "engine", "--role", "both", "--npus", str(npus))
    assert started
    assert ("of the 14,808 that 1 NPU can use" in output, "--npus 2" in output) == (warns, warns)


def test_a_config_files_sizes_win_and_are_checked(baton, folder):
    file = folder / "vllm.yaml"
    arguments = ("0.12.0", [REBEL] * 4, "engine", "--role", "both", "--npus", "4")
    file.write_text("block-size: 4096\nmax_num_batched_tokens: 512\ntensor-parallel-size: 2")
    output, (_, command, _) = baton(*arguments, "--", "--config", str(file))
    assert "block size 4096, chunk size 512" in output and "use 2 of the 4" in output
    assert not {"--block-size", *CHUNK, "--tensor-parallel-size"} & set(command)
    file.write_text("model-impl: optimum")
    assert "builds no KV connector" in baton(*arguments, "--", "--config", str(file))[0]


@pytest.mark.parametrize(
    ("release", "packages", "buffer"),
    [
        ("0.12.0", ["nixl", "nixl_rbln"], "rbln"),
        ("0.11.2.post1", ["nixl"], "cpu"),
        ("0.11.0", ["nixl", "nixl_rbln"], "cpu"),
    ],
)
def test_nixl_is_the_vendors_and_skips_the_host_where_it_can(
    baton, folder, monkeypatch, release, packages, buffer
):
    for name in packages:
        (folder / name).mkdir()
    monkeypatch.syspath_prepend(folder)
    _, (_, command, _) = baton(release, [REBEL], "engine", "--role", "both", "--connector", "nixl")
    transfer = json.loads(value(command, "--kv-transfer-config"))
    assert (transfer["kv_connector"], transfer["kv_buffer_device"]) == ("RblnNixlConnector", buffer)
    assert transfer["kv_load_failure_policy"] == ("fail" if release == "0.11.0" else "recompute")


@pytest.fixture
def described(baton, folder, monkeypatch):
    """Start an engine on a model of which vLLM says this."""

    def start(release, chip, **facts):
        (folder / "config.json").write_text('{"architectures": ["Any"]}')
        monkeypatch.setattr(machine, "ask_vllm", lambda *_: facts)
        output, (_, command, variables) = baton(release, [chip], "engine", "--role", "both")
        return output, command, variables

    return start


def test_a_pooling_model_takes_the_vendors_default_path(described):
    for release, chip in (("0.12.0", REBEL), ("0.11.2.post1", ATOM)):
        _, command, variables = described(release, chip, no_kv="a pooling model")
        assert not {"--kv-transfer-config", "--model-impl", "--block-size"} & set(command)
        assert "VLLM_RBLN_USE_VLLM_MODEL" not in variables


def test_images_are_refused_where_the_vendors_runner_would_ignore_them(described):
    assert "--language-model-only" in described("0.12.0", REBEL, takes_media=True)[1]
    assert "--language-model-only" not in described("0.12.1a8", REBEL, takes_media=True)[1]


def test_a_model_with_two_kinds_of_cache_is_split_from_0_12_on(described):
    assert "--kv-transfer-config" in described("0.12.0", REBEL, mixes_caches=True)[1]
    output, command, variables = described("0.11.2.post1", ATOM, mixes_caches=True)
    assert "runs unsplit" in output and "--kv-transfer-config" not in command
    assert variables["VLLM_RBLN_SUB_BLOCK_CACHE"] == "0"


def serve(release, folder, *arguments, **variables):
    """Run `baton engine` and the vendor's own code as far as its workers. Return their reports."""
    for name, text in (("sitecustomize.py", "import tests.rbln.plug_in"), ("nixl.py", "")):
        (folder / name).write_text(text)
    own = {"STAND_IN_NPUS": " ".join([REBEL] * 8), "VLLM_CACHE_ROOT": str(folder), **variables}
    environment = vendor.environment(release, VLLM_HOST_IP="127.0.0.1", **own)
    environment["PYTHONPATH"] += f"{os.pathsep}{folder}"
    address = [str(each.getsockname()[1]) for each in reserve_ports(4)]
    command = [*BATON, "engine", "--role", "both", "--host", "127.0.0.1", "--port", address[0]]
    command += [*arguments, "--data-parallel-rpc-port", address[3], "--skip-tokenizer-init"]
    result = subprocess.run(
        command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=600
    )
    reports = [json.loads(file.read_text()) for file in sorted(folder.glob("rank-*"))]
    assert reports, result.stdout[-5000:] + result.stderr[-5000:]
    return result, reports


WORKER = ("--worker-cls", "tests.rbln.reporting.Worker")
EXPERTS = {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "num_hidden_layers": 2}


@pytest.mark.full
@pytest.mark.engines
@pytest.mark.parametrize(
    ("release", "connector", "pool", "built"),
    [
        ("0.12.0", "nixl", "RBLN_VISIBLE_DEVICES", "RblnNixlPullConnector"),
        ("0.11.2.post1", "nixl", "RBLN_DEVICES", "RblnNixlConnector"),
        ("0.11.2.post1", "baton", "RBLN_DEVICES", None),  # gpt-oss has two kinds of cache
    ],
)
def test_the_vendors_code_gives_each_port_its_own_npu(folder, release, connector, pool, built):
    (folder / "config.json").write_text(json.dumps(EXPERTS))
    flags = ("--model", folder, "--connector", connector, "--", *WORKER, "-dp", "2", "-dpl", "2")
    result, reports = serve(release, folder, *flags, "-dpm", **{pool: "5,3"})
    assert reports == [{"npus": npu, "connector": built} for npu in "53"]
    assert ("runs unsplit" in result.stderr, result.returncode) == (built is None, 1)

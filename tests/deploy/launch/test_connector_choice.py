"""What `baton engine --connector` gives vLLM. `tests/cluster/test_nixl.py` runs such engines."""

import socket
import subprocess

import pytest

from baton_deploy.launch import nixl
from tests.support.deployed.launching import launch
from tests.support.engines import BATON
from tests.support.waiting import free_port

HOST, PORT = "VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"


@pytest.fixture
def start(tmp_path, monkeypatch):
    (tmp_path / "nixl").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    for name in (HOST, PORT, "VLLM_HOST_IP", "UCX_NET_DEVICES"):
        monkeypatch.delenv(name, raising=False)

    def start(*flags, **variables):
        return launch("--model", tmp_path, *flags, **{"BATON_CONNECTOR": " NiXL\r\n", **variables})

    return start


def test_by_default_nixl_keeps_to_loopback_on_a_port_of_its_own(start):
    one, other = start("--lease-secs", "44.5"), start()
    assert one.transfer == {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_producer",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"kv_lease_duration": 45},
    }
    assert (one.variables[HOST], one.variables["UCX_NET_DEVICES"]) == ("127.0.0.1", "lo")
    assert one.variables[PORT] != other.variables[PORT]
    assert "Warning" not in one.output


def test_a_flag_beats_nixls_variable_and_that_beats_vllms(start):
    port, variables = str(free_port()), {"VLLM_HOST_IP": "127.0.0.2"}
    assert start(**variables).variables[HOST] == "127.0.0.2"
    variables |= {HOST: "127.0.0.3", PORT: port}
    assert variables.items() <= start(**variables).variables.items()
    given = start("--kv-host", "127.0.0.4", "--kv-port", port, **{**variables, PORT: "1"}).variables
    assert (given[HOST], given[PORT]) == ("127.0.0.4", port)


def test_beyond_loopback_there_is_a_warning_and_every_device(start, monkeypatch):
    reserve = nixl.reserve_ports
    monkeypatch.setattr(nixl, "reserve_ports", lambda count, _: reserve(count))
    started = start("--kv-host", "0.0.0.0", VLLM_HOST_IP="192.0.2.1")
    assert (started.variables[HOST], "UCX_NET_DEVICES" in started.variables) == ("192.0.2.1", False)
    assert "NIXL has no authentication" in started.output


def test_only_the_ports_of_this_machines_ranks_must_be_free(start):
    with socket.create_server(("127.0.0.1", 0)) as server:
        taken = server.getsockname()[1]
        output = start("--kv-port", taken - 1, "--", "-dp", "2").output
        assert f"cannot listen on 2 ports from 127.0.0.1:{taken - 1}" in output
        ranks = ("--", "-dp", "2", "--data-parallel-rank", "1")
        assert "cannot listen" in start("--kv-port", taken - 1, *ranks).output
        port = free_port()
        assert start("--kv-port", port - 1, *ranks).variables[PORT] == str(port - 1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--staging-mb", "5"], "does not take --staging-mb"),
        (["--copy-stall-ms", "5"], "does not take --copy-stall-ms"),
        (["--kv-transport", "tcp"], "UCX_TLS chooses"),
        (["--no-kv-encryption"], "NIXL never encrypts"),
        (["--kv-host", "127.0.0.1", "--kv-host", "127.0.0.2"], "takes one address"),
        (["--weights-id", "v2"], "give new weights a new path"),
        (["--offload-gb", "1"], "offloading needs BatonConnector"),
        (["--lease-secs", "2"], "cannot renew a lease under 6 s"),
        (["--kv-host", "0.0.0.0"], "which cannot be 0.0.0.0"),
        (["--kv-port", "65535", "--", "-dp", "2"], "cannot listen on 2 ports"),
    ],
)
def test_what_nixl_cannot_do_is_refused(start, flags, cause):
    started = start(*flags)
    assert (started.command, cause in started.output) == (None, True), started.output


@pytest.mark.parametrize("command", [("engine", "--role", "both"), ("up", "--port", "0")])
def test_a_missing_nixl_is_named_before_anything_starts(command, tmp_path):
    words = [*BATON, *command, "--model", tmp_path, "--connector", "nixl"]
    result = subprocess.run(words, capture_output=True, text=True)
    assert (result.stdout, "pip install nixl" in result.stderr) == ("", True)


@pytest.mark.parametrize("connector", ["nixl", "none"])
def test_only_batons_connector_needs_a_name_for_weights_in_a_store(start, connector):
    started = start("--model", "s3://bucket/model", "--connector", connector)
    assert ("--kv-transfer-config" in started.command) == (connector == "nixl")

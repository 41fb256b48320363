"""What `baton engine` and `baton up` make of the offloading flags."""

import json
import os
import socket
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from baton_connector.wire.address import Address
from baton_deploy import cli
from baton_deploy.commands import engine, up
from baton_deploy.launch.offload import Offload, read_offload


@pytest.fixture
def baton(monkeypatch, tmp_path):
    """Run a command until it would become vLLM. Return its output, and what it would start."""

    def run(*arguments, **variables):
        started = []
        monkeypatch.setattr(os, "execve", lambda *things: started.extend(things) or sys.exit())
        monkeypatch.setattr(up, "prepare_process", lambda level: None)
        monkeypatch.setattr(up.signal, "signal", lambda *_: None)
        monkeypatch.chdir(tmp_path)
        (tmp_path / "a file").touch()
        variables = {"BATON_MODEL": str(tmp_path), "BATON_PORT": "0", **variables}
        result = CliRunner().invoke(cli.main, arguments, env=variables, catch_exceptions=False)
        assert bool(started) == (result.exit_code == 0), result.output
        return " ".join(result.output.split()), started

    return run


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def test_an_engine_gets_both_connectors_and_no_usage_reports(baton, port):
    _, (_, command, environment) = baton(
        *("engine", "--role", "prefill", "--lease-secs", "5"),
        BATON_OFFLOAD_SERVER=f"127.0.0.1:{port}\r\n",
        LMCACHE_TRACK_USAGE="true",
    )
    transfer = json.loads(command[command.index("--kv-transfer-config") + 1])
    ours, lmcache = transfer.pop("kv_connector_extra_config")["connectors"]
    shared = {"kv_role": "kv_producer", "kv_load_failure_policy": "recompute"}
    assert transfer == {"kv_connector": "MultiConnector", **shared}
    assert ours == {
        "kv_connector": "BatonConnector",
        "kv_connector_extra_config": {"lease_secs": 5},
        **shared,
    }
    assert lmcache["kv_connector_extra_config"] == {
        "lmcache.mp.host": "tcp://127.0.0.1",
        "lmcache.mp.port": port,
    }
    assert environment["LMCACHE_TRACK_USAGE"] == "false"


@pytest.mark.parametrize("typed", ["~/my kv", "~/my kv/", "my kv\n", "./x/../my kv"])
def test_a_folder_is_read_as_people_type_it(baton, monkeypatch, tmp_path, typed):
    given = []

    def own_server(offload):
        given.append(offload)
        theirs = Offload(server=Address("127.0.0.1", 1))
        return SimpleNamespace(has_started=lambda: True, offload=theirs)

    monkeypatch.setattr(engine, "OwnServer", own_server)
    baton("engine", "--role", "prefill", "--offload-dir", typed, HOME=str(tmp_path))
    assert given == [Offload(2, tmp_path / "my kv")]


@pytest.mark.parametrize("typed", ["cache:5555", "cache", "tcp://cache:5555/", "TCP://Cache:5555"])
def test_an_address_is_read_as_people_type_it(typed):
    assert read_offload({"offload_server": typed}).server == ("cache", 5555)


def test_no_memory_means_no_offloading(baton):
    _, (_, command, _) = baton("engine", "--role", "decode", BATON_OFFLOAD_GB="0")
    assert "MultiConnector" not in " ".join(command)


@pytest.mark.parametrize("command", [("engine", "--role", "prefill"), ("up",)])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--offload-gb", "-1"], "not a number of GiB"),
        (["--offload-gb", "nan"], "not a number of GiB"),
        (["--offload-gb", "4GB"], "'4GB' is not a valid float"),
        (["--offload-gb", "1e6"], "lower --offload-gb"),
        (["--offload-disk-gb", "1"], "name one with --offload-dir"),
        (["--offload-dir", "a file"], "is no folder that Baton can write to"),
        (["--offload-dir", "~no-such-user/kv"], "--offload-dir cannot be"),
        (["--offload-server", "http://cache:8080"], "not its HTTP port"),
        (["--offload-server", "cache:port"], "must be HOST:PORT"),
        (["--offload-server", "cache", "--offload-gb", "1"], "has its own memory and folder"),
        (["--offload-gb", "1", "--", "--kv-transfer-config={}"], "would replace the connectors"),
    ],
)
def test_bad_flags_get_an_error_that_names_the_cause(baton, command, flags, cause):
    assert cause in baton(*command, *flags)[0]


def test_a_server_that_does_not_run_or_whose_port_is_taken_is_named(baton, port):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = Address(*silent.getsockname())
        output, _ = baton("engine", "--role", "prefill", "--offload-server", str(address))
    assert f"No LMCache server answers at {address}" in output
    assert f"Cannot listen on 127.0.0.1:{port}" in baton("offload-server", "--port", str(port))[0]


def test_a_decode_engine_does_not_offload(baton):
    output, _ = baton("engine", "--role", "decode", "--offload-gb", "1")
    assert "only prefill engines offload, and those with --role both" in output


@pytest.mark.parametrize("version", [None, "0.4.2", "0.6.0"])
def test_without_a_known_lmcache_the_error_says_what_to_install(baton, monkeypatch, version):
    def find(name):
        if version is None:
            raise metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr(metadata, "version", find)
    assert "pip install 'lmcache>=0.5.7,<0.6'" in baton("up", "--offload-gb", "1")[0]

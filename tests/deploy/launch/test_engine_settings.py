"""What `baton engine` tells the connector, and the models that it cannot start without a name."""

import json
import socket
import subprocess

import huggingface_hub
import pytest

from tests.support.deployed.launching import launch
from tests.support.engines import BATON

URLS = ["s3://bucket/model", "GS://bucket/model/", " Az://container/model\n"]


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: pytest.fail("asked the hub"))


def own_config(connector, **settings):
    config = {"kv_connector": connector, "kv_connector_extra_config": settings}
    return ["--", f"--kv_transfer_config={json.dumps(config)}"]


@pytest.mark.parametrize("url", URLS)
def test_a_model_in_an_object_store_starts_only_with_a_name_for_its_weights(url):
    assert "weights_id, with --weights-id NAME" in launch("--model", url).output
    assert launch("--model", url, BATON_WEIGHTS_ID=" \n").command is None
    started = launch("--model", url, BATON_WEIGHTS_ID="v1\r\n")
    assert started.transfer["kv_connector_extra_config"] == {"weights_id": "v1"}
    assert url.strip().rstrip("/") in started.command


def test_up_says_so_before_it_starts_anything():
    command = [*BATON, "up", "--port", "0", "--model", URLS[0], "--offload-gb", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stdout, "--weights-id NAME" in result.stderr) == ("", True)


def test_the_users_own_vllm_flags_count(tmp_path):
    model = ("--model", URLS[0])
    assert launch(*model, *own_config("BatonConnector", weights_id="v1")).command
    assert launch(*model, *own_config("NixlConnector")).command
    assert launch(*model, "--", "--load-format", "dummy").command
    replaced = launch(*model, "--weights-id", "v1", *own_config("BatonConnector"))
    assert "weights_id in the kv_connector_extra_config of your" in replaced.output
    assert "--weights-id NAME" in launch("--model", tmp_path, "--", *model).output


def test_offloading_gets_the_same_name():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        started = launch("--model", URLS[0], "--weights-id", "v1", "--offload-server", address)
    both = started.transfer["kv_connector_extra_config"]["connectors"]
    assert [each["kv_connector_extra_config"]["weights_id"] for each in both] == ["v1", "v1"]


def test_the_copy_stall_is_passed_on_only_when_given(tmp_path):
    def settings(*flags, **variables):
        started = launch("--model", tmp_path, *flags, **variables)
        return started.transfer["kv_connector_extra_config"]

    assert settings() == {}
    assert settings("--copy-stall-ms", "2.5") == {"copy_stall_ms": 2.5}
    assert settings(BATON_COPY_STALL_MS="50\n") == {"copy_stall_ms": 50}


@pytest.mark.parametrize("ms", ["0", "-1", "nan", "inf"])
def test_a_stall_that_is_no_time_is_refused(tmp_path, ms):
    output = launch("--model", tmp_path, f"--copy-stall-ms={ms}").output
    assert f"{ms} is not a number of milliseconds above 0" in output


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        (["--kv-host", "10.1.0.5", "--kv-host=10.2.0.0/16", "--no-kv-encryption"], {}),
        ([], {"BATON_KV_HOST": "10.1.0.5, 10.2.0.0/16\n", "BATON_NO_KV_ENCRYPTION": "True"}),
    ],
)
def test_links_and_encryption_reach_the_connector(flags, variables):
    started = launch(
        "--model", URLS[0], "--weights-id=v1", "--kv-connections=3", *flags, **variables
    )
    assert started.transfer["kv_connector_extra_config"] == {
        "host": "10.1.0.5,10.2.0.0/16",
        "encryption": False,
        "connections": 3,
        "weights_id": "v1",
    }

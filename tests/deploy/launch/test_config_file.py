"""What vLLM's --config file sets wins over Baton's own choices, and Baton's checks see it."""

import pytest

from tests.support.deployed.launching import launch

TEXT = "max_model_len: 8192\ndtype: bfloat16\nenforce-eager: false\napi-key: [hidden]\n"


@pytest.fixture
def start(tmp_path):
    def start(text, *flags, name="vllm.yaml", model=tmp_path):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return launch("--model", model, "--", f"--config={tmp_path / name}", *flags)

    return start


@pytest.mark.parametrize("text", [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n")])
def test_batons_flags_give_way_and_the_files_key_stays_in_the_file(start, text, tmp_path):
    command = start(text).command
    assert not {"--max-model-len", "--dtype", "--enforce-eager"} & set(command)
    assert command[-2:] == ["--config", str(tmp_path / "vllm.yaml")]
    assert "--kv-transfer-config" in command and "hidden" not in str(command)


def test_the_files_connector_and_ports_are_seen(start):
    own = "kv-transfer-config: {kv_connector: BatonConnector, kv_role: kv_both}"
    assert "--kv-transfer-config" not in start(own).command
    assert "of your --kv-transfer-config" in start(own, model="s3://bucket/model").output
    ports = start("data-parallel-multi-port-external-lb: true")
    assert ports.value("-m") == "baton_deploy.launch.supervisor"


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        ("", "vllm.yaml", "must be a .yaml file with lines"),
        ("--dtype half", "vllm.yaml", "must be a .yaml file with lines"),
        ("dtype: half", "vllm.txt", "must be a .yaml file with lines"),
        ("dtype: [half", "vllm.yaml", "cannot be read"),
        (b"dtype: \xe9", "vllm.yaml", "cannot be read"),
        ("block-size: big", "vllm.yaml", "--block-size"),
    ],
)
def test_a_file_that_vllm_could_not_use_is_named(start, text, name, cause):
    started = start(text, name=name)
    assert (started.command, cause in started.output) == (None, True), started.output


def test_a_missing_file_is_named(tmp_path):
    assert "'no.yaml' cannot be read" in launch("--model", tmp_path, "--", "--config", "no.yaml")[0]
    assert "'' cannot be read" in launch("--model", tmp_path, "--", "--config").output

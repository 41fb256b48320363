"""`baton serve --dry-run`."""

import socket

import pytest
from click.testing import CliRunner

from baton_deploy import cli


def dry_run(folder, text, *flags):
    (file := folder / "baton.yaml").write_text(text)
    words, env = ["serve", "--config", str(file), "--dry-run", *flags], {"KUBECONFIG": "/none"}
    result = CliRunner().invoke(cli.main, words, env=env, catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


@pytest.mark.parametrize(
    "text", ["engine: [http://e0.invalid:8000]\n", "service-discovery: true\nselector: [app=a]\n"]
)
def test_good_settings_pass_with_no_port_no_engine_and_no_cluster(tmp_path, text):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, output = dry_run(tmp_path, text, "--port", str(taken.getsockname()[1]))
    assert code == 0 and output.startswith("The settings are valid")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("engine: [http://a:1]\nqueue-sise: 3\n", "line 2"),
        ("engine: [http://a:1]\nteams: {a: {api-key-file: none.keys}}\n", "none.keys"),
        ("engine: [http://a:1]\nssl-certfile: baton.yaml\n", "PEM certificate"),
        ("service-discovery: true\n", "needs --prefill-selector"),
        ("queue-size: 3\n", "name the engines"),
    ],
)
def test_what_would_stop_a_start_is_named(tmp_path, text, cause):
    code, output = dry_run(tmp_path, text)
    assert code == 2 and cause in output

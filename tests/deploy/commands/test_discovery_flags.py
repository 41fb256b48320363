"""The flags that say where engines are. No proxy runs, so no cluster is asked."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from baton_deploy import cli
from baton_deploy.commands import serve
from baton_proxy.fleet.discovery import credentials
from baton_proxy.fleet.discovery.selectors import read_selector

PODS = "--service-discovery --decode-selector a=b"


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Gives the settings of the proxy that `baton serve` has built, or else its error."""
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", tmp_path / "account")
    own = {"HOME": str(tmp_path), "KUBECONFIG": None, "KUBERNETES_SERVICE_HOST": None}

    def run(flags, **variables):
        built = []
        monkeypatch.setattr(serve, "run", lambda each: built.append(serve.build_proxy(each)))
        result = CliRunner().invoke(cli.main, ["serve", *flags.split()], env=own | variables)
        assert result.exit_code == (0 if built else 2), result.exception
        return built[0].settings if built else result.output

    return run


@pytest.fixture
def kubeconfig(tmp_path):
    (path := tmp_path / ".kube/config").parent.mkdir()
    path.write_text(
        "current-context: c\n"
        "contexts: [{name: c, context: {cluster: c, user: u}}]\n"
        "clusters: [{name: c, cluster: {server: 'https://127.0.0.1:1'}}]\n"
        "users: [{name: u, user: {token: secret}}]\n"
    )
    return path


@pytest.mark.parametrize(
    ("flags", "variable"),
    [
        ("--prefill-selector a=b c=d", None),
        ("--prefill-selector=a=b c=d", None),
        ("--prefill-selector a=b,c=d", None),
        ("--prefill-selector c==d, a = b,", None),
        ("--prefill-selector a=b --prefill-selector c=d", None),
        ("", "\ufeffa=b, c=d\r\n"),
    ],
)
def test_a_selector_is_read_however_it_is_typed(run, kubeconfig, flags, variable):
    settings = run(f"{flags} --port 1 {PODS} e=f", BATON_PREFILL_SELECTOR=variable)
    selectors = map(read_selector, (settings.prefill_selector, settings.decode_selector))
    assert (settings.port, *selectors) == (1, "a=b,c=d", "a=b,e=f")


@pytest.mark.parametrize(
    ("typed", "selector"),
    [
        ("app.kubernetes.io/name=Qwen3-0.6B", "app.kubernetes.io/name=Qwen3-0.6B"),
        ("a= c!=d", "a=,c!=d"),
        ("a in (b, c),d notin(e)", "a in (b,c),d notin (e)"),
    ],
)
def test_kubectls_other_forms_are_kept(run, kubeconfig, typed, selector):
    settings = run("--service-discovery", BATON_DECODE_SELECTOR=typed)
    assert read_selector(settings.decode_selector) == read_selector([typed]) == selector


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--service-discovery, or give an --admin-key"),
        ("--service-discovery", "needs --prefill-selector, --decode-selector or both"),
        ("--prefill-selector a=b", "--prefill-selector needs --service-discovery"),
        ("--decode d --service-discovery-port 80", "-port needs --service-discovery"),
        ("--decode d --service-discovery-namespace n", "-namespace needs --service-discovery"),
        (f"{PODS} --prefill-selector a==b", "are both a=b"),
        (f"{PODS} --prefill-selector prefill", "--prefill-selector: 'prefill' is not a label"),
        (f"{PODS} role: decode", "'role: decode' is not a label"),
        (f"{PODS} --prefill-selector ,", "'' is not a label"),
        (f"{PODS} a=c", "write 'a in (b,c)'"),
        (f"{PODS} --service-discovery-namespace a/b", "'a/b' is not a namespace"),
        (PODS, "no kubeconfig at ~/.kube/config"),
    ],
)
def test_flags_that_cannot_work_are_refused(run, flags, cause):
    assert cause in run(flags)


def test_a_pod_without_a_service_account_is_told_so(run):
    assert "automountServiceAccountToken" in run(PODS, KUBERNETES_SERVICE_HOST="127.0.0.1")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("user: {token: secret}", "token: secret"), ("context: c", "context: x"), ("}}]", "")],
)
def test_a_broken_kubeconfig_is_named_and_not_quoted(run, kubeconfig, right, wrong):
    kubeconfig.write_text(kubeconfig.read_text().replace(right, wrong))
    error = run(PODS, KUBECONFIG=f"{kubeconfig}\n")
    assert f"cannot use the kubeconfig {kubeconfig}" in error
    assert "secret" not in error


def test_an_admin_key_is_enough_to_start(run, tmp_path):
    (tmp_path / "keys").write_text("key")
    assert run("--admin-key key").admin_key == "key"
    assert run(f"--admin-key-file {tmp_path}/keys").admin_key_file


def test_up_offers_no_discovery():
    text = CliRunner().invoke(cli.main, ["up", "--help"]).output
    assert [word in text for word in ("--admin-key", "discovery", "selector")] == [
        True,
        False,
        False,
    ]


def test_the_kubernetes_library_is_imported_only_when_asked_for():
    script = (
        "import sys; from baton_deploy import cli; from baton_deploy.commands import serve;"
        "serve.build_proxy(serve.Settings(decode=('d',)));"
        "assert not {'kubernetes_asyncio', 'aiohttp'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("flags", "variable"),
    [
        ("--engine a:1 --engine b:1", None),
        ("--worker-urls a:1 b:1", None),
        ("--worker-urls=a:1 b:1", None),
        ("--worker-urls a:1 --engine b:1", None),
        ("", "\ufeffa:1, b:1\r\n"),
    ],
)
def test_engines_without_a_role_are_read_however_they_are_typed(run, flags, variable):
    settings = run(f"{flags} --port 1 --token-gap-target-ms 80", BATON_ENGINE=variable)
    assert (settings.engine, settings.port) == (("a:1", "b:1"), 1)
    assert (settings.first_token_target_ms, settings.token_gap_target_ms) == (None, 80)


def test_their_pods_are_found_by_a_selector_of_their_own(run, kubeconfig):
    assert read_selector(run(f"--selector a=b c=d {PODS}").selector) == "a=b,c=d"
    assert "--decode-selector and --selector are both a=b" in run(f"--selector a=b {PODS}")
    assert "--service-discovery" in run("--selector a=b")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--engine a:1/ --decode A:1", "has a fixed role too"),
        ("--engine a:1 --first-token-target-ms 0.5", "--first-token-target-ms"),
        ("--engine a:1 --token-gap-target-ms 250ms", "--token-gap-target-ms"),
        ("--engine a:1 --token-gap-target-ms nan", "--token-gap-target-ms"),
    ],
)
def test_a_bad_role_or_target_is_named(run, flags, cause):
    assert cause in run(flags)

"""`baton check` on real engines that are broken in each way that it names."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from baton_connector.wire.client import LeaseClient
from baton_connector.wire.ticket import control_address
from tests.support.cluster import complete
from tests.support.deployed.checking import (
    between,
    check,
    only_failure,
    problems,
    report,
    sized,
    statuses,
)
from tests.support.engines import BATON, Server, proxy, started
from tests.support.real.models import save_model
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.full]

ALL_PASS = dict.fromkeys(("layout", "kv", "answers", "overlap", "blocks"), "pass")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    (folder / "secret").write_text("a secret for tests\n")
    return folder


@pytest.fixture(scope="module")
def engines(folder):
    """In bfloat16, so that wrong KV has to be told from rounding."""
    model = save_model(folder / "model", "full")

    def start(name, role, *flags, **variables):
        command = [*BATON, "engine", "--role", role, "--model", model, "--lease-secs", "600", "--"]
        command += ["--dtype", "bfloat16", "--num-gpu-blocks-override", "200", *flags]
        command += ["--worker-extension-cls", "tests.support.real.broken.Saboteur"]
        variables["TEST_FAULTS_FOLDER"] = str(folder)
        server = Server(command, folder / f"{name}.log", model=model, variables=variables)
        return stack.enter_context(contextlib.closing(server))

    def scheduler(name):
        return "--no-async-scheduling", "--scheduler-cls", f"tests.support.real.broken.{name}"

    with contextlib.ExitStack() as stack:
        servers = {
            "prefill": start("prefill", "prefill", BATON_KV_SECRET_FILE=str(folder / "secret")),
            "decode": start(
                "decode", "decode", "--max-num-seqs", "8", *scheduler("CarelessScheduler")
            ),
            "small_blocks": start("small", "decode", "--block-size", "64"),
            "unbuilt": start("unbuilt", "prefill", *scheduler("NoConnectorScheduler")),
        }
        yield SimpleNamespace(**{name: each.wait_until_ready() for name, each in servers.items()})


@pytest.fixture
def pair(engines):
    yield between(engines.prefill, engines.decode)
    engines.prefill.sabotage("behave")
    engines.decode.sabotage("behave")
    # Leases last ten minutes here, so the check has given back those that nobody else would.
    until(lambda: engines.prefill.metrics()("vllm:baton_live_leases") == 0)


@contextlib.contextmanager
def fault(folder, name):
    (folder / name).touch()
    try:
        yield
    finally:
        (folder / name).unlink()


@contextlib.contextmanager
def other_clients(engines, front=None):
    """One holds a lease, one's tickets load, one's are forged, and one's prompts run whole."""
    stop, prefill, decode = threading.Event(), engines.prefill, engines.decode

    def split(prompt):
        complete(decode, prompt, 20, kv_transfer_params=prefill.ticket(prompt))

    def forge(prompt):
        forged = {**held, "baton": {**held["baton"], "signature": "00" * 32}}
        complete(decode, prompt, 1, kv_transfer_params=forged)

    def run_whole(prompt):
        complete(front or decode, prompt[:10], 20)

    def repeat(ask):
        rounds = 0
        while not stop.wait(0.3):
            rounds += 1
            ask(prefill.tokens(f"{ask.__name__} {id(stop)} {rounds}", 100))
        return rounds

    held = prefill.ticket([7] * 20)
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(repeat, ask) for ask in (split, forge, run_whole)]
        try:
            yield
        finally:
            stop.set()
            complete(decode, [7] * 20, 1, kv_transfer_params=held)
    assert all(client.result() for client in clients)


def test_each_engine_and_pair_of_a_mixed_fleet_gets_its_own_verdict(engines, pair):
    fleet = (*pair, *between(engines.unbuilt, engines.small_blocks))
    found = report(*fleet)
    unbuilt, unlike = problems(found)
    assert (unbuilt["check"], unbuilt["cause"]) == ("connector", "connector_not_built")
    assert "--model-impl vllm" in unbuilt["fix"]
    assert unlike["detail"] == "block size is 128 on prefill and 64 on decode"
    assert unlike["fix"] == "start both with the same --block-size"
    assert {(each["prefill"], each["decode"]): statuses(each) for each in found["pairs"]} == {
        (engines.prefill.url, engines.decode.url): ALL_PASS,
        (engines.prefill.url, engines.small_blocks.url): {"layout": "fail"},
    }
    table = check(*fleet)
    assert table.exit_code == 1
    assert "start both with the same --block-size." in table.output


def test_a_connector_that_was_never_built_is_named_on_a_decode_engine_too(engines):
    found = report(*between(engines.prefill, engines.unbuilt))
    only_failure(found, "connector", "connector_not_built")


def test_a_prefill_engine_in_the_decode_pool_is_named(engines, pair):
    alias = engines.prefill.url.replace("127.0.0.1", "localhost")
    found = report("--prefill", engines.prefill.url, "--decode", alias)
    assert "--role decode" in only_failure(found, "kv", "wrong_role")["fix"]


def test_another_secret_is_named(engines, pair, folder):
    def sign_with(secret, loads):
        def has_changed():
            ticket = engines.prefill.ticket([9] * 9)
            usage = engines.decode.client.completions.create(
                model=engines.decode.model,
                prompt=[9] * 9,
                extra_body={"kv_transfer_params": ticket},
            ).usage
            leases.release(control_address(ticket), ticket["baton"]["lease_id"])
            return bool(usage.prompt_tokens_details.cached_tokens) == loads

        (folder / "secret").write_text(secret)
        until(has_changed)

    with contextlib.closing(LeaseClient()) as leases:
        sign_with("another secret", loads=False)
        try:
            found = report(*pair)
        finally:
            sign_with("a secret for tests", loads=True)
    assert "BATON_KV_SECRET" in only_failure(found, "kv", "bad_signature")["fix"]


@pytest.mark.parametrize(("how", "cause"), [("flip_a_bit", "checksum"), ("cut_connections", "cut")])
def test_a_fault_on_the_wire_is_named(engines, pair, how, cause):
    engines.prefill.sabotage(how)
    only_failure(report(*pair), "kv", cause)


def test_wrong_kv_that_passes_every_checksum_is_caught(engines, pair):
    engines.decode.sabotage("damage_checked_bytes")
    found = report(*pair)
    only_failure(found, "answers", "wrong_kv")
    assert found["pairs"][0]["gap"] > found["pairs"][0]["tolerance"]


def test_other_traffic_fails_no_healthy_cluster(engines, pair, folder):
    with contextlib.ExitStack() as stack:
        flags = ("--min-prefill-tokens", "150")
        front = started(stack, proxy(folder / "proxy.log", engines.prefill, engines.decode, *flags))
        with other_clients(engines, front):
            found = report(front.url, *sized(folder, 200, 30))
    assert found["ok"], problems(found)
    assert [finding["cause"] for finding in problems(found)] == ["other_traffic"]
    assert found["proxy"]["checks"][-1]["detail"] == "split a prompt of 192 tokens"
    assert found["pairs"][0]["checks"][-1]["detail"].startswith("a used ticket's lease is gone")


def test_other_traffic_hides_no_wrong_kv(engines, pair):
    engines.decode.sabotage("damage_checked_bytes")
    with other_clients(engines):
        only_failure(report(*pair), "answers", "wrong_kv")


def test_sizing_times_a_full_batch_within_the_context(pair, folder):
    only_failure(report(*pair, *sized(folder, 1000, 200)), "size", "too_long")
    found = report(*pair, *sized(folder, 300, 20))
    assert not problems(found)
    assert found["size"]["concurrency"] == found["size"]["slots"] == 8
    assert found["size"]["costs"]["transfer_secs"] > 0


def test_a_lease_that_is_never_released_is_caught(pair, folder):
    with fault(folder, "keep_leases"):
        only_failure(report(*pair), "blocks", "lease_not_released")


# The engines do not recover from the last two.


def test_blocks_that_never_come_back_are_caught(pair, folder):
    with fault(folder, "keep_blocks"):
        found = report(*pair)
    detail = only_failure(found, "blocks", "blocks_leaked")["detail"]
    assert detail.startswith(f"{pair[-1]} has no request")


def test_a_closed_kv_port_is_named(engines, pair):
    engines.prefill.sabotage("close_the_kv_port")
    assert "127.0.0.1" in only_failure(report(*pair), "kv", "unreachable")["fix"]
    assert "cannot connect to the KV port" in engines.decode.log.read_text()

"""KV between two data-parallel ranks of one deployment, on real engines."""

import contextlib
import time

import pytest

from baton_connector.wire.client import LeaseClient
from baton_connector.wire.signing import Signer
from baton_connector.wire.ticket import expect_weights, read_ticket
from baton_proxy.fleet.report import read_report
from tests.support.cluster import assert_same, complete
from tests.support.real.experts import save_moe_model
from tests.support.real.models import CONTEXT, save_model
from tests.support.real.one_rank import rank_of
from tests.support.real.pools import IN_CHUNKS, Engines, Pair, ready
from tests.support.waiting import free_port, until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800), pytest.mark.full]

TWO_RANKS = ("--data-parallel-size", "2", *IN_CHUNKS)
STAGED = ("--worker-extension-cls", "tests.support.real.staged_experts.Extension")


def check_siblings(plain, ranks, first_port):
    """Return the ranks' step groups."""
    for rank in ranks:
        complete(rank, [5, 6], max_tokens=1)
    reports = [read_report(rank.http.get("/metrics").content) for rank in ranks]
    for number, report in enumerate(reports):
        assert ranks[number].metrics()("vllm:baton_traits", engine=str(number)) == 1
        assert [each.port for each in report.controls] == [first_port + 2 * number]
        assert [each.split("/")[1] for each in report.signed_addresses] == [
            str(first_port + 2 * number)
        ]
    assert reports[0].traits.mismatch(reports[1].traits) is None
    for source, target in (ranks, ranks[::-1]):
        pair = Pair(plain, source, target)
        pair.check_crosses((2, 129, 700))
        pair.check_fetches(held=700, length=900, fetched=640)
        work = pair.split(pair.fresh(300))
        assert work.shm_bytes == work.received_bytes > 0
        check_an_idle_rank_lends_to_a_busy_one(pair)
    return {report.traits.step_group for report in reports}


def check_an_idle_rank_lends_to_a_busy_one(pair):
    body = {"prompt": [5], "max_tokens": 1000, "ignore_eos": True, "stream": True}
    prompt = pair.fresh(600)
    expected, ticket = complete(pair.plain, prompt), pair.ticket(prompt)
    with pair.watch() as work, pair.decode.http.stream("POST", "/v1/completions", json=body) as s:
        lines = s.iter_lines()  # which would close the stream if it were dropped
        next(lines)
        assert_same(complete(pair.decode, prompt, kv_transfer_params=ticket), expected)
        until(lambda: not pair.prefill.metrics()("vllm:baton_live_leases"))
        assert pair.decode.metrics()("vllm:num_requests_running") >= 1
    assert (work.loaded, work.recomputes()) == (600, 0)


def check_a_request_that_never_runs_stops_no_sibling(ranks):
    """vLLM wakes the other ranks for it, and they wait for this one to join their step."""
    too_long = {"max_tokens": 2 * CONTEXT, "kv_transfer_params": {"do_remote_prefill": True}}
    for fields in (too_long, {"kv_transfer_params": expect_weights("other", "")}):
        ticket = read_ticket(ranks[0].ticket([5, 6, 7]), Signer("a secret for tests"))
        time.sleep(3)  # for the ranks' last dummy steps, which no metric shows
        ranks[1].http.post("/v1/completions", json={"prompt": [5], **fields})
        time.sleep(1)
        with contextlib.closing(LeaseClient()) as leases:
            leases.release(ticket.address, ticket.lease_id)
            until(lambda: not ranks[0].metrics()("vllm:baton_live_leases"))


def test_the_independent_ranks_of_a_dense_model(tmp_path):
    model, port = save_model(tmp_path / "model", "full"), free_port()
    with Engines(tmp_path) as engines:
        plain, server = ready(
            engines.plain(model), engines.baton("dense", model, *TWO_RANKS, port=port)
        )
        assert check_siblings(plain, [rank_of(server, n) for n in (0, 1)], port) == {""}


def test_ranks_that_step_together_behind_one_port_and_on_a_port_each(tmp_path):
    model, groups = save_moe_model(tmp_path / "model", context=CONTEXT), []
    meeting = ("--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", str(free_port()))
    one_port = [("--enable-expert-parallel",)]
    own_ports = [("--data-parallel-rank", number, *meeting) for number in "01"]
    with Engines(tmp_path) as outer:
        plain, port = outer.plain(model), free_port()
        for layout in (one_port, own_ports):
            with Engines(tmp_path) as engines:
                _, *servers = ready(
                    plain,
                    *(
                        engines.baton(
                            f"{len(layout)}-{n}", model, *TWO_RANKS, *STAGED, *flags, port=port
                        )
                        for n, flags in enumerate(layout)
                    ),
                )
                ranks = servers if layout is own_ports else [rank_of(*servers, n) for n in (0, 1)]
                (group,) = check_siblings(plain, ranks, port)
                groups.append(group)
                for server in servers:
                    assert server.sabotage("stall_limits") == [{"limits": ["0.02"]}]
                check_a_request_that_never_runs_stops_no_sibling(ranks)
    assert all(groups) and len(set(groups)) == 2

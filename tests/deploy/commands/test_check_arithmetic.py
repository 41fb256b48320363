"""The sums of `baton check`."""

import pytest

from baton_connector.wire.failure import Reason
from baton_connector.wire.ticket import Ticket
from baton_deploy.check import causes
from baton_deploy.check.engine import Logprobs
from baton_deploy.check.metrics import read_metrics
from baton_deploy.check.pairs.answers import gap, tolerance
from baton_deploy.check.prompts import lengths_around
from baton_deploy.check.sizing import Workload, batch_size, fit_prefills
from baton_proxy.fleet.report import Report


def answer(*steps):
    return Logprobs([max(step, key=step.get) for step in steps], list(steps))


@pytest.mark.parametrize(
    ("block", "most", "lengths"),
    [
        (128, 4000, [127, 128, 129, 257]),
        (1024, 2044, [1023, 1024, 1025, 2044]),
        (1024, 1020, [1020]),
        (1, 4000, [4]),
    ],
)
def test_lengths_lie_around_the_block_size_and_within_the_context(block, most, lengths):
    assert lengths_around(block, most) == lengths


def test_a_near_tie_that_flips_is_a_small_gap_and_what_follows_is_not_compared():
    one = answer({"a": -1.00, "b": -1.02}, {"x": -0.1})
    other = answer({"a": -1.02, "b": -1.00}, {"y": -0.1, "x": -9.0})
    assert gap(one, other) == pytest.approx(0.02)


def test_equal_text_can_have_a_large_gap():
    one, other = answer({"a": -0.1}, {"b": -0.1}), answer({"a": -0.1}, {"b": -0.9})
    assert one.tokens == other.tokens
    assert gap(one, other) == pytest.approx(0.4)


def test_a_token_that_one_list_lacks_counts_by_its_least_possible_difference():
    one, other = answer({"a": -1.0, "b": -2.0}), answer({"a": -1.0, "c": -5.0})
    assert gap(one, other) == gap(other, one) == pytest.approx((0 + 3 + 0) / 3)


@pytest.mark.parametrize(
    ("noise", "is_float32", "allowed"),
    [(1e-5, True, 0.001), (0, False, 0.1), (0.01, True, 0.1), (0.08, False, 0.16)],
)
def test_the_tolerance_follows_the_dtype_and_the_noise(noise, is_float32, allowed):
    assert tolerance(noise, is_float32) == pytest.approx(allowed)


@pytest.mark.parametrize("costs", [(0.01, 1e-4, 0), (0, 1e-3, 6e-7), (0.3, 2e-5, 1e-9)])
def test_the_costs_of_a_prefill_are_found_from_three_lengths(costs):
    timings = [(n, costs[0] + costs[1] * n + costs[2] * n * n / 2) for n in (125, 1000, 4000)]
    assert fit_prefills(timings) == pytest.approx(costs, abs=1e-12)


@pytest.mark.parametrize(
    "timings",
    [
        [(125, 0.5), (1000, 0.4), (4000, 0.3)],
        [(125, 0.01), (1000, 0.4), (4000, 90)],
        [(1024, 0.41), (1024, 0.4), (1024, 0.39)],
    ],
)
def test_odd_timings_give_no_cost_below_zero_and_keep_the_typical_prompts_time(timings):
    (prompt, token, pair), (tokens, secs) = fit_prefills(timings), timings[1]
    assert prompt >= 0 and token > 0 and pair >= 0
    assert prompt + token * tokens + pair * tokens**2 / 2 == pytest.approx(secs)


@pytest.mark.parametrize(
    ("report", "count"),
    [
        (Report(), 16),
        (Report(slots=8), 8),
        (Report(cache_tokens=10240, block_tokens=1024), 5),
        (Report(cache_tokens=1024, block_tokens=1024), 1),
    ],
)
def test_a_timed_batch_fits_the_slots_and_the_cache(report, count):
    assert batch_size(Workload(1000, 200, 16, None), report) == count


def test_a_reading_is_one_ranks_and_skips_what_is_broken():
    page = b"""vllm:num_requests_running{engine="0"} 0
vllm:num_requests_running{engine="1"} 0
vllm:baton_live_leases{engine="0"} 1
vllm:baton_live_leases{engine="1"} 2
vllm:baton_live_leases{engine="1"} NaN
vllm:baton_live_leases{engine= 4
vllm:baton_\xff 1
"""
    assert [read_metrics(page, rank).live_leases for rank in (0, 1)] == [1, 2]
    assert read_metrics(b"<html>") is None


def explain(reason, host):
    ticket = Ticket("e", host, 5600, "0" * 32, 30000, "", {})
    return causes.recomputed(reason, ticket, "http://p:8000", "http://d:8000")


def test_every_reason_that_a_check_can_meet_has_a_cause_of_its_own():
    reasons = {each.value for each in Reason} - {"needs_logits", "unhashed_media"}
    details = {explain(reason, "p").detail for reason in (*reasons, "of_a_later_release")}
    assert len(details) == len(reasons) + 1


def test_a_ticket_that_names_loopback_to_another_host_is_told_from_a_firewall():
    assert "BATON_KV_SECRET" in explain("unreachable", "127.0.0.1").fix
    assert "BATON_KV_SECRET" not in explain("unreachable", "p").fix
    assert "p:5600" in explain("unreachable", "p").detail

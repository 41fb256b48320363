"""Damage on the wire, and tickets that are not what was signed, on real engines."""

import pytest

from tests.support.cluster import assert_same, complete

pytestmark = pytest.mark.engines


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("flip_a_bit", "checksum"), ("cut_connections", "cut"), ("stall_connections", "stalled")],
)
def test_a_fault_on_the_wire_costs_a_recompute(sabotaged, fault, reason):
    prompt = sabotaged.plain.tokens(fault, 140)
    sabotaged.prefill.sabotage(fault)
    with sabotaged.watch() as work:
        answer = complete(sabotaged.proxy, prompt)
    assert_same(answer, complete(sabotaged.plain, prompt))
    assert (work.computed, work.received_bytes, work.recomputes(reason=reason)) == (140, 0, 1)


@pytest.mark.parametrize("change", [{"signature": ""}, {"signature": "00" * 32}, {"port": 1}])
def test_an_unsigned_or_altered_ticket_is_not_followed(cluster, change):
    prompt = cluster.plain.tokens(f"altered {change}", 40)
    with cluster.watch() as work:
        ticket = cluster.ticket(prompt)
        altered = {**ticket, "baton": {**ticket["baton"], **change}}
        answer = complete(cluster.decode, prompt, kv_transfer_params=altered)
        # Its lease was not touched, so the real ticket still works.
        complete(cluster.decode, prompt, max_tokens=1, kv_transfer_params=ticket)
    assert_same(answer, complete(cluster.plain, prompt))
    assert (work.recomputes(), work.recomputes(reason="bad_signature"), work.loaded) == (1, 1, 40)

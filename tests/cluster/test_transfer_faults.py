"""Damage on the wire, and tickets that are not what was signed, on real engines."""

import pytest

from tests.support.cluster import assert_same, complete

pytestmark = pytest.mark.engines


@pytest.mark.parametrize("host", ["one", "another"])
def test_kv_crosses_by_shared_memory_on_one_host_and_else_by_tcp(sabotaged, host):
    prompt = sabotaged.plain.tokens(f"{host} host", 140)
    if host == "another":
        sabotaged.prefill.sabotage("move_to_another_host")
    with sabotaged.watch() as work:
        answer = complete(sabotaged.proxy, prompt)
    assert_same(answer, complete(sabotaged.plain, prompt))
    assert (work.loaded, work.recomputes()) == (140, 0)
    assert work.shm_bytes == (work.received_bytes if host == "one" else 0)
    assert host == "one" or "comes by TCP, encrypted" in sabotaged.decode.log.read_text()


@pytest.mark.parametrize(
    ("host", "fault", "reason"),
    [
        ("one", "flip_a_bit", "checksum"),
        ("one", "cut_connections", "cut"),
        ("another", "flip_a_bit", "checksum"),
        ("another", "cut_connections", "cut"),
        ("another", "stall_connections", "stalled"),
    ],
)
def test_a_fault_on_the_wire_costs_a_recompute(sabotaged, host, fault, reason):
    prompt = sabotaged.plain.tokens(f"{fault} {host}", 140)
    if host == "another":
        sabotaged.prefill.sabotage("move_to_another_host")
    sabotaged.prefill.sabotage(fault)
    with sabotaged.watch() as work:
        if host == "one":
            answer = complete(sabotaged.proxy, prompt)
        else:  # after a third failure of its own tickets, the proxy would set the pair aside
            answer = complete(sabotaged.decode, prompt, kv_transfer_params=sabotaged.ticket(prompt))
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

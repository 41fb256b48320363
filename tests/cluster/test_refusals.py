"""What the proxy takes vLLM's errors, requests and metrics to be, held against real engines."""

import pytest

from baton_proxy.fleet.report import read_report
from baton_proxy.request.failure import Fault, fault_of
from tests.support.answers import CHAT, COMPLETIONS, MESSAGES, SPLIT_ROUTES, request_for
from tests.support.engines import MODEL, prose

pytestmark = pytest.mark.engines

LONG = prose("too long", 6000)


def fault(cluster, path, **fields):
    answer = cluster.plain.http.post(path, json=request_for(path, MODEL, **fields))
    assert answer.status_code == 400, answer.text
    return fault_of(answer.status_code, answer.headers.raw, answer.content)


@pytest.mark.parametrize("path", SPLIT_ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_over_the_context_is_known_as_such(cluster, path, stream):
    assert fault(cluster, path, text=LONG, stream=stream) is Fault.TOO_LONG


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        (CHAT, {"limit": 4090}, Fault.TOO_LONG),
        (COMPLETIONS, {"limit": 100_000}, Fault.TOO_LONG),
        (MESSAGES, {"limit": 100_000}, Fault.TOO_LONG),
        (COMPLETIONS, {"prompt": [7] * 5000}, Fault.TOO_LONG),
        (COMPLETIONS, {"logprobs": 30}, Fault.UNABLE),
        (COMPLETIONS, {"prompt_embeds": "AAAA"}, Fault.UNABLE),
        (CHAT, {"chat_template": "{{ messages }}"}, Fault.UNABLE),
        (CHAT, {"temperature": -1}, None),
        (MESSAGES, {"messages": 5}, None),
    ],
)
def test_an_engines_own_limits_are_told_from_bad_requests(cluster, path, fields, expected):
    assert fault(cluster, path, **fields) is expected


def test_vllm_drops_the_billing_block_as_routing_does(cluster):
    def count(*blocks):
        system = [{"type": "text", "text": text} for text in blocks]
        body = request_for(MESSAGES, MODEL, system=system)
        return cluster.plain.http.post(f"{MESSAGES}/count_tokens", json=body).json()["input_tokens"]

    assert count("x-anthropic-billing-header: cch=1;", "Be brief.") == count("Be brief.")


def test_a_prefill_engine_publishes_the_address_that_its_tickets_name(cluster):
    with cluster.watch():
        ticket = cluster.prefill.ticket(prose("control", 140))
        body = {"prompt": prose("control", 140), "max_tokens": 1, "kv_transfer_params": ticket}
        cluster.decode.http.post(COMPLETIONS, json=body).raise_for_status()
    prefill, decode = (
        read_report(engine.http.get("/metrics").content).controls
        for engine in (cluster.prefill, cluster.decode)
    )
    assert prefill == ((ticket["baton"]["host"], ticket["baton"]["port"]),)
    assert len(decode) == 1 and decode != prefill  # it lends its cache

"""A stream that goes on elsewhere is planned as the prompt that it has become."""

import gc

import pytest

from baton_proxy.formats.body import Body
from baton_proxy.formats.usage import CacheCounts, correct_usage, read_usage
from baton_proxy.routing.policies import round_robin
from tests.support.answers import events_of, text_of
from tests.support.simulated.early import EarlyPrefill, GatedDecode
from tests.support.simulated.writer import story, writes
from tests.support.waiting import eventually


@pytest.mark.parametrize(("sent", "unsplit"), [(10, "short_prompt"), (300, None)])
async def test_a_short_prompt_with_a_long_answer_is_split_when_it_is_resumed(
    serve, monkeypatch, sent, unsplit
):
    demands, choose = [], round_robin.Policy.choose
    monkeypatch.setattr(
        round_robin.Policy, "choose", lambda *given: demands.append(given[2]) or choose(*given)
    )
    cluster = await serve(decode=2, decode_policy="round_robin", min_prefill_tokens=64)
    writes(cluster.decodes[0], dies_after=sent)
    writes(cluster.decodes[1])
    response = await cluster.ask(stream=True, max_tokens=320)
    assert text_of(events_of(response.text)) == story(320)
    record = await cluster.record(response)
    assert (record.resumed, record.unsplit) == ("continued", unsplit)
    assert [len(seen.body["prompt"]) for seen in cluster.prefill.seen] == [2 + sent] * (not unsplit)
    first, last = demands
    assert (last.tokens - first.tokens, last.answer_tokens) == (sent, 320 - sent)


@pytest.mark.parametrize("carried", [0, 30])
@pytest.mark.parametrize("counts", [None, CacheCounts(), CacheCounts(64, 16), CacheCounts(96, 4)])
@pytest.mark.parametrize(
    "make",
    [
        lambda: {"prompt_tokens": 100, "completion_tokens": 5},
        lambda: {
            "prompt_tokens": 100,
            "completion_tokens": 5,
            "prompt_tokens_details": {"cached_tokens": 99},
        },
        lambda: {
            "input_tokens": 100,
            "output_tokens": 5,
            "input_tokens_details": {"cached_tokens": 99},
        },
        lambda: {
            "input_tokens": 1,
            "output_tokens": 5,
            "cache_read_input_tokens": 90,
            "cache_creation_input_tokens": 9,
        },
    ],
)
def test_a_team_is_charged_what_its_client_is_told(make, counts, carried):
    correct_usage(told := make(), counts, carried)
    assert read_usage(make()).corrected(counts, carried) == read_usage(told)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("overlaps", [True, False])
async def test_a_request_that_was_served_is_freed_without_the_collector(serve, overlaps, stream):
    prefill, decode = EarlyPrefill(overlaps), GatedDecode()
    decode.behave = lambda *given: prefill.gate.set() or decode.answer(*given)
    if not overlaps:
        prefill.gate.set()
    cluster = await serve([prefill], [decode])
    gc.collect()
    gc.disable()
    try:
        record = await cluster.record(await cluster.ask(user="served", stream=stream))
        await eventually(lambda: not cluster.proxy.drain.requests)
        await cluster.http.get("/health")
        bodies = [each for each in gc.get_objects() if type(each) is Body]
    finally:
        gc.enable()
    assert (record.outcome, record.overlap_secs is not None) == ("ok", overlaps)
    assert [body.value("user") for body in bodies].count("served") == 0

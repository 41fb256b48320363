"""One answer comes from one model, with all that its first engine kept for it."""

import asyncio

import pytest

from baton_connector.wire.ticket import expected_weights
from baton_connector.wire.traits import Generation
from baton_proxy.fleet.engine import Role
from baton_proxy.streams.continuation import shows_all
from tests.proxy.streams.test_resume_abilities import resumes, writes_typed
from tests.support.answers import CHAT, MESSAGES, RESPONSES, events_of, request_for, text_of
from tests.support.simulated.reporting import Reporting
from tests.support.simulated.writer import DONE, story, writes
from tests.support.stand_in import StandIn, event
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual_time


def baton(weights="old", adapter=None, generation=None, **fingerprint):
    engine = Reporting(weights=weights)
    engine.kernel = fingerprint
    engine.abilities = {"checks_weights": True, "generation": generation}
    if adapter:
        engine.adapters = {"tuned"}
        engine.more_metrics = [f'baton_adapter{{name="tuned",digest="{adapter}"}} 1']
    return engine


def plain(root):
    (engine := StandIn()).root = root
    return engine


async def broken(serve, first, *others, write=writes, path="/v1/completions", **fields):
    """An answer of eight tokens whose engine dies after three."""
    write(first, dies_after=3)
    for engine in others:
        write(engine)
    first.token_status = 500  # so that it stays out
    cluster = await serve(0, [first, *others], decode_policy="round_robin")
    body = request_for(path, "model", "Hello", limit=8, stream=True) | {"temperature": 1}
    answer = await cluster.ask(path, **body | fields)
    return text_of(events_of(answer.text)), await resumes(cluster)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("first", "other", "fields"),
    [
        (baton, lambda: baton("new"), {}),
        (baton, lambda: baton(quantization="fp8"), {}),
        (baton, lambda: plain("/models/old"), {}),
        (lambda: plain("/models/old"), lambda: plain("/models/new"), {}),
        (lambda: baton(adapter="old"), lambda: baton(adapter="new"), {"model": "tuned"}),
    ],
    ids=["weights", "quantization", "untold", "path", "adapter"],
)
async def test_a_stream_goes_on_only_with_its_own_model(serve, first, other, fields, temperature):
    fields = {**fields, "temperature": temperature}
    assert await broken(serve, first(), stranger := other(), **fields) == (story(3), {"failed": 1})
    assert not stranger.seen
    text, _ = await broken(serve, first(), stranger := other(), first(), **fields)
    assert (text, stranger.seen) == (story(8), [])


async def test_the_same_model_in_other_blocks_may_go_on_and_is_told_what_is_expected(serve):
    text, _ = await broken(serve, first := baton(), other := baton(block_size="16"))
    expected = [expected_weights(e.seen[0].body.get("kv_transfer_params")) for e in (first, other)]
    assert (text, expected) == (story(8), [None, ["old", ""]])


async def test_a_request_without_output_may_go_to_any_model(serve):
    writes(first := baton(), dies_after=0)
    writes(other := baton("new"))
    cluster = await serve(0, [first, other], decode_policy="round_robin")
    assert text_of(events_of((await cluster.ask(stream=True)).text)) == story(16)


@pytest.mark.parametrize("has_output", [True, False])
async def test_an_engine_that_reloads_begins_again_only_what_had_no_output(serve, has_output):
    engine = baton()
    aborted = event({"choices": [{"text": "", "finish_reason": "abort"}]}) + DONE
    writes(engine, dies_after=3 * has_output, dies_with=aborted)
    write = engine.behave

    async def reload_under_it(seen, reply):
        engine.weights = "new"
        writes(engine, seed=50)
        await write(seen, reply)

    engine.behave = reload_under_it
    answer = await (await serve(0, [engine])).ask(stream=True)
    assert text_of(events_of(answer.text)) == (story(3) if has_output else story(16, seed=50))
    assert ('"error"' in answer.text) == has_output


async def test_a_stream_that_began_as_its_engine_reloaded_is_not_taken_for_the_old_models(serve):
    writes(first := baton(), pause_secs=0.02)
    writes(old := baton())
    cluster = await serve(0, [first])
    first.metrics_secs, first.weights = 0.5, "new"  # so that the proxy learns of it late
    asking = asyncio.create_task(cluster.ask(stream=True, max_tokens=500))
    cluster.proxy.membership.add(Role.DECODE, (await cluster.start(old)).url)
    await eventually(lambda: cluster.known(first).traits.fingerprint["weights"] == "new")
    first.kill()
    assert ('"error"' in (await asking).text, old.seen) == (True, [])


@pytest.mark.parametrize(
    ("generation", "fields", "goes_on"),
    [
        (Generation({"presence_penalty": 1.5}), {}, False),
        (Generation({"presence_penalty": 1.5}), {"presence_penalty": 0}, True),
        (Generation({"repetition_penalty": 1.05}), {}, True),
        (Generation(keeps_state=True), {}, False),
        (Generation(), {"vllm_xargs": {"ngram_size": 3}}, False),
        (Generation(), {"vllm_xargs": {"session_id": "a"}}, True),
        (Generation(), {"include_reasoning": False}, False),
    ],
    ids=str,
)
async def test_a_stream_with_state_on_its_engine_is_not_continued(
    serve, generation, fields, goes_on
):
    engines = [baton(generation=generation) for _ in range(2)]
    assert (await broken(serve, *engines, **fields))[0] == story(8 if goes_on else 3)


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
@pytest.mark.parametrize("parses", [True, False])
async def test_text_alone_is_not_continued_where_reasoning_may_be_unseen(serve, path, parses):
    engines = [baton(generation=Generation(parses_reasoning=parses)) for _ in range(2)]
    text, _ = await broken(serve, *engines, write=writes_typed, path=path)
    assert text == story(3 if parses else 8)


@pytest.mark.parametrize(
    ("generation", "asked"), [(Generation({"max_tokens": 16}), None), (Generation({}, 16), 99)]
)
async def test_a_limit_of_the_engines_own_counts_from_the_answers_start(serve, generation, asked):
    first, other = (baton(generation=generation) for _ in range(2))
    limit = {"max_tokens": asked} if asked else {}
    writes(first, dies_after=3)
    writes(other)
    cluster = await serve(0, [first, other], decode_policy="round_robin")
    answer = await cluster.ask(CHAT, stream=True, **limit)
    assert text_of(events_of(answer.text)) == story(16)


@pytest.mark.parametrize(
    ("sent", "written", "is_all"),
    [
        ("if a ", "if a <", False),
        ("a", "a<tool_call>", False),
        ("a.", "a.\n\n", False),
        ("a b", "a <tool b", False),
        ("if a <", "if a <", True),
        (" Hello .", "Hello.", True),
        ("Hello there", "<think></think>Hello<|im_end|> there", True),
        ("<b>bold</b>", "<b>bold</b>", True),
    ],
)
def test_text_that_a_parser_holds_back_is_noticed(sent, written, is_all):
    assert shows_all(sent, written) == is_all

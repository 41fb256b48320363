"""A stream whose engine leaves goes on elsewhere or stays, and its client sees neither."""

import asyncio
import gc

import pytest

from baton_proxy.fleet.engine import POOLS, Role
from baton_proxy.formats.body import Body
from baton_proxy.request import move
from baton_proxy.streams.stream import Stream
from tests.support.answers import events_of, fold, text_of
from tests.support.simulated.sharing import Sharing
from tests.support.simulated.writer import PROMPT_IDS, story
from tests.support.stand_in import WITH_USAGE
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual_time

TOKENS = 90


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(move, "_LOOK_SECS", 0.01)
    monkeypatch.setattr(move, "_RETRY_SECS", 0.05)


class Leaving:
    """A stream that has begun on `old`, after which the others have joined."""

    def __init__(self, serve):
        self._serve = serve

    async def begin(self, *others, old=None, settings=(), count=1, **fields):
        self.old = old or Sharing()
        self.cluster = cluster = await self._serve(0, [self.old], **dict(settings))
        body = {"max_tokens": TOKENS, **WITH_USAGE, **fields}
        self.asking = [asyncio.create_task(cluster.ask(**body)) for _ in range(count)]
        await eventually(lambda: self.old.written > 36 * count)
        self.old.core.clear()
        for other in others:
            await cluster.start(other)
            joined = cluster.proxy.membership.add(Role.DECODE, other.url)
            await eventually(lambda joined=joined: joined.is_healthy)
        self.old.core.set()

    def drain(self):
        self.cluster.proxy.membership.dismiss(self.old.url, POOLS)

    async def end(self):
        """Check the streams, and return the last one's record."""
        for response in await asyncio.gather(*self.asking):
            events = events_of(response.text)
            assert text_of(events) == story(TOKENS)
            usage = {"prompt_tokens": len(PROMPT_IDS), "completion_tokens": TOKENS}
            assert fold(events)["others"][0]["usage"] == usage
        return await self.cluster.record(response)


@pytest.fixture
def leaving(serve):
    return Leaving(serve)


@pytest.mark.parametrize("fields", [{}, {"temperature": 0, "seed": 5}, {"return_token_ids": True}])
async def test_a_draining_engine_hands_its_stream_over(leaving, fields):
    await leaving.begin(new := Sharing(), **fields)
    leaving.drain()
    record = await leaving.end()
    assert (record.moves, record.resumed, leaving.old.left) == (1, None, 1)
    assert [(hint.cards, hint.is_move) for hint in new.hints] == [
        ((leaving.old.signed_address,), True)
    ]
    assert new.seen[0].headers["x-request-id"] == leaving.old.seen[0].headers["x-request-id"]
    scrape = await leaving.cluster.metrics()
    assert scrape("baton_stream_moves_total", outcome="moved") == 1
    assert scrape("baton_retries_total") == scrape("baton_stream_resumes_total") == 0


@pytest.mark.parametrize("may_fall_back", [True, False])
async def test_the_last_decode_engines_stream_goes_where_new_requests_go(leaving, may_fall_back):
    await leaving.begin(settings={"no_prefill_fallback": not may_fall_back})
    cluster = leaving.cluster
    cluster.proxy.membership.add(Role.PREFILL, (await cluster.start(Sharing())).url)
    leaving.drain()
    assert (await leaving.end()).moves == may_fall_back


async def test_many_streams_move_a_few_at_a_time_and_then_move_again(leaving):
    await leaving.begin(second := Sharing(pause_secs=0.03), count=12)
    leaving.drain()
    await eventually(lambda: leaving.old.left == 12)
    cluster = leaving.cluster
    cluster.proxy.membership.add(Role.DECODE, (await cluster.start(Sharing())).url)
    cluster.proxy.membership.dismiss(second.url, POOLS)
    assert (await leaving.end()).moves == 2


async def test_a_stream_that_does_not_come_to_its_pause_holds_up_no_other(leaving, monkeypatch):
    monkeypatch.setattr(move, "_AT_ONCE", 1)
    await leaving.begin(Sharing(), old=Sharing(pause_secs=0.02), count=2)
    first, _ = leaving.cluster.known(leaving.old).waits
    monkeypatch.setattr(Stream, "is_midway", property(lambda s: s is not first.request.stream))
    leaving.drain()
    await leaving.end()
    assert (await leaving.cluster.metrics())("baton_stream_moves_total", outcome="moved") == 1


async def test_a_client_that_sees_tokens_is_not_moved_within_a_character(leaving):
    def halves(engine):
        stream = engine.behave

        def behave(seen, reply):
            is_question = seen.path == "/detokenize"
            return reply.json({"prompt": "\ufffd"}) if is_question else stream(seen, reply)

        engine.behave = behave
        return engine

    old = Sharing(group=2, pause_secs=0.02)
    await leaving.begin(new := halves(Sharing()), old=old, return_token_ids=True)
    leaving.drain()
    assert not (await leaving.end()).moves
    assert {seen.path for seen in new.seen} == {"/detokenize"}


async def test_an_engine_that_says_it_is_stopping_gets_no_request_and_loses_its_stream(leaving):
    await leaving.begin(Sharing(), old=Sharing(pause_secs=0.025))
    leaving.old.token_status = 500
    leaving.old.more_metrics.append("baton_stopping 1")
    assert (await leaving.end()).moves == 1
    assert not leaving.cluster.known(leaving.old).is_healthy


@pytest.mark.parametrize(
    "fields",
    [{"seed": 5}, {"stop": ["never"]}, {"frequency_penalty": 1}, {"echo": True}],
    ids=str,
)
async def test_a_stream_that_would_change_runs_to_its_end(leaving, fields):
    await leaving.begin(new := Sharing(), **fields)
    leaving.drain()
    assert not (await leaving.end()).moves and not new.seen


@pytest.mark.parametrize(
    ("old", "new", "settings"),
    [
        ({"can_share": False}, {}, {}),
        ({}, {"can_share": False}, {}),
        ({}, {"weights": "other"}, {}),
        ({}, {}, {"no_fetch": True}),
        ({}, {}, {"no_stream_resume": True}),
    ],
    ids=str,
)
async def test_a_stream_stays_where_its_kv_could_not_follow(leaving, old, new, settings):
    await leaving.begin(new := Sharing(**new), old=Sharing(**old), settings=settings)
    leaving.drain()
    assert not (await leaving.end()).moves and not new.seen


def refuses(engine):
    engine.behave = lambda seen, reply: reply.json({"error": "no"}, 500)


def hangs(engine):
    engine.behave = lambda seen, reply: reply.until_caller_leaves()


def begins_again(engine):
    stream = engine.behave
    engine.behave = lambda seen, reply: stream(seen._replace(raw=_AGAIN), reply)


def gets_no_kv(engine):
    engine.outcome = "failed"


_AGAIN = b'{"prompt": "Hello", "stream": true, "return_token_ids": true}'


@pytest.mark.parametrize(
    "fault", [refuses, hangs, begins_again, gets_no_kv, lambda e: e.write(dies_after=0)]
)
async def test_a_move_that_fails_leaves_the_stream_where_it_was(leaving, monkeypatch, fault):
    monkeypatch.setattr(move, "_PAUSE_SECS", 0.2)
    fault(new := Sharing())
    await leaving.begin(new, logprobs=1)
    leaving.drain()
    record = await leaving.end()
    assert (record.moves, record.resumed, leaving.old.left) == (0, None, 0)
    scrape = await leaving.cluster.metrics()
    assert 1 <= scrape("baton_stream_moves_total", outcome="stayed") == len(new.seen) <= 3
    assert leaving.cluster.known(new).is_healthy


async def test_after_a_failed_move_another_engine_is_tried(leaving):
    refuses(bad := Sharing())
    await leaving.begin(bad, old=Sharing(pause_secs=0.02))
    leaving.drain()
    await eventually(lambda: bad.seen)
    cluster = leaving.cluster
    cluster.proxy.membership.add(Role.DECODE, (await cluster.start(Sharing())).url)
    assert (await leaving.end()).moves == 1


async def test_an_engine_that_dies_under_a_failing_move_is_a_death_like_any(leaving):
    gets_no_kv(new := Sharing())
    await leaving.begin(new)
    leaving.drain()
    await eventually(lambda: new.seen)
    leaving.old.kill()
    assert (await leaving.end()).resumed == "continued"


async def test_a_stream_that_has_moved_survives_a_death(leaving):
    await leaving.begin(Sharing(dies_after=10))
    leaving.drain()
    await eventually(lambda: leaving.old.left)
    leaving.cluster.proxy.membership.add(Role.DECODE, leaving.old.url)
    record = await leaving.end()
    assert (record.moves, record.resumed) == (1, "continued")


async def test_a_client_that_leaves_during_a_move_frees_both_engines(leaving):
    hangs(new := Sharing())
    await leaving.begin(new)
    leaving.drain()
    await eventually(lambda: new.seen)
    leaving.asking[0].cancel()
    await leaving.cluster.settled()
    await eventually(lambda: leaving.old.left)
    assert not any(engine.held_legs for engine in leaving.cluster.proxy.fleet)


async def test_a_failed_move_leaves_nothing_for_the_collector(leaving):
    refuses(new := Sharing())
    await leaving.begin(new, user="stayed")
    gc.collect()
    gc.disable()
    try:
        leaving.drain()
        await leaving.end()
        await eventually(lambda: not leaving.cluster.proxy.drain.requests)
        await leaving.cluster.http.get("/health")
        bodies = [each for each in gc.get_objects() if type(each) is Body]
    finally:
        gc.enable()
    assert new.seen and "stayed" not in [body.value("user") for body in bodies]


@pytest.mark.parametrize(
    ("version", "path", "moves"),
    [
        ("0.24.0", "/v1/chat/completions", 0),
        ("0.24.0", "/v1/completions", 1),
        ("0.30.0", "/v1/chat/completions", 1),
    ],
)
async def test_a_stream_is_not_paused_for_a_vllm_that_cannot_continue_it(
    leaving, version, path, moves
):
    (new := Sharing()).version = version
    await leaving.begin(new, path=path, messages=[{"role": "user", "content": "Hello"}])
    leaving.drain()
    (response,) = await asyncio.gather(*leaving.asking)
    assert ((await leaving.cluster.record(response)).moves, len(new.seen)) == (moves, moves)

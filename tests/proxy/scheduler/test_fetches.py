"""When a prefix is fetched from another engine, waited for, or computed again."""

import json

import msgspec
import pytest

from baton_connector.wire.address import Address
from baton_connector.wire.traits import Traits
from baton_proxy.dialects.table import find_route
from baton_proxy.fleet.engine import BOTH, Role
from baton_proxy.formats.body import Body
from baton_proxy.request.transfers import TransferOutcomes
from baton_proxy.scheduler.job import Outcome
from tests.support.answers import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.support.engines import prose
from tests.support.simulated.desk import Desk, prompt_of
from tests.support.simulated.sharing import Sharing

BLOCK, TOKEN_BYTES, TOKEN_SECS, LEG_SECS = 128, 50_000, 0.001, 0.032
SYSTEM = prose("system", 1500)


class World(Desk):
    """A scheduler, on engines that compute 1,000 tokens a second."""

    def __init__(self, *pools, **options):
        sizes = {"block_tokens": BLOCK, "cache_tokens": 100_000, "output_tokens": 0}
        traits = Traits({}, lends_cache=True, fetches=True, token_bytes=TOKEN_BYTES)
        super().__init__(*pools, **options, **sizes, traits=traits, signed_addresses=("card",))
        for number, engine in enumerate(self.engines):
            self.report(engine, controls=(Address("127.0.0.1", 1 + number),))
        for tokens in (20, 100, 500, 2000) * 5:
            self.note_prefill(tokens, LEG_SECS + tokens * TOKEN_SECS)

    def keep_busy(self, engine, secs=2):
        """With another client's prompt, whose length nothing tells."""
        for _ in range(4 * secs):
            self.run(0.25)
            self.report(engine, running=1)

    def place(self, path=COMPLETIONS, only=None, may_wait=False, **fields):
        prompt = find_route(path).read_prompt(Body(json.dumps(fields).encode()))
        tried = {Role.PREFILL: set(self.engines) - {only} if only else ()}
        return self.submit(prompt, is_split=True, is_stream=True, may_wait=may_wait, tried=tried)

    def serve(self, path=COMPLETIONS, written=1, only=None, **fields):
        """Return the engine that read the prompt, and its fetch."""
        job = self.place(path, only, **fields)
        engine = job.decision.prefill or job.decision.decode
        self.run(sum(prefill.secs for prefill in self.ranks[engine].prefills))
        self.begin(job)
        self.end(job, Outcome(job.demand.prompt.tokens, output_tokens=written))
        return engine, job.decision.fetch


def turns(path, *texts):
    if path == COMPLETIONS:
        return {"prompt": "".join(texts)}
    roles = ("user", "assistant") * len(texts)
    said = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"input" if path == RESPONSES else "messages": said}


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES, RESPONSES])
@pytest.mark.parametrize("first", ["Tell a story.", prose("long", 5000)], ids=["short", "long"])
def test_each_turn_fetches_the_last_answer_from_its_own_decode_engine(path, first):
    world, said = World(Role.PREFILL, Role.DECODE, Role.DECODE), [first]
    decode = None
    for number in range(3):
        world.run(1)
        _, fetch = world.serve(path, 400, **turns(path, *said))
        if number:
            assert fetch.holder is decode and 2 * BLOCK <= fetch.tokens <= 5 * BLOCK
        decode = world.decided[-1].decision.decode
        world.serve(path, 400, **turns(path, f"Another conversation, number {number}"))
        said += [prose(number, 320), prose(f"question {number}", 150)]


@pytest.mark.parametrize("answer", ["x" * 400, prose("answer", 320)], ids=["dense", "usual"])
def test_the_next_turn_runs_on_a_two_way_decode_engine_that_has_no_stream(answer):
    world = World(BOTH, BOTH)
    decode, _ = world.serve(CHAT, 400, **turns(CHAT, "Hello"))
    assert world.serve(CHAT, **turns(CHAT, "Hello", answer, "Go on")) == (decode, None)


def test_where_every_engine_has_streams_the_next_turn_runs_on_its_decode_engine_at_once():
    world = World(BOTH, BOTH)
    decode, _ = world.serve(CHAT, 400, **turns(CHAT, "Hello"))
    for engine in world.engines:
        tried = {Role.DECODE: set(world.engines) - {engine}}
        world.submit(prompt_of((engine.url, 10)), is_stream=True, tried=tried, then=world.begin)
    world.scheduler.world.caches.answer_share.note(1)  # as another conversation has shown
    second = turns(CHAT, "Hello", prose("answer", 320), "Go on")
    placement = world.place(CHAT, may_wait=True, **second).decision
    assert (placement.decode, placement.why, placement.prefill) == (decode, "within_gap", None)
    cold = world.place(CHAT, may_wait=True, **second, cache_salt="cold").decision
    assert cold is None or cold.why != "within_gap"  # as its prompt is cached nowhere


def test_timings_that_hardly_grow_with_the_prompt_do_not_stop_a_fetch():
    world = World(Role.PREFILL, Role.DECODE)
    world.serve(CHAT, 400, **turns(CHAT, "Hello"))
    for tokens, secs in [(20, 3.0), (21, 3.0), (2000, 2.0)]:  # the first ones compiled
        world.note_prefill(tokens, secs)
    assert world.serve(CHAT, **turns(CHAT, "Hello", prose("answer", 320), "Go on"))[1]


def test_an_answer_that_fills_no_block_is_not_fetched():
    world = World(Role.PREFILL, Role.DECODE)
    world.serve(CHAT, 40, **turns(CHAT, "Hello"))
    assert world.serve(CHAT, **turns(CHAT, "Hello", prose(1, 30), "Go on"))[1] is None


@pytest.mark.parametrize("other", [{"cache_salt": "theirs"}, {"model": "adapter"}])
def test_nothing_is_asked_for_across_salts_or_adapters(other):
    world = World(Role.PREFILL, Role.DECODE)
    world.serve(CHAT, 400, **turns(CHAT, SYSTEM))
    assert world.serve(CHAT, **turns(CHAT, SYSTEM, prose(1, 320), "Go on"), **other)[1] is None


def with_a_holder(*pools, **options):
    world = World(*pools, **options)
    for decode in world.engines[2:]:  # which would have the prefix too
        world.report(decode, traits=msgspec.structs.replace(decode.traits, lends_cache=False))
    holder, _ = world.serve(prompt=SYSTEM + prose("first", 500))
    for number in range(200):  # so that the usual prompt is tiny, and says nothing of another's
        world.serve(prompt=f"Hello {number}")
    (other,) = (each for each in world.engines[:2] if each is not holder)
    return world, holder, other


FLEETS = [(Role.PREFILL, Role.PREFILL, Role.DECODE), (BOTH, BOTH)]


@pytest.mark.parametrize("pools", FLEETS)
def test_an_idle_holder_prefills_the_prompt_and_a_busy_one_lends_its_prefix(pools):
    world, holder, other = with_a_holder(*pools)
    assert world.serve(prompt=SYSTEM + prose("second", 500)) == (holder, None)
    world.keep_busy(holder)
    fetcher, fetch = world.serve(prompt=SYSTEM + prose("third", 500))
    assert (fetcher, fetch.holder) == (other, holder) and fetch.tokens > 1400
    assert world.serve(prompt=SYSTEM + prose("fourth", 500)) == (other, None)


def test_a_new_engine_warms_up_under_any_policy():
    world, holder, other = with_a_holder(*FLEETS[0], policy="round_robin")
    assert world.serve(prompt=SYSTEM + prose("second", 500), only=other)[1].holder is holder


def test_a_prefix_that_is_still_being_computed_is_followed_and_not_fetched():
    world = World(*FLEETS[0])
    first, second = (world.place(prompt=SYSTEM + question).decision for question in "ab")
    assert (second.prefill, second.fetch) == (first.prefill, None)
    (other,) = set(world.engines[:2]) - {first.prefill}
    assert world.place(prompt=SYSTEM + "c", only=other).decision.fetch is None


@pytest.mark.parametrize("measured_by", ["the fetcher", "the decode engine"])
def test_a_slow_link_turns_fetching_off_until_it_is_forgotten(measured_by):
    world, holder, other = with_a_holder(*FLEETS[0])
    peer, num_bytes = str(holder.work.report.controls[0]), 2000 * TOKEN_BYTES
    witness = other if measured_by == "the fetcher" else world.engines[2]
    transfers = TransferOutcomes(world.scheduler.world.pairs, world.scheduler.world.links)

    def report(engine, **changes):
        world.report(engine, **changes)
        transfers.note_report(engine, engine.work.report, world.now)

    def fetches():
        world.end(job := world.place(prompt=SYSTEM + prose("second", 500), only=other))
        return job.decision.fetch is not None

    for engine in world.engines:
        report(engine)
    report(witness, links={peer: (num_bytes, 0.5)})  # 2 s to compute
    assert fetches()
    report(witness, links={peer: (2 * num_bytes, 0.5 + 6)})
    assert not fetches()
    world.run(1200)
    assert fetches()


@pytest.mark.parametrize(
    ("lacks", "traits"),
    [
        ("holder", Traits({}, fetches=True)),
        ("holder", None),
        ("holder", Traits({"weights": "other"}, lends_cache=True)),
        ("fetcher", Traits({}, lends_cache=True)),
        ("fetcher", None),
    ],
)
def test_released_and_other_engines_are_never_asked(lacks, traits):
    world, holder, other = with_a_holder(*FLEETS[0])
    world.report(holder if lacks == "holder" else other, traits=traits)
    assert world.place(prompt=SYSTEM + prose("second", 500), only=other).decision.fetch is None


def test_an_engine_that_comes_back_without_metrics_is_not_asked_at_its_old_address():
    (engine,) = World(BOTH).engines
    engine.mark_unhealthy("it has died")
    assert engine.signed_addresses
    engine.mark_healthy(engine.models)
    assert not engine.signed_addresses


@pytest.mark.parametrize(
    ("outcome", "settings", "fetched"),
    [("loaded", {}, 96), (None, {}, None), ("loaded", {"no_fetch": True}, 0)],
)
async def test_the_log_says_what_the_fetching_engine_has_reported(
    serve, outcome, settings, fetched
):
    prefill, decode = Sharing(), Sharing(pause_secs=0)
    prefill.outcome = outcome
    cluster = await serve([prefill], [decode], **settings)
    await cluster.ask(prompt=[7, 8], max_tokens=100, stream=True)
    response = await cluster.ask(prompt=[7, 8, *range(102, 202), 5])
    record = await cluster.record(response)
    assert (record.fetched_tokens, "baton_fetch" in response.text) == (fetched, False)
    assert record.fetched_from == (None if settings else decode.url)
    assert [hint.cards for hint in prefill.hints] == [(decode.signed_address,)] * (not settings)
    assert not decode.hints

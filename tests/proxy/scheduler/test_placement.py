"""Where the default policy sends requests."""

import asyncio

import pytest

from baton_proxy.fleet.engine import Role
from baton_proxy.fleet.report import read_reports
from baton_proxy.routing.prompt import Prompt
from baton_proxy.scheduler.job import Outcome
from baton_proxy.settings import Settings
from tests.support.engines import prose
from tests.support.simulated.desk import Desk, prompt_of
from tests.support.simulated.reporting import Reporting, next_reports
from tests.support.stand_in import StandIn
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual_time

ROUTES = {
    "/v1/completions": lambda text: {"prompt": text},
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/messages": lambda text: {"system": text, "messages": [{"role": "user", "content": "?"}]},
    "/v1/responses": lambda text: {"input": text},
}


def counts(engines):
    return [len(engine.seen) for engine in engines]


class Prefills(Desk):
    def __init__(self, count=2):
        super().__init__(*[Role.PREFILL] * count, Role.DECODE)

    def send(self, prompt, to=None):
        """Place a split request at once, and perhaps on the prefill engine of that number."""
        others = () if to is None else set(self.engines) - {self.engines[to]}
        return self.submit(prompt, is_split=True, may_wait=False, tried={Role.PREFILL: others})

    def serve(self, prompt, to, secs):
        job = self.send(prompt, to)
        self.run(secs)
        self.begin(job, cached_tokens=0)
        self.end(job, Outcome(prompt.tokens, output_tokens=1))

    def choice(self, prompt):
        self.end(job := self.send(prompt))
        return self.engines.index(job.decision.prefill)


def test_queued_tokens_count_and_not_queued_requests():
    desk = Prefills()
    desk.send(prompt_of(("long", 9000)), to=0)
    for number in range(5):
        desk.send(prompt_of((number, 100)), to=1)
    assert desk.choice(prompt_of(("new", 1000))) == 1


@pytest.mark.parametrize(("queued_tokens", "choice"), [(2000, 1), (9000, 0)])
def test_a_hit_is_worth_more_waiting_than_it_saves_but_not_any_amount(queued_tokens, choice):
    desk = Prefills()
    desk.serve(prompt_of(("known", 1000)), to=1, secs=0.1)
    desk.send(prompt_of(("queued", queued_tokens)), to=1)
    assert desk.choice(prompt_of(("known", 1000))) == choice


def test_a_slow_engine_gets_less_until_that_is_long_ago():
    desk = Prefills()
    for number in range(5):
        for to, secs in enumerate((10, 1)):
            desk.serve(prompt_of((f"{number} for {to}", 5000)), to, secs)
    assert [desk.choice(prompt_of(("new", 1000))) for _ in range(2)] == [1, 1]
    for _ in range(100):
        desk.run(10)
        for engine in desk.engines:
            desk.report(engine, output_tokens=0)
    assert [desk.choice(prompt_of(("new", 1000))) for _ in range(2)] == [0, 1]


def test_a_large_pool_is_sampled_but_a_prompts_holder_is_always_found():
    desk = Prefills(200)

    def place(chat, turn):
        text = f"{prose('system', 200)} {prose(chat, 2000 + 100 * turn)}"
        return desk.send(Prompt(text.encode()))

    firsts = [place(chat, 0) for chat in range(100)]
    homes = [job.decision.prefill for job in firsts]
    assert len(set(homes)) == 100
    desk.run(1)
    for job in firsts:
        desk.begin(job)
    assert [place(chat, 1).decision.prefill for chat in range(100)] == homes


def test_a_backlog_shrinks_as_time_passes_and_grows_once_it_is_overdue():
    desk = Prefills(1)
    for name in "ab":
        desk.send(prompt_of((name, 1000)))
    rank = desk.ranks[desk.engines[0]]
    secs = rank.latency.prefill_secs(1000, 0)
    left = [rank.backlog_secs(desk.now + share * secs) / secs for share in (0, 0.5, 1, 9)]
    assert left == pytest.approx([2, 1.5, 1, 5])


@pytest.mark.parametrize("path", ROUTES)
async def test_a_conversation_stays_with_its_cache_and_new_ones_spread(serve, path):
    cluster = await serve(prefill=[Reporting() for _ in range(3)])
    for turn in range(4):
        for chat in (range(3), reversed(range(3)))[turn % 2]:
            await cluster.http.post(path, json=ROUTES[path](prose(chat, 1000 + 200 * turn)))
    for chat, engine in enumerate(cluster.prefills):
        assert [prose(chat, 50).encode() in seen.raw for seen in engine.seen] == [True] * 4


async def test_another_salt_is_another_prompt(serve):
    cluster = await serve(prefill=[Reporting(), Reporting()])
    for salt in "abba":
        await cluster.ask(prompt=prose(0, 1000), cache_salt=salt)
    salts = [[seen.body["cache_salt"] for seen in engine.seen] for engine in cluster.prefills]
    assert salts == [["a", "a"], ["b", "b"]]


async def test_an_engine_that_was_out_is_not_believed_to_have_its_cache(serve):
    cluster = await serve(prefill=[Reporting(), Reporting()])
    await cluster.ask(prompt=prose(0, 1000))
    known = cluster.known(cluster.prefill)
    known.mark_unhealthy("restarting")
    await cluster.ask(prompt=prose(0, 1000))
    known.mark_healthy(known.models)
    for _ in range(4):
        await cluster.ask(prompt=prose(0, 1000))
    assert counts(cluster.prefills) == [1, 5]


async def test_decode_goes_where_most_kv_memory_is_free(serve):
    full, small, large = Reporting(), Reporting(num_gpu_blocks=500), Reporting()
    full.kv_usage, small.kv_usage, large.kv_usage = 0.9, 0.1, 0.2
    cluster = await serve(decode=[full, small, large])
    await cluster.ask(prompt=prose(0, 20))
    await cluster.ask(prompt=prose(1, 2000))  # which would take a third of the small one
    assert counts(cluster.decodes) == [0, 1, 1]
    full.kv_usage = 0
    await next_reports(full)
    await cluster.ask()
    assert counts(cluster.decodes) == [1, 1, 1]


@pytest.mark.parametrize("policy", ["cache_aware", "least_load", "power_of_two"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_two_replicas_do_not_pile_onto_one_engine(serve, role, policy):
    pool = [Reporting(), Reporting()]
    first = await serve(**{role: pool}, policy="consistent_hash")
    second = await serve(like=first, policy=policy)
    for engine in pool:
        engine.gate.clear()
    asking = [first.ask(headers={"x-session-id": "one"}) for _ in range(6)]
    asking = list(map(asyncio.create_task, asking))
    busy = await eventually(lambda: next((e for e in pool if e.running == 6), None))
    await eventually(lambda: second.known(busy).work.others == 6)
    assert first.known(busy).work.others == 0
    asking += [asyncio.create_task(second.ask()) for _ in range(4)]
    await eventually(lambda: sum(engine.running for engine in pool) == 10)
    assert busy.running == 6
    for engine in pool:
        engine.gate.set()
    assert {response.status_code for response in await asyncio.gather(*asking)} == {200}


async def test_by_default_a_short_prompt_runs_unsplit_and_a_longer_one_is_split(serve):
    cluster = await serve(min_prefill_tokens=Settings().min_prefill_tokens)
    await cluster.ask(prompt=[7] * 63)
    assert counts(cluster.prefills) == [0]
    await cluster.ask(prompt=[8] * 64)
    assert counts(cluster.prefills) == [1]


@pytest.mark.parametrize("path", ROUTES)
async def test_a_prompt_that_a_decode_engine_mostly_has_runs_unsplit_there(serve, path):
    cluster = await serve(
        prefill=[Reporting()], decode=[Reporting(), Reporting()], min_prefill_tokens=80
    )
    text = prose(0, 2000)
    for ending in (" Who?", " Why?", " " + prose(1, 200)):
        await cluster.http.post(path, json=ROUTES[path](text + ending))
    assert counts(cluster.prefills + cluster.decodes) == [2, 3, 0]
    assert "kv_transfer_params" not in cluster.decode.seen[1].body
    assert (await cluster.metrics())("baton_unsplit_requests_total", reason="cached_on_decode") == 1


@pytest.mark.parametrize(
    ("cache", "then"),
    [
        ({"block_size": 1024}, {}),  # most of its last block would be computed
        ({"enable_prefix_caching": False}, {}),
        ({}, {"stored_tokens": 100_000}),  # for other replicas
        ({}, {"kv_usage": 0.99}),
    ],
)
async def test_a_decode_engine_that_may_lack_the_prompt_is_not_stalled(serve, cache, then):
    cluster = await serve(prefill=[Reporting()], decode=[Reporting(**cache)], min_prefill_tokens=80)
    await cluster.ask(prompt=[7] * 2000)
    vars(cluster.decode).update(then)
    await next_reports(cluster.decode)
    await cluster.ask(prompt=[7] * 2000)
    assert counts(cluster.prefills) == [2]


async def test_both_legs_of_a_request_that_names_no_model_get_the_same_one(serve):
    prefills, decodes = ([StandIn(model) for model in pool] for pool in ("ab", "bba"))
    cluster = await serve(prefills, decodes, decode_policy="round_robin")
    for _ in range(6):
        await cluster.ask()
    assert counts(cluster.prefills + cluster.decodes) == [2, 4, 2, 2, 2]


def test_a_page_of_metrics_has_a_report_for_each_rank_and_its_oddities_are_skipped():
    other, report = read_reports(
        b'vllm:num_requests_running{engine="0",model_name="a} b"} 2.0\r\n'
        b'vllm:num_requests_running{engine="1"} 3 1798226523\n'
        b"vllm:num_requests_running_total 99\n"
        b"vllm:num_requests_waiting 7\n"
        b'vllm:num_requests_waiting_by_reason{reason="capacity"} 1\n'
        b'vllm:num_requests_waiting_by_reason{reason="deferred"} 6\n'
        b"vllm:kv_cache_usage_perc NaN\nvllm:baton_slots many\nvllm:baton_slots{\xff} 1\n"
        b'vllm:cache_config_info{block_size="16",kv_cache_size_tokens="None",'
        b'num_gpu_blocks="9"} 1\n'
        b'vllm:baton_traits{traits="[1"} 1\n'
    )
    assert report[:8] == (3, 7, 1, None, 1, None, 64, 16)
    assert (other.running, other.rank) == (2, 0)
    assert report.traits is None
    assert read_reports(b"<html>not found</html>") == []

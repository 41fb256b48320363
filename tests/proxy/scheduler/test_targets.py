"""What the scheduler does with engines that have no fixed role, in virtual time."""

import random
from collections import Counter
from itertools import accumulate, count

import pytest

from baton_proxy.fleet.engine import BOTH, Role
from baton_proxy.scheduler import sizing
from baton_proxy.scheduler.job import Outcome, Party
from baton_proxy.scheduler.placement.pick import Picking
from baton_proxy.settings import Targets
from baton_proxy.simulation.asks import Ask
from baton_proxy.simulation.cluster import Cluster, Layout
from baton_proxy.simulation.engine import Costs
from bench import mixes, search
from bench.mixes import KINDS, TARGETS, Mix
from tests.support.simulated.desk import Desk, is_placed, prompt_of

SLOW_STEPS = Costs(True, 0.03, 0.012, 0.0003, 2048, 64, 0.0, 0.00001)  # as on CPUs
STOPPING = [KINDS["rbln"], KINDS["gpu"]]
TWO, THREE = Layout(both=2), Layout(both=3)
_blocks = count()


@pytest.fixture(autouse=True)
def same_prompts(monkeypatch):
    """A prompt's bytes depend on its block numbers, which must not depend on earlier tests."""
    monkeypatch.setitem(globals(), "_blocks", count())


def ask(secs, tokens, answer_tokens, after=None):
    known = after.blocks if after else ()
    new = [next(_blocks) for _ in range(-(-tokens // 512) - len(known))]
    return Ask(secs, (*known, *new), tokens, answer_tokens)


def simulate(layout, costs, targets, asks):
    search.simulate(cluster := Cluster(layout, costs, targets), asks)
    return cluster


def latency_of(cluster):
    return next(iter(cluster.replicas[0].scheduler.world.ranks.values())).latency


def play(asks, layout=TWO, costs=KINDS["rbln"], targets=TARGETS):
    """After a few requests that show the engines' latency. Returns each one's outcome, in order."""
    lessons = [ask(3 * n, tokens, 30) for n, tokens in enumerate([100, 400, 900, 3000, 6000])]
    later = [each._replace(secs=each.secs + 300) for each in asks]
    outcomes = simulate(layout, costs, targets, lessons + later).results
    by_ask = {outcome.ask: outcome for outcome in outcomes}
    return [by_ask[each] for each in later]


def share_met(layout, costs, asks):
    outcomes = simulate(layout, costs, TARGETS, asks).results
    assert len(outcomes) == len(asks)
    return sum(each.meets(TARGETS) for each in outcomes) / len(asks)


@pytest.mark.parametrize("costs", STOPPING)
def test_a_long_prompt_is_prefilled_apart_from_streams_and_a_short_one_beside_them(costs):
    asks = [ask(0, 100, 900), ask(1, 5000, 400), ask(3, 100, 200)]
    stream, long, short = outcomes = play(asks, costs=costs)
    assert all(each.meets(TARGETS) for each in outcomes)
    assert [each.why for each in outcomes] == ["free_engine", "would_stall", "within_gap"]
    assert stream.decode == long.decode == short.decode == short.prefill != long.prefill


@pytest.mark.parametrize("costs", STOPPING)
def test_a_burst_of_long_prompts_never_stalls_the_only_streams(costs):
    burst = [ask(3, 6000, 300)._replace(limit=300) for _ in range(7)]
    stream, *rest = play([ask(0, 100, 3000), *burst], costs=costs)
    assert any(each.first_token > TARGETS.first_token_secs for each in rest)
    assert max(each.longest_gap for each in (stream, *rest)) <= TARGETS.token_gap_secs


def test_short_prompts_that_come_together_do_not_spend_one_gap_many_times():
    outcomes = play([ask(0, 100, 400), *(ask(1, 500, 100) for _ in range(7))], Layout(both=1))
    assert all(each.meets(TARGETS) for each in outcomes)


def test_a_conversation_goes_on_unsplit_where_its_prompt_is_cached():
    first = ask(1, 2600, 50)
    _, turn, following = play([ask(0, 100, 900), first, ask(6, 2700, 300, after=first)])
    assert (turn.why, following.why) == ("would_stall", "within_gap")
    assert following.decode == turn.decode and following.first_token < 0.2


def test_work_of_one_kind_uses_every_engine():
    prompts = play([ask(0, 3000, 2)._replace(limit=2) for _ in range(6)], THREE)
    assert {each.why for each in prompts} == {"brief_answer"}
    assert sorted(Counter(each.decode for each in prompts).values()) == [2, 2, 2]
    answers = play([ask(n // 15 * 10, 8, 32) for n in range(30)], THREE, SLOW_STEPS)
    assert max(Counter(each.decode for each in answers[15:]).values()) <= 6


@pytest.mark.parametrize("secs", [3, 10])
def test_a_burst_of_answers_that_end_soon_uses_the_engine_that_lately_prefilled(secs):
    costs, targets = Costs(True, 0.1, 0.008, 0.008, 2048, 64, 0.0, 0.00001), Targets(10.0, 1.0)
    warm_up = [ask(0, 100, 4)._replace(limit=4) for _ in range(4)]
    asks = warm_up + [ask(secs + n // 16 * 15, 8, 32)._replace(limit=32) for n in range(32)]
    outcomes = simulate(TWO, costs, targets, asks).results[20:]
    assert max(Counter(each.decode for each in outcomes).values()) <= 9


@pytest.mark.parametrize("seed", [0, 1])
def test_once_the_streams_engines_are_full_new_ones_gather_on_one_more(seed):
    asks = mixes.steady(Mix(8000, 150), seed)(11.5, 30)
    outcomes = simulate(Layout(both=24), KINDS["rbln"], mixes.TRACE_TARGETS, asks).results
    assert sum(each.meets(mixes.TRACE_TARGETS) for each in outcomes) >= search.SHARE * len(asks)


def test_streams_leave_an_engine_free_where_a_fuller_engine_is_hardly_slower():
    flat = KINDS["rbln"]._replace(stream=0.0)
    outcomes = play([ask(n / 2, 100, 900) for n in range(8)], THREE, flat)
    assert len({each.decode for each in outcomes}) == 2


def test_a_prompt_with_no_free_engine_waits_but_not_for_ever():
    known = KINDS["rbln"]._replace(slots=3, fingerprint={"kernel": "rbln-flash"})
    *streams, long = play([*(ask(n, 100, 4000) for n in range(5)), ask(9, 6000, 5)], costs=known)
    assert long.why == "least_harm"
    assert TARGETS.first_token_secs < long.first_token < 25
    assert sum(not each.meets(TARGETS) for each in streams) == 2


def test_a_late_prompt_gives_way_to_those_that_are_still_in_time():
    asks = [
        *(ask(0, 100, 900) for _ in range(3)),
        ask(1, 9000, 5),
        ask(1.1, 9000, 5),
        ask(2, 3000, 5),
    ]
    *_, first, late, timely = play(asks)
    assert first.meets(TARGETS) and timely.meets(TARGETS) and not late.meets(TARGETS)


def test_a_last_stream_does_not_keep_an_engine_from_many_prompts():
    known = KINDS["rbln"]._replace(stream=0.0, fingerprint={"kernel": "rbln-flash"})
    streams = [ask(n / 5, 100, 4000) for n in range(9)]  # the last is alone on the second engine
    prompts = [ask(8 + n, 5000, 4)._replace(limit=4) for n in range(20)]
    outcomes = play(streams + prompts, TWO, known)
    assert [each.meets(TARGETS) for each in outcomes[:9]] == [True] * 8 + [False]
    assert all(each.meets(TARGETS) for each in outcomes[9:])


@pytest.mark.parametrize(("kind", "mixes_steps"), [("gpu-small-chunks", True), ("rbln", False)])
def test_it_learns_within_ten_seconds_whether_prompts_stop_streams(kind, mixes_steps):
    asks = [ask(n / 2, 4000 if n % 4 == 3 else 100, 100) for n in range(20)]
    run = simulate(Layout(both=1), KINDS[kind], TARGETS, asks)
    latency, costs = latency_of(run), KINDS[kind]
    assert (latency.chunk_secs() < TARGETS.token_gap_secs) == mixes_steps
    assert latency.step_secs(2) == pytest.approx(costs.step + 2 * costs.stream, rel=0.2)
    assert latency.prefill_secs(4000, 0) == pytest.approx(costs.prefill_secs(4000), rel=0.3)


def test_a_gap_target_that_no_step_meets_holds_no_request_back():
    tight = TARGETS._replace(token_gap_secs=0.005)
    outcomes = play([ask(n, 1000, 500) for n in range(6)], targets=tight)
    assert max(each.first_token for each in outcomes) < 0.5


def test_fixed_engines_keep_their_roles_beside_the_others():
    layout = Layout(prefill=1, decode=1, both=1)
    outcomes = simulate(layout, KINDS["rbln"], TARGETS, chat(2.2, 40)).results
    assert {each.decode for each in outcomes} == {1, 2}
    assert {each.prefill for each in outcomes if each.ask.tokens > 3000} - {1} == {0, 2}


def test_it_recovers_when_answers_that_were_brief_turn_long():
    outcomes = play([ask(n, 6000, 900) for n in range(14)], Layout(both=4))
    assert {each.why for each in outcomes[:2]} == {"brief_answer"}
    assert all(each.meets(Targets(2.5, 0.25)) for each in outcomes[5:])


@pytest.mark.parametrize("are_linked", [True, False])
def test_replicas_gather_streams_on_the_same_engines(are_linked):
    asks = [ask(1.5 * n, 6000, 900)._replace(limit=900) for n in range(8)]
    layout = Layout(both=3, replicas=2, are_linked=are_linked)
    outcomes = play(asks, layout, KINDS["rbln"]._replace(stream=0.0))
    # Unlinked, a replica's first long prompt may take an engine that it thinks can be spared.
    assert sum(each.decode == outcomes[0].decode for each in outcomes) >= 7 + are_linked
    assert all(each.meets(TARGETS) for each in outcomes)


def test_replicas_do_not_both_fill_one_gap():
    streams = [ask(n / 2, 100, 3000) for n in range(4)]
    pairs = [ask(5 + n // 2, 900, 8) for n in range(40)]
    outcomes = play(streams + pairs, Layout(both=3, replicas=2), KINDS["rbln"]._replace(stream=0))
    assert all(each.meets(TARGETS) for each in outcomes)


@pytest.mark.parametrize("replicas", [2, 4])
def test_linked_replicas_meet_the_targets_as_often_as_one(replicas):
    asks = mixes.steady(mixes.MIXES["prompt-heavy"])(5.5, 100)
    one, linked, unlinked = (
        share_met(Layout(both=6, **given), KINDS["rbln"], asks)
        for given in ({}, {"replicas": replicas}, {"replicas": replicas, "are_linked": False})
    )
    assert linked > 0.97 * one > unlinked


def chat(rate, secs):
    return mixes.steady(Mix(2000, 100, 0.6, 0.2), seed=5)(rate, secs)


@pytest.mark.parametrize("tells_slots", [True, False])
def test_random_traffic_that_shifts_is_served_better_than_by_any_fixed_layout(tells_slots):
    costs = KINDS["rbln"]._replace(tells_slots=tells_slots)
    phases = [(Mix(3000, 12), 1.0), (Mix(150, 200), 1.2)]
    # One draw's share varies by about three points, which is the whole margin with learnt slots.
    draws = [mixes.shifting(phases, seed=seed)(3.2, 100) for seed in range(5)]
    fixed = [
        max(share_met(Layout(prefill, 4 - prefill), costs, asks) for prefill in range(4))
        for asks in draws
    ]
    shares = [share_met(Layout(both=4), costs, asks) for asks in draws]
    assert sum(shares) / len(shares) > 0.9 > max(fixed)
    assert all(ours > best for ours, best in zip(shares, fixed, strict=True))


def wanted(layout, rate, targets=TARGETS):
    cluster = Cluster(layout, KINDS["rbln"], targets)
    cluster.offer(chat(rate, 40))
    cluster.agenda.run(40)
    needs = sizing.wanted(cluster.replicas[0].scheduler, cluster.agenda.time())
    return {pool: count for (_, pool), count in needs.items()}


def test_random_traffic_is_carried_by_as_many_engines_as_are_wanted():
    needed = wanted(Layout(both=8), 4)[BOTH]
    assert 2 < wanted(TWO, 4)[BOTH] <= needed + 1
    assert share_met(Layout(both=needed), KINDS["rbln"], chat(4, 80)) > 0.9
    assert share_met(Layout(both=needed - 2), KINDS["rbln"], chat(4, 80)) < 0.9


@pytest.mark.parametrize("are_linked", [True, False])
def test_each_replica_wants_the_engines_for_all_the_traffic(are_linked):
    easy = Targets(2.0, 1.0)  # replicas that missed their targets would keep all the engines
    alone, third = (wanted(Layout(both=8), rate, easy)[BOTH] for rate in (6, 2))
    shared = wanted(Layout(both=8, replicas=3, are_linked=are_linked), 6, easy)[BOTH]
    assert abs(shared - alone) <= 1 and third + 1 < shared < 8


def test_fixed_pools_are_sized_by_role():
    needs = wanted(Layout(prefill=1, decode=7), 4)
    assert BOTH not in needs and needs[Role.PREFILL] > 1 and needs[Role.DECODE] < 7


def test_prompts_that_share_a_step_are_not_taken_to_cost_nothing():
    asks = [ask(5 * (n // 8), 8, 4)._replace(limit=4) for n in range(40)]
    run = simulate(Layout(both=1), SLOW_STEPS, Targets(10.0, 1.0), asks)
    assert latency_of(run).prefill_secs(8, 0) >= 8 * SLOW_STEPS.token


def test_rare_long_prompts_find_a_prefill_engine_beside_answers_that_outlast_their_slack():
    costs, targets = Costs(True, 0.1, 0.008, 0.008, 2048, 64, 0.0, 0.00001), Targets(10.0, 1.0)
    streams = [ask(n % 4 + 10 * (n // 4), 66, 72)._replace(limit=72) for n in range(40)]
    prompts = [ask(0.5 + 12 * n, 376, 8)._replace(limit=8) for n in range(8)]
    asks = sorted(streams + prompts, key=lambda each: each.secs)
    outcomes = simulate(TWO, costs, targets, asks).results
    assert all(each.meets(targets) for each in outcomes if each.ask.secs > 20)


@pytest.mark.parametrize("kind", ["rbln", "gpu"])
def test_the_first_long_prompt_that_a_new_proxy_sees_stalls_no_stream(kind):
    asks = [*(ask(n / 2, 30, 500) for n in range(3)), ask(2, 6000, 8)]
    outcomes = sorted(simulate(TWO, KINDS[kind], TARGETS, asks).results)
    assert all(each.meets(TARGETS) for each in outcomes)
    assert [each.why for each in outcomes[:3]] == ["free_engine", "within_gap", "within_gap"]


@pytest.mark.parametrize("counted", [(6000, 5900), (100, 0)], ids=["cache hit", "truncated"])
def test_a_prompt_that_was_quicker_than_its_size_spoils_no_estimate(counted):
    desk = Desk(BOTH)
    (rank,) = desk.ranks.values()

    def serve(name, secs, counts):
        job = desk.submit(prompt_of((name, 6000)), is_stream=True)
        desk.run(secs)
        desk.begin(job)
        desk.end(job, Outcome(*counts, 1, 1))

    for number in range(10):
        serve(number, 1.5, (6000, 0))
    serve("odd", 0.04, counted)
    assert rank.latency.prefill_secs(6000, 0) == pytest.approx(1.5, rel=0.1)


@pytest.mark.parametrize(
    ("output", "events", "learnt_secs"),
    [(1, 0, 4.0), (8, 1, 4.0), (210, 10, 0.1)],
    ids=["one token", "most tokens in the last piece", "a parser held back the first tokens"],
)
def test_a_wait_counts_as_prefill_unless_unseen_tokens_explain_it(output, events, learnt_secs):
    desk = Desk(BOTH)
    (rank,) = desk.ranks.values()
    for number in range(5):
        job = desk.submit(prompt_of((number, 1000)), is_stream=True)
        desk.run(4.0)
        desk.begin(job)
        desk.run(0.02 * max(0, events - 1))
        desk.end(job, Outcome(1000, 0, output, events))
    assert rank.latency.prefill_secs(1000, 0) == pytest.approx(learnt_secs, rel=0.1)


def test_a_stream_with_a_target_that_no_engine_has_room_for_holds_up_no_other_team():
    costs = KINDS["rbln"]._replace(stream=0.01)
    strict = ask(5, 3000, 50)._replace(itl_secs=0.05, party=Party("strict"))
    asks = [ask(n / 3, 100, 60)._replace(party=Party("chat")) for n in range(50)]
    outcomes = play([*asks, strict], costs=costs)
    assert all(each.first_token < TARGETS.first_token_secs for each in outcomes[:50])


def test_the_streams_of_an_engine_that_dies_go_on_and_leave_no_load_behind():
    cluster = Cluster(THREE, KINDS["rbln"], TARGETS)
    cluster.agenda.call_later(10, cluster.kill, 0)
    outcomes = search.simulate(cluster, asks := chat(1.5, 20))
    assert sum(not each.is_refused for each in outcomes) == len(asks)
    assert {each.decode for each in outcomes if each.ended > 10} <= {1, 2}
    assert max(each.longest_gap for each in outcomes) > 0.1
    assert not any(engine.load for engine in cluster.replicas[0].engines)


def test_a_fault_in_placing_one_waiting_request_holds_up_no_other(monkeypatch):
    desk = Desk(BOTH, slots=1)
    first, faulty, last = (desk.submit(prompt_of((name, 10))) for name in "abc")
    desk.run(1)
    pick = Picking.pick
    monkeypatch.setattr(
        Picking, "pick", lambda it, *more: 1 / 0 if it._entry.job is faulty else pick(it, *more)
    )
    desk.end(first)
    desk.run(1)
    assert (faulty.decision.reason, is_placed(last)) == ("no_engine", True)


def test_prompts_that_each_would_only_just_fit_between_many_streams_tokens_get_free_engines():
    chance = random.Random(0)
    times = accumulate(chance.expovariate(28) for _ in range(2000))
    asks = [ask(secs, chance.randint(500, 3000), chance.randint(50, 250)) for secs in times]
    assert share_met(Layout(both=8), KINDS["gpu"], asks) > 0.95

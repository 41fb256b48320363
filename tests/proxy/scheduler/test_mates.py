"""Data-parallel ranks that step together, and those that do not, in virtual time."""

from statistics import mean

import pytest

from baton_connector.wire.traits import Traits
from baton_proxy.fleet.engine import BOTH, Role
from baton_proxy.scheduler.sizing import wanted
from baton_proxy.simulation.cluster import Cluster, Layout
from bench.search import make_case, simulate
from tests.support.simulated.desk import Desk, prompt_of
from tests.support.simulated.ranks import Lockstep


def play(make_cluster, layout, kind="rbln", mix="chat", load=0.5):
    case = make_case(8, kind, mix)
    cluster = make_cluster(layout, case.costs, case.targets)
    results = simulate(cluster, case.traffic(load * case.capacity(), 60))
    return cluster, sum(each.meets(case.targets) for each in results) / len(results)


@pytest.mark.parametrize(("kind", "halts"), [("rbln", True), ("gpu", False)])
def test_streams_are_kept_from_the_prefills_of_ranks_that_turn_out_to_stall_them(kind, halts):
    def share_met(layout):
        runs = (play(Lockstep(2, halts).cluster, layout, kind, load=x) for x in (0.5, 0.6, 0.7))
        return mean(share for _, share in runs)

    assert share_met(Layout(both=8, ranks=2)) > 0.95 and share_met(Layout(both=8)) < 0.85


def test_independent_ranks_are_scheduled_as_separate_engines_are():
    (ranked, _), (apart, _) = (play(Cluster, Layout(both=8, ranks=n), load=0.8) for n in (4, 1))
    assert all(len(rank.mates) == 1 for rank in ranked.replicas[0].scheduler.world.ranks.values())
    assert sum(r.first_token for r in ranked.results) == pytest.approx(
        sum(r.first_token for r in apart.results), rel=0.05
    )


def test_the_engines_that_are_wanted_are_whole_servers():
    def needs(layout):
        cluster, _ = play(Cluster, layout)
        found = wanted(cluster.replicas[0].scheduler, cluster.agenda.time())
        return {pool: count for (_, pool), count in found.items()}

    for apart in (Layout(both=8), Layout(4, 4)):
        ranks = needs(apart)
        assert needs(apart._replace(ranks=4)) == {pool: -(-n // 4) for pool, n in ranks.items()}


def desk_of(groups):
    desk = Desk(*[BOTH] * len(groups), slots=8)
    for engine, group in zip(desk.engines, groups, strict=True):
        desk.report(engine, traits=Traits({"kernel": "rbln-0.12"}, step_group=group))
        desk.scheduler.fleet.regroup(engine)
    for engine in desk.engines:
        desk.report(engine)
    for _ in range(10):
        desk.note_prefill(8000, 1.0)
    return desk


def test_ranks_that_say_they_step_together_guard_each_others_streams_from_the_start():
    desk = desk_of("aaab")
    streaming, mate, _, apart = desk.engines
    others = dict.fromkeys(Role, set(desk.engines) - {streaming})
    desk.begin(stream := desk.submit(prompt_of(("short", 10)), is_stream=True, tried=others))
    assert desk.ranks[mate].weight == desk.ranks[streaming].weight > 0.9
    job = desk.submit(prompt_of(("long", 8000)), is_split=True, is_stream=True)
    assert (job.decision.prefill or job.decision.decode) is apart
    desk.end(job)
    desk.end(stream)
    assert not any(rank.guards for rank in desk.ranks.values())


def test_a_rank_that_leaves_its_mates_takes_its_streams_with_it():
    desk = desk_of("aa")
    streaming, mate = desk.engines
    stream = desk.submit(prompt_of(("short", 10)), is_stream=True, tried={Role.DECODE: {mate}})
    desk.report(mate, traits=Traits({"kernel": "rbln-0.12"}, step_group="restarted"))
    desk.scheduler.fleet.regroup(mate)
    for engine in desk.engines:
        desk.report(engine)
    assert desk.ranks[streaming].guards and not desk.ranks[mate].guards
    desk.end(stream)
    assert not desk.ranks[streaming].guards

"""The scheduler before fleets whose engines are unlike, or change while requests wait."""

import pytest

from baton_proxy.fleet.engine import BOTH, Engine, Role
from baton_proxy.scheduler.job import Outcome, Reason
from baton_proxy.scheduler.scheduler import Scheduler
from baton_proxy.scheduler.sizing import wanted
from tests.support.simulated.desk import Desk, is_placed, prompt_of

PREFILL, DECODE = Role.PREFILL, Role.DECODE


def with_an_overdue_prompt(*pools, **fields):
    """Each engine's memory is too full for it. Also returns the jobs that fill them."""
    desk = Desk(*pools, slots=8, cache_tokens=10_000, kv_usage=0.0)
    running = [desk.submit(prompt_of((e.url, 6000)), then=desk.begin) for e in desk.engines]
    overdue = desk.submit(prompt_of(("overdue", 8000)), **fields)
    desk.run(40)
    assert list(desk.scheduler.world.kept.values()) and not overdue.decision
    return desk, running, overdue


def test_an_engine_that_was_kept_for_a_prompt_is_given_back_if_that_goes_elsewhere():
    desk, running, overdue = with_an_overdue_prompt(DECODE, DECODE)
    (kept,) = desk.scheduler.world.kept
    kept.backed_off_until = desk.now + 15
    desk.run(30)
    for job in running:
        desk.end(job)
    desk.run(1)
    desk.end(overdue)
    assert all(is_placed(desk.submit(prompt_of((number, 100)))) for number in range(16))


def test_an_engine_is_not_kept_from_a_higher_priority():
    desk, *_ = with_an_overdue_prompt(DECODE, priority=1)
    urgent, equal = (desk.submit(prompt_of((n, 100)), priority=n) for n in (0, 1))
    desk.run(1)
    assert (is_placed(urgent), is_placed(equal)) == (True, False)


def test_a_request_that_has_waited_long_soon_hears_that_no_engine_is_left():
    desk, _, overdue = with_an_overdue_prompt(DECODE)
    desk.run(85)
    desk.engines[0].mark_unhealthy("it has died")
    desk.run(1)
    assert overdue.decision.reason is Reason.NO_ENGINE


def test_one_adapters_backlog_keeps_nothing_from_anothers_engine():
    desk = Desk(DECODE, DECODE, slots=1)
    for engine, adapter in zip(desk.engines, "ab", strict=True):
        engine.models = {"m": {}, adapter: {"parent": "m"}}
    running = [desk.submit(prompt_of((name, 50)), name, then=desk.begin) for name in "ab"]
    waiting = [desk.submit(prompt_of((n, 50)), name) for n, name in enumerate("a" * 40 + "b")]
    desk.run(1)
    desk.end(running[1])
    desk.run(0.1)
    assert [is_placed(job) for job in waiting] == [False] * 40 + [True]


def test_a_decode_engine_finds_its_one_partner_in_a_large_prefill_pool():
    desk = Desk(*[PREFILL] * 6, DECODE, DECODE, slots=64)
    for at, engine in enumerate(desk.engines):
        desk.report(engine, connectors=frozenset({"odd" if at in (5, 7) else "usual"}))
    for number in range(30):
        desk.submit(prompt_of((number, 2000)), is_split=True, then=desk.begin)
        desk.run(0.3)
    pairs = {(job.decision.prefill, job.decision.decode) for job in desk.decided}
    assert (desk.engines[5], desk.engines[7]) in pairs and all(all(pair) for pair in pairs)


def test_an_engine_in_both_pools_is_its_own_partner_if_it_has_no_other():
    desk = Desk(PREFILL, DECODE, slots=8)
    prefill, both = desk.engines
    desk.scheduler.fleet.add(Engine(both.url, PREFILL))
    desk.report(prefill, connectors=frozenset({"one"}))
    desk.report(both, connectors=frozenset({"another"}))
    placement = desk.submit(prompt_of(("a", 2000)), is_split=True).decision
    assert (placement.prefill, placement.decode) == (both, both)


def test_a_ticket_never_goes_to_an_engine_that_cannot_load_it():
    desk = Desk(PREFILL, DECODE, slots=8)
    for engine, connector in zip(desk.engines, ("BatonConnector", "NixlConnector"), strict=True):
        desk.report(engine, connectors=frozenset({connector}))
    job = desk.submit(prompt_of(("a", 500)), may_wait=False, ticket_of=desk.engines[0])
    assert job.decision.reason is Reason.NO_ENGINE


def test_a_request_that_fits_only_the_fixed_engine_goes_there():
    desk = Desk(BOTH, DECODE, slots=8)
    for engine, tokens in zip(desk.engines, (4096, 32_768), strict=True):
        engine.models = {"m": {"max_model_len": tokens}}
    assert desk.submit(prompt_of(("a", 50)), answer_tokens=8000).decision.decode is desk.engines[1]


def test_a_prompt_beyond_the_context_evicts_nothing_and_asks_for_no_engines():
    desk = Desk(BOTH, slots=16, cache_tokens=200_000, kv_usage=0.0)
    (engine,), usual = desk.engines, prompt_of(("usual", 200))
    engine.models = {"m": {"max_model_len": 8192}}
    desk.end(desk.submit(usual, then=desk.begin), Outcome(200, 0, 25))
    huge = desk.submit(prompt_of(("huge", 1_000_000)), is_split=True)
    desk.driver.tell(Scheduler.note_sent, huge, False)
    desk.end(huge, Outcome())
    desk.run(1)
    assert engine in desk.scheduler.world.caches.prefixes.find(usual, [engine])
    assert wanted(desk.scheduler, desk.now)["m", BOTH] <= 3


@pytest.mark.parametrize("size", [10, 200])
def test_a_policy_sees_all_of_a_large_pool(size):
    desk = Desk(*[DECODE] * size, policy="round_robin")
    jobs = [desk.submit(prompt_of((number, 10))) for number in range(size)]
    assert {job.decision.decode for job in jobs} == set(desk.engines)

"""Coding agents on two-way engines, beside hashing by conversation, in virtual time."""

import pytest

from baton_proxy.fleet.engine import BOTH, Role
from baton_proxy.scheduler.job import Outcome
from bench import agents
from tests.support.simulated.desk import Desk, prompt_of


@pytest.mark.parametrize("kind", agents.KINDS)
def test_agents_have_more_turns_in_time_than_under_hashing_and_fewer_tokens_computed(kind):
    plain, ours = (agents.play(None, kind, 1.0, 0, is_plain, 60) for is_plain in (True, False))
    assert ours.in_time > 1.15 * plain.in_time and ours.tokens < plain.tokens


def test_when_conversations_overflow_the_caches_most_stay_cached_and_none_starves():
    plain, ours = (agents.play(None, "rbln", 0.65, 1, is_plain, 120) for is_plain in (True, False))
    assert ours.in_time > 1.15 * plain.in_time and ours.tokens < plain.tokens
    assert ours.turns > plain.turns and ours.longest_wait_secs < 60


def serve(desk, *parts, only=None):
    others = set(desk.engines) - {only} if only else ()
    job = desk.submit(prompt_of(*parts), tried=dict.fromkeys(Role, others))
    desk.run(0.1)
    desk.begin(job)
    desk.end(job, Outcome(job.demand.prompt.tokens, output_tokens=1))
    return job.decision.decode


def test_a_conversation_that_has_moved_counts_only_in_its_new_home():
    desk = Desk(BOTH, BOTH, cache_tokens=100_000)
    old, new = desk.engines
    serve(desk, ("task", 5000), only=old)
    serve(desk, ("task", 5000), ("more", 500), only=new)
    live = [desk.scheduler.world.caches.prefixes.live_tokens(e, desk.now) for e in (old, new)]
    assert live == pytest.approx([0, 5500], abs=50)


@pytest.mark.parametrize(("turns", "least", "most"), [(1, 0, 0), (3, 0.02, 0.2), (1000, 0.9, 1)])
def test_only_conversations_that_come_back_count_as_filling_a_cache(turns, least, most):
    desk = Desk(BOTH, cache_tokens=100_000)
    for step in range(200):
        for client in range(10):
            conversation, turn = divmod(step, turns)
            serve(desk, (f"{client} {conversation}", 3000 + 10 * turn))
    assert least <= desk.scheduler.world.caches.prefixes.returning_share(desk.now) <= most

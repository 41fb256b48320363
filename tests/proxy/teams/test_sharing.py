"""Who goes first, and what is kept free, in virtual time."""

from collections import Counter

import pytest

from baton_proxy.fleet.engine import BOTH, Role
from baton_proxy.scheduler.job import Outcome, Party, Reason
from baton_proxy.scheduler.queue.reservation import PriorityReservation
from baton_proxy.scheduler.queue.waiting import Bounds
from baton_proxy.simulation.cluster import Layout
from bench import teams
from bench.mixes import KINDS
from tests.support.simulated.desk import Desk, is_placed, prompt_of


class Door(Desk):
    """One engine, whose only slot is taken."""

    def __init__(self):
        super().__init__(Role.DECODE, slots=1)
        self.running = self.submit()

    def add(self, count, party, tokens=0, **fields):
        return [self.submit(party=party, charge=tokens, **fields) for _ in range(count)]

    def let_in(self, count, outcome=None):
        """Return the tokens that each team got. `outcome` is that of the request which runs."""
        tokens = Counter()
        for _ in range(count):
            self.end(self.running, outcome)
            self.run()
            self.running, outcome = self.decided[-1], None
            tokens[self.running.party.team] += self.running.charge
        return tokens


@pytest.fixture
def door():
    return Door()


def test_teams_share_by_tokens_however_many_keys_they_have(door):
    door.add(300, Party("small"), tokens=100)
    for client in "abc":
        door.add(20, Party("large", client), tokens=1000)
    assert door.let_in(110) == {"small": 10_000, "large": 10_000}


def test_teams_share_by_tokens_however_many_adapters_they_use(door):
    adapters = {name: {"parent": "m"} for name in "abcd"}
    door.engines[0].mark_healthy({"m": {}, **adapters})
    for name in adapters:
        door.add(20, Party("tuned"), tokens=10, model=name)
    door.add(80, Party("plain"), tokens=10)
    assert door.let_in(40) == {"tuned": 200, "plain": 200}


def test_a_team_that_was_idle_has_saved_nothing_up(door):
    door.add(200, Party("busy"), tokens=10)
    door.let_in(100)
    door.add(100, Party("late"), tokens=10)
    assert door.let_in(40) == {"busy": 200, "late": 200}


def test_what_a_request_really_used_counts(door):
    for name in "ab":
        door.add(50, Party(name), tokens=10)
    assert door.let_in(1) == {"a": 10}
    assert door.let_in(20, Outcome(prompt_tokens=40, output_tokens=60)) == {"a": 50, "b": 150}


def test_no_lower_priority_passes_a_request_that_waits_for_a_prefill_engine():
    desk = Desk(Role.PREFILL, Role.DECODE, slots=100)
    for _ in range(50):
        desk.note_prefill(20_000, secs=2)
    first, second, chat = (desk.submit(prompt_of((n, 20_000)), is_split=True) for n in range(3))
    batch = desk.submit(prompt_of(("batch", 100)), is_split=True, priority=10)
    desk.run(0.2)
    assert desk.decided == [first, second]
    for job in (first, second, chat):
        desk.begin(job)
        desk.run(0.2)
    assert desk.decided == [first, second, chat, batch] and is_placed(batch)


def test_a_full_queue_refuses_the_least_urgent_team(door):
    door.scheduler.waiting.bounds = Bounds(size=3)
    jobs = door.add(2, Party("chat"), num_bytes=1)
    jobs += door.add(1, Party("batch", "other", team_priority=10), priority=10, num_bytes=1)
    jobs += door.add(1, Party("chat"), num_bytes=1)
    door.run()
    assert [job.decision and job.decision.reason for job in jobs] == [None, None, Reason.FULL, None]


def test_room_is_kept_for_recent_bursts_from_above_and_then_given_back():
    reservation = PriorityReservation()
    assert reservation.above(10, 0) is None
    for now in (1, 2):
        for _ in range(3):
            reservation.note_arrival(0, 100, now)
        for _ in range(3):
            reservation.note_end(0)
    assert (reservation.above(10, 3), reservation.above(0, 3)) == ((3, 100), None)
    assert [bool(reservation.above(10, now)) for now in (30, 61)] == [True, False]


def test_clients_that_each_have_their_own_priority_take_no_memory():
    reservation = PriorityReservation()
    for priority in range(1000):
        reservation.note_arrival(priority, 1, 0)
        reservation.note_end(priority)
    assert (len(reservation._levels), reservation._running) == (8, {})


@pytest.mark.parametrize(
    ("stream_priority", "own_itl_secs", "priority", "heeded_secs"),
    [(10, None, 0, None), (10, None, 10, 0.25), (10, 2.0, 0, 2.0), (0, 0.05, 10, 0.05)],
)
def test_a_prompt_heeds_streams_by_their_priority_and_their_own_target(
    stream_priority, own_itl_secs, priority, heeded_secs
):
    desk = Desk(BOTH)
    fields = {"priority": stream_priority, "token_gap_secs": own_itl_secs}
    desk.submit(prompt_of(("stream", 10)), is_stream=True, then=desk.begin, **fields)
    (rank,) = desk.ranks.values()
    if heeded_secs is None:
        assert rank.harm(100, priority) == 0
    else:  # a prefill is likelier to stall it than not from there on
        room_secs = heeded_secs - rank.step_secs(1) - rank.latency.stall.secs[0]
        assert 0 < rank.harm(room_secs, priority) == pytest.approx(rank.weight / 2)


@pytest.mark.parametrize(
    "layout", [Layout(both=4), Layout(prefill=2, decode=4), Layout(prefill=1, decode=3)], ids=str
)
def test_random_traffic_of_chat_barely_notices_a_batch(layout):
    costs = KINDS["rbln"]
    chats = teams.chats_for(layout, costs, teams.CHATS["short"], 200)
    alone, batch, both = (
        teams.play(layout, costs, asks, priority, chats[-1].secs)
        for asks, priority in ((chats, None), ([], 10), (chats, 10))
    )
    assert (both.work_secs > 0.85 * batch.work_secs, both.refused) == (True, 0)
    assert both.first_token_secs < 1.5 * alone.first_token_secs

"""Who goes first, and what is kept free, in virtual time."""

import asyncio
from collections import Counter

import pytest

from baton_proxy.fleet.activity import StreamTarget
from baton_proxy.fleet.engine import BOTH, Engine
from baton_proxy.routing.fair_queue import Hold, Share
from baton_proxy.routing.policy import Demand
from baton_proxy.routing.queue import Queue, RefusedError
from baton_proxy.routing.reservation import PriorityReservation
from baton_proxy.routing.targets.estimate import EngineEstimate
from bench import teams
from bench.mixes import KINDS
from bench.virtual import Layout


class Door:
    def __init__(self, size=None):
        self.queue, self.served, self.room, self.tasks = Queue(size, None, len), [], 0, []

    async def add(self, count, share, client="key", priority=0, verdict=None):
        def place():
            if verdict is not None or not self.room:
                return verdict or False
            self.room -= 1
            self.served.append(share)
            return True

        for _ in range(count):
            self.tasks.append(
                asyncio.create_task(self.queue.wait("m", client, 1, place, priority, share))
            )
        await asyncio.sleep(0)

    async def let_in(self, count):
        """The tokens that each team got."""
        self.room, self.served, tokens = count, [], Counter()
        for _ in range(5):
            self.queue.wake()
            await asyncio.sleep(0)
        for share in self.served:
            tokens[share.team] += share.tokens
        return tokens


@pytest.fixture
async def door():
    yield (door := Door())
    for task in door.tasks:
        task.cancel()
    await asyncio.gather(*door.tasks, return_exceptions=True)


async def test_teams_share_by_tokens_however_many_keys_they_have(door):
    await door.add(300, Share("small", tokens=100))
    for client in "abc":
        await door.add(20, Share("large", tokens=1000), client)
    assert await door.let_in(110) == {"small": 10_000, "large": 10_000}


async def test_a_team_that_was_idle_has_saved_nothing_up(door):
    await door.add(200, Share("busy", tokens=10))
    await door.let_in(100)
    await door.add(100, Share("late", tokens=10))
    assert await door.let_in(40) == {"busy": 200, "late": 200}


async def test_what_a_request_really_used_counts(door):
    for name in "ab":
        await door.add(50, Share(name, tokens=10))
    door.queue.charge("m", 0, "a", 100)
    assert await door.let_in(20) == {"a": 50, "b": 150}


async def test_no_lower_priority_passes_a_request_that_waits_for_a_prefill_engine(door):
    await door.add(1, Share("batch", tokens=1), priority=10)
    door.tasks.append(asyncio.create_task(door.queue.wait("m", "chat", 10**6, Hold)))
    await asyncio.sleep(0)
    assert not await door.let_in(1)


async def test_a_full_queue_refuses_the_least_urgent_team(door):
    door.queue.set_bounds(3, None, True)
    await door.add(2, Share("chat"))
    await door.add(1, Share("batch", team_priority=10), "other", 10)
    await door.add(1, Share("chat"))
    await asyncio.sleep(0)
    assert [task.done() for task in door.tasks] == [False, False, True, False]
    assert isinstance(door.tasks[2].exception(), RefusedError)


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
    ("stream", "priority", "seen"),
    [
        (StreamTarget(10), 0, (0, 0.25)),
        (StreamTarget(10), 10, (1, 0.25)),
        (StreamTarget(10, 2.0), 0, (1, 2.0)),
        (StreamTarget(0, 0.05), 10, (1, 0.05)),
    ],
)
def test_a_prompt_heeds_streams_by_their_priority_and_their_own_target(stream, priority, seen):
    engine = Engine("a:1", BOTH)
    engine.activity.add_answer("seat", True, 0, stream)
    estimate = EngineEstimate(engine, Demand(None, None, priority=priority), 0)
    assert (estimate.guarded, estimate.itl_secs) == seen


@pytest.mark.parametrize(
    "layout", [Layout(both=4), Layout(prefill=2, decode=4), Layout(prefill=1, decode=3)], ids=str
)
def test_random_traffic_of_chat_barely_notices_a_batch(request, layout):
    costs = KINDS["rbln"]
    chats = teams.chats_for(layout, costs, teams.CHATS["short"], 200)
    alone, batch, both = (
        teams.play(layout, costs, asks, priority, chats[-1].secs)
        for asks, priority in ((chats, None), ([], 10), (chats, 10))
    )
    assert (both.work_secs > 0.85 * batch.work_secs, both.refused) == (True, 0)
    if layout.prefill == 1:
        reason = "with one prefill engine, chat's p99 TTFT is 1.9 times what it is alone"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    assert both.first_token_secs < 1.5 * alone.first_token_secs

"""Who waits and who is refused: the real queue with its defaults, in simulated time."""

import asyncio
import heapq
import itertools
import random
import statistics
from collections import Counter, defaultdict, deque

import pytest

from baton_proxy.fleet.report import Report
from baton_proxy.fleet.workload import Workload
from baton_proxy.routing import queue as queue_module
from baton_proxy.routing.queue import Queue, RefusedError
from baton_proxy.settings import Settings


class Shop:
    def __init__(self, slots=8, secs=1.0, sheds=True):
        self.now, self.chance = 0.0, random.Random(0)
        self.waits, self.refusals = defaultdict(list), Counter()  # by client
        self._slots, self._secs, self._running = slots, secs, 0
        self._agenda, self._order, self._tasks = [], itertools.count(), []
        defaults = Settings.queue_size, Settings.queue_timeout_secs
        self.queue = Queue(*defaults, lambda _: self._running, sheds, clock=lambda: self.now)
        self.queue._next_look = self._next_look

    def at(self, when, action, *args):
        heapq.heappush(self._agenda, (when, next(self._order), action, args))

    def ask(self, client="key", priority=0, loops_until=0, retry_secs=None):
        """With `loops_until`, a client that asks again as soon as it has an answer or a 429."""
        asking = self._ask(client, priority, loops_until, retry_secs)
        self._tasks.append(asyncio.create_task(asking))

    def offer(self, rate, until, client=lambda: "key"):
        when = self.now
        while (when := when + self.chance.expovariate(rate)) < until:
            self.at(when, self.ask, client())

    async def run(self, until=float("inf")):
        while self._agenda and self._agenda[0][0] < until:
            self.now, _, action, args = heapq.heappop(self._agenda)
            action(*args)
            for _ in range(3):
                await asyncio.sleep(0)

    def _next_look(self):
        self.at(self.now + queue_module._LOOK_SECS, self.queue._look)
        return True

    def _place(self):
        if has_room := self._running < self._slots:
            self._running += 1
        return has_room

    def _end(self):
        self._running -= 1
        self.queue.wake()

    async def _ask(self, client, priority, loops_until, retry_secs):
        began = self.now
        try:
            if not (self.queue.is_clear("m") and self._place()):
                await self.queue.wait("m", client, 200, self._place, priority)
        except RefusedError as error:
            self.refusals[client] += 1
            next_at = self.now + (retry_secs or error.retry_secs)
        else:
            self.waits[client].append(self.now - began)
            self.at(next_at := self.now + self._secs * self.chance.uniform(0.5, 1.5), self._end)
        if next_at < loops_until:
            self.at(next_at, self.ask, client, priority, loops_until, retry_secs)


@pytest.mark.parametrize(("count", "secs", "over_secs"), [(2000, 0.15, 0), (300, 10, 3)])
async def test_a_burst_waits_however_long_it_takes(count, secs, over_secs):
    shop = Shop(secs=secs)
    for number in range(count):
        shop.at(number * over_secs / count, shop.ask)
    await shop.run()
    assert (len(shop.waits["key"]), shop.refusals) == (count, {})
    assert max(shop.waits["key"]) > 30


@pytest.mark.parametrize("secs", [0.5, 20])
@pytest.mark.parametrize("ramp_secs", [0, 8, 15])
@pytest.mark.parametrize("has_keys", [False, True])
async def test_a_fixed_number_of_clients_is_never_refused(ramp_secs, secs, has_keys):
    shop = Shop(slots=16, secs=secs)
    for number in range(150):
        shop.at(number * ramp_secs / 150, shop.ask, number if has_keys else "key", 0, 150 * secs)
    await shop.run()
    assert shop.refusals == {}


@pytest.mark.parametrize("retry_secs", [0.01, None])
async def test_clients_that_start_slowly_enough_to_pass_for_overload_soon_wait_again(retry_secs):
    shop = Shop(slots=16, secs=2)
    for number in range(300):
        shop.at(number / 10, shop.ask, "key", 0, 200, retry_secs)
    await shop.run(until=45)
    refused = shop.refusals.total()
    await shop.run()
    assert 0 < refused == shop.refusals.total() < 2 * 300


@pytest.mark.parametrize("load", [1.5, 3])
@pytest.mark.parametrize(("num_clients", "most_secs"), [(1, 1), (5, 4), (10**9, 6)])
async def test_in_lasting_overload_no_slot_idles_and_the_served_wait_little(
    load, num_clients, most_secs
):
    shop = Shop(slots=16)
    shop.offer(16 * load, until=120, client=lambda: shop.chance.randrange(num_clients))
    await shop.run(until=60)
    shop.waits.clear()
    await shop.run(until=120)
    waits = [wait for each in shop.waits.values() for wait in each]
    assert len(waits) == pytest.approx(16 * 60, rel=0.05)
    assert statistics.median(waits) < most_secs
    await shop.run()
    shop.refusals.clear()
    for number in range(300):
        shop.at(140, shop.ask, number % num_clients)
    await shop.run()
    assert (shop.refusals, len(shop.queue)) == ({}, 0)


async def test_slight_overload_is_found_too():
    shop = Shop(secs=4)
    shop.offer(2.6, until=1500)
    await shop.run()
    assert max(shop.waits["key"]) < 120  # it would end at 450


async def test_without_shedding_overload_waits():
    shop = Shop(sheds=False)
    shop.offer(24, until=60)
    await shop.run()
    assert shop.refusals == {}


@pytest.mark.parametrize("secs", [0.4, 1])
async def test_a_flood_costs_modest_clients_and_a_steady_batch_nothing(secs):
    shop = Shop(slots=16, secs=secs)
    shop.offer(60, until=90, client=lambda: "flood")
    shop.offer(12, until=90, client=lambda: shop.chance.randrange(30))
    for _ in range(200):
        shop.at(0, shop.ask, "batch", 0, 90)
    await shop.run()
    assert set(shop.refusals) == {"flood"}
    assert max(wait for key in range(30) for wait in shop.waits[key]) < 5


async def test_the_order_is_retries_then_priority_then_turns():
    queue, served, has_room = Queue(None, None, lambda _: 0), [], False
    asks = [("a", 0), ("a", 0), ("b", 0), ("a", 5), ("b", -1), (None, 9), ("c", 0)]

    def place(ask):
        return has_room and not served.append(ask)

    waits = [queue.wait("m", c, 0, lambda ask=(c, p): place(ask), p) for c, p in asks]
    waiting = asyncio.gather(*waits)
    await asyncio.sleep(0)
    has_room = True
    await waiting
    assert served == [(None, 9), ("b", -1), ("a", 0), ("b", 0), ("c", 0), ("a", 0), ("a", 5)]


@pytest.mark.parametrize("bound", ["slots", "memory"])
@pytest.mark.parametrize(("replicas", "slots"), [(2, 8), (2, 64), (3, 16)])
def test_replicas_with_equal_demand_get_equal_shares_of_a_full_engine(replicas, slots, bound):
    """The first has a head start, and each refills at once what it is allowed to."""
    random.seed(0)
    works, loads = [Workload() for _ in range(replicas)], [0] * replicas
    running, waiting, served = [], deque(), Counter()  # of the engine, by replica
    for tick in range(6000):
        for end, replica in [each for each in running if each[0] <= tick]:
            running.remove((end, replica))
            loads[replica] -= 1
            served[replica] += 1
        for replica, work in enumerate(works[: 1 + tick // 50]):
            work.tokens = work.sent_tokens = 100 * loads[replica]
            if work.report is None or random.random() < 0.1:
                memory = {"kv_usage": len(running) / slots, "cache_tokens": 100 * slots}
                limit = {"slots": slots} if bound == "slots" else {"slots": 999, **memory}
                work.note(Report(len(running), len(waiting), len(waiting), **limit), loads[replica])
            while work.has_room(loads[replica], 100):
                loads[replica] += 1
                work.tokens += 100
                waiting.append(replica)
        while waiting and len(running) < slots:
            running.append((tick + random.randint(20, 60), waiting.popleft()))
    assert min(served.values()) > 0.8 * max(served.values())
    assert served.total() > 0.93 * slots * 6000 / 40

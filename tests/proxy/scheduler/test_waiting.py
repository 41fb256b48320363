"""Who waits and who is refused: the real scheduler with its defaults, in simulated time."""

import math
import random
import statistics
from collections import Counter, defaultdict, deque

import pytest

from baton_proxy.fleet.engine import Role
from baton_proxy.fleet.report import Report
from baton_proxy.fleet.workload import Workload
from baton_proxy.scheduler.job import Party
from baton_proxy.scheduler.queue.waiting import Bounds
from baton_proxy.settings import Settings
from tests.support.simulated.desk import Desk, is_placed, prompt_of


class Shop(Desk):
    """One engine, on which a request takes about `secs`. A client is its name, or a `Party`."""

    def __init__(self, slots=8, secs=1.0, sheds=True):
        super().__init__(Role.DECODE, slots=slots)
        self.scheduler.waiting.bounds = Bounds(
            Settings.queue_size, Settings.queue_timeout_secs, sheds
        )
        self.chance, self._secs, self._began = random.Random(0), secs, self.now
        self.waits, self.refusals = defaultdict(list), Counter()  # by client

    @property
    def age(self):
        return self.now - self._began

    def at(self, when, action, *args):
        self.agenda.call_later(max(0, when - self.age), action, *args)

    def ask(self, client="key", priority=0, loops_until=0, retry_secs=None):
        """With `loops_until`, a client that asks again as soon as it has an answer or a 429."""

        def go_on(job):
            if is_placed(job):
                self.waits[client].append(self.now - job.demand.since)
                secs = self._secs * self.chance.uniform(0.5, 1.5)
                self.agenda.call_later(secs, self.end, job)
            else:
                self.refusals[client] += 1
                secs = retry_secs or job.decision.retry_secs
                self.end(job)
            if self.age + secs < loops_until:
                self.agenda.call_later(secs, self.ask, client, priority, loops_until, retry_secs)

        party = client if isinstance(client, Party) else Party(client=client)
        self.submit(then=go_on, party=party, priority=priority, num_bytes=200, charge=1)

    def offer(self, rate, until, client=lambda: "key"):
        when = self.age
        while (when := when + self.chance.expovariate(rate)) < until:
            self.at(when, self.ask, client())

    def run(self, until=math.inf):
        super().run(until - self.age)


@pytest.mark.parametrize(("count", "secs", "over_secs"), [(2000, 0.15, 0), (300, 10, 3)])
def test_a_burst_waits_however_long_it_takes(count, secs, over_secs):
    shop = Shop(secs=secs)
    for number in range(count):
        shop.at(number * over_secs / count, shop.ask)
    shop.run()
    assert (len(shop.waits["key"]), shop.refusals) == (count, {})
    assert max(shop.waits["key"]) > 30


@pytest.mark.parametrize("secs", [0.5, 20])
@pytest.mark.parametrize("ramp_secs", [0, 8, 15])
@pytest.mark.parametrize("has_keys", [False, True])
def test_a_fixed_number_of_clients_is_never_refused(ramp_secs, secs, has_keys):
    shop = Shop(slots=16, secs=secs)
    for number in range(150):
        shop.at(number * ramp_secs / 150, shop.ask, number if has_keys else "key", 0, 150 * secs)
    shop.run()
    assert shop.refusals == {}


@pytest.mark.parametrize("retry_secs", [0.01, None])
def test_clients_that_start_slowly_enough_to_pass_for_overload_soon_wait_again(retry_secs):
    shop = Shop(slots=16, secs=2)
    for number in range(300):
        shop.at(number / 10, shop.ask, "key", 0, 200, retry_secs)
    shop.run(until=45)
    refused = shop.refusals.total()
    shop.run()
    assert 0 < refused == shop.refusals.total() < 2 * 300


@pytest.mark.parametrize("load", [1.5, 3])
@pytest.mark.parametrize(("num_clients", "most_secs"), [(1, 1), (5, 4), (10**9, 6)])
def test_in_lasting_overload_no_slot_idles_and_the_served_wait_little(load, num_clients, most_secs):
    shop = Shop(slots=16)
    shop.offer(16 * load, until=120, client=lambda: shop.chance.randrange(num_clients))
    shop.run(until=60)
    shop.waits.clear()
    shop.run(until=120)
    waits = [wait for each in shop.waits.values() for wait in each]
    assert len(waits) == pytest.approx(16 * 60, rel=0.05)
    assert statistics.median(waits) < most_secs
    shop.run()
    shop.refusals.clear()
    for number in range(300):
        shop.at(140, shop.ask, number % num_clients)
    shop.run()
    assert (shop.refusals, len(shop.scheduler.waiting)) == ({}, 0)


def test_slight_overload_is_found_too():
    shop = Shop(secs=4)
    shop.offer(2.6, until=1500)
    shop.run()
    assert max(shop.waits["key"]) < 120  # it would end at 450


def test_without_shedding_overload_waits():
    shop = Shop(sheds=False)
    shop.offer(24, until=60)
    shop.run()
    assert shop.refusals == {}


@pytest.mark.parametrize("secs", [0.4, 1])
def test_a_flood_costs_modest_clients_and_a_steady_batch_nothing(secs):
    shop = Shop(slots=16, secs=secs)
    shop.offer(60, until=90, client=lambda: "flood")
    shop.offer(12, until=90, client=lambda: shop.chance.randrange(30))
    for _ in range(200):
        shop.at(0, shop.ask, "batch", 0, 90)
    shop.run()
    assert set(shop.refusals) == {"flood"}
    assert max(wait for key in range(30) for wait in shop.waits[key]) < 5


@pytest.mark.parametrize("has_keys", [False, True])
@pytest.mark.parametrize("teams", [("chat", "batch"), ("one", "one")], ids=["two teams", "one"])
def test_fixed_clients_that_fill_the_engines_are_not_refused_for_a_batch_behind_them(
    teams, has_keys
):
    shop, batch = Shop(slots=16, secs=2), Party(teams[1], "batch", 10 * (teams[1] == "batch"))
    for number in range(100):
        shop.at(0, shop.ask, Party(teams[0], number if has_keys else "key"), 0, 60)
    for second in range(60):
        shop.at(second, shop.ask, batch, 10)
    shop.run()
    assert set(shop.refusals) == {batch}


def test_a_team_without_shedding_waits_while_another_is_refused():
    shop, patient, usual = Shop(), Party("patient", is_shed=False), Party("usual")
    for party in (patient, usual):
        shop.offer(12, until=40, client=lambda party=party: party)
    shop.run()
    assert set(shop.refusals) == {usual}


def test_the_order_is_retries_then_priority_then_turns():
    desk = Desk(Role.DECODE, slots=1)
    running = desk.submit()
    for client, priority in [
        ("a", 0),
        ("a", 0),
        ("b", 0),
        ("a", 5),
        ("b", -1),
        (None, 9),
        ("c", 0),
    ]:
        desk.submit(
            party=Party(client=client), priority=priority, is_retry=not client, then=desk.end
        )
    desk.end(running)
    desk.run(1)
    served = [(job.party.client, job.demand.priority) for job in desk.decided[1:]]
    assert served == [(None, 9), ("b", -1), ("a", 0), ("b", 0), ("c", 0), ("a", 0), ("a", 5)]


def test_requests_that_need_a_full_engine_block_none_that_another_can_run():
    desk = Desk(Role.DECODE, Role.DECODE, slots=1)
    for engine, tokens in zip(desk.engines, (1000, 100_000), strict=True):
        engine.mark_healthy({"m": {"max_model_len": tokens}})
    longs = [desk.submit(prompt_of((number, 2000))) for number in range(201)]
    shorts = [desk.submit(prompt_of((f"short {number}", 10))) for number in range(3)]
    for job in shorts:  # the first finds its engine free, and the others wait for it
        desk.run()
        assert job.decision.decode is desk.engines[0]
        desk.end(job)
    assert sum(map(is_placed, longs)) == 1


def test_a_long_prompt_that_lacks_memory_is_not_starved_by_short_ones():
    desk = Desk(Role.DECODE, slots=100, cache_tokens=10_000, kv_usage=0.0)

    def serve(job):
        desk.begin(job)
        desk.agenda.call_later(2, desk.end, job)

    for number in range(240):  # which always hold a quarter of the memory
        prompt = prompt_of((number, 50))
        desk.agenda.call_later(number / 4, desk.submit, prompt, "m", serve)
    desk.run(3)
    long = desk.submit(prompt_of(("long", 9000)), then=serve)
    desk.run(1)
    assert long.decision is None
    desk.run(40)
    assert is_placed(long)
    desk.run(60)
    assert sum(map(is_placed, desk.decided)) == 241


@pytest.mark.parametrize(("is_shared", "placed"), [(True, 8), (False, 1)])
def test_a_system_prompt_that_running_requests_hold_takes_no_more_memory(is_shared, placed):
    desk = Desk(Role.DECODE, slots=100, cache_tokens=16_000, kv_usage=0.0)
    for number in range(8):
        system = "system" if is_shared else f"system {number}"
        desk.submit(prompt_of((system, 8000), (number, 50)), then=desk.begin)
        desk.run(0.1)
    assert len(desk.decided) == placed


@pytest.mark.parametrize("when", ["queued", "overdue", "placed", "placed and not yet told"])
@pytest.mark.parametrize("is_split", [False, True])
def test_a_client_that_leaves_leaves_nothing_behind(when, is_split):
    desk = Desk(Role.PREFILL, Role.DECODE, slots=8, cache_tokens=10_000, kv_usage=0.0)
    scheduler, prompt = desk.scheduler, prompt_of(("leaver", 6000))
    first = desk.submit(prompt_of(("first", 6000)), then=desk.begin)
    leaver = desk.submit(prompt, is_split=is_split)
    desk.run(30 if when == "overdue" else 0)
    assert (desk.engines[1] in scheduler.world.kept) == (when == "overdue")
    if when.startswith("placed"):
        desk.end(first)
        desk.run() if when == "placed" else scheduler.decide(desk.now)
    assert is_placed(leaver) == when.startswith("placed")
    desk.driver.withdraw(leaver)
    if not is_placed(leaver):
        desk.end(first)
    desk.run(5)
    assert (leaver in desk.decided) == (when == "placed")
    for engine, rank in desk.ranks.items():
        assert (engine.load, *engine.loads.values(), engine.work.tokens) == (0, 0, 0, 0)
        assert not (rank.prefills or rank.answers or rank.batch or rank.bookings)
    assert not (scheduler.waiting.lines or scheduler._entries or desk.driver._listeners)
    assert not (scheduler.world.kept or scheduler._books)
    assert not scheduler._reservations["m"]._running
    assert not scheduler.world.caches.prefixes.find(prompt, desk.engines)


@pytest.mark.parametrize("bound", ["slots", "memory"])
@pytest.mark.parametrize(("replicas", "slots"), [(2, 8), (2, 64), (3, 16)])
def test_unlinked_replicas_with_equal_demand_get_equal_shares_of_a_full_engine(
    replicas, slots, bound
):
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
            while any(work.has_room(loads[replica], 100, insists) for insists in (False, True)):
                loads[replica] += 1
                work.tokens += 100
                waiting.append(replica)
        while waiting and len(running) < slots:
            running.append((tick + random.randint(20, 60), waiting.popleft()))
    assert min(served.values()) > 0.8 * max(served.values())
    assert served.total() > 0.93 * slots * 6000 / 40

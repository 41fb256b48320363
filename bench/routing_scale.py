"""Routing over fleets too large to run here: Baton's real scheduler, in simulated time.

Every 8 prefill engines get a copy of the trace, with prompts and a start of its own, so each engine
is as busy as in `bench.first_token`. There are as many decode engines. The reference is a greedy
choice that knows every cache and queue. Only the cost of a decision is real time.

`--cpu` gives only that cost, on 50 and on 500 two-way engines that have the same load each.
"""

import argparse
import gc
import heapq
import json
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from baton_proxy.dialects.turns import read_prompt
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.registry import Fleet
from baton_proxy.formats.body import Body
from baton_proxy.routing.policy import Demand, make_policy
from baton_proxy.scheduler.driver import Driver
from baton_proxy.scheduler.job import Job, Outcome, Placement
from baton_proxy.scheduler.scheduler import Scheduler
from baton_proxy.scheduler.world import Rules
from baton_proxy.simulation.agenda import Agenda
from baton_proxy.simulation.cluster import Cluster, Layout
from bench import mixes
from bench.search import make_case
from bench.workload import BLOCK_SECS, BLOCK_TOKENS, Arrival, Cache, Result, load

CPU_SIZES = (50, 500)
CPU_WARM_UP_SECS, CPU_REQUESTS = 3.0, 600


def copies(trace: list[Arrival], number: int) -> Iterator[Arrival]:
    """All share a first block that all of the trace's requests share: a system prompt."""
    span, width = trace[-1].secs, max(max(each.blocks) for each in trace) + 1
    shared = {trace[0].blocks[0]} if len({each.blocks[0] for each in trace}) == 1 else set()

    def copy(n: int) -> Iterator[Arrival]:
        for secs, blocks in trace:
            own = tuple(block if block in shared else block + n * width for block in blocks)
            yield Arrival(secs + n * span / len(trace) * 9 / number, own)

    return heapq.merge(*map(copy, range(number)))


class Prefill:
    def __init__(self) -> None:
        self.cache, self.free_at = Cache(), 0.0

    def ends_at(self, arrival: Arrival) -> float:
        missing = len(arrival.blocks) - self.cache.count(arrival.blocks)
        return max(self.free_at, arrival.secs) + missing * BLOCK_SECS

    def take(self, arrival: Arrival) -> int:
        self.free_at = self.ends_at(arrival)
        return self.cache.use(arrival.blocks)


def knowing_all(trace: list[Arrival], num_engines: int) -> Result:
    engines, secs, cached, blocks = [Prefill() for _ in range(num_engines)], [], 0, 0
    for arrival in copies(trace, max(1, num_engines // 8)):
        engine = min(engines, key=lambda each: (each.ends_at(arrival), each.free_at))
        cached += engine.take(arrival)
        blocks += len(arrival.blocks)
        secs.append(engine.free_at - arrival.secs)
    return Result.of(secs, cached / blocks)


class Stopwatch:
    """Adds up the CPU time of calls."""

    def __init__(self) -> None:
        self.secs = 0.0

    def timed(self, action: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began = time.process_time()
            result = action(*arguments)
            self.secs += time.process_time() - began
            return result

        return call

    def watch(self, driver: Driver) -> None:
        """Count all that its scheduler does."""
        driver.submit, driver.tell = self.timed(driver.submit), self.timed(driver.tell)
        driver.scheduler.decide = self.timed(driver.scheduler.decide)


class Simulation:
    def __init__(self, num_engines: int, policy: str) -> None:
        self.deciding_secs = 0.0
        self._agenda, self._stopwatch = Agenda(), Stopwatch()
        self._began = self._agenda.time()
        self._prefills = {f"http://e{n}": Prefill() for n in range(num_engines)}
        self._driver = self._make_driver(policy)
        self._secs: list[float] = []
        self._requests = self._blocks = self._cached = 0

    @property
    def _now(self) -> float:
        return self._agenda.time() - self._began

    def run(self, trace: list[Arrival]) -> Result:
        for arrival in copies(trace, max(1, len(self._prefills) // 8)):
            self._agenda.run(max(0.0, arrival.secs - self._now))
            self._submit(self._driver, arrival)
        while len(self._secs) < self._requests:
            self._agenda.run(1.0)
        self.deciding_secs = self._stopwatch.secs / self._requests
        return Result.of(self._secs, self._cached / self._blocks)

    def _make_driver(self, policy: str) -> Driver:
        fleet = Fleet(Engine(url, Role.PREFILL) for url in self._prefills)
        for number in range(len(self._prefills)):
            fleet.add(Engine(f"decode-{number}:8000", Role.DECODE))
        scheduler = Scheduler(fleet, Rules({role: make_policy(policy) for role in Role}))
        for engine in fleet:
            engine.mark_healthy({"m": {}})
        driver = Driver(scheduler, self._agenda.time, self._agenda.call_later)
        self._stopwatch.watch(driver)
        return driver

    def _submit(self, driver: Driver, arrival: Arrival) -> None:
        chat = {"model": "m", "messages": [{"role": "user", "content": arrival.text()}]}
        prompt = self._stopwatch.timed(read_prompt)(Body(json.dumps(chat).encode()))
        job = Job(Demand("m", None, prompt, True, since=self._agenda.time()))
        self._requests += 1
        if driver.submit(job):
            self._begin(driver, job, arrival)
        else:
            driver.listen(job, lambda: self._begin(driver, job, arrival))

    def _begin(self, driver: Driver, job: Job, arrival: Arrival) -> None:
        assert isinstance(job.decision, Placement) and job.decision.prefill, job.decision
        engine = self._prefills[job.decision.prefill.url]
        cached = engine.take(arrival._replace(secs=self._now))
        self._blocks, self._cached = self._blocks + len(arrival.blocks), self._cached + cached

        def end() -> None:
            outcome = Outcome(len(arrival.blocks) * BLOCK_TOKENS, cached * BLOCK_TOKENS)
            driver.tell(Scheduler.note_prefilled, job, outcome)
            driver.tell(Scheduler.note_sent, job, True)
            driver.tell(Scheduler.note_output, job)
            driver.tell(Scheduler.note_ended, job, None)
            self._secs.append(self._now - arrival.secs)

        self._agenda.call_later(engine.free_at - self._now, end)


def request_secs(size: int, load: float) -> float:
    """The scheduler's CPU time for a chat request, with all its events and its share of reports."""
    case, stopwatch = make_case(size, "gpu", "chat"), Stopwatch()
    costs = case.costs._replace(fingerprint={"kernel": "any"})
    cluster = Cluster(Layout(both=size), costs, mixes.TARGETS)
    stopwatch.watch(cluster.replicas[0].driver)
    rate = load * case.capacity()
    cluster.offer(asks := case.traffic(rate, CPU_WARM_UP_SECS + CPU_REQUESTS / rate))
    cluster.agenda.run(CPU_WARM_UP_SECS)
    gc.freeze()  # or the scheduler would pay for collections of the simulation's own objects
    stopwatch.secs = 0.0
    cluster.agenda.run(CPU_REQUESTS / rate)
    return stopwatch.secs / sum(ask.secs > CPU_WARM_UP_SECS for ask in asks)


def cpu(load: float) -> None:
    small, large = costs = [request_secs(size, load) for size in CPU_SIZES]
    for size, secs in zip(CPU_SIZES, costs, strict=True):
        print(f"{size:>4} two-way engines{secs * 1e6:8,.0f} µs a request")
    print(f"ratio {large / small:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, nargs="?", help="without one, chats are made up")
    parser.add_argument("--engines", type=int, nargs="+", default=[8, 64], help="in each pool")
    parser.add_argument("--requests", type=int, help="how many of the trace's to take")
    parser.add_argument("--cpu", action="store_true", help="time the scheduler, with no trace")
    parser.add_argument("--load", type=float, default=0.15, help="for --cpu; 1 fills all steps")
    options = parser.parse_args()
    if options.cpu:
        cpu(options.load)
        return
    random.seed(0)
    trace = load(options.trace)[: options.requests]
    for num_engines in options.engines:
        print(f"{num_engines} engines\n  {'knowing all':<14}{knowing_all(trace, num_engines)}")
        for policy in ("cache_aware", "least_load"):
            simulation = Simulation(num_engines, policy)
            result = simulation.run(trace)
            print(f"  {policy:<14}{result}   decision {simulation.deciding_secs * 1e6:,.0f} µs")


if __name__ == "__main__":
    main()

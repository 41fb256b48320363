"""Routing over fleets too large to run here: Baton's real router, on engines in simulated time.

Every 8 prefill engines get a copy of the trace, with prompts and a start of its own, so each engine
is as busy as in `bench.first_token`. There are as many decode engines. The reference is a greedy
choice that knows every cache and queue. Only the cost of a decision is real time.
"""

import argparse
import heapq
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path

from baton_proxy.dialects.turns import read_prompt
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.registry import Fleet
from baton_proxy.fleet.report import Report
from baton_proxy.formats.body import Body
from baton_proxy.routing.policy import Demand, make_policy
from baton_proxy.routing.router import Places, Router
from bench.workload import BLOCK_SECS, BLOCK_TOKENS, Arrival, Cache, Result, load

REPORT_SECS = 0.25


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
        self.cache, self.free_at, self.legs = Cache(), 0.0, 0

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


class Simulation:
    def __init__(self, num_engines: int, policy: str, num_replicas: int = 1) -> None:
        self.now = self._report_at = self.deciding_secs = 0.0
        self._prefills = {f"http://e{n}": Prefill() for n in range(num_engines)}
        self._routers = [self._router(policy) for _ in range(num_replicas)]
        self._legs: list[tuple[float, int, Places, int, int]] = []  # by when they end

    def run(self, trace: list[Arrival]) -> Result:
        secs, all_cached, blocks = [], 0, 0
        for number, arrival in enumerate(copies(trace, max(1, len(self._prefills) // 8))):
            self._advance(arrival.secs)
            places = self._place(self._routers[number % len(self._routers)], arrival)
            assert places.prefill is not None
            engine = self._prefills[places.prefill.engine.url]
            cached = engine.take(arrival)
            engine.legs += 1
            heapq.heappush(
                self._legs, (engine.free_at, number, places, len(arrival.blocks), cached)
            )
            secs.append(engine.free_at - arrival.secs)
            all_cached, blocks = all_cached + cached, blocks + len(arrival.blocks)
        self.deciding_secs /= len(secs)
        return Result.of(secs, all_cached / blocks)

    def _router(self, policy: str) -> Router:
        fleet = Fleet(Engine(url, Role.PREFILL) for url in self._prefills)
        for number in range(len(self._prefills)):
            fleet.add(Engine(f"decode-{number}:8000", Role.DECODE))
        for engine in fleet:
            engine.mark_healthy({"m": {}})
        return Router(fleet, {role: make_policy(policy) for role in Role}, clock=lambda: self.now)

    def _place(self, router: Router, arrival: Arrival) -> Places:
        chat = {"model": "m", "messages": [{"role": "user", "content": arrival.text()}]}
        body = Body(json.dumps(chat).encode())
        began = time.process_time()
        demand = Demand("m", None, read_prompt(body), is_split=True)
        may_wait = len(self._routers) == 1  # with reports, the proxy's queue would come into it
        places = router.place(router.candidates(Role.DECODE, demand), demand, (), may_wait)
        self.deciding_secs += time.process_time() - began
        assert places is not None
        return places

    def _advance(self, until: float) -> None:
        while len(self._routers) > 1 and self._report_at <= until:
            self._end_legs(self._report_at)
            self._report_at += REPORT_SECS
            for engine in (e for router in self._routers for e in router.fleet.pool(Role.PREFILL)):
                engine.work.note(Report(running=self._prefills[engine.url].legs), engine.load)
        self._end_legs(until)

    def _end_legs(self, until: float) -> None:
        while self._legs and self._legs[0][0] <= until:
            self.now, _, (answer, prefill, _), blocks, cached = heapq.heappop(self._legs)
            assert prefill is not None
            self._prefills[prefill.engine.url].legs -= 1
            began = time.process_time()
            prefill.note_answer(blocks * BLOCK_TOKENS, cached * BLOCK_TOKENS)
            prefill.leave()
            answer.note_output()
            answer.leave()
            self.deciding_secs += time.process_time() - began
        self.now = until


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, nargs="?", help="without one, chats are made up")
    parser.add_argument("--engines", type=int, nargs="+", default=[8, 64], help="in each pool")
    parser.add_argument("--replicas", type=int, default=1, help="of the proxy, taking turns")
    parser.add_argument("--requests", type=int, help="how many of the trace's to take")
    options = parser.parse_args()
    random.seed(0)
    trace = load(options.trace)[: options.requests]
    for num_engines in options.engines:
        print(f"{num_engines} engines\n  {'knowing all':<14}{knowing_all(trace, num_engines)}")
        for policy in ("cache_aware", "least_load"):
            simulation = Simulation(num_engines, policy, options.replicas)
            result = simulation.run(trace)
            print(f"  {policy:<14}{result}   decision {simulation.deciding_secs * 1e6:,.0f} µs")


if __name__ == "__main__":
    main()

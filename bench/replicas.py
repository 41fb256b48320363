"""Linked replicas of the proxy, as ratios to one replica in the same run.

`search` finds their goodput in virtual time, with the real code between them. All other parts run
`baton serve`. `live` and `agents` play traffic at one replica's goodput, `limits` holds a team to
its limits, `failover` takes the decider away, and `cost` times what asking a peer takes.
"""

import argparse
import multiprocessing
import statistics
from itertools import product
from pathlib import Path

import uvloop

from baton_proxy.simulation.cluster import Layout
from bench import agents as of_agents
from bench import conversations, mixes
from bench.goodput import MIXES
from bench.live import converse, play
from bench.replica_costs import cost
from bench.replica_faults import failover, limits
from bench.search import make_case

COUNTS = (1, 2, 4)
_SIZE, _SEEDS = 6, 20  # where the caches overflow, one seed's figure varies by a quarter


def _row(name: str, figures: list[float], style: str = ".2f") -> None:
    ratios = "".join(f"{each / figures[0]:8.2f}" for each in figures[1:])
    print(f"{name:<34}{figures[0]:8{style}}{ratios}", flush=True)


def _head(unit: str) -> None:
    print(f"{unit:>42}" + "".join(f"{f'{count} / 1':>8}" for count in COUNTS[1:]))


def _goodputs(key: tuple[int, str, str | Path]) -> list[float]:
    size, kind, mix = key
    case = make_case(size, kind, *(("trace", mix) if isinstance(mix, Path) else (mix,)))
    one = case.goodput(Layout(both=size), 0.9 * case.capacity())
    return [one, *(case.goodput(Layout(both=size, replicas=each), one) for each in COUNTS[1:])]


def search(options: argparse.Namespace) -> None:
    keys = list(product(options.sizes, options.kinds, [*options.mixes, *options.trace]))
    with multiprocessing.Pool() as pool:
        _head("requests a second")
        for (size, kind, mix), rates in zip(keys, pool.imap(_goodputs, keys), strict=True):
            _row(f"{size} {kind} {getattr(mix, 'stem', mix)}", rates)
        _head("turns a minute, in time")
        for kind, share in product(options.kinds, of_agents.SHARES):
            means = []
            for count in COUNTS:
                runs = [(options.agents, kind, share, n, False, 120, count) for n in range(_SEEDS)]
                means.append(statistics.mean(e.in_time for e in pool.starmap(of_agents.play, runs)))
            _row(f"{kind} agents, caches {share}", means, ".0f")


def live(options: argparse.Namespace) -> None:
    _head("requests a second, in time")
    for kind, mix in product(options.kinds, options.mixes):
        case = make_case(_SIZE, kind, mix)
        rate = case.goodput(Layout(both=_SIZE), 0.9 * case.capacity())
        asks, rates = case.traffic(rate, options.secs), []
        for count in COUNTS:
            run = uvloop.run(
                play(Layout(both=_SIZE, replicas=count), case.costs, case.targets, asks)
            )
            rates.append(sum(each.meets(case.targets) for each in run.results) / options.secs)
        _row(f"{kind} {mix}", rates)


def agents(options: argparse.Namespace) -> None:
    _head("turns a minute, in time")
    traced, times = of_agents.traced(options.agents), (of_agents.WARM_UP_SECS, options.secs)
    for kind in options.kinds:
        numbers, scores = range(of_agents.agents_for(options.agents, 1.0)), []
        for count in COUNTS:
            clients = [conversations.client(traced, 0, each) for each in numbers]
            given = Layout(both=_SIZE, replicas=count), of_agents.KINDS[kind], of_agents.TARGETS
            results, computed = uvloop.run(converse(*given, clients, *times))
            scores.append(of_agents.Score.of(results, computed, options.secs).in_time)
        _row(f"{kind} agents", scores, ".0f")


def main() -> None:
    parts = {part.__name__: part for part in (search, live, agents, limits, failover, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--sizes", nargs="+", type=int, default=[2, 6], help="for `search`")
    parser.add_argument("--kinds", nargs="+", choices=mixes.KINDS, default=["rbln", "gpu"])
    parser.add_argument("--mixes", nargs="*", choices=MIXES, default=MIXES)
    parser.add_argument("--trace", nargs="*", type=Path, default=[], help="more mixes to search")
    parser.add_argument("--agents", type=Path, help="a trace; without one, they are made up")
    parser.add_argument("--secs", type=float, default=2 * mixes.CYCLE_SECS, help="of a live run")
    parser.add_argument("--rounds", type=int, default=5, help="for `failover` and `cost`")
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()

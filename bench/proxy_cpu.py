"""CPU time that a request costs in `baton serve` with its defaults, and in vllm-router.

Rounds are interleaved, and each ratio is to vllm-router in the same round. Needs `make peers`.
"""

import argparse
import statistics

import uvloop

from bench.rig import CHAT, LARGE, STREAMS, Work, cost, idle_share, interleaved, proxies
from bench.yardsticks import OWN_CORES, on_core, ratio

_LONG = Work("", 4000, 100, 0.002, 32, 160)
TENFOLD = {
    "body, from 128 KB": (LARGE, LARGE._replace(prompt_bytes=1_280_000, requests=96)),
    "streamed prompt, from 4 KB": (CHAT, CHAT._replace(prompt_bytes=40_000, requests=800)),
    "stream, from 100 tokens": (_LONG, _LONG._replace(tokens=1000, requests=32)),
}


def cpu(costs: list) -> list[float]:
    return [each.cpu_secs for each in costs]


def row(name: str, tops: list[float], bottoms: list[float]) -> None:
    top, bottom = (statistics.median(secs) * 1e6 for secs in (tops, bottoms))
    print(f"  {name:<30}{top:>8,.0f} µs{bottom:>10,.0f} µs   {ratio(tops, bottoms)}", flush=True)


def beside_the_router(rounds: int) -> None:
    print("Baton, vllm-router, and their ratio (least to most)")
    with proxies() as servers:
        for work in (CHAT, STREAMS, LARGE):
            row(work.name, *map(cpu, interleaved(servers, work, rounds)))


def without_roles(rounds: int) -> None:
    print("The same, where Baton's engines have no fixed roles")
    with proxies(has_roles=False) as servers:
        for work in (CHAT, STREAMS, LARGE):
            row(work.name, *map(cpu, interleaved(servers, work, rounds)))


def tenfold(rounds: int) -> None:
    print("Baton at ten times the size, at the usual size, and their ratio; linear is 10 at most")
    with proxies() as (baton, _), proxies(pool_size=10) as (large, _):
        cases = {name: [(baton, big), (baton, small)] for name, (small, big) in TENFOLD.items()}
        cases["engines, from 2"] = [(large, CHAT), (baton, CHAT)]
        for name, pair in cases.items():
            costs = [[uvloop.run(cost(*case)) for case in pair] for _ in range(rounds + 1)]
            row(name, *map(cpu, zip(*costs[1:], strict=True)))


def fleet(rounds: int) -> None:
    print("Baton before 500 two-way engines, before 50, and their ratio")
    idle, costs = [], []
    for size in (500, 50):  # in turn, since each fleet's reports keep the machine busy
        with proxies(pool_size=size // 2, has_roles=False) as (baton, _):
            costs.append(cpu(*interleaved((baton,), CHAT, rounds)))
            idle.append([idle_share(baton) / size for _ in range(rounds)])
    row("a request, with the reports", *costs)
    row("an idle engine, each second", *idle)


def capacity(rounds: int) -> None:
    print("With a core for the proxy, and one for the engines and the clients")
    many = STREAMS._replace(name="1,000 streams of 100 tokens", concurrency=1000, requests=2000)
    with proxies(cores=OWN_CORES) as servers, on_core(OWN_CORES[0]):
        for work in (CHAT._replace(requests=4800), many):
            costs = interleaved(servers, work, rounds)
            for name, each in zip(("Baton", "vllm-router"), costs, strict=True):
                cpu_secs, wall_secs = map(statistics.median, zip(*each, strict=True))
                print(
                    f"  {work.name:<30}{name:<12}{1 / wall_secs:>6,.0f} requests and "
                    f"{work.tokens / wall_secs:>6,.0f} tokens a second, on "
                    f"{cpu_secs / wall_secs:.0%} of its core"
                )


def main() -> None:
    parts = {
        part.__name__: part for part in (beside_the_router, without_roles, tenfold, fleet, capacity)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options.rounds)


if __name__ == "__main__":
    main()

"""Data-parallel ranks: beside as many separate engines, and when they step together.

`agents` plays coding agents through `baton serve`, on two servers of three ranks and six engines.
`lockstep` finds the goodput of ranks that step together, beside a scheduler that takes them for
separate engines, and beside the best split of the servers into fixed pools.
"""

import argparse
import multiprocessing
from itertools import product
from pathlib import Path

from baton_proxy.simulation.cluster import Layout
from bench import agents, conversations
from bench.search import make_case
from tests.support.simulated.ranks import Lockstep

SERVERS, RANKS = 4, 2


def converse(options: argparse.Namespace) -> None:
    import uvloop

    from bench import live

    trace, times = agents.traced(options.trace), (agents.WARM_UP_SECS, options.secs)
    for kind in options.kinds:
        scores = []
        for ranks in (1, 3):
            numbers = range(agents.agents_for(options.trace, 1.0))
            clients = [conversations.client(trace, 0, each) for each in numbers]
            layout, costs = Layout(both=agents.SIZE, ranks=ranks), agents.KINDS[kind]
            played = uvloop.run(live.converse(layout, costs, agents.TARGETS, clients, *times))
            scores.append(agents.Score.of(*played, options.secs))
        apart, ranked = scores
        print(
            f"{kind:6}engines{apart}  ranks{ranked}{ranked.in_time / apart.in_time:6.2f}",
            flush=True,
        )


def goodputs(kind: str, mix: str, halts: bool) -> str:
    size = SERVERS * RANKS
    case = make_case(size, kind, mix)._replace(make_cluster=Lockstep(RANKS, halts).cluster)
    guess = 0.5 * case.capacity()
    ours, blind = (case.goodput(Layout(both=size, ranks=n), guess) for n in (RANKS, 1))
    fixed = 0.0
    for prefill in sorted(range(0, size, RANKS), key=lambda count: abs(count - size / 2)):
        layout = Layout(prefill, size - prefill, ranks=RANKS)
        fixed = max(fixed, case.goodput(layout, fixed or guess, least=fixed))
    steps = "halts" if halts else "waits"
    return f"{kind:6}{steps:7}{mix:14}{ours:7.2f}{blind:7.2f}{fixed:7.2f}{ours / fixed:7.2f}"


def lockstep(options: argparse.Namespace) -> None:
    print(f"{'':27}  Baton  blind  fixed  ratio")
    cases = [
        (kind, mix, halts)
        for kind, halts, mix in product(options.kinds, (True, False), options.mixes)
        if kind == "rbln" or not halts  # an engine that mixes its steps decodes in each
    ]
    with multiprocessing.Pool() as pool:
        for result in [pool.apply_async(goodputs, case) for case in cases]:
            print(result.get(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("agents", "lockstep"))
    parser.add_argument("--trace", type=Path, help="without one, conversations are made up")
    parser.add_argument("--kinds", nargs="+", choices=agents.KINDS, default=list(agents.KINDS))
    parser.add_argument("--mixes", nargs="+", default=["chat", "prompt-heavy", "shifting"])
    parser.add_argument("--secs", type=float, default=120, help="that are counted, after a warm-up")
    options = parser.parse_args()
    (converse if options.part == "agents" else lockstep)(options)


if __name__ == "__main__":
    main()

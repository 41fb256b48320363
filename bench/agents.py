"""Coding agents on two-way engines, beside plain engines that are hashed by conversation.

Each agent sends its next turn a pause after its last answer. The caches hold a given share of the
agents' conversations. `live` plays one seed through `baton serve` and through vllm-router.
"""

import argparse
import functools
import multiprocessing
import statistics
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from baton_proxy.settings import Targets
from baton_proxy.simulation.asks import Result
from baton_proxy.simulation.cluster import Cluster, Layout
from baton_proxy.simulation.engine import Costs
from bench import conversations
from bench.conversations import BLOCK_TOKENS, Scale
from bench.plain import Plain

SIZE, TARGETS, WARM_UP_SECS = 6, Targets(2.0, 0.15), 40.0
_COSTS = Costs(False, 0.016, 0.0005, 0.0001, 128, 16, 0.0, 0.00002, 153_600, BLOCK_TOKENS)
KINDS = {
    "rbln": _COSTS._replace(fingerprint={"kernel": "any"}),
    "gpu": _COSTS._replace(mixes=True, chunk_tokens=2048, fingerprint={"kernel": "any"}),
}
SHARES = (1.5, 1.0, 0.65)


class Score(NamedTuple):
    """A minute's turns, and the prompt tokens that were computed for each."""

    in_time: float
    turns: float
    tokens: float
    longest_wait_secs: float

    @classmethod
    def of(cls, results: Sequence[Result], computed_tokens: int, secs: float) -> "Score":
        results = [each for each in results if each.ended > WARM_UP_SECS]
        in_time, minutes = sum(each.meets(TARGETS) for each in results), secs / 60
        longest = max(each.first_token for each in results)
        return cls(
            in_time / minutes, len(results) / minutes, computed_tokens / len(results), longest
        )

    def __str__(self) -> str:
        return (
            f"{self.in_time:8.0f}{self.turns:7.0f}{self.tokens:8.0f}{self.longest_wait_secs:7.1f}"
        )


@functools.cache
def traced(path: Path | None) -> list[conversations.Conversation]:
    return conversations.load(path, Scale())


def agents_for(path: Path | None, share: float) -> int:
    return round(SIZE * _COSTS.cache_tokens / share / conversations.own_tokens(traced(path)))


def play(
    path: Path | None,
    kind: str,
    share: float,
    seed: int,
    is_plain: bool,
    secs: float,
    replicas: int = 1,
) -> Score:
    if is_plain:
        cluster: Cluster = Plain(SIZE, KINDS[kind], TARGETS, seed)
    else:
        cluster = Cluster(Layout(both=SIZE, replicas=replicas), KINDS[kind], TARGETS)
    for number in range(agents_for(path, share)):
        asks = conversations.client(traced(path), seed, number)
        # Baton is told no session ids, and must know a conversation by its prefix.
        cluster.converse(asks if is_plain else (ask._replace(session=None) for ask in asks))
    cluster.agenda.run(WARM_UP_SECS)
    before = sum(core.computed_tokens for core in cluster.cores)
    cluster.agenda.run(secs)
    computed = sum(core.computed_tokens for core in cluster.cores) - before
    return Score.of(cluster.results, computed, secs)


def simulated(options: argparse.Namespace) -> None:
    columns = "in time  turns  tokens   wait"
    print(f"{'':21}{'hashed':^30}{'Baton':^30}\nkind  caches  agents  {columns} {columns}  ratios")
    with multiprocessing.Pool() as pool:
        for kind, share in product(options.kinds, options.shares):
            means = []
            for is_plain in (True, False):
                keys = [
                    (options.trace, kind, share, seed, is_plain, options.secs)
                    for seed in range(options.seeds)
                ]
                means.append(
                    Score(*map(statistics.mean, zip(*pool.starmap(play, keys), strict=True)))
                )
            plain, ours = means
            print(
                f"{kind:6}{share:6.2f}{agents_for(options.trace, share):8} {plain}{ours}"
                f"{ours.in_time / plain.in_time:6.2f}{ours.tokens / plain.tokens:6.2f}",
                flush=True,
            )


def live(options: argparse.Namespace) -> None:
    import uvloop

    from bench.live import converse

    for kind, share in product(options.kinds, options.shares):
        for policy in (None, *options.policies):
            numbers = range(agents_for(options.trace, share))
            clients = [conversations.client(traced(options.trace), 0, each) for each in numbers]
            layout = Layout(decode=SIZE) if policy else Layout(both=SIZE)
            times = WARM_UP_SECS, options.secs
            results, computed = uvloop.run(
                converse(layout, KINDS[kind], TARGETS, clients, *times, policy)
            )
            name = f"vllm-router {policy}" if policy else "Baton"
            print(
                f"{kind:6}{share:6.2f}  {name:30}{Score.of(results, computed, options.secs)}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("simulated", "live"), default="simulated")
    parser.add_argument("--trace", type=Path, help="without one, conversations are made up")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--shares", nargs="+", type=float, default=SHARES)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--secs", type=float, default=120, help="that are counted, after a warm-up")
    parser.add_argument("--policies", nargs="*", default=["consistent_hash", "cache_aware"])
    options = parser.parse_args()
    (live if options.part == "live" else simulated)(options)


if __name__ == "__main__":
    main()

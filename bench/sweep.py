"""Two-way engines against plain ones, on random fleets, targets and traffic, in virtual time.

Each case is drawn from its seed. The plain engines get the least loaded one or, where requests are
turns of conversations, whichever of that and hashing keeps more in time. `--live` plays
the cases in `HARD` through `baton serve` instead.
"""

import argparse
import math
import multiprocessing
import random
import statistics
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import NamedTuple

from baton_proxy.scheduler.job import Party
from baton_proxy.settings import Targets
from baton_proxy.simulation.asks import Ask, Result
from baton_proxy.simulation.cluster import Cluster, Layout
from baton_proxy.simulation.engine import Costs
from bench.plain import Plain

IN_TIME, ANSWERS = 0.95, 0.9  # of what plain engines reach
_BLOCK_TOKENS = 128
_LIVE_SECS = 60
_REQUESTS, _LEAST_LIVES = 600, 12  # of a case; it also lasts so many times a request's life


class Case(NamedTuple):
    seed: int
    size: int
    costs: Costs
    targets: Targets
    tokens: int  # these two are medians
    answer_tokens: int
    spread: float
    load: float  # of the engines' time in an open loop, or of their slots in a closed one
    is_closed: bool
    pause_secs: float
    turns: int  # of a conversation
    system_blocks: int
    streamed: float  # these three are shares of the requests
    several: float
    reasoning: float
    teams: int

    @classmethod
    def drawn(cls, seed: int) -> "Case":
        chance = random.Random(seed)

        def some(least: float, most: float) -> float:
            return math.exp(chance.uniform(math.log(least), math.log(most)))

        mixes, step, slots = (
            chance.random() < 0.5,
            some(0.008, 0.24),
            chance.choice([4, 8, 16, 32, 64]),
        )
        tokens, answer_tokens = round(some(50, 8000)), round(some(8, 400))
        costs = Costs(
            *(mixes, step, step * some(0.002, 0.08), step * some(0.002, 0.02)),
            chance.choice([512, 2048, 4096] if mixes else [128, 256, 512]),
            *(slots, 0.0, some(0.000005, 0.00003)),
            cache_tokens=round(slots * (4 * tokens + 2 * answer_tokens + 500) * some(1, 8)),
            block_tokens=_BLOCK_TOKENS,
            tells_slots=chance.random() < 0.8,
        )
        if costs.tells_slots:
            costs = costs._replace(fingerprint={"kernel": "any" if mixes else "rbln-flash"})
        life_secs = costs.prefill_secs(tokens) + answer_tokens * step
        targets = Targets()
        if chance.random() < 0.7:
            targets = Targets(
                (costs.prefill_secs(tokens) + step) * some(0.7, 20), step * some(0.8, 20)
            )
        is_closed = chance.random() < 0.5
        return cls(
            *(
                seed,
                round(some(1, 32)),
                costs,
                targets,
                tokens,
                answer_tokens,
                chance.uniform(0.1, 0.9),
            ),
            *(some(0.1, 2) if is_closed else some(0.1, 1.3), is_closed),
            pause_secs=chance.choice([0, 0, life_secs * some(0.2, 4)]),
            turns=chance.choice([1, 1, 4, 12]),
            system_blocks=chance.choice([0, 0, 2 * tokens // _BLOCK_TOKENS]),
            streamed=chance.choice([1, 1, 0.5, 0]),
            several=chance.choice([0, 0, 0, 0.3]),
            reasoning=chance.choice([0, 0, 0, 0.7]),
            teams=chance.choice([1, 1, 3]),
        )

    def asks(self, number: int) -> Iterator[Ask]:
        """One client's requests, with its pauses."""
        chance, ids = random.Random(f"{self.seed} {number}"), count((number + 1) << 32)
        for session in count(number << 20):
            blocks, tokens = [*range(self.system_blocks)], self.system_blocks * _BLOCK_TOKENS
            for turn in range(self.turns):
                sizes = (self.tokens / (8 if turn else 1), self.answer_tokens)
                more, answer_tokens = (
                    max(2, round(min(size * chance.lognormvariate(0, self.spread), 4 * size)))
                    for size in sizes
                )
                tokens += more
                while len(blocks) * _BLOCK_TOKENS < tokens + answer_tokens:
                    blocks.append(next(ids))
                if 2 * (tokens + 3 * answer_tokens) > self.costs.cache_tokens and turn:
                    break
                yield Ask(
                    *(
                        self.pause_secs * chance.expovariate(1),
                        tuple(blocks),
                        tokens,
                        answer_tokens,
                    ),
                    party=Party(f"team {number % self.teams}"),
                    is_stream=chance.random() < self.streamed,
                    choices=3 if chance.random() < self.several else 1,
                    hidden_tokens=answer_tokens // 2 if chance.random() < self.reasoning else 0,
                    session=session if self.turns > 1 else None,
                )
                tokens += answer_tokens

    def play(self, cluster: Cluster) -> tuple[int, int]:
        costs, chance = self.costs, random.Random(self.seed)
        mean = math.exp(self.spread**2 / 2)
        tokens = round(self.tokens * mean * (1 + (self.turns - 1) / 8) / self.turns)
        steps = round(self.answer_tokens * mean * (1 + 2 * self.several))
        life_secs = costs.prefill_secs(tokens) + steps * (
            costs.step + costs.stream * costs.slots / 2
        )
        rate = self.size / costs.busy_secs(tokens, steps)
        if self.is_closed:
            clients = max(1, round(self.load * self.size * costs.slots))
            rate = min(rate, clients / (life_secs + self.pause_secs))
            for number in range(clients):
                asks = self.asks(number)
                first = next(asks)._replace(secs=chance.uniform(0, life_secs))
                cluster.converse(chain([first], asks))
        else:
            rate *= self.load
        secs = max(_REQUESTS / rate, _LEAST_LIVES * life_secs + self.turns * self.pause_secs)
        when, numbers = 0.0, count()
        while not self.is_closed and (when := when + chance.expovariate(rate / self.turns)) < secs:
            asks = self.asks(next(numbers))
            first = next(asks)._replace(secs=when)
            cluster.converse(chain([first], islice(asks, self.turns - 1)))
        cluster.agenda.run(secs)
        return self.score(cluster.results)

    def score(self, results: Iterable[Result]) -> tuple[int, int]:
        """Count the streams that met both targets, and all the answers."""
        answers = [each for each in results if not each.is_refused]
        in_time = sum(each.ask.is_stream and each.meets(self.targets) for each in answers)
        return in_time, len(answers)


_RBLN = Costs(False, 0.02, 0.0004, 0.00015, 256, 8, 0.0, 0.00002, 200_000, _BLOCK_TOKENS)
USUAL = Case(0, 4, _RBLN, Targets(), 1500, 60, 0.5, 0.75, True, 0.0, 1, 0, 1, 0, 0, 1)
# Closed loops on which a scheduler that splits requests can easily lose.
HARD = {
    "one engine": USUAL._replace(size=1, tokens=4000),
    "slow steps": USUAL._replace(costs=_RBLN._replace(step=0.2, stream=0.006), tokens=100),
    "hidden reasoning": USUAL._replace(tokens=200, reasoning=1),
    "several choices": USUAL._replace(tokens=200, several=0.5),
    "a target that cannot be met": USUAL._replace(targets=Targets(0.05, 0.01)),
    "a long system prompt": USUAL._replace(
        costs=_RBLN._replace(slots=16, cache_tokens=60_000),
        tokens=300,
        system_blocks=125,
        turns=4,
        load=1,
    ),
}


class Compared(NamedTuple):
    case: Case
    plain: tuple[int, int]
    baton: tuple[int, int]

    @property
    def ratios(self) -> tuple[float, float]:
        """Of the requests in time, and of the answers. Both are 1 where plain engines have none."""
        (theirs, their_answers), (ours, our_answers) = self.plain, self.baton
        return ours / theirs if theirs else 1.0, our_answers / their_answers

    @property
    def is_met(self) -> bool:
        return self.ratios[0] >= IN_TIME and self.ratios[1] >= ANSWERS

    def __str__(self) -> str:
        case = self.case
        return (
            f"seed {case.seed:4}: {case.size:2} {'gpu ' if case.costs.mixes else 'rbln'} engines, "
            f"{'closed' if case.is_closed else 'open  '} loop at {case.load:.2f}: in time "
            f"{self.baton[0]:5} of {self.plain[0]:5} ({self.ratios[0]:.2f}), answers "
            f"{self.baton[1]:5} of {self.plain[1]:5} ({self.ratios[1]:.2f})"
        )


def compare(case: Case) -> Compared:
    salts = (None, case.seed) if case.turns > 1 else (None,)
    plain = max(case.play(Plain(case.size, case.costs, case.targets, salt)) for salt in salts)
    return Compared(
        case, plain, case.play(Cluster(Layout(both=case.size), case.costs, case.targets))
    )


def compare_live(case: Case) -> Compared:
    import uvloop

    from bench.live import converse

    def score(layout: Layout) -> tuple[int, int]:
        clients = [*map(case.asks, range(round(case.load * case.size * case.costs.slots)))]
        results, _ = uvloop.run(converse(layout, case.costs, case.targets, clients, 0, _LIVE_SECS))
        return case.score(results)

    plain = Layout(decode=case.size, policy="least_load")
    return Compared(case, score(plain), score(Layout(both=case.size)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--live", action="store_true")
    options = parser.parse_args()
    if options.live:
        with multiprocessing.Pool(len(HARD)) as pool:  # they mostly wait
            for name, each in zip(HARD, pool.imap(compare_live, HARD.values()), strict=True):
                print(f"{name:28}{each}", flush=True)
        return
    found, seeds = [], range(options.first, options.first + options.cases)
    with multiprocessing.Pool() as pool:
        for each in pool.imap(compare, map(Case.drawn, seeds)):
            found.append(each)
            if not each.is_met:
                print(each, flush=True)
    print(f"{sum(each.is_met for each in found)} of {len(found)} cases meet both targets")
    for at, name in enumerate(("in time", "answers")):
        median = statistics.median(each.ratios[at] for each in found)
        total = statistics.mean(each.baton[at] / each.plain[1] for each in found)
        total /= statistics.mean(each.plain[at] / each.plain[1] for each in found)
        worst = min(found, key=lambda each: each.ratios[at])
        print(f"{name}: median {median:.2f}, overall {total:.2f}; worst is {worst}")


if __name__ == "__main__":
    main()

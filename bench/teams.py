"""Chat beside a batch that fills the fleet: `python -m bench.teams`.

The real scheduler runs in virtual time, before stepped engines. Each case is played three
times: chat alone, the batch alone, and both. A fourth gives the batch chat's priority.
"""

import argparse
import random
from itertools import count, repeat
from statistics import quantiles
from typing import NamedTuple

from baton_proxy.scheduler.job import Party
from baton_proxy.simulation.asks import Ask
from baton_proxy.simulation.cluster import Cluster, Layout
from baton_proxy.simulation.engine import Costs
from bench.mixes import KINDS, TARGETS, Mix, steady

CHATS = {"short": Mix(300, 100), "long": Mix(1500, 150)}
BATCH = Mix(100, 150)
LAYOUTS = (Layout(both=2), Layout(both=6), Layout(prefill=2, decode=4))
CHAT_SHARE = 0.15  # of the engines' time
WARM_UP_SECS = 30.0


class Result(NamedTuple):
    first_token_secs: float  # chat's p99
    work_secs: float  # the engines' time that all answered requests are worth
    refused: int


def play(layout: Layout, costs: Costs, chats: list[Ask], batch: int | None, secs: float) -> Result:
    """`batch` is that team's priority. It keeps twice as many requests open as there are slots."""
    cluster, chat = Cluster(layout, costs, TARGETS), Party("chat")
    cluster.offer(each._replace(party=chat) for each in chats)
    if batch is not None:
        party = Party("batch", team_priority=batch)
        made = BATCH.asks(repeat(0.0), random.Random(1), count(1 << 40))
        asks = (each._replace(priority=batch, party=party) for each in made)
        for _ in range(2 * costs.slots * len(cluster.cores)):
            cluster.converse(asks)
    cluster.agenda.run(secs)
    answered = [each for each in cluster.results if not each.is_refused]
    counted = [each for each in answered if each.ended > WARM_UP_SECS]
    firsts = [each.first_token for each in counted if each.ask.party == chat]
    return Result(
        quantiles(firsts, n=100)[-1] if firsts else 0.0,
        sum(costs.busy_secs(each.ask.tokens, each.ask.answer_tokens) for each in counted),
        len(cluster.results) - len(answered),
    )


def chats_for(layout: Layout, costs: Costs, mix: Mix, number: int, seed: int = 0) -> list[Ask]:
    """About so many, after the warm-up."""
    busy_secs = costs.busy_secs(mix.tokens, mix.answer_tokens)
    rate = CHAT_SHARE * len(layout.pools()) / busy_secs
    return steady(mix, seed)(rate, WARM_UP_SECS + number / rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=1000, help="requests in each run")
    parser.add_argument("--kind", choices=KINDS, action="append")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engines", type=int, help="only the layouts of that size")
    given = parser.parse_args()
    layouts = [each for each in LAYOUTS if given.engines in (None, len(each.pools()))]
    print("kind layout  chat    p99 alone  beside  work  refused  beside, at one priority")
    for kind in given.kind or ("rbln", "gpu"):
        for layout, (name, mix) in ((each, chat) for each in layouts for chat in CHATS.items()):
            costs = KINDS[kind]
            chats = chats_for(layout, costs, mix, given.chats, given.seed)
            alone, batch, both, equal = (
                play(layout, costs, asks, priority, chats[-1].secs)
                for asks, priority in ((chats, None), ([], 10), (chats, 10), (chats, 0))
            )
            first_secs = alone.first_token_secs
            print(
                f"{kind:5}{f'{layout.both} both' if layout.both else layout!s:8}{name:6}"
                f"{1000 * first_secs:8.0f} ms{both.first_token_secs / first_secs:8.2f}"
                f"{both.work_secs / batch.work_secs:6.2f}{both.refused:9}"
                f"{equal.first_token_secs / first_secs:8.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()

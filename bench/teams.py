"""Chat beside a batch that fills the fleet: `python -m bench.teams`.

The real router and queue run in virtual time, before stepped engines. Each case is played three
times: chat alone, the batch alone, and both. A fourth gives the batch chat's priority.
"""

import argparse
import asyncio
import random
from collections.abc import Iterator
from itertools import count, repeat
from statistics import quantiles
from typing import NamedTuple

from bench.mixes import KINDS, TARGETS, Mix, steady
from bench.stepped import Ask, Costs, Stepped
from bench.virtual import REFUSED, Layout, Replica, VirtualLoop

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
    firsts, work, refused = list[float](), list[float](), list[Ask]()

    async def ask(replica: Replica, each: Ask, is_chat: bool) -> None:
        if (outcome := await replica.serve(each)) is REFUSED:
            refused.append(each)
        elif loop.time() > began + WARM_UP_SECS:
            work.append(costs.busy_secs(each))
            firsts.extend([outcome.first_token] * is_chat)

    async def chat(replica: Replica, each: Ask) -> None:
        await asyncio.sleep(each.secs)
        await ask(replica, each, is_chat=True)

    async def feed(replica: Replica, asks: Iterator[Ask], priority: int) -> None:
        for each in asks:
            await ask(replica, each._replace(priority=priority), is_chat=False)

    async def run() -> None:
        def on_step(core: Stepped) -> None:
            replica.note_step(engines[core])

        random.seed(0)
        replica = Replica(layout, [Stepped(costs, on_step) for _ in layout.pools()], TARGETS)
        engines = {core: engine for engine, core in replica.cores.items()}
        jobs = [chat(replica, each) for each in chats]
        if batch is not None:
            asks = BATCH.asks(repeat(0.0), random.Random(1), count(1 << 40))
            jobs += [feed(replica, asks, batch) for _ in range(2 * costs.slots * len(engines))]
        tasks = [asyncio.create_task(job) for job in jobs]
        done, _ = await asyncio.wait(tasks, timeout=secs)
        for task in tasks:
            task.result() if task in done else task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    loop = VirtualLoop()
    began = loop.time()
    loop.run_until_complete(run())
    loop.close()
    return Result(quantiles(firsts, n=100)[-1] if firsts else 0.0, sum(work), len(refused))


def chats_for(layout: Layout, costs: Costs, mix: Mix, number: int, seed: int = 0) -> list[Ask]:
    """About so many, after the warm-up."""
    busy_secs = costs.busy_secs(Ask(0, (), mix.tokens, mix.answer_tokens))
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

"""Plain engines behind a simple router, in virtual time. None of Baton's scheduler takes part."""

import random

from baton_proxy.settings import Targets
from baton_proxy.simulation.asks import Ask, Result
from baton_proxy.simulation.cluster import HOP_SECS, Cluster, Done, Layout
from baton_proxy.simulation.engine import Costs, Leg


class Plain(Cluster):
    """Sends a request to the least loaded engine or, with a `salt`, to its session's."""

    def __init__(self, size: int, costs: Costs, targets: Targets, salt: int | None = None) -> None:
        super().__init__(Layout(decode=size, replicas=0), costs, targets)
        self._salt, self._loads, self._turn = salt, [0] * size, 0

    def serve(self, ask: Ask, done: Done) -> None:
        size, since, firsts = len(self.cores), self.agenda.time(), []
        if self._salt is None or ask.session is None:
            self._turn += 1
            at = min(range(size), key=lambda n: (self._loads[n], (n - self._turn) % size))
        else:
            at = random.Random(f"{self._salt} {ask.session}").randrange(size)

        def end() -> None:
            self._loads[at] -= 1
            now, shown = self.agenda.time(), ask.answer_tokens - ask.hidden_tokens
            gaps = leg.longest_gap, (now - firsts[0]) / max(1, shown - 1)
            done(Result(ask, firsts[0] - since, *gaps, now - self.began, None, at, at))

        leg = Leg(
            ask.blocks,
            ask.tokens,
            ask.answer_tokens,
            lambda: firsts.append(self.agenda.time()),
            end,
        )
        leg.choices, leg.hidden_tokens = ask.choices, ask.hidden_tokens
        self._loads[at] += 1
        self.agenda.call_later(HOP_SECS, self.cores[at].add, leg)

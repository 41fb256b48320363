"""Prices what is scarce, in misses: time, and an engine that is free of streams."""

import math
from collections.abc import Sequence
from operator import attrgetter

from baton_proxy.fleet.engine import BOTH
from baton_proxy.scheduler import tuning
from baton_proxy.scheduler.estimates.traffic import Traffic, shortfall
from baton_proxy.scheduler.rank import Rank

_BUSY_SECS, _WEIGHT = attrgetter("busy_secs"), attrgetter("weight")


class Prices:
    """The prices of one model's engines, under its recent traffic."""

    def __init__(self, traffic: Traffic, rank: Rank, queued: float, ttft_secs: float) -> None:
        """Take the engines to be like `rank`. `queued` requests wait for each of them."""
        self.traffic, self.queued = traffic, queued
        self.answer_secs = traffic.per_request(traffic.steps) * rank.step_secs(rank.batch or 1)
        life_secs = self.answer_secs + traffic.per_request(traffic.prefill_secs)
        # Those that wait, over those that run. A wait of a quarter of the target is no crowding.
        rate = traffic.requests.slow
        crowding = max(0.0, traffic.queued - rate * ttft_secs / 4) / (1 + rate * life_secs)
        # A second of one request's delay. It is dearer while many queue, as is efficiency.
        self.second = (
            tuning.DELAY_WEIGHT * (1 + tuning.QUEUE_WEIGHT * crowding) / max(life_secs, 1e-3)
        )
        self.idle_second = self.second * queued  # of a wait that leaves an engine unused
        self._mates = len(rank.mates)  # so many ranks are free, or taken, at once
        self._brief_secs = 1.0  # streams that end so soon keep no prompt waiting
        self._occupied = self._free = 0.0  # a second of such a rank's time, if it were free
        self._needed: set[Rank] = set()  # for streams, wherever the next of them go

    def occupying(self, rank: Rank, secs: float, others_secs: float) -> float:
        """Price streams that keep long prompts from a rank for `secs`.

        Only the part counts that outlasts its other streams, which sum to `others_secs`, and any of
        which may end at any moment. A rank that streams need anyway counts as full of them.
        """
        if rank in self._needed:
            others_secs = max(others_secs, secs * (rank.engine.work.slots or 0))
        price = self._occupied + self._freeness(rank) * (self._free - self._occupied)
        return price * secs * secs / (secs + others_secs + self._brief_secs)

    def freeing(self, rank: Rank) -> float:
        """Price taking a rank from its streams. A burst of prompts would be over before them."""
        load = self.traffic.long_secs
        lasting = min(1.0, load.total / tuning.SLOW_SECS / load.peak) if load.peak else 0.0
        return lasting * self.occupying(rank, rank.emptying_secs(), 0)

    def free_second(self, rank: Rank) -> float:
        """Price a second of prefill on a rank, which a long prompt could have had if it is free."""
        return self._freeness(rank) * (self._occupied + self._free) / 2 / self._mates

    def survey(self, prefills: Sequence[Rank], ttft_secs: float) -> None:
        """Work out what a free engine is worth to the long prompts, which queue for one."""
        traffic, mates, self._brief_secs = self.traffic, self._mates, depth(ttft_secs)
        # An engine that only prefills has no streams.
        busy = [*filter(None, map(_BUSY_SECS, prefills))]
        free = len(prefills) - sum([1 / (1 + (self._brief_secs / secs) ** 2) for secs in busy])
        self._free = tuning.LAST_ENGINE_WEIGHT * self.second * min(max(0.0, 2 - free / mates), 1.0)
        if (load := traffic.long_secs.peak) < 1e-9:
            return
        secs = traffic.long_secs.total / traffic.longs.total
        patience = slack(ttft_secs, secs) / secs
        # Mates can stall their streams no longer than one rank can, so fewer short prompts fit.
        load += max(0.0, traffic.prefill_secs.peak - load) * (1 - 1 / mates)
        fewer, same, more = (shortfall(load, free + n * mates, patience) for n in (-1, 0, 1))
        self._occupied = (same - more) / secs
        self._free += (fewer - same) / secs

    def gather(self, decodes: Sequence[Rank]) -> None:
        """Find the ranks that streams need: the busiest, until they have room for a chance swing.

        So once those are full, new streams gather on one more rank, and it is not taken from them.
        Priced like any other, each would begin on a rank of its own and be stalled there.
        """
        lacking = math.sqrt(sum(map(_WEIGHT, decodes)) / self._mates)
        fixed = [rank for rank in decodes if BOTH not in rank.engine.roles]
        busiest = sorted(filter(_BUSY_SECS, decodes), key=_BUSY_SECS, reverse=True)
        for rank in (*fixed, *busiest):
            if lacking <= 0:
                return
            if rank not in self._needed:
                self._needed.add(rank)
                lacking -= max(0, (rank.engine.work.slots or math.inf) - rank.batch)

    def _freeness(self, rank: Rank) -> float:
        """Say how free of streams a rank is, from 0 to 1."""
        return 1 / (1 + (rank.busy_secs / self._brief_secs) ** 2)


def depth(ttft_secs: float) -> float:
    """Return the seconds of prefill backlog that an engine is given."""
    return min(tuning.DEPTH_SHARE * ttft_secs, tuning.MAX_DEPTH_SECS)


def slack(ttft_secs: float, prefill_secs: float) -> float:
    """Return how long prompts can wait: for their target or, if they are too long, their turn."""
    if prefill_secs > ttft_secs:
        return tuning.PATIENCE * ttft_secs
    return ttft_secs**2 / (ttft_secs + 2 * prefill_secs)  # as some are longer than the mean

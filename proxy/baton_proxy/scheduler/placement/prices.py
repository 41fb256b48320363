"""Prices what is scarce, in misses: time, an engine that is free of streams, and cached KV."""

from collections.abc import Sequence

from baton_proxy.fleet.engine import BOTH
from baton_proxy.scheduler.estimates.traffic import Traffic, shortfall
from baton_proxy.scheduler.rank import Rank
from baton_proxy.scheduler.tuning import DELAY_WEIGHT, EVICTION_WEIGHT, LEAST_LONG_SHARE, PATIENCE

import os
def K(n,d): return float(os.environ.get(n,d))
_MAX_BATCH = 256  # vLLM's default, for an engine that tells no limit


class Prices:
    """The prices of one model's engines, under its recent traffic."""

    def __init__(self, traffic: Traffic, rank: Rank, queued: float) -> None:
        """Take the engines to be like `rank`. `queued` requests wait for each of them."""
        self._traffic, self._rank = traffic, rank
        self.answer_secs = traffic.per_request(traffic.steps) * rank.step_secs(rank.batch or 1)
        life_secs = self.answer_secs + traffic.per_request(traffic.prefill_secs)
        self.second = DELAY_WEIGHT * (1 + K('QQ',1) * queued) / max(life_secs, 1e-3)  # of any request's delay
        self._tokens = max(1.0, traffic.per_request(traffic.tokens))
        self._reuse = traffic.per_request(traffic.cached_tokens) / self._tokens
        self._slack_secs = 1.0  # that a long prompt can wait for a free engine
        self.can_empty = 0.0  # the chance that the other engines can take an engine's new streams
        self._occupied = self._free = 0.0

    def token(self, live_tokens: float, cache_tokens: int) -> float:
        """Price a token that is stored in a cache, by the conversations that it would evict."""
        pressure = self._reuse * live_tokens / cache_tokens
        return EVICTION_WEIGHT * self._reuse * min(pressure, 2.0) ** 2 / self._tokens

    def occupying(self, rank: Rank, secs: float, others_secs: float) -> float:
        """Price streams that keep long prompts from a rank for `secs`.

        Only the part counts that outlasts its other streams, which sum to `others_secs`, and the
        time that a prompt can wait. Any of them may end at any moment.
        """
        price = self._occupied + self._freeness(rank) * (self._free - self._occupied)
        return price * secs * secs / (secs + others_secs + self._slack_secs)

    def survey(
        self, prefills: Sequence[Rank], decodes: Sequence[Rank], ttft_secs: float, itl_secs: float
    ) -> None:
        """Work out what one more free engine is worth: to long prompts, less to the streams.

        Both are queues. Long prompts are served by the free engines, and answers by the others.
        """
        traffic, rank = self._traffic, self._rank
        load = traffic.long_secs.peak
        long_secs = traffic.long_secs.total / (traffic.longs.total or 1.0)
        slack_secs = slack(ttft_secs, long_secs)
        self._slack_secs = 1e-3 + slack_secs * K('SL',.1) * max(0.0, 1 - load / len(prefills)) ** K('SP',0)
        two_way = sum(self._freeness(each) for each in prefills if BOTH in each.engine.roles)
        free = two_way + sum(BOTH not in each.engine.roles for each in prefills)
        steps = traffic.per_request(traffic.steps)
        batch = most_answers(rank, self._tokens * (1 - self._reuse) + steps, itl_secs)
        answer_secs = max(1e-3, steps * rank.step_secs(batch) + long_secs)
        streams = traffic.requests.peak * answer_secs
        least = LEAST_LONG_SHARE * traffic.requests.slow / len(decodes)

        def lost_streams(engines: float) -> float:
            return shortfall(streams, engines * batch, slack_secs / answer_secs)

        def worth(free_others: float, busy_others: float) -> float:
            if load < 1e-9:
                return least
            lost = (shortfall(load, free_others + more, slack_secs / long_secs) for more in (0, 1))
            gain = (next(lost) - next(lost)) / long_secs
            loss = (lost_streams(busy_others) - lost_streams(busy_others + 1)) / answer_secs
            return max(least, gain - loss * (len(decodes) > 1) * K('Q',1), gain * K('FL',.5))

        busy = len(decodes) - two_way
        self._occupied, self._free = worth(free, busy - 1), worth(free - 1, busy)
        if streams and len(decodes) > 1:
            self.can_empty = 1 - lost_streams(len(decodes) - 1) / streams

    def _freeness(self, rank: Rank) -> float:
        """Say how free a rank is, from 0 to 1. Streams that end within the slack hardly count."""
        return 1 / (1 + (rank.busy_secs / self._slack_secs) ** 2)


def slack(ttft_secs: float, prefill_secs: float) -> float:
    """Return how long prompts can wait: for their target or, if they are too long, their turn."""
    if prefill_secs > ttft_secs:
        return PATIENCE * ttft_secs
    return ttft_secs**2 / (ttft_secs + 2 * prefill_secs)


def most_answers(rank: Rank, tokens: float, itl_secs: float) -> float:
    """Return the largest decode batch that fits a rank's slots, memory and ITL target."""
    work = rank.engine.work
    most = float(work.slots or _MAX_BATCH)
    if work.report is not None and work.report.cache_tokens is not None:
        most = min(most, work.cache_tokens / max(1.0, tokens))
    if (alone_secs := rank.step_secs(1)) < itl_secs:  # or no number of engines would meet it
        most = min(most, 1 + (itl_secs - alone_secs) / (rank.step_secs(2) - alone_secs + 1e-12))
    return max(1.0, most)

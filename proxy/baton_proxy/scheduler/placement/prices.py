"""Prices what is scarce, in misses: time, an engine that is free of streams, and cached KV."""

from collections.abc import Sequence

from baton_proxy.fleet.engine import BOTH
from baton_proxy.scheduler.estimates.traffic import Traffic, shortfall
from baton_proxy.scheduler.rank import Rank
from baton_proxy.scheduler.tuning import DELAY_WEIGHT, EVICTION_WEIGHT, LEAST_LONG_SHARE

_MAX_BATCH = 256  # vLLM's default, for an engine that tells no limit


class Prices:
    """The prices of one model's engines, under its recent traffic."""

    def __init__(self, traffic: Traffic, rank: Rank) -> None:
        """Take the engines to be like `rank`."""
        self._traffic, self._rank = traffic, rank
        self.answer_secs = traffic.per_request(traffic.steps) * rank.step_secs(rank.batch or 1)
        life_secs = self.answer_secs + traffic.per_request(traffic.prefill_secs)
        self.second = DELAY_WEIGHT / max(life_secs, 1e-3)  # of any request's delay
        self._tokens = max(1.0, traffic.per_request(traffic.tokens))
        self._reuse = traffic.per_request(traffic.cached_tokens) / self._tokens
        self.slack_secs = 1.0  # that a long prompt can wait for a free engine
        self.can_empty = 0.0  # the chance that the other engines can take an engine's new streams
        self._occupied = self._free = 0.0

    def token(self, live_tokens: float, cache_tokens: int) -> float:
        """Price a token that is stored in a cache, by the conversations that it would evict."""
        pressure = self._reuse * live_tokens / cache_tokens
        return EVICTION_WEIGHT * self._reuse * min(pressure, 2.0) ** 2 / self._tokens

    def engine_second(self, rank: Rank) -> float:
        """Price a second for which a rank has streams, and so takes no long prompt."""
        return self._occupied + self._freeness(rank) * (self._free - self._occupied)

    def survey(
        self, prefills: Sequence[Rank], decodes: Sequence[Rank], ttft_secs: float, itl_secs: float
    ) -> None:
        """Work out what one more free engine is worth: to long prompts, less to the streams.

        Both are queues. Long prompts are served by the free engines, and answers by the others.
        """
        traffic, rank = self._traffic, self._rank
        load = max(traffic.long_secs.quick, traffic.long_secs.slow)
        long_secs = traffic.long_secs.slow / traffic.longs.slow if load else 0.0
        slack_secs = self.slack_secs = slack(ttft_secs, long_secs)
        two_way = sum(self._freeness(each) for each in prefills if BOTH in each.engine.roles)
        free = two_way + sum(BOTH not in each.engine.roles for each in prefills)
        steps = traffic.per_request(traffic.steps)
        batch = most_answers(rank, self._tokens * (1 - self._reuse) + steps, itl_secs)
        answer_secs = max(1e-3, steps * rank.step_secs(batch) + long_secs)
        streams = max(traffic.requests.quick, traffic.requests.slow) * answer_secs
        least = LEAST_LONG_SHARE * traffic.requests.slow / len(decodes)

        def lost_streams(engines: float) -> float:
            return shortfall(streams, engines * batch, slack_secs / answer_secs)

        def worth(free_others: float, busy_others: float) -> float:
            if not load:
                return least
            lost = (shortfall(load, free_others + more, slack_secs / long_secs) for more in (0, 1))
            gain = (next(lost) - next(lost)) / long_secs
            if len(decodes) > 1:
                gain -= (lost_streams(busy_others) - lost_streams(busy_others + 1)) / answer_secs
            return max(least, gain)

        busy = len(decodes) - two_way
        self._occupied, self._free = worth(free, busy - 1), worth(free - 1, busy)
        if streams and len(decodes) > 1:
            self.can_empty = 1 - lost_streams(max(0.0, busy - 1)) / streams

    def _freeness(self, rank: Rank) -> float:
        """Say how free a rank is, from 0 to 1. Streams that end within the slack hardly count."""
        return 1 / (1 + (rank.busy_secs / self.slack_secs) ** 2)


def slack(ttft_secs: float, prefill_secs: float) -> float:
    """Return how long prompts can wait. Some can, even if the usual one is too long to."""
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

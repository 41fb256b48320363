"""Decides how many engines stay free of streams, for the long prefills that are likely to come."""

import math

from baton_proxy.routing.targets.traffic import RARE_SHARE, Traffic

_HARMLESS = 0.7  # of a long prompt's slack. An answer that ends so soon may have any engine.
_RISK = 0.03  # long prompts that one more stream may be expected to make late


def prefill_engines_to_keep(
    traffic: Traffic, first_token_secs: float, answer_secs: float, is_long: bool, now: float
) -> int:
    """Count the engines to keep free from a request that would hold one for `answer_secs`."""
    if not (is_long or traffic.lacks_prefill_engines(now)):
        slack_secs = max(0.0, first_token_secs - traffic.mean_long_secs)
        if traffic.longs.lately * (answer_secs - _HARMLESS * slack_secs) < _RISK:
            return 0
    # By the recent peak, since an engine takes as long to come free as its longest answer.
    load = traffic.peak_long_secs
    return max(1, math.ceil(load + 2 * math.sqrt(load)))


def can_spare_prefill_engine(traffic: Traffic, free: int) -> bool:
    """Whether the long prompts of the moment can do with one fewer of the `free` engines."""
    is_rare = traffic.longs.now <= RARE_SHARE * (traffic.placed.now - traffic.yielding.now)
    return is_rare or free - 1 >= max(1.0, traffic.long_secs.now)

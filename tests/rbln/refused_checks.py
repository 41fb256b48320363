"""Run by `test_releases.py` on a release whose prefix cache is wrong with a sliding window."""

import pytest
from vllm.v1.kv_cache_interface import SlidingWindowSpec

from tests.rbln import checks
from tests.rbln.engine import BLOCK, FULL, SHAPE

engine = checks.engine


@pytest.mark.parametrize(
    "window", [checks.IN_PLACE, SlidingWindowSpec(**SHAPE, sliding_window=BLOCK)]
)
def test_a_sliding_window_is_refused_at_start_up(engine, window):
    with pytest.raises(ValueError, match=r"another's KV; install vllm-rbln 0\.12\.0"):
        engine("kv_consumer", [FULL, window])
